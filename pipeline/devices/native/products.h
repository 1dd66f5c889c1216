// Matrix products, blocked for the registers and the caches (Goto and van de Geijn, 2008).
//
// A stretch of one panel of B stays in the first-level cache, while a block of A's rows streams from the second.
// The inner loop is bound by its multiplications: unrolling it, other block sizes and prefetching are within the noise.
#pragma once

#include "amx.h"

constexpr int DEPTH = 16384 / sizeof(Lanes);  // Rows of B in memory at a time: half of a first-level cache.
constexpr int HEIGHT = 96 * LANES / 16;       // Rows of A at a time.

// The microkernel: computes ROWS rows of one panel of C in registers.
template <int ROWS, bool BF16>
INLINE void multiply_block(Lanes* c, const Word* a, ptrdiff_t a_stride, const Lanes* b, int depth, Into into) {
    constexpr int STEPS = BF16 ? HALF : LANES;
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
                    sums[i][v] = BF16 ? dot_pairs(sums[i][v], factor, row.part[v]) : sums[i][v] + factor * row.part[v];
                }
            }
            factors++;
        } while (++b < stop);
    }
    UNROLLED for (int i = 0; i < ROWS; i++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            c[i].part[v] = into == Into::add ? c[i].part[v] + sums[i][v] : sums[i][v];
        }
    }
}

template <bool BF16>
NOT_INLINE void multiply_panel(Lanes* c, const Operand& a, const Lanes* b, int depth, Into into) {
    // A block of few rows is bound by latency, so two medium blocks are faster than a full and a small one.
    constexpr int MIDDLE = BLOCK_ROWS * 2 / 3;
    auto factors = [&](int row) { return reinterpret_cast<const Word*>(a.data) + row * (BF16 ? HALF : LANES); };
    ptrdiff_t stride = a.stride * LANES;
    int row = 0;
    for (; a.rows - row >= BLOCK_ROWS && a.rows - row != 2 * MIDDLE; row += BLOCK_ROWS) {
        UNROLLED for (int i = 0; i < BLOCK_ROWS; i++) __builtin_prefetch(c + row + i, 1);
        multiply_block<BLOCK_ROWS, BF16>(c + row, factors(row), stride, b, depth, into);
    }
    for (; a.rows - row >= MIDDLE; row += MIDDLE) {
        multiply_block<MIDDLE, BF16>(c + row, factors(row), stride, b, depth, into);
    }
    for (; row < a.rows; row++) multiply_block<1, BF16>(c + row, factors(row), stride, b, depth, into);
}

// C = A·B, or C += A·B. The sums are float32 in either precision.
NOT_INLINE inline Matrix multiply(const Matrix& c, const Operand& a, const Operand& b, Into into = Into::replace) {
    if (a.bf16 && HAS_AMX) {
        amx_multiply(c, a, b, into);
        return c;
    }
    for (int k = 0; k < b.rows; k += DEPTH << a.bf16, into = Into::add) {
        int depth = std::min(DEPTH << a.bf16, b.rows - k);
        for (int row = 0; row < a.rows; row += HEIGHT) {
            Operand block = a.some_rows(row, std::min(HEIGHT, a.rows - row)).some_columns(k, depth);
            for (int p = 0; p < b.panels(); p++) {
                const Lanes* panel = b.some_rows(k, depth).data + p * b.stride;
                if (a.bf16) {
                    multiply_panel<true>(c.panel(p) + row, block, panel, panels_for(depth) * HALF, into);
                } else {
                    multiply_panel<false>(c.panel(p) + row, block, panel, depth, into);
                }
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
