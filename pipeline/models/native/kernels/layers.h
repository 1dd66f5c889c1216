// The kernels of all operations but attention and the head. A gradient's name is its value's with a d in front.
#pragma once

#include "linear.h"
#include "tile.h"

// The table that has this token's row, and the row's index in it.
inline std::pair<Weight&, int> row_of(const Call& call, int token_id) {
    Weight* trained = call.instruction.trained_rows;
    int row = trained ? trained->replacing(token_id) : -1;
    return {row < 0 ? call.weight() : *trained, row < 0 ? token_id : row};
}

KERNEL(lookup) {
    Matrix y = call[0];
    Matrix by_token = ProductScratch::of_this_thread().block.shaped(call.tile.size, y.rows);
    for (int t = 0; t < by_token.rows; t++) {
        auto [table, row] = row_of(call, call.tile.tokens[t]);
        table.read_row(by_token, t, row);
    }
    transpose(y, by_token);
}

KERNEL(lookup_gradient) {
    Matrix by_token = transposed(ProductScratch::of_this_thread().block, call[0]);
    for (int t = 0; t < call.tile.size; t++) {
        if (call.tile.tokens[t] == call.instruction.integers[0]) continue;  // The padding token.
        auto [table, row] = row_of(call, call.tile.tokens[t]);
        table.add_row_to_gradient(call.team.worker, row, by_token, t);
    }
}

KERNEL(linear) {
    product(call.team, call[0], {call.weight()}, call[1], FORWARD, Into(call.instruction.integers[0]));
}

KERNEL(linear_backward) {
    product(call.team, call[0], {call.weight()}, call[1], TRANSPOSED, Into(call.instruction.integers[0]));
}

KERNEL(linear_gradient) { add_gradient(call.team, {call.weight()}, call[0], call[1]); }

// Sets each row of each panel of `to` to `value(p, i)`.
template <class Function>
void fill(const Call& call, const Matrix& to, const Function& value) {
    call.each_panel([=](int p) {
        for (int i = 0; i < to.rows; i++) to.panel(p)[i] = value(p, i);
    });
}

KERNEL(add) {
    fill(call, call[0], [y = call[0], x = call[1]](int p, int i) { return y.panel(p)[i] + x.panel(p)[i]; });
}

KERNEL(scale) {
    fill(call, call[0], [x = call[1], factor = call.instruction.real](int p, int i) { return x.panel(p)[i] * factor; });
}

// Moves the columns of the needed tokens to the front.
KERNEL(narrow) {
    Matrix y = call[0].some_columns(0, std::max(1, call.tile.needed_count)), x = call[1];
    y.clear();
    for (int t = 0; t < call.tile.needed_count; t++) y.copy_column(t, x, call.tile.needed[t]);
}

// Moves them back. All other columns become 0.
KERNEL(widen) {
    Matrix y = call[0], x = call[1];
    y.clear();
    for (int t = 0; t < call.tile.needed_count; t++) y.copy_column(call.tile.needed[t], x, t);
}

KERNEL(add_bias) {
    fill(call, call[0], [y = call[0], bias = call.weight().vector()](int p, int i) { return y.panel(p)[i] + bias[i]; });
}

// The gradient of a bias, from dy, or of a norm's weight, from dy and the normalised input. Heads share that weight.
KERNEL(vector_gradient) {
    Matrix dy = call[0];
    bool is_bias = !call.instruction.values[1].size;
    Matrix unit = is_bias ? dy : call[1];
    Matrix sums = ProductScratch::of_this_thread().block.shaped(1, call.weight().stack.columns);
    call.team.split(sums.columns, LANES, [=](int first, int count) {
        for (int feature = first; feature < first + count; feature++) {
            Lanes sum = 0.0f;
            for (int i = feature; i < dy.rows; i += sums.columns) {
                for (int p = 0; p < dy.panels(); p++) sum += dy.panel(p)[i] * (is_bias ? 1.0f : unit.panel(p)[i]);
            }
            sums.at(0, feature) = sum_of(sum);
        }
    });
    call.weight().add_row_to_gradient(call.team.worker, 0, sums, 0);
}

