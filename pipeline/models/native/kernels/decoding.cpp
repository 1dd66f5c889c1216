// Runs a program's forward pass on new tokens. It has a second, short form of each kernel that the step doesn't share.
#ifndef DECODING
#define DECODING
#endif
#include "arithmetic.h"
#include "exports.h"
#include "linear.h"

constexpr int MOST_TOKENS = 256;  // More are taken through the model in pieces.
constexpr int FEW_TOKENS = 12;    // Up to these, a product in floats reads the weights as they are stored.

KERNEL(lookup) {
    Matrix row = call.workspace.rows.shaped(1, call[0].size);
    const Weight* trained = call.instruction.trained_rows;
    for (int t = 0; t < call.pass.size; t++) {
        int id = call.pass.ids[t], replacing = trained ? trained->replacing(id) : -1;
        (replacing < 0 ? call.weight() : *trained).read_row(row, 0, replacing < 0 ? id : replacing);
        row.write_row(0, call[0][t]);
    }
}

KERNEL(write_hidden) {
    Features x = call[0];
    for (int t = 0; t < call.size(); t++) std::copy_n(x[t], x.size, call.pass.hidden + int64_t(t) * x.size);
}

KERNEL(add_bias) {
    call.each_token([y = call[0], bias = call.weight().vector()](int t) {
        _Pragma("omp simd") for (int i = 0; i < y.size; i++) y[t][i] += bias[i];
    });
}

KERNEL(repeat) {
    call.each_token([y = call[0], x = call[1]](int t) {
        for (int i = 0, run = y.size / x.size; i < x.size; i++) std::fill_n(y[t] + i * run, run, x[t][i]);
    });
}

KERNEL(sum_runs) {
    call.each_token([y = call[0], x = call[1]](int t) {
        for (int i = 0, run = x.size / y.size; i < y.size; i++) {
            Lanes sum = 0.0f;
            for (int j = 0; j < run; j += LANES) sum += read_lanes(x[t] + i * run + j, run - j);
            y[t][i] = sum_of(sum);
        }
    });
}

KERNEL(narrow) {
    call.each_token([y = call[0], x = call[1], &call](int t) { std::copy_n(x[call.token(t)], x.size, y[t]); });
}

KERNEL(widen) {
    clear(call);
    for (int t = 0; t < call.size(1); t++) std::copy_n(call[1][t], call[1].size, call[0][call.subset(1)[t]]);
}

// Each token's input goes into the cache, from the plane `integers[0]` on.
KERNEL(convolve) {
    const Pass& pass = call.pass;
    Features y = call[0], x = call[1];
    int taps = call.weight().stack.rows;
    auto cached = [&](int slot, int i) {
        return pass.cached(call.instruction.integers[0] + i / pass.plane_size, slot) + i % pass.plane_size;
    };
    call.each_token([&](int t) {
        for (int i = 0; i < x.size; i += pass.plane_size) {
            std::copy_n(x[t] + i, std::min(pass.plane_size, x.size - i), cached(pass.slots[t], i));
        }
    });
    call.each_token([&](int t) {
        for (int i = 0, left = x.size; left > 0; i += LANES, left -= LANES) {
            Lanes sum = 0.0f;
            for (int tap = taps - 1, slot = pass.slots[t]; tap >= 0 && slot >= 0; tap--, slot = pass.parents[slot]) {
                sum += read_lanes(call.weight().vector() + tap * x.size + i, left) * read_lanes(cached(slot, i), left);
            }
            write_lanes(y[t] + i, sum, left);
        }
    });
}

KERNEL(norm) {
    const float* weight = call.weight().vector();
    int size = call.weight().stack.columns;
    call.each_token([=, y = call[0], x = call[3], eps = call.instruction.real](int t) {
        for (int first = 0; first < x.size; first += size) {
            auto input = [&](int i) { return read_lanes(x[t] + first + i, size - i); };
            Lanes squares = 0.0f;
            for (int i = 0; i < size; i += LANES) squares += input(i) * input(i);
            float factor = 1 / __builtin_sqrtf(sum_of(squares) / size + eps);
            for (int i = 0; i < size; i += LANES) {
                write_lanes(y[t] + first + i, input(i) * factor * read_lanes(weight + i, size - i), size - i);
            }
        }
    });
}

