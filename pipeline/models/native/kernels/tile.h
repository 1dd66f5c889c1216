// What a kernel of the step works on: one tile of a flat batch, with a token in each column of every matrix.
#pragma once

#include "program.h"

constexpr int64_t IGNORE = -100;

// The tokens of one tile, as in `FlatBatch`. `step.py` mirrors it.
struct Tile {
    const int64_t *positions, *ends, *parents, *places;
    // Each of these four has several arrays, `stride` apart: one for each kind of id, or for each head.
    const int64_t *ids, *targets;
    const float* loss_weights;  // The weight of each target's loss in the gradient. Null until they are known.
    float* losses;
    const float* draw_rates;  // Null for the exact softmax.
    const float* cos_sin;     // For each position and pair of channels.
    const int64_t* soft_ids;  // With their probabilities, `soft_count` for each token. They replace its target.
    const float* soft_probabilities;
    const bool* is_needed;  // Whether the last block's result is needed for a token.
    int32_t soft_count, stride;
    int32_t first;  // The index of its first token in the flat batch, from which `ends` and `parents` count.
    int32_t size;
    int32_t worker, workspace;
    uint32_t seed;
    float temperature;
};

// The softmax of the targets that a head has scored last, which its backward pass need not compute again.
struct ScoredChunk {
    int head = -1, first = 0;
    std::vector<int> drawn, targets;
    Buffer hidden, scores, totals;
};

// The memory of a tile, from its forward pass to the end of its backward pass.
struct Workspace {
    std::vector<Buffer> buffers, states;
    std::vector<std::vector<int>> subsets;  // The tile's tokens in each.
    Buffer angles;                          // RoPE's cosines and sines, for the subset `rotated`.
    int rotated = -1;
    ScoredChunk chunk;
};

struct Call {
    const Instruction& instruction;
    const Tile& tile;
    const Team& team;
    Workspace& workspace;

    const std::vector<int>& subset(int index = 0) const { return workspace.subsets[instruction.values[index].subset]; }
    int size(int index = 0) const { return subset(index).size(); }
    // A product over no columns would write nothing, so there is always a panel, if only of zeros.
    int panels(int index = 0) const { return panels_for(std::max(1, size(index))); }
    int token(int column) const { return subset()[column]; }
    int position(int column) const { return tile.positions[token(column)]; }
    // How many tokens attend to this one, with itself.
    int followers(int column) const { return tile.ends[token(column)] - tile.first - token(column); }
    Weight& weight() const { return *instruction.weight; }

    Matrix operator[](int index) const {
        const Value& value = instruction.values[index];
        Matrix all = workspace.buffers[value.buffer].some_rows(value.first, value.size);
        return all.some_columns(0, panels(index) * LANES);
    }

    // A value that has a token in each row, as `to_rows` writes it.
    Features rows(int index) const {
        const Value& value = instruction.values[index];
        const Buffer& buffer = workspace.buffers[value.buffer];
        return {reinterpret_cast<float*>(buffer.data), value.size, buffer.rows};
    }

    float& at(int index, int column, int feature) const { return (*this)[index].at(feature, column); }

    std::vector<int> sequence_numbers() const {
        std::vector<int> numbers(tile.size);
        for (int t = 1; t < tile.size; t++) numbers[t] = numbers[t - 1] + !tile.positions[t];
        return numbers;
    }

    // Memory that lasts from call to call, under a number that the program has given it.
    Lanes* memory(int number, int lanes) const {
        if (int(workspace.states.size()) <= number) workspace.states.resize(number + 1);
        return workspace.states[number].shaped(lanes, LANES).data;
    }

    States states(int number, int lanes) const {
        return {memory(number, (sequence_numbers().back() + 1) * lanes), lanes};
    }

    // Calls `body(p)` for each panel of tokens.
    template <class Body>
    void each_panel(const Body& body) const {
        team.each(panels(), body);
    }

    // Sets each number of the first value to a function of those in the same place of the values INDEX.
    template <int... INDEX, class Function>
    void elementwise(const Function& function) const {
        auto run = [&](Matrix y, auto... x) {
            auto panel = [function, count = y.rows](Lanes* to, auto*... from) {
                for (int i = 0; i < count; i++) to[i] = function(from[i]...);
            };
            each_panel([=](int p) { panel(y.panel(p), x.panel(p)...); });
        };
        run((*this)[0], (*this)[INDEX]...);
    }
};
