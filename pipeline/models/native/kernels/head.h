// The output head and its cross-entropy, exact or sampled, with the gradient. `models/loss.py` is the reference.
#pragma once

#include "linear.h"
#include "tile.h"

// Takes the columns that have a target a chunk at a time, so that it never holds all logits.
class Head {
  public:
    static constexpr int CHUNK = 256;

    Head(const Call& given, const Matrix& hidden)
        : call(given), number(given.instruction.integers[0]), tile(own_part(given.tile)), chunk(given.workspace.chunk) {
        for (int t = 0; t < tile.size; t++) {
            if (tile.targets[t] != IGNORE) scored.push_back(t);
        }
        transposed(scratch.by_token, hidden);
    }

    void forward() {
        for (int first = 0; first < int(scored.size()); first += CHUNK) score(first);
    }

    void backward(const Matrix& dhidden) {
        Matrix by_token = scratch.dby_token.shaped(scratch.by_token.rows, scratch.by_token.columns);
        by_token.clear();
        for (int first = (int(scored.size()) + CHUNK - 1) / CHUNK * CHUNK - CHUNK; first >= 0; first -= CHUNK) {
            if (chunk.head != number || chunk.first != first) score(first);
            Matrix rows = transposed(scratch.rows, chunk_gradient());
            for (int t = 0; t < count(); t++) by_token.copy_row(scored[first + t], rows, t);
        }
        transpose(dhidden, by_token);
    }

  private:
    struct Scratch {
        Buffer by_token, dby_token, rows;  // With a token in each row.
        Buffer dhidden, factors, replaced;
        std::vector<int> ranks;
        std::vector<float> corrections, target_rates;
    };

    static Scratch& scratch_of_this_thread() {
        static thread_local Scratch own;
        return own;
    }

    // The tile with this head's targets. Only the first head has a sampled softmax or soft targets.
    Tile own_part(Tile all) const {
        all.targets += number * all.stride;
        all.losses += number * all.stride;
        if (all.loss_weights) all.loss_weights += number * all.stride;
        if (number) all.draw_rates = nullptr;
        if (number) all.soft_count = 0;
        return all;
    }

    int count() const { return std::min<int>(CHUNK, scored.size() - chunk.first); }

    Rows vocabulary() const {
        return tile.draw_rates ? Rows{call.weight(), chunk.drawn.data(), int(chunk.drawn.size())} : Rows{call.weight()};
    }

    // Samples the token ids of a sampled softmax. Targets are always included, and replaced by their index among them.
    void draw() {
        std::vector<int>& ranks = scratch.ranks;
        ranks.assign(call.weight().stack.rows, 0);
        for (int target : chunk.targets) ranks[target]++;
        scratch.target_rates.clear();
        for (int id : chunk.targets) scratch.target_rates.push_back(ranks[id] > 1 ? 1 : tile.draw_rates[id]);
        chunk.drawn.clear();
        scratch.corrections.clear();
        uint32_t key = scrambled(scrambled(uint32_t(tile.places[scored[chunk.first]])) + tile.seed);
        for (int id = 0; id < int(ranks.size()); id++) {
            float rate = ranks[id] ? 1 : tile.draw_rates[id];
            if (float(scrambled(key + id * 0x9e3779b9u) >> 8) >= rate * 0x1p24f) continue;
            ranks[id] = chunk.drawn.size();
            chunk.drawn.push_back(id);
            scratch.corrections.push_back(-__builtin_logf(rate));
        }
        for (int& target : chunk.targets) target = ranks[target];
    }

    void score(int first) {
        chunk.head = number;
        chunk.first = first;
        chunk.targets.resize(count());
        Matrix rows = scratch.rows.shaped(panels_for(count()) * LANES, scratch.by_token.columns);
        rows.clear();
        for (int t = 0; t < count(); t++) {
            rows.copy_row(t, scratch.by_token, scored[first + t]);
            chunk.targets[t] = tile.targets[scored[first + t]];
        }
        Matrix hidden = transposed(chunk.hidden, rows);
        if (tile.temperature != 1) multiply_columns(hidden, [&](int) { return Lanes(1 / tile.temperature); });
        if (tile.draw_rates) draw();
        product(call.team, chunk.scores.shaped(vocabulary().count, hidden.columns), vocabulary(), hidden, FORWARD);
        if (Weight* trained = call.instruction.trained_rows) {
            Matrix own = scratch.replaced.shaped(trained->stack.rows, hidden.columns);
            product(call.team, own, {*trained}, hidden, FORWARD);
            for (int i = 0; i < own.rows; i++) chunk.scores.copy_row(trained->stack.token_ids[i], own, i);
        }
        chunk.totals.shaped(1, hidden.columns);
        call.team.each(hidden.panels(), [&](int p) { softmax(p); });
    }

