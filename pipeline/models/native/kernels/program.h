// A program is a list of calls to kernels. `program.py` writes it, and mirrors these structs.
#pragma once

#include "weights.h"

// Some features of the tokens: `size` of those in a buffer, from `first` on.
struct Value {
    int32_t buffer, first, size;
};

template <class Call>
struct Instruction {
    void (*kernel)(const Call&);
    Weight* weight;
    Weight* trained_rows;  // Of a frozen table, or null.
    Value values[5];       // What the kernel writes comes first.
    int32_t integers[5];
    float real;
    int32_t is_narrow;  // Whether its values hold only the tokens whose results are needed.
};

template <class Call>
struct Program {
    const Instruction<Call>* instructions;
    const int32_t* buffer_sizes;  // In features.
    int32_t length, buffers;
};

struct Heads {
    int queries, groups, size;

    explicit Heads(const int32_t* integers) : queries(integers[0]), groups(integers[1]), size(integers[2]) {}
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
