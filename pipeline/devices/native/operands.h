// The operands of a product: in float32, or rounded to 16 bits.
//
// In 16 bits, each run of LANES elements along the summed axis is packed in pairs: element k shares a 32-bit word with
// element k + LANES / 2. So a panel is half as large: a left operand's rows are half as long, and a right operand has
// half as many rows.
//
// In int16, each row of a left operand and each column of a right one is first scaled to the length INT16_LENGTH. No
// sum of their products can then overflow 32 bits, by the Cauchy-Schwarz inequality. Of a few hundred like numbers,
// each keeps 11 or 12 bits, where bf16 keeps 8.
#pragma once

#include "matrix.h"

constexpr int HALF = LANES / 2;
constexpr float INT16_LENGTH = 32000;

enum class Numbers : int32_t { float32, bf16, int16 };

struct Operand {
    const Lanes* data = nullptr;
    int rows = 0;
    int columns = 0;
    ptrdiff_t stride = 0;
    Numbers numbers = Numbers::float32;
    const float *row_scales = nullptr, *column_scales = nullptr;  // In int16, it has one of the two.

    int panels() const { return panels_for(columns); }
    bool is_paired() const { return numbers != Numbers::float32; }

    // `first` is a multiple of LANES. On the summed axis so is `count`, unless it reaches the end.
    Operand some_rows(int first, int count) const {
        const float* own = row_scales ? row_scales + first : nullptr;
        return {data + (first >> is_paired()), count, columns, stride, numbers, own, column_scales};
    }

    Operand some_columns(int first, int count) const {
        const float* own = column_scales ? column_scales + first : nullptr;
        return {data + first / LANES * stride, rows, count, stride, numbers, row_scales, own};
    }
};

inline Operand operand(const Matrix& m) { return {m.data, m.rows, m.columns, m.stride}; }

// Converts one matrix at a time to an operand. In float32 the operand may be a view of the matrix.
class OperandBuffer : public Operand {
  public:
    NOT_INLINE Operand left(const Matrix& a, Numbers wanted) {
        if (wanted == Numbers::float32) return hold(operand(a));
        Matrix pairs = for_pairs(a.rows, a.columns, wanted);
        const float* factors = scale_rows(a, row_scales);
        for (int p = 0; p < a.panels(); p++) {
            const Lanes* from = a.panel(p);
            Floats* to = pairs.panel(p)->part;
            for (int i = 0; i < a.rows; i++) {
                Floats factor = splat(factors ? factors[i] : 0);
                UNROLLED for (int v = 0; v < PAIRED; v++) {
                    *to++ = pair(from[i].part[v], from[i].part[v + PAIRED], factors, factor);
                }
            }
        }
        return *this;
    }

    NOT_INLINE Operand right(const Matrix& b, Numbers wanted) {
        if (wanted == Numbers::float32) return hold(operand(b));
        Matrix pairs = for_pairs(b.rows, b.columns, wanted);
        const float* factors = scale_columns(b, column_scales);
        for (int p = 0; p < b.panels(); p++) {
            Lanes *to = pairs.panel(p), factor = factors ? read_lanes(factors + p * LANES, LANES) : 0.0f;
            for (int first = 0; first < b.rows; first += LANES) {
                const Lanes* from = rows_from(b, p, first);
                for (int k = 0; k < HALF; k++, to++) {
                    UNROLLED for (int v = 0; v < VECTORS; v++) {
                        to->part[v] = pair(from[k].part[v], from[k + HALF].part[v], factors, factor.part[v]);
                    }
                }
            }
        }
        return *this;
    }

    NOT_INLINE Operand left_transposed(const Matrix& m, Numbers wanted) {
        if (wanted == Numbers::float32) return hold(operand(transposed(memory, m)));
        Matrix pairs = for_pairs(m.columns, m.rows, wanted);
        const float* factors = scale_columns(m, row_scales);
        for (int p = 0; p < m.panels(); p++) {
            for (int first = 0; first < m.rows; first += LANES) {
                const Lanes* from = rows_from(m, p, first);
                Floats* to = pairs.panel(first / LANES)[p * HALF].part;
                for (int square = 0; square < VECTORS * PAIRED; square++) {
                    int v = square / PAIRED, k = square % PAIRED * WIDTH;
                    Floats factor = factors ? *(const Floats*)(factors + p * LANES + v * WIDTH) : Floats{};
                    transpose_pairs(to + v * WIDTH * PAIRED + k / WIDTH, PAIRED, from[k].part + v, HALF * VECTORS,
                                    factors, [=](int) { return factor; });
                }
            }
        }
        return *this;
    }

