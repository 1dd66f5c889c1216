// Causal attention within documents, with the heads' norms and RoPE, forward and backward.
//
// Scores have a key in each row and a query in each column. A panel of queries meets only the keys that one of them
// sees. The backward pass computes the scores again, so memory grows with a row's length and not with its square.
#pragma once

#include "layers.h"

struct Heads {
    int32_t queries, groups, size;
};

// The queries, keys and values of all heads lie above each other, in that order.
struct Attended {
    Buffer qkv, factors, out, log_totals;
};

class Attention {
  public:
    // `turns` has the cosine and the sine of each position and pair.
    void start(const Tile& tile, const Heads& shape, const float* turns, int length, int columns, bool in_bf16) {
        heads = shape;
        bf16 = in_bf16;
        turned.shaped(columns, heads.size).clear();
        bounds.shaped(2, columns);
        for (int t = 0; t < columns; t++) {
            if (t < tile.size()) turned.read_row(t, turns + tile.places[t] % length * heads.size);
            bounds.at(0, t) = t < tile.size() ? tile.starts[t] : t;
            bounds.at(1, t) = t;
        }
        transposed(angles, turned);
    }

    // `gains` are those of the queries and of the keys, or null.
    Matrix forward(Attended& kept, const Gain* gains, float eps) {
        int columns = kept.qkv.columns;
        kept.out.shaped(heads.queries * heads.size, columns);
        kept.log_totals.shaped(heads.queries, columns);
        kept.factors.shaped(heads.queries + heads.groups, columns);
        for (int h = 0; gains && h < kept.factors.rows; h++) {
            normalise(head(kept.qkv, h), kept.factors.some_rows(h, 1), head(kept.qkv, h), eps);
        }
        weights.shaped(columns, LANES);
        for (int h = 0; h < heads.queries; h++) {
            Matrix v = prepare(kept, h, gains);
            if (h % (heads.queries / heads.groups) == 0) values.left(v, bf16);
            for (int p = 0; p < q.panels(); p++) {
                Matrix own = scores(weights, p);
                Lanes top = -__builtin_inff(), total = 0.0f;
                for (int j = 0; j < own.rows; j++) top = larger(top, own.data[j]);
                for (int j = 0; j < own.rows; j++) total += own.data[j] = exp_of(own.data[j] - top);
                Matrix out = panel_of(head(kept.out, h), p);
                multiply(out, values.some_columns(first_key(p), own.rows), paired_scores.right(own, bf16));
                Lanes share = 1.0f / total;
                for (int i = 0; i < out.rows; i++) out.data[i] *= share;
                for (int lane = 0; lane < LANES; lane++) top[lane] += __builtin_logf(total[lane]);
                kept.log_totals.panel(p)[h] = top;
            }
        }
        return kept.out;
    }

    Matrix backward(const Worker& worker, Buffer& room, const Attended& kept, const Matrix& dout, const Gain* gains) {
        int columns = dout.columns, group_size = heads.queries / heads.groups;
        Matrix dqkv = room.shaped(kept.qkv.rows, columns);
        for (int h = 0; h < heads.queries; h++) {
            Matrix v = prepare(kept, h, gains);
            if (h % group_size == 0) {
                keys.left(k, bf16);
                v_rows.left_transposed(v, bf16);
                dk_rows.shaped(columns, heads.size).clear();
                dv_rows.shaped(columns, heads.size).clear();
            }
            q_rows.right_transposed(q, bf16);
            dout_rows.right_transposed(head(dout, h), bf16);
            douts.right(head(dout, h), bf16);
            for (int first = 0; first < q.panels(); first += QUERY_PANELS) {
                int end = std::min(first + QUERY_PANELS, q.panels());
                weights.shaped(end * LANES, (end - first) * LANES);
                dscores.shaped(end * LANES, (end - first) * LANES);
                for (int p = first; p < end; p++) queries_backward(head(dqkv, h), kept, head(dout, h), h, p, p - first);
                keys_backward(first, end);
            }
            unprepare(worker, dqkv, kept, h, gains, query_scale());
            if ((h + 1) % group_size == 0) {
                int key = heads.queries + h / group_size;
                transpose(head(dqkv, key), dk_rows);
                transpose(head(dqkv, key + heads.groups), dv_rows);
                unprepare(worker, dqkv, kept, key, gains ? gains + 1 : nullptr, 1);
            }
        }
        return dqkv;
    }

  private:
    static constexpr int QUERY_PANELS = 128 / LANES;  // Whose scores the backward pass holds at a time.

    Matrix head(const Matrix& all, int h) const { return all.some_rows(h * heads.size, heads.size); }
    int first_key(int p) const { return int(bounds.panel(p)[0][0]) / LANES * LANES; }
    float query_scale() const { return 1 / __builtin_sqrtf(heads.size); }

    template <class View>
    static auto panel_of(const View& all, int p) -> decltype(all.some_rows(0, 0)) {
        return all.some_columns(p * LANES, LANES);
    }

