// A neural memory: each head has an MLP of one or two layers, which takes a step of gradient descent at each token.
//
//   momentum ← η·momentum − θ·δ·aᵀ,   fast ← keep·fast + momentum,   weight = start + fast
//
// δ·aᵀ is a layer's gradient of ½‖MLP(k) − v‖², at the weights that the token's chunk began with: the anchor.
// The values have a token in each row. Every matrix here is transposed, with an input in each row.
#include "call.h"

constexpr int CHUNK = 16;
constexpr int LARGEST_HEAD = 128;

// A head's numbers for one token. The lanes past its size are 0.
struct Vector {
    Lanes panel[LARGEST_HEAD / LANES];

    float operator[](int i) const { return reinterpret_cast<const float*>(panel)[i]; }
};

// The parts of a head's state, each with a matrix for each layer. `SEGMENT` is `FAST` as the segment began.
enum Part { FAST, MOMENTUM, ANCHOR, SEGMENT, PARTS };

// The arithmetic of one head's matrices, each of which is `area` lanes in a row.
struct Square {
    int size, panels, area;

    explicit Square(int side) : size(side), panels(panels_for(side)), area(side * panels) {}
    Matrix view(Lanes* w) const { return {w, size, size, size}; }

    template <class Function, class... Vectors>
    INLINE Vector map(const Function& function, const Vectors&... x) const {
        Vector y;
        for (int p = 0; p < panels; p++) y.panel[p] = function(x.panel[p]...);
        return y;
    }

    Vector read(const float* from) const {
        Vector y;
        for (int p = 0; p < panels; p++) y.panel[p] = read_lanes(from + p * LANES, size - p * LANES);
        return y;
    }

    void write(float* to, const Vector& x) const {
        for (int p = 0; p < panels; p++) write_lanes(to + p * LANES, x.panel[p], size - p * LANES);
    }

    NOT_INLINE Vector times(const Lanes* w, const Vector& x) const {
        Vector y;
        for (int p = 0; p < panels; p++, w += size) {
            Lanes even = 0.0f, odd = 0.0f;
            for (int i = 0; i < size; i += 2) {
                even += w[i] * x[i];
                odd += w[i + 1] * x[i + 1];
            }
            y.panel[p] = even + odd;
        }
        return y;
    }

    NOT_INLINE void add_outer(Lanes* w, const Vector& x, const Vector& y) const {
        for (int p = 0, rows = size; p < panels; p++, w += rows) {
            Lanes row = y.panel[p];
            for (int i = 0; i < rows; i++) w[i] += row * x[i];
        }
    }

    // The sum of each of the vectors, which are 0 from `size` on.
    Vector sums(Floats* each) const {
        Vector y;
        for (int first = 0; first < panels * LANES; first += WIDTH) {
            Floats square[WIDTH];
            UNROLLED for (int i = 0; i < WIDTH; i++) square[i] = std::exchange(each[first + i], Floats{});
            transpose_square(square);
            UNROLLED for (int i = 1; i < WIDTH; i++) square[0] += square[i];
            y.panel[first / LANES].part[first % LANES / WIDTH] = square[0];
        }
        return y;
    }
};

INLINE Lanes silu(const Lanes& x) { return x * sigmoid(x); }
INLINE Lanes silu_backward(const Lanes& dy, const Lanes& x) { return dy * silu_slope(x, sigmoid(x)); }

// One head of the memory. A token's row has q, k and v, and then keep, η and θ, each for all heads.
class Memory : Square {
  public:
    Memory(const Call& given, int own_head)
        : Square(given.instruction.integers[1]),
          call(given),
          heads(given.instruction.integers[0]),
          head(own_head),
          depth(given.weight().stack.rows / heads / size),
          part(depth * area),
          limit(given.instruction.real) {
        static thread_local Buffer all;
        start = all.shaped((5 + 2 * (CHUNK + 1)) * part, LANES).data;
        weights = start + part;
        turned = weights + part;
        dweights = turned + part;
        dstart = dweights + part;
        history = dstart + part;
        for (int layer = 0; layer < depth; layer++) {
            for (int i = 0; i < size; i++) call.weight().read_row(view(turned), i, row_of(layer, i));
            transpose(view(start + layer * area), view(turned));
        }
        std::fill_n(dstart, part, 0.0f);
    }

    // The lanes of one `Part` of all heads.
    static int part_size(const Call& call) {
        return call.weight().stack.rows * panels_for(call.instruction.integers[1]);
    }

    // This head's share of a state that has so many parts.
    Lanes* own(Lanes* all_heads, int parts) const { return all_heads + head * parts * part; }