// RMSNorm, of each run of features that is as long as its weight. It keeps x / √(mean(x²) + ε), and that factor.
KERNEL(norm) {
    Matrix y = call[0], unit = call[1], factors = call[2], x = call[3];
    const float* weight = call.weight().vector();
    int size = call.weight().stack.columns;
    call.each_panel([=, eps = call.instruction.real](int p) {
        for (int first = 0; first < x.rows; first += size) {
            const Lanes* from = x.panel(p) + first;
            Lanes *units = unit.panel(p) + first, *to = y.panel(p) + first;
            Lanes squares = 0.0f;
            for (int i = 0; i < size; i++) squares += from[i] * from[i];
            Lanes factor = factors.panel(p)[first / size] = 1.0f / sqrt_of(squares / float(size) + eps);
            for (int i = 0; i < size; i++) {
                Lanes normalised = units[i] = from[i] * factor;
                to[i] = normalised * weight[i];
            }
        }
    });
}

// Computes a norm's result again, from what it has kept.
KERNEL(norm_again) {
    fill(call, call[0], [unit = call[1], w = call.weight().vector()](int p, int i) { return unit.panel(p)[i] * w[i]; });
}

// Turns dy into dx.
KERNEL(norm_backward) {
    Matrix dy = call[0], unit = call[1], factors = call[2];
    const float* weight = call.weight().vector();
    int size = call.weight().stack.columns;
    call.each_panel([=](int p) {
        for (int first = 0; first < dy.rows; first += size) {
            Lanes* own = dy.panel(p) + first;
            const Lanes* units = unit.panel(p) + first;
            Lanes along = 0.0f;
            for (int i = 0; i < size; i++) along += own[i] * units[i] * weight[i];
            along = along / float(size);
            Lanes factor = factors.panel(p)[first / size];
            for (int i = 0; i < size; i++) own[i] = (own[i] * weight[i] - units[i] * along) * factor;
        }
    });
}

// RoPE, in place. `real` is 1, or −1 for the backward pass.
KERNEL(rotate) {
    Matrix x = call[0];
    Pairs pairs(call.instruction.integers);
    if (!call.workspace.angles.rows) {
        Matrix by_token = ProductScratch::of_this_thread().block.shaped(call.tile.size, pairs.size);
        for (int t = 0; t < by_token.rows; t++) {
            by_token.read_row(t, call.tile.cos_sin + call.tile.positions[t] * pairs.size);
        }
        transposed(call.workspace.angles, by_token);
    }
    call.each_panel([=, angles = Matrix(call.workspace.angles), direction = call.instruction.real](int p) {
        for (int i = 0; i < pairs.size / 2; i++) {
            Lanes cosine = angles.panel(p)[2 * i], sine = angles.panel(p)[2 * i + 1] * direction;
            for (int head = 0; head < x.rows; head += pairs.size) {
                Lanes* pair = x.panel(p) + head + i * pairs.step;
                Lanes u = pair[0], w = pair[pairs.partner];
                pair[0] = u * cosine - w * sine;
                pair[pairs.partner] = u * sine + w * cosine;
            }
        }
    });
}

// `both` stacks the gate projection above the up projection.
KERNEL(swiglu) {
    fill(call, call[0], [both = call[1]](int p, int i) {
        Lanes gate = both.panel(p)[i];
        return gate * both.panel(p)[both.rows / 2 + i] * sigmoid(gate);
    });
}

// Overwrites `both` with its gradient.
KERNEL(swiglu_backward) {
    call.each_panel([both = call[0], dy = call[1]](int p) {
        Lanes *gates = both.panel(p), *ups = gates + dy.rows;
        for (int i = 0; i < dy.rows; i++) {
            Lanes open = sigmoid(gates[i]), silu = gates[i] * open, gradient = dy.panel(p)[i];
            gates[i] = gradient * ups[i] * (open + silu - silu * open);
            ups[i] = gradient * silu;
        }
    });
}

// The mask is a hash of the seed, the token's place in the batch, the dropout's number in the model and the feature.
// So the backward pass is the same kernel.
KERNEL(dropout) {
    Matrix y = call[0], x = call[1];
    float rate = call.instruction.real;
    uint32_t site = call.instruction.integers[0];
    call.each_panel([=, &call](int p) {
        Words keys[VECTORS] = {}, threshold = Words{} + uint32_t(rate * 4294967295.0);
        for (int lane = 0, t = p * LANES; lane < LANES && t < call.size(); lane++, t++) {
            keys[lane / WIDTH][lane % WIDTH] = scrambled(scrambled(uint32_t(call.place(t))) ^ call.tile.seed);
        }
        for (int i = 0; i < x.rows; i++) {
            Lanes kept = x.panel(p)[i] * (1 / (1 - rate));
            uint32_t counter = (site << 16 | i) * 0x9e3779b9u;
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                y.panel(p)[i].part[v] = scrambled(keys[v] + counter) >= threshold ? kept.part[v] : 0;
            }
        }
    });
}