    template <class View>
    auto seen_by(const View& by_key, int p) const -> decltype(by_key.some_rows(0, 0)) {
        return by_key.some_rows(first_key(p), (p + 1) * LANES - first_key(p));
    }

    // `direction` is 1, or −1 to turn back.
    Matrix rotate(const Matrix& to, const Matrix& from, const Gain* gain, float scale, float direction) const {
        for (int p = 0; p < from.panels(); p++) {
            const Lanes *source = from.panel(p), *turns = angles.panel(p);
            Lanes* target = to.panel(p);
            for (int i = 0; i < heads.size; i += 2) {
                Lanes u = source[i] * (gain ? scale * gain->values[i] : scale);
                Lanes w = source[i + 1] * (gain ? scale * gain->values[i + 1] : scale);
                Lanes cosine = turns[i], sine = turns[i + 1] * direction;
                target[i] = u * cosine - w * sine;
                target[i + 1] = u * sine + w * cosine;
            }
        }
        return to;
    }

    // Rotates the queries of head h, and the keys at the start of a group. Returns the values.
    Matrix prepare(const Attended& kept, int h, const Gain* gains) {
        int columns = kept.qkv.columns, group_size = heads.queries / heads.groups, key = heads.queries + h / group_size;
        queries.right(rotate(q.shaped(heads.size, columns), head(kept.qkv, h), gains, query_scale(), 1), bf16);
        if (h % group_size == 0) {
            rotate(k.shaped(heads.size, columns), head(kept.qkv, key), gains ? gains + 1 : nullptr, 1, 1);
            k_rows.left_transposed(k, bf16);
        }
        return head(kept.qkv, key + heads.groups);
    }

    void unprepare(const Worker& worker, const Matrix& dqkv, const Attended& kept, int h, const Gain* gain,
                   float scale) const {
        Matrix own = rotate(head(dqkv, h), head(dqkv, h), nullptr, scale, -1);
        if (gain) norm_backward(worker, own, Into::replace, own, head(kept.qkv, h), kept.factors.some_rows(h, 1), *gain);
    }

    // Of panel p, with −∞ for a key that a query doesn't see.
    Matrix scores(const Matrix& room, int p) const {
        Matrix own = multiply(seen_by(room, p), seen_by(k_rows, p), panel_of(queries, p));
        Lanes starts = bounds.panel(p)[0], places = bounds.panel(p)[1], hidden = -__builtin_inff();
        int first = first_key(p), latest_start = starts[LANES - 1];
        for (int key = first; key < latest_start; key++) {
            room.data[key] = where_at_most(starts, float(key), room.data[key], hidden);
        }
        for (int key = p * LANES; key < (p + 1) * LANES; key++) {
            room.data[key] = where_at_most(float(key), places, room.data[key], hidden);
        }
        return own;
    }

    // Leaves the weights of panel p, and the gradient of its scores, in a slot of the two buffers.
    void queries_backward(const Matrix& dq, const Attended& kept, const Matrix& dout, int h, int p, int slot) {
        Matrix own = scores(panel_of(weights, slot), p);
        Matrix gradient = multiply(seen_by(panel_of(dscores, slot), p), seen_by(v_rows, p), panel_of(douts, p));
        Lanes mean = 0.0f, log_total = kept.log_totals.panel(p)[h];
        const Lanes* out = head(kept.out, h).panel(p);
        for (int i = 0; i < heads.size; i++) mean += out[i] * dout.panel(p)[i];
        for (int j = 0; j < own.rows; j++) {
            Lanes weight = own.data[j] = exp_of(own.data[j] - log_total);
            gradient.data[j] = weight * (gradient.data[j] - mean);
        }
        multiply(panel_of(dq, p), keys.some_columns(first_key(p), own.rows), paired_scores.right(gradient, bf16));
    }

    // Keys that the same panels of queries see go through one product.
    void keys_backward(int first, int end) {
        int last = first;
        for (int key = first_key(first), count; key < end * LANES; key += count) {
            int from = std::max(first, key / LANES);
            while (last < end && first_key(last) <= key) last++;
            count = std::min((from + 1) * LANES, last < end ? first_key(last) : end * LANES) - key;
            int slot = (from - first) * LANES, seeing = (last - from) * LANES;
            auto add = [&](const Matrix& sums, const Matrix& by_key, const Operand& by_query) {
                paired_scores.left(by_key.some_rows(key, count).some_columns(slot, seeing), bf16);
                multiply(sums.some_rows(key, count), paired_scores, by_query.some_rows(from * LANES, seeing), Into::add);
            };
            add(dv_rows, weights, dout_rows);
            add(dk_rows, dscores, q_rows);
        }
    }

    Heads heads{};
    bool bf16 = false;
    Buffer angles, turned;
    Buffer bounds;  // The first and the last key that each query sees.
    Buffer q, k, weights, dscores;
    OperandBuffer queries, keys, values, douts, paired_scores;
    // With a token in each row.
    OperandBuffer q_rows, k_rows, v_rows, dout_rows;
    Buffer dk_rows, dv_rows;
};
