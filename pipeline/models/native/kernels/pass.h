// What a kernel of decoding works on: new tokens, whose earlier ones are in a cache.
//
// The step has a token in each lane, which would waste all lanes but one on a single token. Here a token's features lie
// side by side.
#pragma once

#include "program.h"

constexpr int LEAST_SHARED = 1 << 15;  // Work on fewer numbers isn't worth a second thread.

// `decoding.py` mirrors it. Each token of the cache has a slot, and each sequence a row.
struct Pass {
    const int64_t *ids, *positions, *slots, *rows;
    const int64_t* parents;  // For each slot, that of the token before it, or −1.
    const float* cos_sin;
    float* cache;   // [planes, capacity, plane size]. A plane holds one head's key and value.
    float* states;  // [rows, state size]: those of all recurrences.
    float* hidden;  // [new tokens, width]: what the blocks write, and the head reads.
    float* logits;
    int32_t size, capacity, plane_size, state_size, threads;

    float* cached(int plane, int slot) const { return cache + (int64_t(plane) * capacity + slot) * plane_size; }
};

struct Workspace {
    std::vector<std::vector<float>> buffers;
    std::vector<std::vector<int>> subsets;
    std::vector<std::vector<int>> contexts;  // For each token, the slots of its sequence so far.
    Buffer rows, x, y;
};

struct Call {
    const Instruction& instruction;
    const Program& program;
    const Pass& pass;
    const Team& team;
    Workspace& workspace;

    const std::vector<int>& subset(int index = 0) const { return workspace.subsets[instruction.values[index].subset]; }
    int size(int index = 0) const { return subset(index).size(); }
    int token(int row) const { return subset()[row]; }
    int position(int row) const { return pass.positions[token(row)]; }
    Weight& weight() const { return *instruction.weight; }

    Features operator[](int index) const {
        const Value& value = instruction.values[index];
        return {workspace.buffers[value.buffer].data() + value.first, value.size, program.buffer_sizes[value.buffer]};
    }

    Features rows(int index) const { return (*this)[index]; }
    float& at(int index, int row, int feature) const { return (*this)[index][row][feature]; }
    std::vector<int> sequence_numbers() const { return {pass.rows, pass.rows + pass.size}; }

    // `offset` is in floats, from the start of a row's states.
    States states(int offset, int) const {
        return {reinterpret_cast<Lanes*>(pass.states + offset), pass.state_size / LANES};
    }

    Team team_for(int64_t numbers) const { return team.of(numbers < LEAST_SHARED ? 1 : team.threads); }

    template <class Body>
    void each_token(const Body& body) const {
        team_for(int64_t(size()) * instruction.values[0].size).each(size(), body);
    }

    // Sets each number of the first value to a function of those in the same place of the values INDEX.
    template <int... INDEX, class Function>
    void elementwise(const Function& function) const {
        auto run = [&](Features y, auto... x) {
            each_token([=](int t) {
                for (int i = 0, left = y.size; left > 0; i += LANES, left -= LANES) {
                    write_lanes(y[t] + i, function(read_lanes(x[t] + i, left)...), left);
                }
            });
        };
        run((*this)[0], (*this)[INDEX]...);
    }
};