KERNEL(rotate) {
    call.each_token([x = call[0], pairs = Pairs(call.instruction.integers), &call](int t) {
        const float* cos_sin = call.pass.cos_sin + call.position(t) * pairs.size;
        for (float* head = x[t]; head < x[t] + x.size; head += pairs.size) {
            for (int i = 0; i < pairs.size / 2; i++) {
                float *pair = head + i * pairs.step, u = pair[0], w = pair[pairs.partner];
                pair[0] = u * cos_sin[2 * i] - w * cos_sin[2 * i + 1];
                pair[pairs.partner] = u * cos_sin[2 * i + 1] + w * cos_sin[2 * i];
            }
        }
    });
}

// Products

// Dot products of ROWS stored rows with TOKENS tokens. Rows and tokens past the end repeat the last one.
template <Format FORMAT, int TOKENS>
INLINE void dot_rows(const Features& y, const Tensor& tensor, int row, int rows, const Features& x, int token,
                     int tokens, Into into) {
    constexpr int ROWS = TOKENS == 1 || VECTOR_REGISTERS == 32 ? 4 : 2;
    for (; rows > 0; row += ROWS, rows -= ROWS) {
        Floats sums[ROWS][TOKENS] = {};
        auto add = [&](int k, int count) __attribute__((always_inline)) {
            Floats inputs[TOKENS];
            UNROLLED for (int t = 0; t < TOKENS; t++) {
                const float* own = x[token + std::min(t, tokens - 1)] + k;
                inputs[t] = (Floats)widened<int32_t>(reinterpret_cast<const char*>(own), count);
            }
            UNROLLED for (int i = 0; i < ROWS; i++) {
                Floats weights = load<FORMAT>(tensor, int64_t(row + std::min(i, rows - 1)) * x.size + k, count);
                UNROLLED for (int t = 0; t < TOKENS; t++) sums[i][t] += weights * inputs[t];
            }
        };
        // Short rows are too short for the hardware's prefetcher to follow several of them at once.
        constexpr int BYTES = FORMAT == FLOAT32 ? 4 : 2;
        const char* ahead = tensor.values + int64_t(row) * x.size * BYTES + 8192;
        int k = 0;
        for (; k + WIDTH <= x.size; k += WIDTH) {
            prefetch(ahead + k * ROWS * BYTES, WIDTH * ROWS * BYTES);
            add(k, WIDTH);
        }
        if (k < x.size) add(k, x.size - k);
        UNROLLED for (int i = 0; i < ROWS; i++) {
            UNROLLED for (int t = 0; t < TOKENS; t++) {
                if (i >= rows || t >= tokens) continue;
                float& own = y[token + t][row + i];
                own = sum_of(sums[i][t]) + (into == Into::add ? own : 0);
            }
        }
    }
}

template <Format FORMAT>
NOT_INLINE static void dot_products(const Features& y, const Tensor tensor, int first, int end, const Features& x,
                                    int tokens, Into into) {
    if (tokens == 1) return dot_rows<FORMAT, 1>(y, tensor, first, end - first, x, 0, 1, into);
    for (int row = first; row < end; row += 4) {
        for (int t = 0; t < tokens; t += 4)
            dot_rows<FORMAT, 4>(y, tensor, row, std::min(4, end - row), x, t, tokens - t, into);
    }
}

