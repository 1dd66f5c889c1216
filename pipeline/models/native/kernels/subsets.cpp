// Kernels that choose tokens for a subset, whose number is the first of their `integers`.
#include "call.h"

static std::vector<int>& emptied(const Call& call, int offset = 0) {
    std::vector<int>& subset = call.workspace.subsets[call.instruction.integers[0] + offset];
    subset.clear();
    return subset;
}

// The tokens in one segment of their sequence. The index −1 stands for any segment.
KERNEL(choose_segment) {
    std::vector<int>& subset = emptied(call);
    int length = call.instruction.integers[1], index = call.instruction.integers[2];
    for (int t = 0; t < call.size(); t++) {
        if (index < 0 || call.position(t) / length == index) subset.push_back(t);
    }
}

// So many tokens that are in no sequence.
KERNEL(choose_new) { emptied(call).resize(call.instruction.integers[1]); }

// Each row of a weight becomes such a token.
KERNEL(rows_as_tokens) {
    const Stack& stack = call.weight().stack;
    call.elementwise([] { return Lanes(0.0f); });
    for (int row = 0; row < stack.rows; row++) {
        for (int i = 0; i < stack.columns; i++) call.at(0, row, i) = call.weight().vector()[row * stack.columns + i];
    }
}

#ifndef DECODING
KERNEL(rows_as_tokens_gradient) {
    static thread_local Buffer scratch;
    Matrix by_token = transposed(scratch, call[0]);
    for (int row = 0; row < call.size(); row++) call.weight().add_row_to_gradient(call.team.worker, row, by_token, row);
}
#endif

// Gives each token to the experts with the highest score plus bias. Each expert has a subset, and a feature of the
// first value, which becomes 1 for its tokens and else 0. `data` counts each expert's tokens, unless it is null.
KERNEL(route) {
    int experts = call.instruction.values[0].size, top = call.instruction.integers[1];
    std::vector<int>* subsets = &emptied(call);
    for (int expert = 1; expert < experts; expert++) emptied(call, expert);
    call.elementwise([] { return Lanes(0.0f); });
    std::vector<float> scores(experts);
    for (int t = 0; t < call.size(); t++) {
        for (int expert = 0; expert < experts; expert++) {
            scores[expert] = call.at(1, t, expert) + call.weight().vector()[expert];
        }
        for (int rank = 0; rank < top; rank++) {
            int best = std::max_element(scores.begin(), scores.end()) - scores.begin();
            scores[best] = -__builtin_inff();
            if (!std::exchange(call.at(0, t, best), 1)) subsets[best].push_back(t);  // NaNs may choose one twice.
        }
    }
    int64_t* loads = static_cast<int64_t*>(call.instruction.data);
    for (int expert = 0; loads && expert < experts; expert++) {
        __atomic_fetch_add(loads + expert, subsets[expert].size(), __ATOMIC_RELAXED);
    }
}
