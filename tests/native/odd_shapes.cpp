// Runs every kernel on models of odd shapes without Python, for a sanitiser or an emulated CPU.
//
// With STEP it trains each model for a step, and prints the loss, the gradient's norm and the next loss. With DECODING
// it prints the first of these again, from the logits of the pass with a cache.
#include <cmath>
#include <cstdio>
#include <cstdlib>

#ifdef STEP
#include "step.cpp"
#include "updates.cpp"
#else
#include "decoding.cpp"
#endif
// The add-ons.
#include "functions.cpp"
#include "memory.cpp"
#include "recurrences.cpp"
#include "subsets.cpp"
#include "ternary.cpp"

uint32_t draws = 0;

int between(int least, int most) { return least + scrambled(++draws) % (most - least + 1); }

// Each array has memory of its own, so that a sanitiser sees where it ends.
template <class Number>
Number* array(size_t count) {
    return new Number[count]();
}

float* noise(int count, float mean, float size) {
    float* values = array<float>(count);
    for (int i = 0; i < count; i++) values[i] = mean + size * between(-1000, 1000) / 1000;
    return values;
}

struct Model {
    int workers = between(1, 3), threads = between(1, 3);
    bool bf16 = between(0, 1), int8 = false;
    Numbers numbers = between(0, 1) ? Numbers::int16 : Numbers(bf16);
    std::vector<Weight*> weights, packed;
    std::vector<int32_t> sizes;
    std::vector<Instruction> instructions;

    Weight* weight(int rows, int columns, float mean, bool is_trained, const int32_t* token_ids = nullptr) {
        int count = rows * columns;
        Format format = is_trained ? FLOAT32 : Format(between(FLOAT32, columns % GROUP ? FLOAT16 : NF4));
        float* values = noise(count, mean, 0.2f);
        char* stored = format == FLOAT32 ? reinterpret_cast<char*>(values) : array<char>(count * BITS[format] / 8);
        for (int i = 0; format > FLOAT32 && i < count * BITS[format] / 8; i++) {
            bool is_exponent = format <= FLOAT16 && i % 2;
            stored[i] = is_exponent ? (format == BFLOAT16 ? 0x3d : 0x2c) + 0x80 * between(0, 1) : between(0, 255);
        }
        float* scales = noise(count / GROUP, format == NF4 ? 0.2f : 0.002f, 0);
        float* gradient = is_trained ? array<float>(count) : nullptr;
        Tensor* tensor = new Tensor{stored, scales, noise(16, 0, 1), nullptr, gradient, rows, format};
        bool in_bytes = int8 && !is_trained;
        Stack* stack = new Stack{tensor, token_ids, {}, rows, columns, numbers, false, false};
        weights.push_back(new Weight(*stack, workers));
        for (int transposed = 0; in_bytes && transposed < 2; transposed++) {
            int64_t bytes;
            quantised_size(&bytes, transposed ? columns : rows, transposed ? rows : columns);
            stack->bytes[transposed] = array<ByteBlock>(bytes / sizeof(ByteBlock));
            weight_quantise(weights.back(), transposed, threads);
        }
#ifdef STEP
        if ((stack->stays_packed = !in_bytes && workers > 1)) packed.push_back(weights.back());
#endif
        return weights.back();
    }

    Value value(int size, int subset = 0) {
        sizes.push_back(size);
        return {int(sizes.size()) - 1, 0, size, subset};
    }

    // With a token in each row.
    Value rows(int size, int subset = 0) { return {value((size + 31) / 32 * 32).buffer, 0, size, subset}; }

    Value as_rows(Value x) {
#ifdef STEP
        Value y = rows(x.size, x.subset);
        call(to_rows, {y, x});
        return y;
#else
        return x;
#endif
    }

    Value as_columns(Value x) {
#ifdef STEP
        Value y = value(x.size, x.subset);
        call(from_rows, {y, x});
        return y;
#else
        return x;
#endif
    }