static void product_of_few(const Team& team, const Features& y, const Stack& stack, const Features& x, int tokens,
                           Into into) {
    team.split(y.size, 16, [&](int first, int count) {
        const Tensor* part = stack.parts;
        for (int start = 0; start < first + count; start += part++->rows) {
            auto dot = part->format == FLOAT32 ? dot_products<FLOAT32> : dot_products<BFLOAT16>;
            int from = std::max(first - start, 0), end = std::min(first + count - start, part->rows);
            dot({y.data + start, part->rows, y.stride}, *part, from, end, x, tokens, into);
        }
    });
}

// The step's product, between two transposes.
static void product_of_many(const Team& team, Workspace& own, const Features& y, Weight& weight, const Features& x,
                            int tokens, Into into) {
    int columns = panels_for(tokens) * LANES;
    Matrix inputs = own.x.shaped(x.size, columns), outputs = own.y.shaped(y.size, columns);
    team.split(tokens, LANES, [&](int first, int count) {
        Matrix rows = ProductScratch::of_this_thread().block.shaped(count, x.size);
        for (int t = 0; t < count; t++) rows.read_row(t, x[first + t]);
        transpose(inputs.some_columns(first, count), rows);
    });
    product(team, outputs, {weight}, inputs, FORWARD);
    team.split(y.size, LANES, [&](int first, int count) {
        for (int i = first; i < first + count; i += LANES) {
            int size = std::min(LANES, y.size - i);
            Matrix rows = transposed(ProductScratch::of_this_thread().block, outputs.some_rows(i, size));
            for (int t = 0; t < tokens; t++) {
                write_lanes(y[t] + i, into == Into::add ? rows.data[t] + read_lanes(y[t] + i, size) : rows.data[t],
                            size);
            }
        }
    });
}

// ROWS tokens at a time. A block of activations has a lane for each group of each token, so that one token fills it.
template <int ROWS>
static void product_in_bytes(const Team& team, const Features& y, const ByteBlock* weights, const Features& x,
                             int tokens) {
    int groups = groups_for(x.size), padded = (tokens + ROWS - 1) / ROWS * ROWS, blocks = panels_for(groups * padded);
    ActivationBlock* inputs = ProductScratch::of_this_thread().byte_blocks(blocks);
    Team{ROWS == 1 ? 1 : team.threads}.each(blocks, [&](int block) {
        Lanes rows[LANES * panels_for(GROUP)], turned[GROUP];
        Matrix by_lane{rows, LANES, GROUP, LANES};
        by_lane.clear();
        for (int lane = 0; lane < LANES; lane++) {
            int k = (block * LANES + lane) / padded * GROUP, t = (block * LANES + lane) % padded;
            if (k < x.size && t < tokens) by_lane.some_columns(0, std::min(GROUP, x.size - k)).read_row(lane, x[t] + k);
        }
        quantise_activations(inputs[block], transpose({turned, GROUP, LANES, GROUP}, by_lane).data, GROUP);
    });
    team.each(panels_for(y.size), [&](int block) {
        const ByteBlock* own = weights + int64_t(block) * groups;
        for (int first = 0; first < tokens; first += ROWS) {
            Lanes sums[ROWS];
            UNROLLED for (int t = 0; t < ROWS; t++) sums[t] = 0.0f;
            for (unsigned g = 0, lane = first; g < unsigned(groups); g++, lane += padded) {
                if (!first) prefetch(own + g + 2, sizeof(ByteBlock));
                multiply_bytes<ROWS, InLanes::weights>(sums, own[g], inputs[lane / LANES], lane % LANES);
            }
            for (int t = 0; t < std::min(ROWS, tokens - first); t++) {
                write_lanes(y[first + t] + block * LANES, sums[t], y.size - block * LANES);
            }
        }
    });
}

