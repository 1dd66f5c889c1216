// The operands of a product, in float32 or rounded to bf16.
//
// In bf16, each run of LANES elements along the summed axis is packed in pairs: element k shares a 32-bit word with
// element k + LANES / 2. So a panel is half as large: a left operand's rows are half as long, and a right operand has
// half as many rows.
#pragma once

#include "matrix.h"

constexpr int HALF = LANES / 2;

struct Operand {
    const Lanes* data = nullptr;
    int rows = 0;
    int columns = 0;
    ptrdiff_t stride = 0;
    bool bf16 = false;

    int panels() const { return panels_for(columns); }
    // `first` is a multiple of LANES. On the summed axis so is `count`, unless it reaches the end.
    Operand some_rows(int first, int count) const { return {data + (first >> bf16), count, columns, stride, bf16}; }
    Operand some_columns(int first, int count) const {
        return {data + first / LANES * stride, rows, count, stride, bf16};
    }
};

inline Operand operand(const Matrix& m) { return {m.data, m.rows, m.columns, m.stride, false}; }

// Converts one matrix at a time to an operand. In float32 the operand may be a view of the matrix.
class OperandBuffer : public Operand {
  public:
    NOT_INLINE Operand left(const Matrix& a, bool to_bf16) {
        if (!to_bf16) return hold(operand(a));
        Matrix pairs = for_pairs(a.rows, a.columns);
        for (int p = 0; p < a.panels(); p++) {
            const Lanes* from = a.panel(p);
            Floats* to = pairs.panel(p)->part;
            for (int i = 0; i < a.rows; i++) {
                UNROLLED for (int v = 0; v < PAIRED; v++) *to++ = paired(from[i].part[v], from[i].part[v + PAIRED]);
            }
        }
        return *this;
    }

    NOT_INLINE Operand right(const Matrix& b, bool to_bf16) {
        if (!to_bf16) return hold(operand(b));
        Matrix pairs = for_pairs(b.rows, b.columns);
        for (int p = 0; p < b.panels(); p++) {
            Lanes* to = pairs.panel(p);
            for (int first = 0; first < b.rows; first += LANES) {
                const Lanes* from = rows_from(b, p, first);
                for (int k = 0; k < HALF; k++, to++) {
                    UNROLLED for (int v = 0; v < VECTORS; v++) {
                        to->part[v] = paired(from[k].part[v], from[k + HALF].part[v]);
                    }
                }
            }
        }
        return *this;
    }

    NOT_INLINE Operand left_transposed(const Matrix& m, bool to_bf16) {
        if (!to_bf16) return hold(operand(transposed(memory, m)));
        Matrix pairs = for_pairs(m.columns, m.rows);
        for (int p = 0; p < m.panels(); p++) {
            for (int first = 0; first < m.rows; first += LANES) {
                const Lanes* from = rows_from(m, p, first);
                Floats* to = pairs.panel(first / LANES)[p * HALF].part;
                for (int square = 0; square < VECTORS * PAIRED; square++) {
                    int v = square / PAIRED, k = square % PAIRED * WIDTH;
                    transpose_pairs(to + v * WIDTH * PAIRED + k / WIDTH, PAIRED, from[k].part + v, HALF * VECTORS);
                }
            }
        }
        return *this;
    }

    NOT_INLINE Operand right_transposed(const Matrix& m, bool to_bf16) {
        if (!to_bf16) return hold(operand(transposed(memory, m)));
        Matrix pairs = for_pairs(m.columns, m.rows);
        for (int p = 0; p < m.panels(); p++) {
            for (int first = 0; first < m.rows; first += LANES) {
                const Lanes* from = rows_from(m, p, first);
                Lanes* to = pairs.panel(first / LANES) + p * HALF;
                for (int square = 0; square < VECTORS * PAIRED; square++) {
                    int v = square / PAIRED, k = square % PAIRED * WIDTH;
                    transpose_pairs(to[k].part + v, VECTORS, from[v * WIDTH].part + k / WIDTH, PAIRED);
                }
            }
        }
        return *this;
    }

  private:
    static constexpr int PAIRED = VECTORS / 2;

    Operand hold(const Operand& made) { return static_cast<Operand&>(*this) = made; }

    Matrix for_pairs(int new_rows, int new_columns) {
        Matrix pairs = memory.shaped(panels_for(new_rows) * HALF, new_columns);
        hold({pairs.data, new_rows, new_columns, pairs.stride, true});
        return pairs;
    }

    // LANES rows of a panel, with zeros for those that the matrix lacks.
    const Lanes* rows_from(const Matrix& m, int p, int first) {
        if (first + LANES <= m.rows) return m.panel(p) + first;
        edge.shaped(LANES, LANES).clear();
        std::copy(m.panel(p) + first, m.panel(p) + m.rows, edge.data);
        return edge.data;
    }

    // Packs a square block into bf16 pairs with the block `partner` vectors further on, and writes it transposed.
    NOT_INLINE static void transpose_pairs(Floats* to, int to_stride, const Floats* from, int partner) {
        Floats square[WIDTH];
        UNROLLED for (int i = 0; i < WIDTH; i++) square[i] = paired(from[i * VECTORS], from[i * VECTORS + partner]);
        transpose_square(square);
        UNROLLED for (int i = 0; i < WIDTH; i++) to[i * to_stride] = square[i];
    }

    Buffer memory, edge;
};
