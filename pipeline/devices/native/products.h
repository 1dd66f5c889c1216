// Matrix products, blocked for the registers and the caches (Goto and van de Geijn, 2008).
//
// A stretch of one panel of B stays in the first-level cache, while a block of A's rows streams from the second.
// The inner loop is bound by its multiplications: unrolling it, other block sizes and prefetching are within the noise.
#pragma once

#include "amx.h"

constexpr int DEPTH = 16384 / sizeof(Lanes);  // Rows of B in memory at a time: half of a first-level cache.
constexpr int HEIGHT = 96 * LANES / 16;       // Rows of A at a time.

// The microkernel: computes ROWS rows of one panel of C in registers.
template <int ROWS, Numbers NUMBERS>
INLINE void multiply_block(Lanes* c, const Operand& left, int first, const Operand& right, Into into) {
    constexpr int STEPS = NUMBERS == Numbers::float32 ? LANES : HALF;
    const Word* a = reinterpret_cast<const Word*>(left.data) + first * STEPS;
    const Lanes* b = right.data;
    ptrdiff_t a_stride = left.stride * LANES;
    int depth = NUMBERS == Numbers::float32 ? right.rows : panels_for(right.rows) * HALF;
    Floats sums[ROWS][VECTORS] = {};
    for (const Lanes* end = b + depth; b < end; a += a_stride) {
        UNROLLED for (int i = 0; i < ROWS; i++) __builtin_prefetch(a + a_stride + i * STEPS);
        const Word* factors = a;
        const Lanes* stop = std::min(b + STEPS, end);
        do {
            Lanes row = *b;
            UNROLLED for (int i = 0; i < ROWS; i++) {
                Floats factor = (Floats)(factors[i * STEPS] + Words{});
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    Floats& sum = sums[i][v];
                    if constexpr (NUMBERS == Numbers::float32) sum += factor * row.part[v];
                    if constexpr (NUMBERS == Numbers::bf16) sum = dot_pairs(sum, factor, row.part[v]);
                    if constexpr (NUMBERS == Numbers::int16) sum = dot_integer_pairs(sum, factor, row.part[v]);
                }
            }
            factors++;
        } while (++b < stop);
    }
    UNROLLED for (int i = 0; i < ROWS; i++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats sum = sums[i][v], &to = c[first + i].part[v];
            if constexpr (NUMBERS == Numbers::int16) {
                sum = __builtin_convertvector((Ints)sum, Floats) * left.row_scales[first + i];
                sum *= reinterpret_cast<const Floats*>(right.column_scales)[v];
            }
            to = into == Into::add ? to + sum : sum;
        }
    }
}

template <Numbers NUMBERS>
NOT_INLINE void multiply_panel(Lanes* c, const Operand a, const Operand b, Into into) {
    // A block of few rows is bound by latency, so two medium blocks are faster than a full and a small one.
    constexpr int MIDDLE = BLOCK_ROWS * 2 / 3;
    int row = 0;
    for (; a.rows - row >= BLOCK_ROWS && a.rows - row != 2 * MIDDLE; row += BLOCK_ROWS) {
        UNROLLED for (int i = 0; i < BLOCK_ROWS; i++) __builtin_prefetch(c + row + i, 1);
        multiply_block<BLOCK_ROWS, NUMBERS>(c, a, row, b, into);
    }
    for (; a.rows - row >= MIDDLE; row += MIDDLE) {
        multiply_block<MIDDLE, NUMBERS>(c, a, row, b, into);
    }
    for (; row < a.rows; row++) multiply_block<1, NUMBERS>(c, a, row, b, into);
}

// C = A·B, or C += A·B. The results are float32 in any precision.
NOT_INLINE inline Matrix multiply(const Matrix& c, const Operand& a, const Operand& b, Into into = Into::replace) {
    if (a.numbers == Numbers::bf16 && HAS_AMX) {
        amx_multiply(c, a, b, into);
        return c;
    }
    auto multiply_one = a.numbers == Numbers::float32 ? multiply_panel<Numbers::float32>
                        : a.numbers == Numbers::bf16  ? multiply_panel<Numbers::bf16>
                                                      : multiply_panel<Numbers::int16>;
    for (int k = 0; k < b.rows; k += DEPTH << a.is_paired(), into = Into::add) {
        int depth = std::min(DEPTH << a.is_paired(), b.rows - k);
        for (int row = 0; row < a.rows; row += HEIGHT) {
            Operand block = a.some_rows(row, std::min(HEIGHT, a.rows - row)).some_columns(k, depth);
            for (int p = 0; p < b.panels(); p++) {
                multiply_one(c.panel(p) + row, block, b.some_rows(k, depth).some_columns(p * LANES, LANES), into);
            }
        }
    }
    return c;
}

// For a product that is known to be symmetric: half is computed, and the rest mirrored.
inline Matrix multiply_symmetric(const Matrix& c, const Operand& a, const Operand& b) {
    for (int first = 0; first < c.rows; first += LANES) {
        int count = std::min(LANES, c.rows - first);
        int below = c.rows - first;
        Matrix strip = c.some_columns(first, count).some_rows(first, below);
        multiply(strip, a.some_rows(first, below), b.some_columns(first, count));
        if (below > LANES) {
            Matrix mirror = c.some_rows(first, LANES).some_columns(first + LANES, below - LANES);
            transpose(mirror, strip.some_rows(LANES, below - LANES));
        }
    }
    return c;
}