static void linear_of(const Call& call, const Features& y, Weight& weight, const Features& x, Into into) {
    const Stack& stack = weight.stack;
    int tokens = call.size();
    Team team = call.team_for(int64_t(y.size) * x.size * tokens);
    if (stack.bytes[FORWARD] && into == Into::replace) {
        return (tokens == 1 ? product_in_bytes<1> : product_in_bytes<BYTE_ROWS>)(team, y, stack.bytes[FORWARD], x,
                                                                                 tokens);
    }
    bool is_plain = true;
    for (int row = 0; row < stack.rows; row += weight.locate(row).first.rows) {
        is_plain &= weight.locate(row).first.format <= BFLOAT16;
    }
    if (is_plain && tokens <= FEW_TOKENS) return product_of_few(team, y, stack, x, tokens, into);
    product_of_many(team, call.workspace, y, weight, x, tokens, into);
}

KERNEL(linear) { linear_of(call, call[0], call.weight(), call[1], Into(call.instruction.integers[0])); }

KERNEL(head) {
    const Stack& stack = call.weight().stack;
    Features hidden{call.pass.hidden, stack.columns, stack.columns}, logits{call.pass.logits, stack.rows, stack.rows};
    linear_of(call, logits, call.weight(), hidden, Into::replace);
    if (Weight* trained = call.instruction.trained_rows) {
        Features own = call[0];
        linear_of(call, own, *trained, hidden, Into::replace);
        for (int t = 0; t < call.pass.size; t++) {
            for (int i = 0; i < own.size; i++) logits[t][trained->stack.token_ids[i]] = own[t][i];
        }
    }
}

// Attention

// One query of one head. `cache` has each slot's key and then its value, of `padded` numbers each.
// Returns the logarithm of the softmax's total.
NOT_INLINE static float attend_to(float* out, const float* query, const Heads& heads, const float* cache, int padded,
                                  const int* slots, int count) {
    static thread_local Buffer query_row, score_row;
    query_row.shaped(1, heads.size).read_row(0, query);
    const Floats* q = query_row.data->part;  // With one row, the panels follow each other.
    Floats* scores = score_row.shaped(1, count).data->part;
    auto key = [&](int j) { return cache + int64_t(slots[j]) * 2 * padded; };

    Floats tops = splat(-__builtin_inff());
    for (int first = 0; first < count; first += WIDTH) {
        const Floats* keys[WIDTH];  // Past the end, the last key is repeated.
        UNROLLED for (int j = 0; j < WIDTH; j++) keys[j] =
            reinterpret_cast<const Floats*>(key(std::min(first + j, count - 1)));
        Floats sums[WIDTH] = {};
        for (int i = 0; i * WIDTH < heads.size; i++) {
            UNROLLED for (int j = 0; j < WIDTH; j++) sums[j] += q[i] * keys[j][i];
        }
        transpose_square(sums);
        UNROLLED for (int j = 1; j < WIDTH; j++) sums[0] += sums[j];
        scores[first / WIDTH] = sums[0];
        tops = tops > sums[0] ? tops : sums[0];
    }
    float top = tops[0];
    for (int j = 1; j < WIDTH; j++) top = std::max(top, tops[j]);
    for (int i = 0; i * WIDTH < count; i++) scores[i] = exp_of((scores[i] - top) * heads.scale());
    float* weights = reinterpret_cast<float*>(scores);
    std::fill(weights + count, weights + (count + WIDTH - 1) / WIDTH * WIDTH, 0.0f);
    Floats totals = {};
    for (int i = 0; i * WIDTH < count; i++) totals += scores[i];

    for (int i = 0; i < heads.size; i += LANES) {
        Lanes sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        for (int first = 0; first < count; first += 4) {
            UNROLLED for (int j = 0; j < 4; j++) {
                sums[j] += read_lanes(key(std::min(first + j, count - 1)) + padded + i, LANES) * weights[first + j];
            }
        }
        write_lanes(out + i, (sums[0] + sums[1] + sums[2] + sums[3]) * (1 / sum_of(totals)), heads.size - i);
    }
    return top * heads.scale() + __builtin_logf(sum_of(totals));
}