    // MLP(q), with the weights that the segment began with. A token's row has only q.
    void recall(const Features& y, const Features& x, const Sequence& sequence, Lanes* state, int segment) {
        if (!sequence.position) std::fill_n(state, PARTS * part, 0.0f);
        if (sequence.position % segment == 0) std::copy_n(state + FAST * part, part, state + SEGMENT * part);
        set_weights(state + SEGMENT * part);
        for (int t = sequence.first; t < sequence.first + sequence.count; t++) {
            Vector z = times(weights, read(x[t] + head * size));
            write(y[t] + head * size, depth == 1 ? z : times(weights + area, map(silu, z)));
        }
    }

    // `checkpoint` says where to keep the first two parts of the state as a token's chunk begins, or gives null.
    template <class Checkpoint>
    void memorise(const Features& y, const Features& x, const Sequence& sequence, Lanes* state,
                  const Checkpoint& checkpoint) {
        for (int t = sequence.first, position = sequence.position; t < sequence.first + sequence.count; t++) {
            if (position++ % CHUNK == 0) {
                std::copy_n(state + FAST * part, part, state + ANCHOR * part);
                if (Lanes* kept = checkpoint(t)) std::copy_n(state, 2 * part, kept);
            }
            if (t == sequence.first || position % CHUNK == 1) set_anchor(state + ANCHOR * part);
            Token token;
            write(y[t] + head * size, step(token, x[t], state, state));
        }
    }

    void recall_backward(const Features& dx, const Features& dy, const Features& x, const Sequence& sequence,
                         const Lanes* checkpoint, Lanes* dstate) {
        set_weights(checkpoint);
        for (int layer = 0; layer < depth; layer++) turn(layer);
        std::fill_n(dweights, part, 0.0f);
        for (int t = sequence.first; t < sequence.first + sequence.count; t++) {
            Vector q = read(x[t] + head * size), dz = read(dy[t] + head * size);
            if (depth == 2) {
                Vector z = times(weights, q);
                add_outer(dweights + area, map(silu, z), dz);
                dz = map(silu_backward, times(turned + area, dz), z);
            }
            add_outer(dweights, q, dz);
            write(dx[t] + head * size, times(turned, dz));
        }
        pass_on_dweights(dstate);
    }

    // Computes a chunk's states again from its checkpoint, and takes `dstate` from the chunk's end to its beginning.
    void chunk_backward(const Features& dx, const Features& dy, const Features& x, int first, int count,
                        const Lanes* checkpoint, Lanes* dstate) {
        Token tokens[CHUNK];
        auto before = [&](int i) { return history + i * 2 * part; };
        std::copy_n(checkpoint, 2 * part, before(0));
        set_anchor(checkpoint);
        for (int i = 0; i < count; i++) step(tokens[i], x[first + i], before(i), before(i + 1));
        std::fill_n(dweights, part, 0.0f);
        for (int i = count - 1; i >= 0; i--) {
            step_backward(dx[first + i], read(dy[first + i] + head * size), tokens[i], before(i), dstate);
        }
        pass_on_dweights(dstate);
    }

    void add_start_gradient() {
        for (int layer = 0; layer < depth; layer++) {
            Matrix rows = transpose(view(turned), view(dstart + layer * area));
            for (int i = 0; i < size; i++)
                call.weight().add_row_to_gradient(call.team.worker, row_of(layer, i), rows, i);
        }
    }

  private:
    // What the backward pass needs of a token. Each array has an entry for each layer.
    struct Token {
        float keep, eta, theta;
        Vector hidden, back;              // The anchor's first layer at k, and the error as the second passes it back.
        Vector error[2], delta[2], a[2];  // δ is the error within ± `limit`.
        Vector z[2], read;                // The inputs of the layers at q, and the first one's result.
    };

    int row_of(int layer, int i) const { return (layer * heads + head) * size + i; }
    int vector_at(int index) const { return (index * heads + head) * size; }
    int gate_at(int index) const { return (3 * size + index) * heads + head; }
    void turn(int layer) { transpose(view(turned + layer * area), view(weights + layer * area)); }

    void set_weights(const Lanes* fast) {
        for (int i = 0; i < part; i++) weights[i] = start[i] + fast[i];
    }

    void set_anchor(const Lanes* fast) {
        set_weights(fast);
        for (int layer = 0; layer < depth; layer++) turn(layer);
    }

    void pass_on_dweights(Lanes* dstate) {
        for (int i = 0; i < part; i++) {
            dstate[FAST * part + i] += dweights[i];
            dstart[i] += dweights[i];
        }
    }

    // The factors δ and a of each layer's gradient.
    void find_gradients(Token& token, const Vector& k, const Vector& v) const {
        auto set_error = [&](int layer, const Vector& error) {
            token.error[layer] = error;
            token.delta[layer] = map([&](Lanes e) { return 0.0f - larger(0.0f - larger(e, -limit), -limit); }, error);
        };
        auto minus = [](const Lanes& a, const Lanes& b) { return a - b; };
        token.a[0] = k;
        token.hidden = times(weights, k);
        if (depth == 1) return set_error(0, map(minus, token.hidden, v));
        token.a[1] = map(silu, token.hidden);
        set_error(1, map(minus, times(weights + area, token.a[1]), v));
        token.back = times(turned + area, token.delta[1]);
        set_error(0, map(silu_backward, token.back, token.hidden));
    }

