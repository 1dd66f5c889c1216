// Runs a program's forward pass on new tokens, whose earlier ones are in a key-value cache.
//
// The step has a token in each lane, which would waste all lanes but one on a single token. Here a token's features lie
// side by side, so each kernel of the forward pass has a second, short form.
#include "linear.h"
#include "program.h"

constexpr int MOST_TOKENS = 256;  // More are taken through the model in pieces.
constexpr int FEW_TOKENS = 12;    // Up to these, a product in floats reads the weights as they are stored.
constexpr int LEAST_SHARED = 1 << 15;  // Work on fewer numbers isn't worth a second thread.

// `decoding.py` mirrors it. Each token of the cache has a slot.
struct Pass {
    const int64_t *tokens, *positions;  // Of the new tokens.
    const int64_t* parents;             // For each slot, that of the token before it, or −1.
    const float* cos_sin;
    float* cache;   // [layers, key-value heads, capacity, key and value, head size padded to a multiple of 32]
    float* states;  // [new tokens, width]: what the blocks write, and the head reads.
    float* logits;
    int32_t first_slot, size, capacity, threads;
};

// A matrix with a token in each row.
struct Features {
    float* data;
    int size, stride;

    float* operator[](int token) const { return data + int64_t(token) * stride; }
};

struct Workspace {
    std::vector<std::vector<float>> buffers;
    std::vector<std::vector<int>> contexts;  // For each token, the slots that it attends to.
    Buffer rows, x, y;
};

struct Call {
    const Instruction<Call>& instruction;
    const Program<Call>& program;
    const Pass& pass;
    Workspace& workspace;

    Features operator[](int index) const {
        const Value& value = instruction.values[index];
        return {workspace.buffers[value.buffer].data() + value.first, value.size, program.buffer_sizes[value.buffer]};
    }
    Weight& weight() const { return *instruction.weight; }
    Team team_for(int64_t numbers) const { return {numbers < LEAST_SHARED ? 1 : pass.threads}; }

    template <class Body>
    void each_token(const Body& body) const {
        team_for(int64_t(pass.size) * instruction.values[0].size).each(pass.size, body);
    }
};

#define KERNEL(name) EXPORTED void name(const Call& call)

// Sets LANES features of each token at a time to `value(token, first, count)`.
template <class Function>
static void fill(const Call& call, const Features& to, const Function& value) {
    call.each_token([=](int t) {
        for (int i = 0; i < to.size; i += LANES) write_lanes(to[t] + i, value(t, i, to.size - i), to.size - i);
    });
}

KERNEL(lookup) {
    Matrix row = call.workspace.rows.shaped(1, call[0].size);
    const Weight* trained = call.instruction.trained_rows;
    for (int t = 0; t < call.pass.size; t++) {
        int id = call.pass.tokens[t], replacing = trained ? trained->replacing(id) : -1;
        (replacing < 0 ? call.weight() : *trained).read_row(row, 0, replacing < 0 ? id : replacing);
        row.write_row(0, call[0][t]);
    }
}

KERNEL(write_states) {
    Features x = call[0];
    for (int t = 0; t < call.pass.size; t++) std::copy_n(x[t], x.size, call.pass.states + int64_t(t) * x.size);
}

KERNEL(add) {
    fill(call, call[0], [y = call[0], x = call[1]](int t, int i, int count) {
        return read_lanes(y[t] + i, count) + read_lanes(x[t] + i, count);
    });
}

KERNEL(scale) {
    fill(call, call[0], [x = call[1], factor = call.instruction.real](int t, int i, int count) {
        return read_lanes(x[t] + i, count) * factor;
    });
}

KERNEL(add_bias) {
    fill(call, call[0], [y = call[0], bias = call.weight().vector()](int t, int i, int count) {
        return read_lanes(y[t] + i, count) + read_lanes(bias + i, count);
    });
}