// Copies a token's keys and values into their slot of some planes.
static void store_heads(const Pass& planes, int first_plane, int slot, const float* kv, const Heads& heads) {
    int padded = planes.plane_size / 2;
    for (int i = 0; i < 2 * heads.groups; i++) {
        float* to = planes.cached(first_plane + i % heads.groups, slot) + i / heads.groups * padded;
        std::fill(std::copy_n(kv + i * heads.size, heads.size, to), to + padded, 0.0f);
    }
}

KERNEL(attend) {
    Features out = call[0], log_totals = call[1], q = call[2], kv = call[3];
    Heads heads(call.instruction.integers);
    Pass planes = call.pass;
    int first_plane = call.instruction.integers[6];
    std::vector<int> all_keys;
    if (heads.span == Span::all) {  // These keys belong to no sequence, so they get planes of their own.
        planes.capacity = call.size(3);
        planes.cache =
            &call.workspace.x.shaped(heads.groups * planes.capacity * planes.plane_size / LANES, LANES).at(0, 0);
        for (int key = first_plane = 0; key < planes.capacity; key++) all_keys.push_back(key);
    }
    call.team_for(int64_t(call.size(3)) * kv.size).each(call.size(3), [&](int t) {
        store_heads(planes, first_plane, heads.span == Span::all ? t : planes.slots[call.token(t)], kv[t], heads);
    });
    int tokens = call.size();
    Team team = call.team_for(int64_t(tokens) * (call.position(tokens - 1) + 1) * out.size * 4);
    team.each(heads.queries * tokens, [&](int task) {
        int h = task / tokens, t = task % tokens;
        const std::vector<int>& slots = heads.span == Span::all ? all_keys : call.workspace.contexts[call.token(t)];
        int count = slots.size();
        if (heads.span == Span::window) count = std::min(count, heads.length);
        if (heads.span == Span::segment) count = (count - 1) % heads.length + 1;
        log_totals[t][h] = attend_to(out[t] + h * heads.size, q[t] + h * heads.size, heads,
                                     planes.cached(first_plane + heads.group_of(h), 0), planes.plane_size / 2,
                                     slots.data() + slots.size() - count, count);
    });
}

static void run_piece(const Program& program, const Pass& pass) {
    static thread_local Workspace own;
    size_t room = std::max(pass.size, program.least_tokens);
    if (int(own.buffers.size()) < program.buffers) own.buffers.resize(program.buffers);
    for (int i = 0; i < program.buffers; i++) {
        own.buffers[i].resize(std::max(own.buffers[i].size(), room * program.buffer_sizes[i]));
    }
    if (int(own.subsets.size()) < program.subsets) own.subsets.resize(program.subsets);
    own.subsets[0].resize(pass.size);
    for (int t = 0; t < pass.size; t++) own.subsets[0][t] = t;
    own.contexts.resize(MOST_TOKENS);
    for (int t = 0; pass.parents && t < pass.size; t++) {
        std::vector<int>& slots = own.contexts[t];
        slots.resize(pass.positions[t] + 1);
        for (int i = slots.size() - 1, slot = pass.slots[t]; i >= 0; slot = pass.parents[slot]) slots[i--] = slot;
    }
    Team team{pass.threads};
    for (int i = 0; i < program.length; i++) {
        Call call{program.instructions[i], program, pass, team, own};
        if (call.size()) call.instruction.kernel(call);  // An expert may have no token.
    }
}

// Runs the blocks if the pass has `parents`, and else the head.
EXPORTED Status run_pass(const Program* program, const Pass* pass, int width, int vocabulary) {
    return guarded([&] {
        WithoutSubnormals mode;
        AmxRegisters registers;
        for (int first = 0; first < pass->size; first += MOST_TOKENS) {
            Pass piece = *pass;
            piece.size = std::min(MOST_TOKENS, pass->size - first);
            piece.hidden += int64_t(first) * width;
            if (pass->parents) {
                piece.ids += first;
                piece.positions += first;
                piece.slots += first;
                piece.rows += first;
            } else {
                piece.logits += int64_t(first) * vocabulary;
            }
            run_piece(*program, piece);
        }
    });
}
