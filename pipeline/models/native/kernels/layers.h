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

inline const int64_t* ids_of(const Call& call) {
    return call.tile.ids + call.instruction.integers[0] * call.tile.stride;
}

KERNEL(lookup) {
    Matrix y = call[0];
    Matrix by_token = ProductScratch::of_this_thread().block.shaped(call.tile.size, y.rows);
    for (int t = 0; t < by_token.rows; t++) {
        auto [table, row] = row_of(call, ids_of(call)[t]);
        table.read_row(by_token, t, row);
    }
    transpose(y, by_token);
}

KERNEL(lookup_gradient) {
    Matrix by_token = transposed(ProductScratch::of_this_thread().block, call[0]);
    for (int t = 0; t < call.tile.size; t++) {
        if (ids_of(call)[t] == call.instruction.integers[1]) continue;  // The padding token.
        auto [table, row] = row_of(call, ids_of(call)[t]);
        table.add_row_to_gradient(call.team.worker, row, by_token, t);
    }
}

KERNEL(linear) { product(call.team, call[0], {call.weight()}, call[1], FORWARD, Into(call.instruction.integers[0])); }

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

// Repeats each feature, to fill the first value.
KERNEL(repeat) {
    call.each_panel([y = call[0], x = call[1]](int p) {
        for (int i = 0, run = y.rows / x.rows; i < x.rows; i++) std::fill_n(y.panel(p) + i * run, run, x.panel(p)[i]);
    });
}

// Sums each run of features into one.
KERNEL(sum_runs) {
    fill(call, call[0], [x = call[1], run = call[1].rows / call[0].rows](int p, int i) {
        Lanes sum = 0.0f;
        for (int j = i * run; j < (i + 1) * run; j++) sum += x.panel(p)[j];
        return sum;
    });
}

KERNEL(choose_needed) {
    std::vector<int>& subset = call.workspace.subsets[call.instruction.integers[0]];
    subset.clear();
    for (int t = 0; t < call.tile.size; t++) {
        if (call.tile.is_needed[t]) subset.push_back(t);
    }
}

// Copies the columns of a subset from a value of all tokens.
KERNEL(narrow) {
    Matrix y = call[0], x = call[1];
    y.some_columns(y.columns - LANES, LANES).clear();
    for (int t = 0; t < call.size(); t++) y.copy_column(t, x, call.token(t));
}

// Copies them back. All other columns become 0.
KERNEL(widen) {
    Matrix y = call[0], x = call[1];
    y.clear();
    for (int t = 0; t < call.size(1); t++) y.copy_column(call.subset(1)[t], x, t);
}

// A convolution or a recurrence needs a token in each row. Such a row is padded to whole vectors.
KERNEL(to_rows) {
    call.each_panel([y = call.rows(0), x = call[1]](int p) {
        for (int first = 0; first < x.rows; first += WIDTH) {
            for (int v = 0; v < VECTORS; v++) {
                Floats square[WIDTH];
                UNROLLED for (int i = 0; i < WIDTH; i++) square[i] =
                    x.panel(p)[std::min(first + i, x.rows - 1)].part[v];
                transpose_square(square);
                UNROLLED for (int i = 0; i < WIDTH; i++) * (Floats*)(y[p * LANES + v * WIDTH + i] + first) = square[i];
            }
        }
    });
}

KERNEL(from_rows) {
    call.each_panel([y = call[0], x = call.rows(1), size = call.size()](int p) {
        for (int first = 0; first < y.rows; first += WIDTH) {
            for (int v = 0, t = p * LANES; v < VECTORS; v++, t += WIDTH) {
                Floats square[WIDTH];
                UNROLLED for (int i = 0; i < WIDTH; i++) square[i] =
                    t + i < size ? *(Floats*)(x[t + i] + first) : Floats{};
                transpose_square(square);
                UNROLLED for (int i = 0; i < WIDTH; i++) {
                    if (first + i < y.rows) y.panel(p)[first + i].part[v] = square[i];
                }
            }
        }
    });
}

// Calls `body(source, tap)` for each tap of token t that its sequence has a token for.
template <class Body>
INLINE void each_tap(const Tile& tile, int t, int taps, const Body& body) {
    for (int tap = taps - 1, source = t; tap >= 0 && source >= 0; tap--, source = tile.parents[source] - tile.first) {
        body(source, tap);
    }
}

// A causal depthwise convolution, on rows. Its weight has a row for each tap, and the last one is for the token itself.
KERNEL(convolve) {
    Features y = call.rows(0), x = call.rows(1);
    Matrix w = Rows{call.weight()}.read(ProductScratch::of_this_thread().block, 0, call.weight().stack.rows, 0, y.size);
    call.team.each(call.size(), [=, &tile = call.tile](int t) {
        for (int p = 0; p < w.panels(); p++) {
            Lanes sum = 0.0f;
            each_tap(tile, t, w.rows, [&](int source, int tap) { sum += w.panel(p)[tap] * ((Lanes*)x[source])[p]; });
            ((Lanes*)y[t])[p] = sum;
        }
    });
}

KERNEL(convolve_backward) {
    static thread_local Buffer gradient;
    Features dx = call.rows(0), dy = call.rows(1), x = call.rows(2);
    Matrix w = Rows{call.weight()}.read(ProductScratch::of_this_thread().block, 0, call.weight().stack.rows, 0, x.size);
    Matrix dw = gradient.shaped(w.rows, w.columns);
    dw.clear();
    call.team.split(w.panels(), 1, [=, &tile = call.tile](int first, int count) {
        for (int t = 0; t < tile.size; t++) {
            std::fill_n((Lanes*)dx[t] + first, count, 0.0f);
            each_tap(tile, t, w.rows, [&](int source, int tap) {
                for (int p = first; p < first + count; p++) {
                    Lanes own = ((Lanes*)dy[t])[p];
                    ((Lanes*)dx[source])[p] += w.panel(p)[tap] * own;
                    dw.panel(p)[tap] += ((Lanes*)x[source])[p] * own;
                }
            });
        }
    });
    for (int tap = 0; tap < w.rows; tap++) call.weight().add_row_to_gradient(call.team.worker, tap, dw, tap);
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
    call.each_panel(
        [y = call[0], unit = call[1], w = call.weight().vector(), size = call.weight().stack.columns](int p) {
            for (int first = 0; first < y.rows; first += size) {
                for (int i = 0; i < size; i++) y.panel(p)[first + i] = unit.panel(p)[first + i] * w[i];
            }
        });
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
    if (int subset = call.instruction.values[0].subset; std::exchange(call.workspace.rotated, subset) != subset) {
        Matrix by_token = ProductScratch::of_this_thread().block.shaped(std::max(1, call.size()), pairs.size);
        for (int t = 0; t < by_token.rows; t++) {
            by_token.read_row(t, call.tile.cos_sin + (call.size() ? call.position(t) * pairs.size : 0));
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

// `both` stacks the gate projection above the up projection, and is overwritten with its gradient.
KERNEL(swiglu_backward) {
    call.each_panel([both = call[0], dy = call[1]](int p) {
        Lanes *gates = both.panel(p), *ups = gates + dy.rows;
        for (int i = 0; i < dy.rows; i++) {
            Lanes open = sigmoid(gates[i]), silu = gates[i] * open, gradient = dy.panel(p)[i];
            gates[i] = gradient * ups[i] * silu_slope(gates[i], open);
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
            keys[lane / WIDTH][lane % WIDTH] =
                scrambled(scrambled(uint32_t(call.tile.places[call.token(t)])) ^ call.tile.seed);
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
