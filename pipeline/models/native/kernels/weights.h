// A weight matrix in PyTorch's own memory, and its gradient.
#pragma once

#include <vector>

#include "bytes.h"
#include "products.h"
#include "threads.h"

// How a tensor's numbers are stored. INT8 and NF4 have a scale for each GROUP of them.
enum Format : int32_t { FLOAT32, BFLOAT16, FLOAT16, INT8, NF4 };
constexpr int BITS[] = {32, 16, 16, 8, 4};

// The structs that Python fills are mirrored in `weights.py`.
struct Tensor {
    const char* values;
    const float* scales;
    const float* codebook;    // The 16 numbers of NF4.
    const float* row_scales;  // Unless null, a weight counts as the nearest of 0 and ± its row's scale.
    float* gradient;          // Null if it is frozen, or if its gradient is sparse.
    int32_t rows;
    Format format;
};

// Tensors with the same columns, stacked into one matrix.
struct Stack {
    const Tensor* parts;
    const int32_t* token_ids;  // For the trained rows of a frozen table: which rows they replace, in rising order.
    ByteBlock* bytes[2];       // The matrix and its transpose in 8 bits, or null to multiply in floats.
    int32_t rows, columns;
    Numbers numbers;       // In which it multiplies, unless in 8 bits.
    int32_t stays_packed;  // Whether it is small enough to keep as an operand. Else each product packs it in blocks.
    int32_t is_sparse;     // Whether its gradient is a list of rows.
};

template <class Number>
INLINE Ints widened(const char* from, int count) {
    typedef Number Several __attribute__((vector_size(sizeof(Number) * WIDTH)));
    Several numbers;
    if (count >= WIDTH) {
        std::memcpy(&numbers, from, sizeof(Several));
    } else {
        Several few = {};
        std::memcpy(&few, from, count * sizeof(Number));
        numbers = few;
    }
    return __builtin_convertvector(numbers, Ints);
}

// WIDTH numbers of a tensor from index `at` on, or `count` of them and zeros.
template <Format FORMAT>
INLINE Floats load(const Tensor& tensor, int64_t at, int count) {
    if constexpr (FORMAT == FLOAT32) return (Floats)widened<int32_t>(tensor.values + 4 * at, count);
    if constexpr (FORMAT == BFLOAT16) return (Floats)((Words)widened<uint16_t>(tensor.values + 2 * at, count) << 16);
    if constexpr (FORMAT == FLOAT16) {
        Ints bits = widened<uint16_t>(tensor.values + 2 * at, count), size = bits & 0x7fff;
        Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-24f;
        return (Floats)((size < 0x400 ? (Words)subnormal : (Words)(size << 13) + (112 << 23)) | (Words)(bits ^ size)
                                                                                                    << 16);
    }
    if constexpr (FORMAT == INT8) {
        return __builtin_convertvector(widened<int8_t>(tensor.values + at, count), Floats) * tensor.scales[at / GROUP];
    }
    Floats numbers;
    const uint8_t* codes = reinterpret_cast<const uint8_t*>(tensor.values) + at / 2;
    UNROLLED for (int i = 0; i < WIDTH; i++) numbers[i] =
        tensor.codebook[i % 2 ? codes[i / 2] & 15 : codes[i / 2] >> 4];
    return numbers * tensor.scales[at / GROUP];
}

// Calls `body` with the format as a constant.
template <class Body>
INLINE void with_format(Format format, const Body& body) {
    switch (format) {
        case FLOAT32: return body(std::integral_constant<Format, FLOAT32>());
        case BFLOAT16: return body(std::integral_constant<Format, BFLOAT16>());
        case FLOAT16: return body(std::integral_constant<Format, FLOAT16>());
        case INT8: return body(std::integral_constant<Format, INT8>());
        case NF4: return body(std::integral_constant<Format, NF4>());
    }
}

class Weight {
  public:
    const Stack& stack;
    OperandBuffer packed[2];  // If it `stays_packed`: the matrix and its transpose.

