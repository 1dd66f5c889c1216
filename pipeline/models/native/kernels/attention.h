// Attention in a flat batch, forward and backward. Each key is seen by one run of queries.
//
// Scores have a key in each row and a query in each column. A panel of queries meets only the panels of keys that one
// of them sees. The backward pass computes the scores again, so memory is linear in a tile's size.
#pragma once

#include "tile.h"

// One thread's attention, a head at a time. `kv` stacks the keys of all heads above their values.
class Attention {
  public:
    // `index` is that of the value with the queries. The next one is `kv`.
    static Attention& of_this_thread(const Call& call, int index) {
        static thread_local Attention own;
        own.start(call, index);
        return own;
    }

    void forward(const Matrix& all_out, const Matrix& log_totals, int h) {
        if (take_head(h)) values.left(value_head(h), numbers);
        weights.shaped(kv.columns, LANES);
        for (int p = 0; p < q.panels(); p++) {
            Lanes top = -__builtin_inff(), total = 0.0f;
            compute_scores(weights, p);
            for (Run run : runs) {
                for (int j = run.first; j < run.end; j++) top = larger(top, weights.data[j]);
            }
            top *= scale;
            Matrix out = panel_of(head(all_out, h), p);
            for (Run run : runs) {
                Lanes* own = weights.data;
                for (int j = run.first; j < run.end; j++) total += own[j] = exp_of(own[j] * scale - top);
                multiply_run(out, values, weights, run);
            }
            Lanes share = 1.0f / total;
            for (int i = 0; i < out.rows; i++) out.data[i] *= share;
            for (int lane = 0; lane < LANES; lane++) top[lane] += __builtin_logf(total[lane]);
            log_totals.panel(p)[h] = top;
        }
    }

    // `dk` and `dv` get this one query head's share.
    void backward(const Matrix& dq, const Matrix& dk, const Matrix& dv, const Matrix& dout, const Matrix& out,
                  const Matrix& log_total, int h) {
        if (take_head(h)) {
            keys.left(key_head(h), numbers);
            v_rows.left_transposed(value_head(h), numbers);
        }
        dk_rows.shaped(kv.columns, heads.size).clear();
        dv_rows.shaped(kv.columns, heads.size).clear();
        q_rows.right_transposed(head(q, h), numbers);
        dout_rows.right_transposed(dout, numbers);
        douts.right(dout, numbers);
        for (int first = 0; first < q.panels(); first += QUERY_PANELS) {
            int end = std::min(first + QUERY_PANELS, q.panels());
            weights.shaped(key_panels(end) * LANES, (end - first) * LANES);
            dscores.shaped(weights.rows, weights.columns);
            for (int p = first; p < end; p++) queries_backward(dq, dout, out, *log_total.panel(p), p, p - first);
            keys_backward(first, end);
        }
        transpose(dk, dk_rows);
        transpose(dv, dv_rows);
    }

    Matrix head(const Matrix& all, int h) const { return all.some_rows(h * heads.size, heads.size); }

  private:
    static constexpr int QUERY_PANELS = 128 / LANES;  // Panels of queries per block of the backward pass.
    static constexpr int32_t NO_HEADS[6] = {};

    struct Run {
        int first, end;
    };

    void start(const Call& call, int index) {
        q = call[index];
        kv = call[index + 1];
        heads = Heads(call.instruction.integers);
        numbers = heads.numbers;
        scale = heads.scale();
        group = -1;
        seen_by.resize(kv.columns);
        reach.resize(kv.panels());
        for (int key = 0; key < kv.columns; key++) {
            Run own = seen_by[key] = queries_of(call, key, key < call.size(index + 1));
            if (key % LANES == 0) reach[key / LANES] = {own.first / LANES, 0};
            reach[key / LANES].end = std::max(reach[key / LANES].end, panels_for(own.end));
        }
    }

    // A column of padding attends only to itself.
    Run queries_of(const Call& call, int key, bool is_token) const {
        if (heads.span == Span::all) return {0, is_token ? q.columns : 0};
        int count = is_token ? call.followers(key) : 1;
        if (heads.span == Span::window) count = std::min(count, heads.length);
        if (heads.span == Span::segment && is_token)
            count = std::min(count, heads.length - call.position(key) % heads.length);
        return {key, key + count};
    }

    // The panels of keys that the first so many panels of queries may see.
    int key_panels(int query_panels) const { return heads.span == Span::all ? kv.panels() : query_panels; }
    Matrix key_head(int h) const { return head(kv, heads.group_of(h)); }
    Matrix value_head(int h) const { return head(kv, heads.groups + heads.group_of(h)); }

    template <class View>
    static auto panel_of(const View& all, int p) -> decltype(all.some_rows(0, 0)) {
        return all.some_columns(p * LANES, LANES);
    }

    template <class View>
    static auto rows_of(const View& by_key, Run run) -> decltype(by_key.some_rows(0, 0)) {
        return by_key.some_rows(run.first, run.end - run.first);
    }

    // Returns whether the head has other keys and values than the last one.
    bool take_head(int h) {
        queries.right(head(q, h), numbers);
        if (std::exchange(group, heads.group_of(h)) == heads.group_of(h)) return false;
        k_rows.left_transposed(key_head(h), numbers);
        return true;
    }

