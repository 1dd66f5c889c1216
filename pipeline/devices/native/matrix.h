// The one layout of all matrices in a native step.
//
// A matrix is cut into panels of LANES columns, and a panel's rows lie one after another. That is the form in which a
// product reads both operands and writes its result, so nothing is repacked between products. Activations have a
// feature in each row and a token in each column: norms and softmaxes then run down a panel, at any width.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "vectors.h"

constexpr int panels_for(int columns) { return (columns + LANES - 1) / LANES; }

// A view. The lanes past its last column are 0.
struct Matrix {
    Lanes* data = nullptr;
    int rows = 0;
    int columns = 0;
    ptrdiff_t stride = 0;

    int panels() const { return panels_for(columns); }
    Lanes* panel(int index) const { return data + index * stride; }
    float& at(int row, int column) const { return panel(column / LANES)[row][column % LANES]; }
    Matrix some_rows(int first, int count) const { return {data + first, count, columns, stride}; }
    // `first` is a multiple of LANES.
    Matrix some_columns(int first, int count) const { return {panel(first / LANES), rows, count, stride}; }

    void read_row(int row, const float* from) const {
        for (int p = 0; p < panels(); p++) panel(p)[row] = read_lanes(from + p * LANES, columns - p * LANES);
    }

    void write_row(int row, float* to) const {
        for (int p = 0; p < panels(); p++) write_lanes(to + p * LANES, panel(p)[row], columns - p * LANES);
    }

    void copy_row(int row, const Matrix& from, int from_row) const {
        for (int p = 0; p < panels(); p++) panel(p)[row] = from.panel(p)[from_row];
    }

    void copy_column(int column, const Matrix& from, int from_column) const {
        for (int row = 0; row < rows; row++) at(row, column) = from.at(row, from_column);
    }

    void clear() const {
        for (int p = 0; p < panels(); p++) std::memset(static_cast<void*>(panel(p)), 0, rows * sizeof(Lanes));
    }
};

// Memory for one matrix at a time. It only grows, so that a step like the last one allocates nothing.
class Buffer : public Matrix {
  public:
    NOT_INLINE Matrix shaped(int new_rows, int new_columns) {
        rows = new_rows;
        columns = new_columns;
        stride = rows | 1;  // Panels a power of two apart would share their cache sets.
        size_t needed = stride * panels();
        if (needed > capacity) {
            memory.reset();
            capacity = 0;
            memory.reset(new Line[(needed * sizeof(Lanes) + sizeof(Line) - 1) / sizeof(Line)]);
            capacity = needed;
        }
        data = reinterpret_cast<Lanes*>(memory.get());
        return *this;
    }

  private:
    struct alignas(64) Line {
        char bytes[64];
    };
    std::unique_ptr<Line[]> memory;
    size_t capacity = 0;
};

// Swaps the blocks of SIZE lanes that lie off the diagonal of two vectors.
template <int SIZE, size_t... LANE>
INLINE void swap_blocks(Floats& a, Floats& b, std::index_sequence<LANE...>) {
#ifdef __clang__
    Floats low = __builtin_shufflevector(a, b, (LANE & SIZE ? LANE + WIDTH - SIZE : LANE)...);
    b = __builtin_shufflevector(a, b, (LANE & SIZE ? LANE + WIDTH : LANE + SIZE)...);
#else
    Floats low = __builtin_shuffle(a, b, Words{(LANE & SIZE ? LANE + WIDTH - SIZE : LANE)...});
    b = __builtin_shuffle(a, b, Words{(LANE & SIZE ? LANE + WIDTH : LANE + SIZE)...});
#endif
    a = low;
}

template <int SIZE = WIDTH / 2>
INLINE void transpose_square(Floats* square) {
    UNROLLED for (int i = 0; i < WIDTH; i++) {
        if (!(i & SIZE)) swap_blocks<SIZE>(square[i], square[i + SIZE], std::make_index_sequence<WIDTH>());
    }
    if constexpr (SIZE > 1) transpose_square<SIZE / 2>(square);
}

NOT_INLINE inline Matrix transpose(const Matrix& to, const Matrix& from) {
    for (int column = 0; column < from.columns; column += WIDTH) {
        const Lanes* source = from.panel(column / LANES);
        int source_part = column % LANES / WIDTH;
        int columns = std::min(WIDTH, from.columns - column);
        for (int row = 0; row < to.panels() * LANES; row += WIDTH) {
            Lanes* target = to.panel(row / LANES) + column;
            int target_part = row % LANES / WIDTH;
            if (row + WIDTH <= from.rows && columns == WIDTH) {
                Floats square[WIDTH];
                UNROLLED for (int i = 0; i < WIDTH; i++) square[i] = source[row + i].part[source_part];
                transpose_square(square);
                UNROLLED for (int i = 0; i < WIDTH; i++) target[i].part[target_part] = square[i];
                continue;
            }
            for (int i = 0; i < columns; i++) {
                Floats edge = {};
                for (int j = 0; j < std::min(WIDTH, from.rows - row); j++) edge[j] = from.at(row + j, column + i);
                target[i].part[target_part] = edge;
            }
        }
    }
    return to;
}

inline Matrix transposed(Buffer& scratch, const Matrix& from) {
    return transpose(scratch.shaped(from.columns, from.rows), from);
}