    // Some features of x, through an activation function.
    Value squashed(Value x, int size) {
        Value y = value(size, x.subset);
        call(linear, {y, x}, weight(size, x.size, 0, true));
        call(apply_sigmoid, {y, y});
        call(scale, {y, y}, nullptr, {}, 0.1f);
        return y;
    }

    void add_to(Value x, Value branch) {
        Value y = value(x.size);
        call(linear, {y, branch}, weight(x.size, branch.size, 0, true));
        call(add, {x, x, y}, nullptr, {}, 1);
    }

    void call(void (*kernel)(const Call&), std::vector<Value> values, Weight* own = nullptr,
              std::vector<int> integers = {}, float real = 0, Weight* trained_rows = nullptr) {
        Instruction made{kernel, own, trained_rows, nullptr, {}, {}, real};
        std::copy(values.begin(), values.end(), made.values);
        std::copy(integers.begin(), integers.end(), made.integers);
        instructions.push_back(made);
    }

    Program program() const {
        return {instructions.data(), sizes.data(), int(instructions.size()), int(sizes.size()), 6, 20};
    }
};

constexpr int SEGMENT_SIZE = 112, STATE_SIZE = 90112;

// Adds the add-ons' kernels to the forward pass. Returns their backward kernels, with each result as its own gradient.
std::vector<Instruction> add_recurrences(Model& m, Value x, int heads, int size) {
#ifdef STEP
    std::vector<int> states = {0, 0, 1}, segments = {0, 1};
#else
    std::vector<int> states = {0, 9600, 9728}, segments = {-1};
#endif
    int inner = heads * size;
    Value inputs = m.as_rows(m.squashed(x, 3 * inner + 2 * heads)), read = m.rows(inner), errors = m.rows(inner);
    Value terms = m.as_rows(m.squashed(x, 2 * x.size)), sums = m.rows(x.size);
    m.call(linear_attention, {read, errors, inputs}, nullptr, {heads, size, size, 1, states[0]});
    m.call(scan, {sums, terms}, nullptr, {states[1]});
    m.add_to(x, m.as_columns(sums));

    Weight* ternary = m.weight(x.size, inner, 0, true);
    const_cast<Tensor*>(ternary->stack.parts)->row_scales = noise(x.size, 0.1f, 0.02f);
    Value product = m.rows(x.size);
    int64_t bytes;
    packed_size(&bytes, ternary);
    m.call(ternary_linear, {product, read}, ternary, {between(1, 2)});
    pack_ternary(ternary, m.instructions.back().data = array<Lanes>(bytes / sizeof(Lanes)));
    m.add_to(x, m.as_columns(product));

    Weight* start = m.weight(between(1, 2) * inner, size, 0, true);
    Value all_queries = m.squashed(x, inner), all_writes = m.squashed(x, 3 * (inner + heads));
    std::vector<int> shape = {heads, size, SEGMENT_SIZE, states[2], 2, 3};
    Weight *to_width = m.weight(x.size, inner, 0, true), *persistent = m.weight(20, 2 * inner, 0, true);
    Value slots = m.value(2 * inner, 4), chosen = m.value(2), scores = m.squashed(x, 2);
    m.call(choose_new, {x}, nullptr, {4, 20});
    m.call(rows_as_tokens, {slots}, persistent);
    Weight* bias = m.weight(1, 2, 0, true);
    m.call(route, {chosen, scores}, bias, {2, 1});
    std::vector<Instruction> backward;
    for (int segment : segments) {
        int subset = 2 + (segment > 0);
        Value queries = m.value(inner, subset), writes = m.value(all_writes.size, subset), wide = m.value(inner);
        Value recalled = m.rows(inner, subset), memorised = m.rows(inner, subset), y = m.value(x.size);
        Value attended = m.value(inner, subset), totals = m.value(heads, subset);
        std::vector<int> all_keys = {heads, heads, size, 0, int(Span::all)};
        m.call(choose_segment, {x}, nullptr, {subset, SEGMENT_SIZE, segment});
        m.call(narrow, {queries, all_queries});
        m.call(narrow, {writes, all_writes});
        Value query_rows = m.as_rows(queries), write_rows = m.as_rows(writes);
        m.call(recall, {recalled, query_rows}, start, shape, 4);
        m.call(memorise, {memorised, write_rows}, start, shape, 4);
        m.call(attend, {attended, totals, queries, slots}, nullptr, all_keys);
        m.call(add, {queries, attended, m.as_columns(recalled)}, nullptr, {}, 1);
        m.call(add, {queries, queries, m.as_columns(memorised)}, nullptr, {}, 1);
        m.call(widen, {wide, queries});
        m.call(linear, {y, wide}, to_width);
        m.call(add, {x, x, y}, nullptr, {}, 1);
#ifdef STEP
        size_t length = m.instructions.size();
        m.call(attend_backward,
               {m.value(inner, subset), m.value(slots.size, 4), attended, attended, totals, attended, slots}, nullptr,
               all_keys);
        m.call(memorise_backward, {m.rows(writes.size, subset), memorised, write_rows}, start, shape, 4);
        m.call(recall_backward, {m.rows(inner, subset), recalled, query_rows}, start, shape, 4);
        if (!segment)
            m.call(linear_attention_backward, {m.rows(inputs.size), read, errors, inputs}, nullptr,
                   {heads, size, size, 1});
        if (!segment) m.call(scan_backward, {m.rows(terms.size), sums, sums, terms});
        backward.insert(backward.begin(), m.instructions.begin() + length, m.instructions.end());
        m.instructions.resize(length);
#endif
    }
    return backward;
}

