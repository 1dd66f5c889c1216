// Cuts a batch into tiles: runs of whole documents that one thread takes through the forward and the backward pass.
#pragma once

#include <vector>

#include "matrix.h"

constexpr int TILE_TOKENS = 256;  // A longer document is a tile of its own.
constexpr int64_t IGNORE = -100;

struct Batch {
    const int64_t* tokens;
    const int64_t* targets;
    const int64_t* documents;  // Null where each row is one document. A document's tokens are contiguous.
    const float* draw_rates;   // Null for the exact softmax.
    float* losses;             // Written at each position that has a target.
    int32_t rows, length;
    float weight;  // The weight of each target's loss in the gradient.
    uint32_t seed;
};

struct Tile {
    std::vector<int> positions;  // The index in the flattened batch of each column's token.
    std::vector<int> starts;  // The first column of each column's document.
    int worker = 0;

    int size() const { return positions.size(); }
};

// What follows a document's last target is left out, since no target sees it.
inline std::vector<Tile> tiles_of(const Batch& batch, int workers) {
    int size = batch.rows * batch.length;
    int most = std::min(TILE_TOKENS, panels_for((size + workers - 1) / workers) * LANES);
    std::vector<Tile> tiles;
    for (int first = 0, end; first < size; first = end) {
        int used = 0;
        end = first;
        do {
            if (batch.targets[end++] != IGNORE) used = end - first;
        } while (end % batch.length && (!batch.documents || batch.documents[end] == batch.documents[first]));
        if (!used) continue;
        if (tiles.empty() || tiles.back().size() + used > most) tiles.emplace_back();
        Tile& tile = tiles.back();
        tile.starts.resize(tile.size() + used, tile.size());
        for (int position = first; position < first + used; position++) tile.positions.push_back(position);
    }
    // Tiles are assigned by size, and not as threads come free, so that the order of summation is always the same.
    std::vector<int> loads(workers);
    for (Tile& tile : tiles) {
        tile.worker = std::min_element(loads.begin(), loads.end()) - loads.begin();
        loads[tile.worker] += tile.size();
    }
    return tiles;
}