    Weight(const Stack& given, int workers) : stack(given), gradients(workers) {}

    // The tensor that has this row, and the index of the row's first number in it.
    std::pair<const Tensor&, int64_t> locate(int row) const {
        const Tensor* part = stack.parts;
        for (; row >= part->rows; part++) row -= part->rows;
        return {*part, int64_t(row) * stack.columns};
    }

    // The numbers of a norm's weight or of a bias.
    const float* vector() const { return reinterpret_cast<const float*>(stack.parts->values); }

    // Reads a row, from `column` on, into a row of `to`. `column` is a multiple of WIDTH.
    INLINE void read_row(const Matrix& to, int to_row, int row, int column = 0) const {
        auto [tensor, start] = locate(row);
        if (tensor.format != FLOAT32) return read_converted(to.some_rows(to_row, 1), tensor, start + column);
        to.read_row(to_row, reinterpret_cast<const float*>(tensor.values) + start + column);
        if (tensor.row_scales) round_to_ternary(to.some_rows(to_row, 1), tensor.row_scales[start / stack.columns]);
    }

    void prefetch_row(int row, int column, int columns) const {
        auto [tensor, start] = locate(row);
        int bits = BITS[tensor.format];
        prefetch(tensor.values + (start + column) * bits / 8, columns * bits / 8);
    }

    // For the trained rows of a frozen table: the index of the one that replaces this token's row, or −1.
    int replacing(int token_id) const {
        const int32_t *end = stack.token_ids + stack.rows, *found = std::lower_bound(stack.token_ids, end, token_id);
        return found < end && *found == token_id ? found - stack.token_ids : -1;
    }

    void pack(bool with_transpose) {
        static thread_local Buffer scratch;
        Matrix all = (stack.numbers == Numbers::float32 ? copy : scratch).shaped(stack.rows, stack.columns);
        for (int row = 0; row < stack.rows; row++) read_row(all, row, row);
        packed[0].left(all, stack.numbers);
        if (with_transpose) packed[1].left_transposed(all, stack.numbers);
    }

    // Allocates a worker's gradient at its first use. Worker 0 has PyTorch's own.
    NOT_INLINE void prepare_gradient(int worker) {
        Gradient& own = gradients[worker];
        if (own.has_row) return;
        if (worker) own.values.reset(new float[size_t(stack.rows) * stack.columns]);
        own.has_row.reset(new bool[stack.rows]());
    }

    // Adds a block to the gradient, from `column` on. Its rows are those that `ids` lists, or else those from `first`
    // on. `finish_row` follows once all parts of a row are added.
    NOT_INLINE void add_to_gradient(int worker, const Matrix block, const int* ids, int first, int column) const {
        auto row = [&](int i) { return ids ? ids[first + i] : first + i; };
        for (int i = 0; i < block.rows; i++) {
            if (float* ahead = i + 8 < block.rows ? gradient_row(worker, row(i + 8)) : nullptr) {
                for (int at = 0; at < block.columns; at += 16) __builtin_prefetch(ahead + column + at, 1);
            }
            float* to = gradient_row(worker, row(i));
            if (!to) continue;
            bool has_row = gradients[worker].has_row[row(i)];
            for (int p = 0, left = block.columns; left > 0; p++, left -= LANES) {
                float* own = to + column + p * LANES;
                write_lanes(own, has_row ? block.panel(p)[i] + read_lanes(own, left) : block.panel(p)[i], left);
            }
        }
    }

    void finish_row(int worker, int row) const { gradients[worker].has_row[row] = true; }

    void add_row_to_gradient(int worker, int row, const Matrix& from, int from_row) {
        if (stack.is_sparse) return add_sparse_row(gradients[worker], row, from.some_rows(from_row, 1));
        prepare_gradient(worker);
        add_to_gradient(worker, from.some_rows(from_row, 1), nullptr, row, 0);
        finish_row(worker, row);
    }