    // Takes the state `from` to `to`, and returns the new weights' MLP(q).
    NOT_INLINE Vector step(Token& token, const float* row, const Lanes* from, Lanes* to) const {
        token.keep = row[gate_at(0)];
        token.eta = row[gate_at(1)];
        token.theta = row[gate_at(2)];
        find_gradients(token, read(row + vector_at(1)), read(row + vector_at(2)));
        Vector y;
        const Lanes* starts = start;
        Lanes keep = token.keep, eta = token.eta;
        for (int layer = 0, rows = size, momenta = part; layer < depth; layer++) {
            if (layer) token.read = y;
            const Vector &z = token.z[layer] = layer ? map(silu, y) : read(row + vector_at(0)), &a = token.a[layer];
            for (int p = 0; p < panels; p++, from += rows, to += rows, starts += rows) {
                Lanes written = token.delta[layer].panel[p] * -token.theta, sum = 0.0f;
                for (int i = 0; i < rows; i++) {
                    Lanes momentum = from[momenta + i] * eta + written * a[i], fast = from[i] * keep + momentum;
                    sum += (starts[i] + fast) * z[i];
                    to[momenta + i] = momentum;
                    to[i] = fast;
                }
                y.panel[p] = sum;
            }
        }
        return y;
    }

    // The state after the token follows that `before` it.
    NOT_INLINE void step_backward(float* drow, Vector dy, const Token& token, const Lanes* before, Lanes* dstate) {
        Vector ddelta[2], da[2];
        Lanes dkeep = 0.0f, deta = 0.0f, dtheta = 0.0f, keep = token.keep, eta = token.eta;
        for (int layer = depth - 1, rows = size, momenta = part; layer >= 0; layer--) {
            const Vector &z = token.z[layer], &a = token.a[layer];
            for (int p = 0; p < panels; p++) {
                int at = layer * area + p * rows;
                const Lanes *old = before + at, *fast = old + 2 * part, *starts = start + at;
                Lanes *dfasts = dstate + at, *dstarts = dstart + at;
                Lanes dread = dy.panel[p], written = token.delta[layer].panel[p] * -token.theta, dwritten = 0.0f;
                for (int i = 0; i < rows; i++) {
                    Lanes dweight = dread * z[i], dfast = dfasts[i] + dweight;
                    dstarts[i] += dweight;
                    dz_terms[i] += folded((starts[i] + fast[i]) * dread);
                    dkeep += dfast * old[i];
                    dfasts[i] = dfast * keep;
                    dfasts[momenta + i] += dfast;
                }
                for (int i = 0; i < rows; i++) {
                    Lanes dmomentum = dfasts[momenta + i];
                    deta += dmomentum * old[momenta + i];
                    dwritten += dmomentum * a[i];
                    da_terms[i] += folded(dmomentum * written);
                    dfasts[momenta + i] = dmomentum * eta;
                }
                dtheta += dwritten * token.delta[layer].panel[p];
                ddelta[layer].panel[p] = dwritten * -token.theta;
            }
            da[layer] = sums(da_terms);
            dy = layer ? map(silu_backward, sums(dz_terms), token.read) : sums(dz_terms);
        }
        write(drow + vector_at(0), dy);
        drow[gate_at(0)] = sum_of(dkeep);
        drow[gate_at(1)] = sum_of(deta);
        drow[gate_at(2)] = -sum_of(dtheta);
        gradients_backward(drow, token, ddelta, da);
    }

    void gradients_backward(float* drow, const Token& token, const Vector* ddelta, const Vector* da) {
        auto plus = [](const Lanes& a, const Lanes& b) { return a + b; };
        auto unclamped = [&](Lanes d, Lanes e) { return where_at_most(larger(e, 0.0f - e), limit, d, 0.0f); };
        Vector dhidden = map(unclamped, ddelta[0], token.error[0]), derror = dhidden;
        if (depth == 2) {
            Vector dback = map(silu_backward, dhidden, token.hidden);
            add_outer(dweights + area, dback, token.delta[1]);
            derror = map(unclamped, map(plus, ddelta[1], times(weights + area, dback)), token.error[1]);
            add_outer(dweights + area, token.a[1], derror);
            auto both_uses = [](Lanes dactivation, Lanes dfirst_error, Lanes back, Lanes z) {
                Lanes open = sigmoid(z), curvature = open * (1.0f - open) * (2.0f + z * (1.0f - open - open));
                return dactivation * silu_slope(z, open) + dfirst_error * back * curvature;
            };
            dhidden = map(both_uses, map(plus, da[1], times(turned + area, derror)), dhidden, token.back, token.hidden);
        }
        add_outer(dweights, token.a[0], dhidden);
        write(drow + vector_at(1), map(plus, da[0], times(turned, dhidden)));
        write(drow + vector_at(2), map([](const Lanes& d) { return 0.0f - d; }, derror));
    }

