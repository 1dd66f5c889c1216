// The functions with which Python makes and prepares weights.
#pragma once

#include "weights.h"

EXPORTED const char* instruction_set() { return HAS_AMX ? "AMX" : INSTRUCTIONS; }

EXPORTED Status weight_new(Weight** made, const Stack* stack, int workers) {
    return guarded([&] { *made = new Weight(*stack, workers); });
}

EXPORTED Status weight_delete(Weight* weight) {
    return guarded([&] { delete weight; });
}

// The bytes that `weight_quantise` writes for a matrix of this shape.
EXPORTED Status quantised_size(int64_t* size, int rows, int columns) {
    *size = int64_t(panels_for(rows)) * groups_for(columns) * sizeof(ByteBlock);
    return DONE;
}

// Fills `stack.bytes[transposed]`: for each LANES rows of that matrix, all their groups.
EXPORTED Status weight_quantise(const Weight* weight, int transposed, int threads) {
    const Stack& stack = weight->stack;
    auto quantise_rows = [&](int group) {  // Takes GROUP rows of the matrix as it is stored.
        static thread_local Buffer stored, turned;
        int first = group * GROUP;
        Matrix rows = stored.shaped(std::min(GROUP, stack.rows - first), stack.columns);
        for (int i = 0; i < rows.rows; i++) weight->read_row(rows, i, first + i);
        if (transposed) {
            for (int p = 0; p < rows.panels(); p++) {
                quantise_weights(stack.bytes[1][int64_t(p) * groups_for(stack.rows) + group], rows.panel(p), rows.rows);
            }
            return;
        }
        Matrix columns = ::transposed(turned, rows);
        ByteBlock* to = stack.bytes[0] + int64_t(first / LANES) * groups_for(stack.columns);
        for (int p = 0; p < columns.panels(); p++) {
            for (int k = 0; k < columns.rows; k += GROUP)
                quantise_weights(*to++, columns.panel(p) + k, columns.rows - k);
        }
    };
    return guarded([&] { Team{threads}.each(groups_for(stack.rows), quantise_rows); });
}
