// Causal attention within documents, with the heads' norms and RoPE, forward and backward.
//
// Scores have a key in each row and a query in each column. A panel of queries meets only the keys that one of them
// sees. The backward pass computes the scores again, so memory grows with a row's length and not with its square.
#pragma once

#include "layers.h"

struct Heads {
    int32_t queries, groups, size;
};

// What attention saves for the backward pass. `qkv` stacks the queries, keys and values of all heads, in that order.
struct Attended {
    Buffer qkv, factors, out, log_totals;
};

class Attention {
  public:
    // `cos_sin` has RoPE's cosine and sine for each position and pair of channels.
    void start(const Tile& tile, const Heads& shape, const float* cos_sin, int length, int columns, bool in_bf16) {
        heads = shape;
        bf16 = in_bf16;
        by_token.shaped(columns, heads.size).clear();
        bounds.shaped(2, columns);
        for (int t = 0; t < columns; t++) {
            if (t < tile.size()) by_token.read_row(t, cos_sin + tile.positions[t] % length * heads.size);
            bounds.at(0, t) = t < tile.size() ? tile.starts[t] : t;
            bounds.at(1, t) = t;
        }
        transposed(angles, by_token);
    }

    // `norms` are the QK-norm weights of the queries and of the keys, or null.
    Matrix forward(Attended& saved, const NormWeight* norms, float eps) {
        int columns = saved.qkv.columns;
        saved.out.shaped(heads.queries * heads.size, columns);
        saved.log_totals.shaped(heads.queries, columns);
        saved.factors.shaped(heads.queries + heads.groups, columns);
        for (int h = 0; norms && h < saved.factors.rows; h++) {
            normalise(head(saved.qkv, h), saved.factors.some_rows(h, 1), head(saved.qkv, h), eps);
        }
        weights.shaped(columns, LANES);
        for (int h = 0; h < heads.queries; h++) {
            Matrix v = prepare(saved, h, norms);
            if (h % (heads.queries / heads.groups) == 0) values.left(v, bf16);
            for (int p = 0; p < q.panels(); p++) {
                Matrix own = scores(weights, p);
                Lanes top = -__builtin_inff(), total = 0.0f;
                for (int j = 0; j < own.rows; j++) top = larger(top, own.data[j]);
                for (int j = 0; j < own.rows; j++) total += own.data[j] = exp_of(own.data[j] - top);
                Matrix out = panel_of(head(saved.out, h), p);
                multiply(out, values.some_columns(first_key(p), own.rows), paired_scores.right(own, bf16));
                Lanes share = 1.0f / total;
                for (int i = 0; i < out.rows; i++) out.data[i] *= share;
                for (int lane = 0; lane < LANES; lane++) top[lane] += __builtin_logf(total[lane]);
                saved.log_totals.panel(p)[h] = top;
            }
        }
        return saved.out;
    }

