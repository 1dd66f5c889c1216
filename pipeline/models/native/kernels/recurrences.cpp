// Linear recurrences, a token at a time. Their values have a token in each row.
#include "call.h"

// Linear attention with a decay, and with or without the delta rule:
//
//   S ← α·S + β·k·eᵀ,   e = v − α·Sᵀ·k or else v,   o = Sᵀ·q
//
// A token's row has q, k, v, log α and β, each for all heads. The columns of S don't depend on each other, so it runs
// a panel of them through the whole sequence, and that panel stays in the first-level cache.
class LinearAttention {
  public:
    const int heads, key_size, value_size;

    LinearAttention(const Call& call, const Features& inputs)
        : heads(call.instruction.integers[0]),
          key_size(call.instruction.integers[1]),
          value_size(call.instruction.integers[2]),
          correction(call.instruction.integers[3]),
          x(inputs) {}

    void take(const Sequence& sequence, int head) {
        first = sequence.first;
        last = first + sequence.count - 1;
        q = head * key_size;
        k = q + heads * key_size;
        out = head * value_size;
        v = out + 2 * heads * key_size;
        log_decay = heads * (2 * key_size + value_size) + head;
        beta = log_decay + heads;
        decays.resize(sequence.count);
        for (int t = first; t <= last; t++) decays[t - first] = __builtin_expf(x[t][log_decay]);
    }

    void forward(const Features& y, const Features& errors, Lanes* state) const {
        for (int at = 0, left = value_size; left > 0; at += LANES, left -= LANES, state += key_size) {
            Lanes reads[2] = {0.0f, 0.0f};  // With q, and with the next token's k.
            for (int i = 0; i < key_size; i++) reads[1] += state[i] * x[first][k + i];
            for (int t = first; t <= last; t++) {
                Lanes error = read_lanes(x[t] + v + at, left) - reads[1] * (correction * decay(t));
                advance(state, state, key_size, decay(t), {{x[t] + k, error * x[t][beta]}}, {x[t] + q, x[next(t)] + k},
                        reads);
                write_lanes(y[t] + out + at, reads[0], left);
                write_lanes(errors[t] + out + at, error, left);
            }
        }
    }

    // The gradient of S is a recurrence too. No state of the forward pass is kept: each panel's are computed again.
    void backward(const Features& dx, const Features& dy, const Features& errors) {
        for (int t = last; t >= first; t--) {  // The forward pass's rows have long left the cache.
            for (int at : {q, k}) prefetch(x[t] + at, key_size * sizeof(float));
            prefetch(errors[t] + out, value_size * sizeof(float));
            dx[t][beta] = dx[t][log_decay] = 0;
        }
        for (int at = 0; at < value_size; at += LANES) values_backward(dx, dy, errors, at);
        for (int at = 0; at < key_size; at += LANES) {
            reading_backward(dx, dy, errors, at);
            writing_backward(dx, dy, errors, at);
        }
    }

  private:
    struct Outer {
        const float* column;
        Lanes row;
    };

    // Decays a panel of a state, adds outer products to it, and multiplies the result with each of the queries.
    template <int WRITES, int READS>
    INLINE static void advance(Lanes* state, const Lanes* before, int rows, float decay, const Outer (&writes)[WRITES],
                               const float* const (&queries)[READS], Lanes (&reads)[READS]) {
        Lanes sums[READS], kept = decay;
        UNROLLED for (int r = 0; r < READS; r++) sums[r] = 0.0f;
        for (int i = 0; i < rows; i++) {
            Lanes own = before[i] * kept;
            UNROLLED for (int w = 0; w < WRITES; w++) own += writes[w].row * writes[w].column[i];
            UNROLLED for (int r = 0; r < READS; r++) sums[r] += own * queries[r][i];
            state[i] = own;
        }
        UNROLLED for (int r = 0; r < READS; r++) reads[r] = sums[r];
    }

    float decay(int t) const { return t <= last ? decays[t - first] : 0; }
    int next(int t) const { return std::min(t + 1, last); }

    Lanes* after(int t) const { return history.data + int64_t(t - first + 1) * value_size; }

    Lanes* empty_state(int rows) {
        scratch.shaped(rows, LANES).clear();
        return scratch.data;
    }

    void values_backward(const Features& dx, const Features& dy, const Features& errors, int at) {
        Lanes *state = empty_state(key_size), dv = 0.0f, reads[1];
        for (int t = last, left = value_size - at; t >= first; t--) {
            Outer read = {x[next(t)] + k, dv * (-correction * decay(t + 1))};
            advance(state, state, key_size, decay(t + 1), {read, {x[t] + q, read_lanes(dy[t] + out + at, left)}},
                    {x[t] + k}, reads);
            write_lanes(dx[t] + v + at, dv = reads[0] * x[t][beta], left);
            dx[t][beta] += sum_of(reads[0] * read_lanes(errors[t] + out + at, left));
        }
    }