    // Sums the workers' gradients of these rows into PyTorch's. The next pass starts a new gradient.
    void collect(int first, int end) const {
        int columns = stack.columns;
        for (int row = first; row < end; row++) {
            float* total = gradient_row(0, row);
            if (!total) continue;
            auto take = [&](size_t worker) {
                return gradients[worker].has_row && std::exchange(gradients[worker].has_row[row], false);
            };
            if (!take(0)) std::fill_n(total, columns, 0.0f);
            for (size_t worker = 1; worker < gradients.size(); worker++) {
                const float* own = take(worker) ? gradient_row(worker, row) : nullptr;
                for (int at = 0; own && at < columns; at += LANES) {
                    int count = columns - at;
                    write_lanes(total + at, read_lanes(total + at, count) + read_lanes(own + at, count), count);
                }
            }
        }
    }

    // The same for a sparse gradient. Lists its rows in rising order, with their values, and returns their number.
    int collect_sparse(int64_t* rows, float* values) {
        int count = 0, panels = panels_for(stack.columns);
        for (int row = 0; row < stack.rows; row++) {
            Matrix total;
            for (Gradient& own : gradients) {
                int number = own.numbers.empty() ? 0 : std::exchange(own.numbers[row], 0);
                if (!number) continue;
                Lanes* part = &own.rows[size_t(number - 1) * panels];
                for (int p = 0; total.data && p < panels; p++) total.data[p] += part[p];
                if (!total.data) total = {part, 1, stack.columns, 1};
            }
            if (!total.data) continue;
            total.write_row(0, values + int64_t(count) * stack.columns);
            rows[count++] = row;
        }
        for (Gradient& own : gradients) own.rows.clear();
        return count;
    }

    // An upper bound of that number.
    int64_t sparse_rows() const {
        size_t lanes = 0;
        for (const Gradient& own : gradients) lanes += own.rows.size();
        return lanes / panels_for(stack.columns);
    }

  private:
    // A step touches few rows of an embedding. Knowing which saves clearing and adding the others.
    struct Gradient {
        std::unique_ptr<float[]> values;
        std::unique_ptr<bool[]> has_row;
        // A sparse one has its rows one after another. `numbers` counts them from 1, and is 0 for all others.
        std::vector<Lanes> rows;
        std::vector<int32_t> numbers;
    };

    NOT_INLINE void add_sparse_row(Gradient& own, int row, const Matrix from) const {
        own.numbers.resize(stack.rows);
        if (!own.numbers[row]) {
            own.rows.resize(own.rows.size() + from.panels(), 0.0f);
            own.numbers[row] = own.rows.size() / from.panels();
        }
        for (int p = 0; p < from.panels(); p++)
            own.rows[size_t(own.numbers[row] - 1) * from.panels() + p] += *from.panel(p);
    }

    NOT_INLINE static void round_to_ternary(const Matrix row, float scale) {
        for (int p = 0; p < row.panels(); p++) {
            Lanes& own = *row.panel(p);
            own = where_at_most(own, scale / 2, where_at_most(-scale / 2, own, 0.0f, -scale), scale);
        }
    }

    NOT_INLINE static void read_converted(const Matrix row, const Tensor tensor, int64_t start) {
        row.panel(row.panels() - 1)[0] = 0.0f;
        with_format(tensor.format, [&](auto format) {
            for (unsigned at = 0; at < unsigned(row.columns); at += WIDTH) {
                row.panel(at / LANES)->part[at / WIDTH % VECTORS] = load<format>(tensor, start + at, row.columns - at);
            }
        });
    }

    INLINE float* gradient_row(int worker, int row) const {
        auto [tensor, start] = locate(row);
        if (!tensor.gradient) return nullptr;
        return worker ? gradients[worker].values.get() + int64_t(row) * stack.columns : tensor.gradient + start;
    }

    Buffer copy;
    std::vector<Gradient> gradients;
};