    Matrix backward(const Worker& worker, Buffer& scratch, const Attended& saved, const Matrix& dout,
                    const NormWeight* norms) {
        int columns = dout.columns, group_size = heads.queries / heads.groups;
        Matrix dqkv = scratch.shaped(saved.qkv.rows, columns);
        for (int h = 0; h < heads.queries; h++) {
            Matrix v = prepare(saved, h, norms);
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
                for (int p = first; p < end; p++) {
                    queries_backward(head(dqkv, h), saved, head(dout, h), h, p, p - first);
                }
                keys_backward(first, end);
            }
            unprepare(worker, dqkv, saved, h, norms, query_scale());
            if ((h + 1) % group_size == 0) {
                int key = heads.queries + h / group_size;
                transpose(head(dqkv, key), dk_rows);
                transpose(head(dqkv, key + heads.groups), dv_rows);
                unprepare(worker, dqkv, saved, key, norms ? norms + 1 : nullptr, 1);
            }
        }
        return dqkv;
    }

  private:
    static constexpr int QUERY_PANELS = 128 / LANES;  // Panels of queries per block of the backward pass.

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

    // Applies the norm weight, the scale and RoPE. `direction` is 1, or −1 for the inverse rotation.
    Matrix rotate(const Matrix& to, const Matrix& from, const NormWeight* norm, float scale, float direction) const {
        for (int p = 0; p < from.panels(); p++) {
            const Lanes *source = from.panel(p), *cos_sin = angles.panel(p);
            Lanes* target = to.panel(p);
            for (int i = 0; i < heads.size; i += 2) {
                Lanes u = source[i] * (norm ? scale * norm->values[i] : scale);
                Lanes w = source[i + 1] * (norm ? scale * norm->values[i + 1] : scale);
                Lanes cosine = cos_sin[i], sine = cos_sin[i + 1] * direction;
                target[i] = u * cosine - w * sine;
                target[i + 1] = u * sine + w * cosine;
            }
        }
        return to;
    }

    // Rotates the queries of head h, and the keys at the start of a group. Returns the values.
    Matrix prepare(const Attended& saved, int h, const NormWeight* norms) {
        int columns = saved.qkv.columns, group_size = heads.queries / heads.groups;
        int key = heads.queries + h / group_size;
        queries.right(rotate(q.shaped(heads.size, columns), head(saved.qkv, h), norms, query_scale(), 1), bf16);
        if (h % group_size == 0) {
            rotate(k.shaped(heads.size, columns), head(saved.qkv, key), norms ? norms + 1 : nullptr, 1, 1);
            k_rows.left_transposed(k, bf16);
        }
        return head(saved.qkv, key + heads.groups);
    }

    void unprepare(const Worker& worker, const Matrix& dqkv, const Attended& saved, int h, const NormWeight* norm,
                   float scale) const {
        Matrix own = rotate(head(dqkv, h), head(dqkv, h), nullptr, scale, -1);
        if (!norm) return;
        norm_backward(worker, own, Into::replace, own, head(saved.qkv, h), saved.factors.some_rows(h, 1), *norm);
    }

    // The attention scores of the queries in panel p, with −∞ for masked keys.
    Matrix scores(const Matrix& scratch, int p) const {
        Matrix own = multiply(seen_by(scratch, p), seen_by(k_rows, p), panel_of(queries, p));
        Lanes starts = bounds.panel(p)[0], positions = bounds.panel(p)[1], hidden = -__builtin_inff();
        int first = first_key(p), latest_start = starts[LANES - 1];
        for (int key = first; key < latest_start; key++) {
            scratch.data[key] = where_at_most(starts, float(key), scratch.data[key], hidden);
        }
        for (int key = p * LANES; key < (p + 1) * LANES; key++) {
            scratch.data[key] = where_at_most(float(key), positions, scratch.data[key], hidden);
        }
        return own;
    }

    // Computes dq for panel p. Leaves its softmax in a slot of `weights`, and its scores' gradient in `dscores`.
    void queries_backward(const Matrix& dq, const Attended& saved, const Matrix& dout, int h, int p, int slot) {
        Matrix own = scores(panel_of(weights, slot), p);
        Matrix gradient = multiply(seen_by(panel_of(dscores, slot), p), seen_by(v_rows, p), panel_of(douts, p));
        Lanes mean = 0.0f, log_total = saved.log_totals.panel(p)[h];
        const Lanes* out = head(saved.out, h).panel(p);
        for (int i = 0; i < heads.size; i++) mean += out[i] * dout.panel(p)[i];
        for (int j = 0; j < own.rows; j++) {
            Lanes weight = own.data[j] = exp_of(own.data[j] - log_total);
            gradient.data[j] = weight * (gradient.data[j] - mean);
        }
        multiply(panel_of(dq, p), keys.some_columns(first_key(p), own.rows), paired_scores.right(gradient, bf16));
    }

    // Adds to dk and dv. Keys that are visible to the same panels of queries share one product.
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
    Buffer angles, by_token;
    Buffer bounds;  // The first and the last key that each query sees.
    Buffer q, k, weights, dscores;
    OperandBuffer queries, keys, values, douts, paired_scores;
    // With a token in each row.
    OperandBuffer q_rows, k_rows, v_rows, dout_rows;
    Buffer dk_rows, dv_rows;
};