void run(int number) {
    draws = number << 24;
    Model m;
    m.int8 = number % 3 == 0;
    bool trains_all = number % 3 == 1;
    int groups = between(1, 2), queries = groups * between(1, 2), size = 2 * between(2, 18);
    int width = between(0, 2) ? between(3, 70) : 64, inner = between(0, 5) ? between(1, 70) : 800, ids = between(4, 99);
    int count = between(0, 3) ? between(1, 50) : between(257, 290), interleaved = between(0, 1);

    // A prefix of a third of the tokens, and two sequences that follow it. Those of a recurrent model share none.
    bool is_recurrent = number % 2;
    int64_t *places = array<int64_t>(count), *sequences = array<int64_t>(count);
    int64_t *tokens = array<int64_t>(count), *targets = array<int64_t>(count), *positions = array<int64_t>(count);
    int64_t *ends = array<int64_t>(count), *parents = array<int64_t>(count);
    int prefix = is_recurrent ? 0 : count / 3, second = count * 2 / 3;
    for (int t = 0; t < count; t++) {
        tokens[t] = between(0, ids - 1);
        targets[t] = t < count - 1 && between(0, 19) == 0 ? -100 : between(0, ids - 1);
        positions[t] = t < second ? t : t - second + prefix;
        ends[t] = t >= prefix && t < second ? second : count;
        parents[t] = t == second ? prefix - 1 : t - 1;
        places[t] = t;
        sequences[t] = t >= second;
    }
    float* cos_sin = noise(count * size, 0, 1);

    Weight* table = m.weight(ids, width, 0, trains_all);
    Weight* rows = trains_all ? nullptr : m.weight(2, width, 0, true, new int32_t[2]{1, 3});
    Weight *first_norm = m.weight(1, width, 1, true), *head_norm = m.weight(1, size, 1, true);
    Value x = m.value(width), normed = m.value(width), unit = m.value(width), factors = m.value(1);
    Value qkv = m.value((queries + 2 * groups) * size), q = {qkv.buffer, 0, queries * size, 0};
    Value kv = {qkv.buffer, q.size, qkv.size - q.size, 0};
    Value qk = {qkv.buffer, 0, (queries + groups) * size, 0}, q_unit = m.value(q.size), q_factors = m.value(queries);
    Value attended = m.value(q.size), totals = m.value(queries), both = m.value(2 * inner), hidden = m.value(inner);
    Value y = m.value(width);
    Weight *to_qkv = m.weight(qkv.size, width, 0, trains_all), *bias = m.weight(1, qkv.size, 0, true);
    Weight *up = m.weight(both.size, q.size, 0, true), *down = m.weight(width, inner, 0, trains_all);
    std::vector<int> heads = {queries, groups, size, m.bf16, int(is_recurrent ? Span::window : Span::causal), 5, 0};
    m.call(lookup, {x}, table, {}, 0, rows);
    m.call(norm, {normed, unit, factors, x}, first_norm, {}, 1e-6f);
    m.call(linear, {qkv, normed}, to_qkv);
    m.call(add_bias, {qkv}, bias);
    m.call(norm, {q, q_unit, q_factors, q}, head_norm, {}, 1e-6f);
    m.call(rotate, {qk}, nullptr, {size, interleaved}, 1);
    m.call(attend, {attended, totals, q, kv}, nullptr, heads);
    m.call(linear, {both, attended}, up);
    m.call(swiglu, {hidden, {both.buffer, 0, inner, 0}, {both.buffer, inner, inner, 0}});
    m.call(linear, {y, hidden}, down);
    m.call(scale, {y, y}, nullptr, {}, 0.5f);
    m.call(add, {x, x, y}, nullptr, {}, 1);
    Weight* taps = m.weight(3, width, 0, true);
    Value unconvolved = m.as_rows(y), convolved = m.rows(width);
    m.call(convolve, {convolved, unconvolved}, taps, {groups});
    m.add_to(x, m.as_columns(convolved));
    std::vector<Instruction> recurrent_backward;
    if (is_recurrent) recurrent_backward = add_recurrences(m, x, queries, size);
    double loss = 0;
#ifdef STEP
    bool* is_needed = array<bool>(count);
    for (int t = 0; t < count; t += 2) is_needed[t] = true;
    m.call(head, {x}, table, {}, 0, rows);
    int forward_length = m.instructions.size();
    Value dhidden = m.value(inner), dattended = m.value(q.size), dqkv = m.value(qkv.size),
          dq = {dqkv.buffer, 0, q.size, 0}, dkv = {dqkv.buffer, q.size, kv.size, 0};
    m.call(head_backward, {x, x}, table, {}, 0, rows);
    m.instructions.insert(m.instructions.end(), recurrent_backward.begin(), recurrent_backward.end());
    m.call(convolve_backward, {m.rows(width), m.as_rows(x), unconvolved}, taps);
    Value few = m.value(width, 1);
    m.call(choose_needed, {x}, nullptr, {1});
    m.call(narrow, {few, x});
    m.call(dropout, {few, few}, nullptr, {2}, 0.2f);
    m.call(widen, {y, few});
    m.call(dropout, {y, x}, nullptr, {1}, 0.2f);
    m.call(linear_backward, {dhidden, y}, down);
    m.call(linear_gradient, {y, hidden}, down);
    m.call(swiglu_backward, {both, dhidden});
    m.call(linear_backward, {dattended, both}, up);
    m.call(linear_gradient, {both, attended}, up);
    m.call(attend_backward, {dq, dkv, dattended, attended, totals, q, kv}, nullptr, heads);
    m.call(vector_gradient, {dq, q_unit}, head_norm);
    m.call(norm_backward, {dq, q_unit, q_factors}, head_norm);
    m.call(vector_gradient, {dqkv}, bias);
    m.call(norm_again, {normed, unit}, first_norm);
    m.call(linear_gradient, {dqkv, normed}, to_qkv);
    m.call(linear_backward, {x, dqkv}, to_qkv, {int(Into::add)});
    m.call(lookup_gradient, {x}, table, {0, -1}, 0, rows);

    Program program = m.program();
    Workspaces workspaces;
    Tile tile{positions, ends,    parents,       places,  tokens,    targets, nullptr, array<float>(count),
              nullptr,   cos_sin, nullptr,       nullptr, is_needed, 0,       count,  // No soft targets.
              0,         count,   m.workers - 1, 0,       7,         1};
    auto pass = [&](int first, int end) {
        pack_weights(m.packed.data(), m.packed.size(), true, m.threads);
        run_tiles(&workspaces, &program, first, end, &tile, 1, m.workers, m.threads);
        loss = 0;
        for (int t = 0; t < count; t++) loss += tile.losses[t];
    };
    pass(0, forward_length);
    std::printf("%g ", loss);
    tile.loss_weights = noise(count, 0.1f, 0.05f);
    pass(forward_length, program.length);
    tile.draw_rates = trains_all ? noise(ids, 0.5f, 0.4f) : nullptr;
    pass(0, program.length);
    collect_gradients(m.weights.data(), m.weights.size(), m.threads);

    std::vector<Slot> slots;
    for (Weight* one : m.weights) {
        const Stack& stack = one->stack;
        float* values = const_cast<float*>(one->vector());
        int numbers = stack.rows * stack.columns;
        if (!stack.parts->gradient) continue;
        slots.push_back(
            {values, stack.parts->gradient, array<float>(numbers), array<float>(numbers), stack.rows, stack.columns});
    }
    float gradient_norm, quintics[] = {7.7f, -22.1f, 16.2f, 3.2f, -2.35f, 0.48f};
    Rates steps = {0.002f, 0.1f, 0.9f, 0.95f, 1e-3f, 1};
    clip_gradients(m.threads, slots.data(), slots.size(), 0.5f, &gradient_norm);
    muon_step(m.threads, slots.data(), slots.size(), &steps, quintics, 2, m.bf16);
    adamw_step(m.threads, slots.data(), slots.size(), &steps);
    tile.loss_weights = tile.draw_rates = nullptr;
    pass(0, forward_length);
    std::printf("%g %g\n", gradient_norm, loss);
#else
    m.call(write_hidden, {x});
    Program body = m.program();
    Model last;
    last.call(head, {last.value(2)}, table, {}, 0, rows);
    Program to_logits = last.program();
    int plane_size = 2 * ((size + 31) / 32 * 32);
    float* cache = reinterpret_cast<float*>(array<Floats>((groups + 2) * count * plane_size / WIDTH));
    float* states = reinterpret_cast<float*>(array<Floats>(2 * STATE_SIZE / WIDTH));
    for (int first = 0, some; first < count; first += some) {
        some = std::min(count - first, between(0, 2) ? between(1, 5) : between(1, 400));
        if (is_recurrent) some = std::min<int>(some, SEGMENT_SIZE - positions[first] % SEGMENT_SIZE);
        float *outputs = array<float>(some * width), *logits = array<float>(some * ids);
        Pass pass{tokens + first, positions + first,
                  places + first, sequences + first,
                  parents,        cos_sin,
                  cache,          states,
                  outputs,        logits,
                  some,           count,
                  plane_size,     STATE_SIZE,
                  m.threads};
        run_pass(&body, &pass, width, ids);
        pass.parents = nullptr;
        run_pass(&to_logits, &pass, width, ids);
        for (int t = 0; t < some; t++) {
            double total = 0;
            for (int id = 0; id < ids; id++) total += std::exp(double(logits[t * ids + id]));
            if (targets[first + t] >= 0) loss += std::log(total) - logits[t * ids + targets[first + t]];
        }
    }
    std::printf("%g\n", loss);
#endif
}

// The argument is the number of models.
int main(int, char** arguments) {
    for (int model = 0; model < std::atoi(arguments[1]); model++) run(model);
}
