// Matrix products in 8 bits.
//
// Along the summed axis, each group of 64 numbers has a scale of its own. Before it is rounded, a group is multiplied
// by a Hadamard matrix, in both operands. That leaves the product as it is, and spreads an outlier over the whole
// group. With one scale for a whole row and no rotation, LoRA's gradient has a cosine of only 0.87 with the exact one.
#pragma once

#include "amx.h"

constexpr int GROUP = 64;
constexpr int BYTE_ROWS = VECTOR_REGISTERS == 32 && VECTORS == 2 ? 8 : 4;  // Rows of a product that are in registers.

constexpr int groups_for(int size) { return (size + GROUP - 1) / GROUP; }

// One group of each of LANES rows of weights, or of LANES tokens. A word holds four numbers of one lane.
struct ByteBlock {
    Words words[GROUP / 4][VECTORS];
    Lanes scales;
};

struct ActivationBlock : ByteBlock {
    Ints offsets[VECTORS];  // Where each sum starts, so that WEIGHT_OFFSET cancels.
};

INLINE void hadamard_of_8(Floats* x) {
    UNROLLED for (int half = 1; half < 8; half *= 2) {
        UNROLLED for (int i = 0; i < 8; i++) {
            if (i & half) continue;
            Floats a = x[i], b = x[i + half];
            x[i] = a + b;
            x[i + half] = a - b;
        }
    }
}

// Rotates and rounds `count` rows of a panel, at most GROUP, to whole numbers within ±`largest`.
NOT_INLINE inline void quantise(ByteBlock& to, const Lanes* from, int count, int largest, int offset) {
    Lanes padded[GROUP];
    if (count < GROUP) {
        for (int i = 0; i < GROUP; i++) padded[i] = i < count ? from[i] : 0.0f;
        from = padded;
    }
    for (int v = 0; v < VECTORS; v++) {
        Floats rotated[GROUP], x[8], top = {};
        for (int first = 0; first < GROUP; first += 8) {
            UNROLLED for (int i = 0; i < 8; i++) x[i] = from[first + i].part[v];
            hadamard_of_8(x);
            UNROLLED for (int i = 0; i < 8; i++) rotated[first + i] = x[i];
        }
        for (int first = 0; first < 8; first++) {
            UNROLLED for (int i = 0; i < 8; i++) x[i] = rotated[first + 8 * i];
            hadamard_of_8(x);
            UNROLLED for (int i = 0; i < 8; i++) {
                rotated[first + 8 * i] = x[i];
                Floats size = (Floats)((Words)x[i] & 0x7fffffff);
                top = top > size ? top : size;  // A NaN gets through, and shows in the product.
            }
        }
        to.scales.part[v] = top / (8.0f * largest);  // The 8 makes the rotation orthogonal.
        Floats factor = float(largest) / (top + 1e-30f);
        Floats rounder = splat(12582912.0f + offset);  // 1.5 · 2²³ leaves the nearest whole number in the low bits.
        for (int k = 0; k < GROUP / 4; k++) {
            Words word = {};
            UNROLLED for (int i = 0; i < 4; i++) word |= ((Words)(rotated[4 * k + i] * factor + rounder) & 255)
                                                         << 8 * i;
            to.words[k][v] = word;
        }
    }
}

inline void quantise_weights(ByteBlock& to, const Lanes* from, int count) {
    quantise(to, from, count, 127, WEIGHT_OFFSET);
}

inline void quantise_activations(ActivationBlock& to, const Lanes* from, int count) {
    quantise(to, from, count, LARGEST_ACTIVATION, 0);
    for (int v = 0; v < VECTORS; v++) {
        Ints sum = {};
        for (int k = 0; k < GROUP / 4; k++) sum = dot_bytes(sum, Words{} + WEIGHT_OFFSET * 0x01010101u, to.words[k][v]);
        to.offsets[v] = -sum;
    }
}

// Which operand has its lanes in the lanes of the product. The other's lanes become the product's rows.
enum class InLanes { tokens, weights };

// The microkernel: adds one group to ROWS rows of a panel, which belong to the lanes from `first` on.
template <int ROWS, InLanes LAYOUT>
INLINE void multiply_bytes(Lanes* c, const ByteBlock& weights, const ActivationBlock& tokens, int first) {
    constexpr bool BY_TOKEN = LAYOUT == InLanes::tokens;
    const ByteBlock &across = BY_TOKEN ? tokens : weights, &down = BY_TOKEN ? weights : tokens;
    auto repeated = [&](const void* lanes, int i) { return Words{} + static_cast<const Word*>(lanes)[first + i]; };
    Ints sums[ROWS][VECTORS];
    UNROLLED for (int i = 0; i < ROWS; i++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            sums[i][v] = BY_TOKEN ? tokens.offsets[v] : (Ints)repeated(tokens.offsets, i);
        }
    }
    for (int k = 0; k < GROUP / 4; k++) {
        UNROLLED for (int i = 0; i < ROWS; i++) {
            Words word = repeated(down.words[k], i);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                Words lanes = across.words[k][v];
                sums[i][v] = BY_TOKEN ? dot_bytes(sums[i][v], word, lanes) : dot_bytes(sums[i][v], lanes, word);
            }
        }
    }
    UNROLLED for (int i = 0; i < ROWS; i++) {
        Floats scale = (Floats)repeated(&down.scales, i);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            c[i].part[v] += __builtin_convertvector(sums[i][v], Floats) * (scale * across.scales.part[v]);
        }
    }
}

inline void prefetch(const void* from, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}