    // The forward pass again, transposed. It leaves the states in `history`.
    void reading_backward(const Features& dx, const Features& dy, const Features& errors, int at) {
        history.shaped((last - first + 2) * value_size, LANES).some_rows(0, value_size).clear();
        Lanes reads[2] = {0.0f, 0.0f};
        for (int t = first, left = key_size - at; t <= last; t++) {
            write_lanes(dx[t] + k + at, reads[1] * (-correction * decay(t)), left);
            Outer written = {errors[t] + out, read_lanes(x[t] + k + at, left) * x[t][beta]};
            advance(after(t), after(t - 1), value_size, decay(t), {written}, {dy[t] + out, dx[next(t)] + v}, reads);
            write_lanes(dx[t] + q + at, reads[0], left);
        }
    }

    // The recurrence of `values_backward`, transposed.
    void writing_backward(const Features& dx, const Features& dy, const Features& errors, int at) {
        Lanes* dstate = empty_state(value_size);
        for (int t = last, left = key_size - at, rows = value_size; t >= first; t--) {
            const float *dv = dx[next(t)] + v, *dout = dy[t] + out, *error = errors[t] + out;
            const Lanes* state = after(t);
            Lanes kept = decay(t + 1), key = read_lanes(x[next(t)] + k + at, left) * (-correction * decay(t + 1));
            Lanes query = read_lanes(x[t] + q + at, left), dk = 0.0f, dlog_decay = 0.0f;
            for (int i = 0; i < rows; i++) {
                Lanes passed_back = dstate[i] * kept + key * dv[i], own = passed_back + query * dout[i];
                dlog_decay += passed_back * state[i];
                dk += own * error[i];
                dstate[i] = own;
            }
            write_lanes(dx[t] + k + at, read_lanes(dx[t] + k + at, left) + dk * x[t][beta], left);
            dx[next(t)][log_decay] += sum_of(dlog_decay);  // 0 after the last token.
        }
    }

    const float correction;
    const Features x;
    int first = 0, last = 0;
    int q = 0, k = 0, v = 0, log_decay = 0, beta = 0, out = 0;  // Where this head's numbers are in a row.
    std::vector<float> decays;
    static inline thread_local Buffer scratch, history;
};

template <class Body>
static void each_sequence_and_head(const Call& call, const Features& inputs, const Body& body) {
    std::vector<Sequence> sequences = sequences_of(call);
    int heads = call.instruction.integers[0];
    call.team.split(sequences.size() * heads, 1, [&](int first, int count) {
        LinearAttention attention(call, inputs);
        for (int task = first; task < first + count; task++) {
            attention.take(sequences[task / heads], task % heads);
            body(attention, sequences[task / heads], task % heads);
        }
    });
}

KERNEL(linear_attention) {
    const int32_t* integers = call.instruction.integers;
    int lanes = integers[1] * panels_for(integers[2]);
    States states = call.states(integers[4], integers[0] * lanes);
    each_sequence_and_head(call, call.rows(2), [&](LinearAttention& attention, const Sequence& sequence, int head) {
        Lanes* state = states[sequence] + head * lanes;
        if (!sequence.position) std::fill_n(state, lanes, 0.0f);
        attention.forward(call.rows(0), call.rows(1), state);
    });
}

KERNEL(linear_attention_backward) {
    each_sequence_and_head(call, call.rows(3), [&](LinearAttention& attention, const Sequence&, int) {
        attention.backward(call.rows(0), call.rows(1), call.rows(2));
    });
}

// s ← α ⊙ s + x. A token's row has x and then α.
KERNEL(scan) {
    Features y = call.rows(0), x = call.rows(1);
    States states = call.states(call.instruction.integers[0], panels_for(y.size));
    for (const Sequence& sequence : sequences_of(call)) {
        for (int at = 0, left = y.size; left > 0; at += LANES, left -= LANES) {
            Lanes sum = sequence.position ? states[sequence][at / LANES] : 0.0f;
            for (int t = sequence.first; t < sequence.first + sequence.count; t++) {
                sum = read_lanes(x[t] + y.size + at, left) * sum + read_lanes(x[t] + at, left);
                write_lanes(y[t] + at, sum, left);
            }
            states[sequence][at / LANES] = sum;
        }
    }
}

KERNEL(scan_backward) {
    Features dx = call.rows(0), dy = call.rows(1), y = call.rows(2), x = call.rows(3);
    for (const Sequence& sequence : sequences_of(call)) {
        for (int at = 0, left = y.size; left > 0; at += LANES, left -= LANES) {
            Lanes dsum = 0.0f;
            for (int t = sequence.first + sequence.count - 1; t >= sequence.first; t--) {
                dsum += read_lanes(dy[t] + at, left);
                Lanes before = t > sequence.first ? read_lanes(y[t - 1] + at, left) : 0.0f;
                write_lanes(dx[t] + at, dsum, left);
                write_lanes(dx[t] + y.size + at, dsum * before, left);
                dsum *= read_lanes(x[t] + y.size + at, left);
            }
        }
    }
}
