// What a kernel of the step works on: one tile of a flat batch, with a token in each column of every matrix.
#pragma once

#include "program.h"

constexpr int64_t IGNORE = -100;

// The tokens of one tile, as in `FlatBatch`. `step.py` mirrors it.
struct Tile {
    const int64_t *tokens, *targets, *positions, *ends, *places;
    const float* loss_weights;  // The weight of each target's loss in the gradient. Null until they are known.
    float* losses;
    const float* draw_rates;  // Null for the exact softmax.
    const float* cos_sin;     // For each position and pair of channels.
    const int64_t* soft_ids;  // With their probabilities, `soft_count` for each token. They replace its target.
    const float* soft_probabilities;
    const int64_t* needed;    // The columns that the last block's results are needed for.
    int32_t soft_count, needed_count;
    int32_t first;            // The index of its first token in the flat batch, from which `ends` count.
    int32_t size;
    int32_t worker, workspace;
    uint32_t seed;
    float temperature;

    int columns() const { return panels_for(size) * LANES; }
    // The column after the last one that attends to this one. A column of padding attends only to itself.
    int end(int column) const { return column < size ? ends[column] - first : column + 1; }
};

// The softmax of the targets that the head has scored last, which its backward pass need not compute again.
struct ScoredChunk {
    int first = -1;
    std::vector<int> drawn, targets;
    Buffer hidden, scores, totals;
};

// The memory of a tile, from its forward pass to the end of its backward pass.
struct Workspace {
    std::vector<Buffer> buffers;
    Buffer angles;  // RoPE's cosines and sines. Empty until a kernel needs them.
    ScoredChunk chunk;
};

struct Call {
    const Instruction<Call>& instruction;
    const Tile& tile;
    const Team& team;
    Workspace& workspace;

    Matrix operator[](int index) const {
        const Value& value = instruction.values[index];
        Matrix all = workspace.buffers[value.buffer].some_rows(value.first, value.size);
        return all.some_columns(0, panels() * LANES);
    }
    int size() const { return instruction.is_narrow ? tile.needed_count : tile.size; }
    // A product over no columns would write nothing, so there is always a panel, if only of zeros.
    int panels() const { return panels_for(std::max(1, size())); }
    int64_t place(int column) const { return tile.places[instruction.is_narrow ? tile.needed[column] : column]; }
    Weight& weight() const { return *instruction.weight; }

    // Calls `body(p)` for each panel of tokens.
    template <class Body>
    void each_panel(const Body& body) const {
        team.each(panels(), body);
    }
};

#define KERNEL(name) EXPORTED void name(const Call& call)
