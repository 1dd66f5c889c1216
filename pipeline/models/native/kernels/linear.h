// The products of a weight matrix with activations, and its gradient. A team shares each of them.
#pragma once

#include "weights.h"

// A weight matrix, or only the rows that a sampled softmax has drawn.
struct Rows {
    Weight& weight;
    const int* ids = nullptr;
    int count = weight.stack.rows;

    int id(int row) const { return ids ? ids[row] : row; }

    NOT_INLINE Matrix read(Buffer& scratch, int first, int rows, int column, int columns) const {
        Matrix block = scratch.shaped(rows, columns);
        for (int i = 0; i < rows; i++) {
            if (first + i + 6 < count) weight.prefetch_row(id(first + i + 6), column, columns);
            weight.read_row(block, i, id(first + i), column);
        }
        return block;
    }
};

enum Direction { FORWARD, TRANSPOSED };

struct ProductScratch {
    Buffer block;
    OperandBuffer left, right;
    std::vector<ActivationBlock> bytes;

    static ProductScratch& of_this_thread() {
        static thread_local ProductScratch own;
        return own;
    }

    ActivationBlock* byte_blocks(size_t count) {
        if (bytes.size() < count) bytes.resize(count);
        return bytes.data();
    }
};

NOT_INLINE inline void product_in_bytes(const Team& team, const Matrix& y, const ByteBlock* weights, const Matrix& x,
                                        Into into) {
    int groups = groups_for(x.rows);
    ActivationBlock* tokens = ProductScratch::of_this_thread().byte_blocks(size_t(groups) * x.panels());
    team.each(groups * x.panels(), [&](int i) {
        int k = i % groups * GROUP;
        quantise_activations(tokens[i], x.panel(i / groups) + k, x.rows - k);
    });
    team.each(panels_for(y.rows), [&](int block) {
        const ByteBlock* own = weights + int64_t(block) * groups;
        int rows = std::min(LANES, y.rows - block * LANES);
        // While it multiplies these weights, it fetches the next ones from memory.
        const char* ahead = reinterpret_cast<const char*>(own + groups);
        size_t share = (sizeof(ByteBlock) / x.panels() + 63) / 64 * 64;
        for (int p = 0; p < x.panels(); p++) {
            Lanes* target = y.panel(p) + block * LANES;
            Lanes sums[LANES];
            for (int i = 0; i < LANES; i++) sums[i] = into == Into::add && i < rows ? target[i] : 0.0f;
            for (int g = 0; g < groups; g++, ahead += share) {
                prefetch(ahead, share);
                for (int i = 0; i < LANES; i += BYTE_ROWS) {
                    multiply_bytes<BYTE_ROWS, InLanes::tokens>(sums + i, own[g], tokens[p * groups + g], i);
                }
            }
            std::copy_n(sums, rows, target);
        }
    });
}

// Each thread packs its share of the weights, a block at a time, just before it multiplies with them.
NOT_INLINE inline void product_in_blocks(const Team& team, const Matrix& y, const Rows& w, const Matrix& x,
                                         Direction direction, Into into) {
    Numbers numbers = w.weight.stack.numbers;
    int height = direction == FORWARD ? 96 : 384;  // Either way a block has long pieces of few stored rows.
    int depth = direction == FORWARD ? 768 : 256;
    team.split(y.rows, 16, [&](int first, int count) {
        ProductScratch& own = ProductScratch::of_this_thread();
        for (int k = 0; k < x.rows; k += depth) {
            int summed = std::min(depth, x.rows - k);
            own.right.right(x.some_rows(k, summed), numbers);
            for (int row = first; row < first + count; row += height) {
                int rows = std::min(height, first + count - row);
                if (direction == FORWARD) own.left.left(w.read(own.block, row, rows, k, summed), numbers);
                if (direction == TRANSPOSED) own.left.left_transposed(w.read(own.block, k, summed, row, rows), numbers);
                multiply(y.some_rows(row, rows), own.left, own.right, k ? Into::add : into);
            }
        }
    });
}

// y = W·x, or y = Wᵀ·x.
NOT_INLINE inline Matrix product(const Team& team, const Matrix& y, const Rows& w, const Matrix& x, Direction direction,
                                 Into into = Into::replace) {
    const Stack& stack = w.weight.stack;
    if (stack.bytes[direction] && !w.ids) {
        product_in_bytes(team, y, stack.bytes[direction], x, into);
    } else if (stack.stays_packed && !w.ids) {
        team.split(x.columns, LANES, [&](int first, int count) {
            Operand tokens = ProductScratch::of_this_thread().right.right(x.some_columns(first, count), stack.numbers);
            multiply(y.some_columns(first, count), w.weight.packed[direction], tokens, into);
        });
    } else {
        product_in_blocks(team, y, w, x, direction, into);
    }
    return y;
}

// Adds dy·xᵀ to the gradient. The threads split its longer side, so that there is only one copy of it.
NOT_INLINE inline void add_gradient(const Team& team, const Rows& w, const Matrix& dy, const Matrix& x) {
    Numbers numbers = w.weight.stack.numbers;
    auto add_part = [&](int first, int count, int column, int columns) {
        ProductScratch& own = ProductScratch::of_this_thread();
        own.right.right_transposed(x.some_rows(column, columns), numbers);
        for (int row = first; row < first + count; row += 96) {
            int rows = std::min(96, first + count - row);
            Matrix sums = own.block.shaped(rows, columns);
            multiply(sums, own.left.left(dy.some_rows(row, rows), numbers), own.right);
            w.weight.add_to_gradient(team.worker, sums, w.ids, row, column);
        }
    };
    w.weight.prepare_gradient(team.worker);
    if (dy.rows >= x.rows) {
        team.split(dy.rows, 16, [&](int first, int count) { add_part(first, count, 0, x.rows); });
    } else {
        team.split(x.rows, LANES, [&](int column, int columns) { add_part(0, dy.rows, column, columns); });
    }
    for (int row = 0; row < dy.rows; row++) w.weight.finish_row(team.worker, w.id(row));
}
