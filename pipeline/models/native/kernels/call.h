// Gives a kernel that is written once the `Call` of the step, or that of decoding.
#pragma once

#ifdef DECODING
#include "pass.h"
#else
#include "tile.h"
#endif

// Splits the tokens of the first value into sequences.
inline std::vector<Sequence> sequences_of(const Call& call) {
    std::vector<Sequence> all;
    std::vector<int> numbers = call.sequence_numbers();
    for (int t = 0; t < call.size(); t++) {
        int number = numbers[call.token(t)];
        if (all.empty() || all.back().number != number) all.push_back({t, 0, call.position(t), number});
        all.back().count++;
    }
    return all;
}