    const Call& call;
    const int heads, head, depth, part;
    const float limit;
    Lanes *start, *weights, *turned, *dweights, *dstart, *history;
    Floats dz_terms[LARGEST_HEAD] = {}, da_terms[LARGEST_HEAD] = {};
};

// The `integers` are the heads, their size, the length of a segment, and the numbers of three memories: for the
// states, for their checkpoints and for their gradients.
enum { SEGMENT_LENGTH = 2, STATES, CHECKPOINTS, GRADIENTS };

template <class Body>
static void each_head(const Call& call, const Body& body) {
    std::vector<Sequence> sequences = sequences_of(call);
    call.team.each(call.instruction.integers[0], [&](int head) {
        Memory memory(call, head);
        body(memory, sequences);
    });
}

static States states_of(const Call& call) {
    return call.states(call.instruction.integers[STATES], PARTS * Memory::part_size(call));
}

// The state as each chunk of the tile begins. Only training keeps them.
class Checkpoints {
  public:
#ifdef DECODING
    explicit Checkpoints(const Call& given) : call(given) {}
#else
    explicit Checkpoints(const Call& given) : call(given), stride(2 * Memory::part_size(call)) {
        int count = call.tile.size / CHUNK + call.sequence_numbers().back() + 1;
        if (int number = call.instruction.integers[CHECKPOINTS]) data = call.memory(number, count * stride);
    }
#endif

    Lanes* of(const Memory& memory, const Sequence& sequence, int t) const {
        return data ? memory.own(data + int64_t(call.token(t) / CHUNK + sequence.number) * stride, 2) : nullptr;
    }

  private:
    const Call& call;
    int stride = 0;
    Lanes* data = nullptr;
};

// In each segment it runs before `memorise`.
KERNEL(recall) {
    States states = states_of(call);
    each_head(call, [&](Memory& memory, const std::vector<Sequence>& sequences) {
        for (const Sequence& sequence : sequences) {
            Lanes* state = memory.own(states[sequence], PARTS);
            memory.recall(call.rows(0), call.rows(1), sequence, state, call.instruction.integers[SEGMENT_LENGTH]);
        }
    });
}

KERNEL(memorise) {
    States states = states_of(call);
    Checkpoints checkpoints(call);
    each_head(call, [&](Memory& memory, const std::vector<Sequence>& sequences) {
        for (const Sequence& sequence : sequences) {
            auto checkpoint = [&](int t) { return checkpoints.of(memory, sequence, t); };
            memory.memorise(call.rows(0), call.rows(1), sequence, memory.own(states[sequence], PARTS), checkpoint);
        }
    });
}

#ifndef DECODING
template <class Body>
static void each_sequence_backward(const Call& call, const Body& body) {
    Checkpoints checkpoints(call);
    States dstates = call.states(call.instruction.integers[GRADIENTS], 2 * Memory::part_size(call));
    call.weight().prepare_gradient(call.team.worker);
    each_head(call, [&](Memory& memory, const std::vector<Sequence>& sequences) {
        for (const Sequence& sequence : sequences)
            body(memory, sequence, checkpoints, memory.own(dstates[sequence], 2));
        memory.add_start_gradient();
    });
}

KERNEL(recall_backward) {
    each_sequence_backward(call, [&](Memory& memory, const Sequence& sequence, Checkpoints& kept, Lanes* dstate) {
        const Lanes* checkpoint = kept.of(memory, sequence, sequence.first);
        memory.recall_backward(call.rows(0), call.rows(1), call.rows(2), sequence, checkpoint, dstate);
    });
}

KERNEL(memorise_backward) {
    int lanes = 2 * Memory::part_size(call) / call.instruction.integers[0];
    each_sequence_backward(call, [&](Memory& memory, const Sequence& sequence, Checkpoints& kept, Lanes* dstate) {
        if (call.followers(sequence.first) == sequence.count) std::fill_n(dstate, lanes, 0.0f);  // Its last segment.
        for (int done = (sequence.count - 1) / CHUNK * CHUNK; done >= 0; done -= CHUNK) {
            int first = sequence.first + done, count = std::min(CHUNK, sequence.count - done);
            const Lanes* checkpoint = kept.of(memory, sequence, first);
            memory.chunk_backward(call.rows(0), call.rows(1), call.rows(2), first, count, checkpoint, dstate);
        }
    });
}
#endif