KERNEL(swiglu) {
    fill(call, call[0], [both = call[1]](int t, int i, int count) {
        Lanes gate = read_lanes(both[t] + i, count);
        return gate * read_lanes(both[t] + both.size / 2 + i, count) * sigmoid(gate);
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
    call.each_token([x = call[0], pairs = Pairs(call.instruction.integers), &pass = call.pass](int t) {
        const float* cos_sin = pass.cos_sin + pass.positions[t] * pairs.size;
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
    int tokens = call.pass.size;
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
    Features states{call.pass.states, stack.columns, stack.columns}, logits{call.pass.logits, stack.rows, stack.rows};
    linear_of(call, logits, call.weight(), states, Into::replace);
    if (Weight* trained = call.instruction.trained_rows) {
        Features own = call[0];
        linear_of(call, own, *trained, states, Into::replace);
        for (int t = 0; t < call.pass.size; t++) {
            for (int i = 0; i < own.size; i++) logits[t][trained->stack.token_ids[i]] = own[t][i];
        }
    }
}

// Attention

// One query of one head. `cache` has each slot's key and then its value, of `padded` numbers each.
NOT_INLINE static void attend_to(float* out, const float* query, const Heads& heads, const float* cache, int padded,
                                 const std::vector<int>& slots) {
    static thread_local Buffer query_row, score_row;
    int count = slots.size();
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
}

KERNEL(attend) {
    const Pass& pass = call.pass;
    Features out = call[0], qkv = call[2];
    Heads heads(call.instruction.integers);
    int padded = (heads.size + 31) / 32 * 32, layer = call.instruction.integers[4];
    auto cache_of = [&](int group) {
        return pass.cache + int64_t(layer * heads.groups + group) * pass.capacity * 2 * padded;
    };
    call.each_token([&](int t) {
        for (int i = 0; i < 2 * heads.groups; i++) {
            float* to = cache_of(i % heads.groups) + (int64_t(pass.first_slot + t) * 2 + i / heads.groups) * padded;
            std::fill(std::copy_n(qkv[t] + (heads.queries + i) * heads.size, heads.size, to), to + padded, 0.0f);
        }
    });
    const std::vector<std::vector<int>>& contexts = call.workspace.contexts;
    Team team = call.team_for(int64_t(pass.size) * contexts[pass.size - 1].size() * out.size * 4);
    team.each(heads.queries * pass.size, [&](int task) {
        int h = task / pass.size, t = task % pass.size;
        attend_to(out[t] + h * heads.size, qkv[t] + h * heads.size, heads, cache_of(heads.group_of(h)), padded,
                  contexts[t]);
    });
}

static void run_piece(const Program<Call>& program, const Pass& pass) {
    static thread_local Workspace own;
    if (int(own.buffers.size()) < program.buffers) own.buffers.resize(program.buffers);
    for (int i = 0; i < program.buffers; i++) {
        own.buffers[i].resize(std::max(own.buffers[i].size(), size_t(pass.size) * program.buffer_sizes[i]));
    }
    own.contexts.resize(MOST_TOKENS);
    for (int t = 0; pass.parents && t < pass.size; t++) {
        std::vector<int>& slots = own.contexts[t];
        slots.resize(pass.positions[t] + 1);
        for (int i = slots.size() - 1, slot = pass.first_slot + t; i >= 0; slot = pass.parents[slot]) slots[i--] = slot;
    }
    for (int i = 0; i < program.length; i++)
        program.instructions[i].kernel({program.instructions[i], program, pass, own});
}

// Runs the blocks if the pass has `parents`, and else the head.
EXPORTED Status run_pass(const Program<Call>* program, const Pass* pass, int width, int vocabulary) {
    return guarded([&] {
        WithoutSubnormals mode;
        AmxRegisters registers;
        for (int first = 0; first < pass->size; first += MOST_TOKENS) {
            Pass piece = *pass;
            piece.size = std::min(MOST_TOKENS, pass->size - first);
            piece.states += int64_t(first) * width;
            if (pass->parents) {
                piece.tokens += first;
                piece.positions += first;
                piece.first_slot += first;
            } else {
                piece.logits += int64_t(first) * vocabulary;
            }
            run_piece(*program, piece);
        }
    });
}