    // Finds the `runs` of keys that the queries of panel p meet, and their scores, with −∞ for masked keys.
    void compute_scores(const Matrix& scores, int p) {
        runs.clear();
        for (int keys_panel = 0; keys_panel < key_panels(p + 1); keys_panel++) {
            if (reach[keys_panel].end <= p) continue;
            if (runs.empty() || runs.back().end < keys_panel * LANES) runs.push_back({keys_panel * LANES, 0});
            runs.back().end = (keys_panel + 1) * LANES;
        }
        Lanes columns, hidden = -__builtin_inff();
        for (int lane = 0; lane < LANES; lane++) columns[lane] = p * LANES + lane;
        for (Run run : runs) {
            multiply(rows_of(scores, run), rows_of(k_rows, run), panel_of(queries, p));
            for (int key = run.first; key < run.end; key++) {
                Lanes& own = scores.data[key];
                auto [first, end] = seen_by[key];
                if (first > p * LANES) own = where_at_most(float(first), columns, own, hidden);
                if (end < (p + 1) * LANES) own = where_at_most(float(end), columns, hidden, own);
            }
        }
    }

    // Adds a run's part of a product that sums over the keys.
    void multiply_run(const Matrix& sums, const Operand& by_feature, const Matrix& by_key, Run run) {
        Into into = run.first == runs[0].first ? Into::replace : Into::add;
        paired_scores.right(rows_of(by_key, run), numbers);
        multiply(sums, by_feature.some_columns(run.first, run.end - run.first), paired_scores, into);
    }

    // Computes dq for panel p. Leaves its softmax in a slot of `weights`, and its scores' gradient in `dscores`.
    void queries_backward(const Matrix& dq, const Matrix& dout, const Matrix& out, Lanes log_total, int p, int slot) {
        Matrix own = panel_of(weights, slot), gradient = panel_of(dscores, slot);
        compute_scores(own, p);
        Lanes mean = 0.0f, factor = scale;
        for (int i = 0; i < heads.size; i++) mean += out.panel(p)[i] * dout.panel(p)[i];
        for (Run run : runs) {
            multiply(rows_of(gradient, run), rows_of(v_rows, run), panel_of(douts, p));
            for (int j = run.first; j < run.end; j++) {
                Lanes weight = own.data[j] = exp_of(own.data[j] * factor - log_total);
                gradient.data[j] = weight * factor * (gradient.data[j] - mean);
            }
            multiply_run(panel_of(dq, p), keys, gradient, run);
        }
    }

    // Adds what the panels of queries from `first` to `end` give to dk and dv.
    void keys_backward(int first, int end) {
        auto seeing = [&](int keys_panel) {
            return Run{std::max(first, reach[keys_panel].first), std::min(end, reach[keys_panel].end)};
        };
        for (int from = 0, to = 1; from < key_panels(end); from = to++) {
            Run panels = seeing(from);  // Keys that the same panels of queries see share one product.
            while (to < key_panels(end) && seeing(to).first == panels.first && seeing(to).end == panels.end) to++;
            if (panels.first >= panels.end) continue;
            Run own = {from * LANES, to * LANES}, seers = {panels.first * LANES, panels.end * LANES};
            auto add = [&](const Matrix& sums, const Matrix& by_key, const Operand& by_query) {
                Matrix block = rows_of(by_key, own).some_columns(seers.first - first * LANES, seers.end - seers.first);
                multiply(rows_of(sums, own), paired_scores.left(block, numbers), rows_of(by_query, seers), Into::add);
            };
            add(dv_rows, weights, dout_rows);
            add(dk_rows, dscores, q_rows);
        }
    }

    Matrix q, kv;
    Heads heads{NO_HEADS};
    Numbers numbers = Numbers::float32;
    float scale = 1;
    int group = -1;            // The one whose keys and values the operands hold.
    std::vector<Run> seen_by;  // For each key, the queries that see it.
    std::vector<Run> reach;    // For each panel of keys, the panels of queries that see any of them.
    std::vector<Run> runs;
    Buffer weights, dscores;
    OperandBuffer queries, keys, values, douts, paired_scores;
    // With a token in each row.
    OperandBuffer q_rows, k_rows, v_rows, dout_rows;
    Buffer dk_rows, dv_rows;
};

KERNEL(attend) {
    call.team.split(Heads(call.instruction.integers).queries, 1, [&](int first, int count) {
        Attention& attention = Attention::of_this_thread(call, 2);
        for (int h = first; h < first + count; h++) attention.forward(call[0], call[1], h);
    });
}

KERNEL(attend_backward) {
    Matrix dq = call[0], dkv = call[1], dout = call[2], out = call[3], log_totals = call[4];
    Heads heads(call.instruction.integers);
    int group_size = heads.queries / heads.groups;
    // Query heads that share their keys may be in different threads, so each has its own dk and dv at first.
    static thread_local Buffer unsummed;
    Matrix shares = group_size == 1 ? dkv : unsummed.shaped(group_size * dkv.rows, dkv.columns);
    call.team.split(heads.queries, 1, [&](int first, int count) {
        Attention& own = Attention::of_this_thread(call, 5);
        for (int h = first; h < first + count; h++) {
            own.backward(own.head(dq, h), own.head(shares, h), own.head(shares, heads.queries + h), own.head(dout, h),
                         own.head(out, h), log_totals.some_rows(h, 1), h);
        }
    });
    if (group_size == 1) return;
    call.team.each(dkv.panels(), [=](int p) {
        for (int first = 0; first < dkv.rows; first += heads.size) {
            const Lanes* from = shares.panel(p) + first * group_size;
            for (int i = 0; i < heads.size; i++) {
                Lanes sum = 0.0f;
                for (int member = 0; member < group_size; member++) sum += from[member * heads.size + i];
                dkv.panel(p)[first + i] = sum;
            }
        }
    });
}
