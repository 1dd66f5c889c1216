// The output head and its cross-entropy, exact or sampled, with the gradient. `models/loss.py` is the reference.
#pragma once

#include "tiles.h"
#include "weights.h"

class HeadLoss {
  public:
    // In training, `hidden` is overwritten with its gradient.
    void run(Worker& worker, Linear& head, const Batch& batch, const Tile& tile, const Matrix& hidden, bool trains) {
        scored.clear();
        for (int t = 0; t < tile.size(); t++) {
            if (batch.targets[tile.positions[t]] != IGNORE) scored.push_back(t);
        }
        // Columns without a target are left out before the product.
        transposed(tokens, hidden);
        if (trains) dtokens.shaped(tokens.rows, tokens.columns).clear();
        for (int first = 0; first < int(scored.size()); first += TILE_TOKENS) {
            int count = std::min<int>(TILE_TOKENS, scored.size() - first);
            const int* columns = &scored[first];
            chunk_rows.shaped(panels_for(count) * LANES, hidden.rows).clear();
            for (int t = 0; t < count; t++) {
                copy_row(chunk_rows, t, tokens, columns[t]);
                positions[t] = tile.positions[columns[t]];
                targets[t] = batch.targets[positions[t]];
            }
            score_chunk(worker, head, batch, count, trains);
            for (int t = 0; trains && t < count; t++) copy_row(dtokens, columns[t], chunk_rows, t);
        }
        if (trains) transpose(hidden, dtokens);
    }

  private:
    static void copy_row(const Matrix& to, int to_row, const Matrix& from, int from_row) {
        for (int p = 0; p < from.panels(); p++) to.panel(p)[to_row] = from.panel(p)[from_row];
    }

    // Samples the token ids of a sampled softmax. Targets are always included, and replaced by their index in `ids`.
    void draw(const Linear& head, const Batch& batch, int count) {
        ranks.assign(head.rows, 0);
        for (int t = 0; t < count; t++) ranks[targets[t]] = 1;
        ids.clear();
        corrections.clear();
        uint32_t key = scrambled(scrambled(uint32_t(positions[0])) + batch.seed);
        for (int id = 0; id < head.rows; id++) {
            float rate = ranks[id] ? 1 : batch.draw_rates[id];
            if (float(scrambled(key + id * 0x9e3779b9u) >> 8) >= rate * 0x1p24f) continue;
            ranks[id] = ids.size();
            ids.push_back(id);
            corrections.push_back(-__builtin_logf(rate));
        }
        for (int t = 0; t < count; t++) targets[t] = ranks[targets[t]];
        drawn.shaped(ids.size(), head.columns);
        for (int i = 0; i < drawn.rows; i++) drawn.read_row(i, head.row(ids[i]));
    }

    // Overwrites the logits with their gradient, except for a factor per token that `weighted` applies more cheaply.
    void softmax(const Batch& batch, int count) {
        factors.shaped(1, scores.columns).clear();
        for (int p = 0; p < scores.panels(); p++) {
            Lanes* own = scores.panel(p);
            Lanes top = -__builtin_inff(), total = 0.0f, wanted = 0.0f;
            int rows = scores.rows, lanes = std::min(LANES, count - p * LANES);
            for (int i = 0; batch.draw_rates && i < rows; i++) own[i] += corrections[i];
            for (int i = 0; i < rows; i++) top = larger(top, own[i]);
            for (int lane = 0; lane < lanes; lane++) wanted[lane] = own[targets[p * LANES + lane]][lane];
            for (int first = 0; first < rows; first += 256) {  // Summed in blocks, or small terms would be lost.
                Lanes some = 0.0f;
                for (int i = first; i < std::min(rows, first + 256); i++) some += own[i] = exp_of(own[i] - top);
                total += some;
            }
            for (int lane = 0, t = p * LANES; lane < lanes; lane++, t++) {
                batch.losses[positions[t]] = top[lane] - wanted[lane] + __builtin_logf(total[lane]);
                own[targets[t]][lane] -= total[lane];
                factors.at(0, t) = batch.weight / total[lane];
            }
        }
    }

    Matrix weighted(const Matrix& x) const {
        for (int p = 0; p < x.panels(); p++) {
            for (int i = 0; i < x.rows; i++) x.panel(p)[i] *= *factors.panel(p);
        }
        return x;
    }

    // In training, `chunk_rows` is overwritten with its gradient.
    void score_chunk(Worker& worker, Linear& head, const Batch& batch, int count, bool trains) {
        OperandBuffer &left = worker.left, &right = worker.right;
        bool bf16 = worker.bf16;
        transposed(chunk, chunk_rows);
        if (batch.draw_rates) {
            draw(head, batch, count);
            multiply(scores.shaped(drawn.rows, chunk.columns), left.left(drawn, bf16), right.right(chunk, bf16));
        } else {
            head.forward(worker, scores, chunk);
        }
        softmax(batch, count);
        if (!trains) return;
        weighted(chunk);
        if (batch.draw_rates) {
            left.left_transposed(drawn, bf16);
            multiply(drawn, errors.left(scores, bf16), right.right_transposed(chunk, bf16));
            head.add_rows(worker, drawn, ids.data(), ids.size());
            multiply(chunk, left, errors.right(scores, bf16));
        } else {
            head.backward(worker, chunk, scores, chunk);
        }
        transpose(chunk_rows, weighted(chunk));
    }

    std::vector<int> scored, ids, ranks;
    std::vector<float> corrections;
    int positions[TILE_TOKENS], targets[TILE_TOKENS];
    Buffer tokens, dtokens, chunk_rows;  // With a token in each row.
    Buffer chunk, drawn, scores, factors;
    OperandBuffer errors;
};