    // Overwrites the logits with their gradient times the softmax's total, which is cheaper to divide by later.
    void softmax(int p) const {
        Lanes* own = chunk.scores.panel(p);
        const int* targets = &chunk.targets[p * LANES];
        const float* corrections = tile.draw_rates ? scratch.corrections.data() : nullptr;
        const float* rates = tile.draw_rates ? &scratch.target_rates[p * LANES] : nullptr;
        Lanes top = -__builtin_inff(), total = 0.0f, wanted = 0.0f;
        int rows = chunk.scores.rows, lanes = std::min(LANES, count() - p * LANES);
        Lanes* slopes = call.instruction.real ? soft_cap(own, rows) : nullptr;
        for (int i = 0; corrections && i < rows; i++) own[i] += corrections[i];
        for (int i = 0; i < rows; i++) top = larger(top, own[i]);
        for (int lane = 0; lane < lanes; lane++) wanted[lane] = own[targets[lane]][lane];
        for (int first = 0; first < rows; first += 256) {  // Summed in blocks, or small terms would be lost.
            Lanes some = 0.0f;
            for (int i = first; i < std::min(rows, first + 256); i++) some += own[i] = exp_of(own[i] - top);
            total += some;
        }
        for (int lane = 0; lane < lanes; lane++) {
            int column = scored[chunk.first + p * LANES + lane];
            tile.losses[column] = top[lane] - wanted[lane] + __builtin_logf(total[lane]);
            if (rates) {  // Only the gradient corrects for the target's own rate.
                total[lane] += own[targets[lane]][lane] * (1 / rates[lane] - 1);
                own[targets[lane]][lane] /= rates[lane];
            }
            if (!tile.soft_count) own[targets[lane]][lane] -= total[lane];
            for (int i = column * tile.soft_count; i < (column + 1) * tile.soft_count; i++) {
                own[tile.soft_ids[i]][lane] -= total[lane] * tile.soft_probabilities[i];
            }
        }
        for (int i = 0; slopes && i < rows; i++) own[i] *= slopes[i];
        *chunk.totals.panel(p) = total;
    }

    // Turns each logit z into cap·tanh(z / cap), and returns the slopes.
    Lanes* soft_cap(Lanes* logits, int rows) const {
        static thread_local Buffer scratch_slopes;
        Lanes *slopes = scratch_slopes.shaped(rows, LANES).data, cap = call.instruction.real / tile.temperature;
        Lanes inverse = 1.0f / cap;
        for (int i = 0; i < rows; i++) {
            Lanes squashed = tanh_of(logits[i] * inverse);
            logits[i] = squashed * cap;
            slopes[i] = 1.0f - squashed * squashed;
        }
        return slopes;
    }

    template <class Factor>
    static Matrix multiply_columns(const Matrix& x, const Factor& factor_of_panel) {
        for (int p = 0; p < x.panels(); p++) {
            Lanes factor = factor_of_panel(p);
            for (int i = 0; i < x.rows; i++) x.panel(p)[i] *= factor;
        }
        return x;
    }

    // Adds to the head's gradient, and returns that of the chunk's hidden states.
    Matrix chunk_gradient() {
        const Team& team = call.team;
        Matrix hidden = chunk.hidden, errors = chunk.scores;
        Matrix factors = scratch.factors.shaped(1, hidden.columns);
        factors.clear();
        for (int t = 0; t < count(); t++) {
            factors.at(0, t) = tile.loss_weights[scored[chunk.first + t]] / chunk.totals.at(0, t);
        }
        multiply_columns(hidden, [&](int p) { return *factors.panel(p); });
        Matrix dhidden = scratch.dhidden.shaped(hidden.rows, hidden.columns);
        Into into = Into::replace;
        if (Weight* trained = call.instruction.trained_rows) {
            Matrix own = scratch.replaced.shaped(trained->stack.rows, hidden.columns);
            for (int i = 0; i < own.rows; i++) {
                own.copy_row(i, errors, trained->stack.token_ids[i]);
                errors.some_rows(trained->stack.token_ids[i], 1).clear();
            }
            add_gradient(team, {*trained}, own, hidden);
            product(team, dhidden, {*trained}, own, TRANSPOSED);
            into = Into::add;
        }
        if (call.weight().stack.parts->gradient) add_gradient(team, vocabulary(), errors, hidden);
        product(team, dhidden, vocabulary(), errors, TRANSPOSED, into);
        return multiply_columns(dhidden, [&](int p) { return *factors.panel(p) / tile.temperature; });
    }

    const Call& call;
    const int number;  // Among the network's heads.
    const Tile tile;
    ScoredChunk& chunk;
    Scratch& scratch = scratch_of_this_thread();
    std::vector<int> scored;  // The columns that have a target.
};

// If the weights of the losses are known, the backward pass follows at once, and scores each chunk as it goes.
KERNEL(head) {
    if (!call.tile.loss_weights) Head(call, call[0]).forward();
}

KERNEL(head_backward) { Head(call, call[1]).backward(call[0]); }