    NOT_INLINE Operand right_transposed(const Matrix& m, Numbers wanted) {
        if (wanted == Numbers::float32) return hold(operand(transposed(memory, m)));
        Matrix pairs = for_pairs(m.columns, m.rows, wanted);
        const float* factors = scale_rows(m, column_scales);
        for (int p = 0; p < m.panels(); p++) {
            for (int first = 0; first < m.rows; first += LANES) {
                const Lanes* from = rows_from(m, p, first);
                Lanes* to = pairs.panel(first / LANES) + p * HALF;
                for (int square = 0; square < VECTORS * PAIRED; square++) {
                    int v = square / PAIRED, k = square % PAIRED * WIDTH;
                    transpose_pairs(to[k].part + v, VECTORS, from[v * WIDTH].part + k / WIDTH, PAIRED, factors,
                                    [=](int i) { return splat(factors ? factors[first + v * WIDTH + i] : 0); });
                }
            }
        }
        return *this;
    }

  private:
    static constexpr int PAIRED = VECTORS / 2;

    Operand hold(const Operand& made) { return static_cast<Operand&>(*this) = made; }

    Matrix for_pairs(int new_rows, int new_columns, Numbers wanted) {
        Matrix pairs = memory.shaped(panels_for(new_rows) * HALF, new_columns);
        hold({pairs.data, new_rows, new_columns, pairs.stride, wanted});
        return pairs;
    }

    INLINE static Floats pair(Floats low, Floats high, bool is_int16, Floats factor) {
        return is_int16 ? paired_integers(low, high, factor) : paired(low, high);
    }

    // In int16, these two set the operand's scales, and return the factors that round to it. In bf16 they return null.
    NOT_INLINE const float* scale_rows(const Matrix m, const float*& own_scales) {
        if (numbers != Numbers::int16) return nullptr;
        Matrix squares = scales.shaped(1, m.rows);
        squares.clear();
        for (int i = 0; i < m.rows; i++) {
            Lanes sum = 0.0f;
            for (int p = 0; p < m.panels(); p++) sum += m.panel(p)[i] * m.panel(p)[i];
            reinterpret_cast<float*>(squares.data)[i] = sum_of(sum);
        }
        return from_squares(own_scales);
    }

    NOT_INLINE const float* scale_columns(const Matrix m, const float*& own_scales) {
        if (numbers != Numbers::int16) return nullptr;
        Matrix squares = scales.shaped(1, m.columns);
        for (int p = 0; p < m.panels(); p++) {
            Lanes even = 0.0f, odd = m.rows % 2 ? m.panel(p)[m.rows - 1] * m.panel(p)[m.rows - 1] : 0.0f;
            for (const Lanes *row = m.panel(p), *end = row + m.rows - 1; row < end; row += 2) {
                even += row[0] * row[0];
                odd += row[1] * row[1];
            }
            squares.data[p] = even + odd;
        }
        return from_squares(own_scales);
    }

    const float* from_squares(const float*& own_scales) {
        inverses.shaped(1, scales.columns);
        for (int p = 0; p < scales.panels(); p++) {
            scales.data[p] = sqrt_of(scales.data[p] + 1e-30f) * (1 / INT16_LENGTH);  // Smaller squares may underflow.
            inverses.data[p] = 1.0f / scales.data[p];
        }
        own_scales = reinterpret_cast<const float*>(scales.data);
        return reinterpret_cast<const float*>(inverses.data);
    }

    // LANES rows of a panel, with zeros for those that the matrix lacks.
    const Lanes* rows_from(const Matrix& m, int p, int first) {
        if (first + LANES <= m.rows) return m.panel(p) + first;
        edge.shaped(LANES, LANES).clear();
        std::copy(m.panel(p) + first, m.panel(p) + m.rows, edge.data);
        return edge.data;
    }

    // Packs a square block into pairs with the block `partner` vectors further on, and writes it transposed.
    template <class Factor>
    INLINE static void transpose_pairs(Floats* to, int to_stride, const Floats* from, int partner, bool is_int16,
                                       const Factor& factor_of_row) {
        Floats square[WIDTH];
        UNROLLED for (int i = 0; i < WIDTH; i++) {
            square[i] = pair(from[i * VECTORS], from[i * VECTORS + partner], is_int16, factor_of_row(i));
        }
        transpose_square(square);
        UNROLLED for (int i = 0; i < WIDTH; i++) to[i * to_stride] = square[i];
    }

    Buffer memory, edge, scales, inverses;
};
