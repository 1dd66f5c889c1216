// A program is a list of calls to kernels. `program.py` writes it, and mirrors its structs.
#pragma once

#include "weights.h"

// Some features of some tokens: `size` of those in a buffer, from `first` on. Subset 0 is all tokens.
struct Value {
    int32_t buffer, first, size, subset;
};

struct Call;

struct Instruction {
    void (*kernel)(const Call&);
    Weight* weight;
    Weight* trained_rows;  // Of a frozen table, or null.
    void* data;
    Value values[7];  // What the kernel writes comes first.
    int32_t integers[7];
    float real;
};

struct Program {
    const Instruction* instructions;
    const int32_t* buffer_sizes;  // In features.
    int32_t length, buffers, subsets;
    int32_t least_tokens;  // A buffer has room for at least so many.
};

#define KERNEL(name) EXPORTED void name(const Call& call)

// A matrix with a token in each row.
struct Features {
    float* data;
    int size, stride;

    float* operator[](int token) const { return data + int64_t(token) * stride; }
};

// Tokens of a subset that follow each other in one sequence.
struct Sequence {
    int first, count;
    int position;  // Of its first token.
    int number;    // It is the same in each subset that has some of the sequence.
};

// A recurrence's memory for each sequence.
struct States {
    Lanes* data;
    int64_t stride;

    Lanes* operator[](const Sequence& sequence) const { return data + sequence.number * stride; }
};

// Which keys a query sees: all before it, the last few, those since its segment began, or all of another subset.
enum class Span { causal, window, segment, all };

struct Heads {
    int queries, groups, size;
    Numbers numbers;
    Span span;
    int length;  // Of a window or a segment.

    explicit Heads(const int32_t* integers)
        : queries(integers[0]),
          groups(integers[1]),
          size(integers[2]),
          numbers(Numbers(integers[3])),
          span(Span(integers[4])),
          length(integers[5]) {}
    int group_of(int head) const { return head / (queries / groups); }
    float scale() const { return 1 / __builtin_sqrtf(size); }
};

// Where RoPE finds the two channels of pair i in a head: side by side, or half a head apart.
struct Pairs {
    int size, step, partner;

    explicit Pairs(const int32_t* integers)
        : size(integers[0]), step(integers[1] ? 2 : 1), partner(integers[1] ? 1 : size / 2) {}
};

INLINE Lanes sigmoid(const Lanes& x) { return 1.0f / (1.0f + exp_of(0.0f - x)); }
INLINE Lanes tanh_of(const Lanes& x) { return 1.0f - 2.0f / (1.0f + exp_of(x + x)); }
INLINE Lanes silu_slope(const Lanes& x, const Lanes& open) { return open + x * open * (1.0f - open); }
