// Runs a program over the tiles of a batch, to score it or to train on it.
//
// With several workers, each takes its own tiles through the whole model, so that activations stay in its cache, and
// adds to gradients of its own. With one worker, all threads share each kernel, and there is one copy of the gradients.
#include "arithmetic.h"
#include "attention.h"
#include "exports.h"
#include "head.h"
#include "layers.h"

typedef std::vector<Workspace> Workspaces;

EXPORTED Status workspaces_new(Workspaces** made) {
    return guarded([&] { *made = new Workspaces; });
}

EXPORTED Status workspaces_delete(Workspaces* workspaces) {
    return guarded([&] { delete workspaces; });
}

EXPORTED Status has_byte_products(int* answer) {
    *answer = HAS_BYTE_PRODUCTS && !HAS_AMX;  // AMX is faster in bf16 than vectors are in 8 bits.
    return DONE;
}

EXPORTED Status has_int16_products(int* answer) {
    *answer = HAS_INT16_PRODUCTS;
    return DONE;
}

static void start_tile(Workspace& workspace, const Program& program, const Tile& tile) {
    if (int(workspace.buffers.size()) < program.buffers) workspace.buffers.resize(program.buffers);
    for (int i = 0; i < program.buffers; i++) {
        // Room that is never written costs nothing, whereas growing in small steps would leave holes in the heap.
        if (tile.size > 128 && !workspace.buffers[i].data)
            workspace.buffers[i].shaped(program.buffer_sizes[i], (tile.size + 511) / 512 * 512);
        workspace.buffers[i].shaped(program.buffer_sizes[i], std::max(tile.size, program.least_tokens));
    }
    if (int(workspace.subsets.size()) < program.subsets) workspace.subsets.resize(program.subsets);
    workspace.subsets[0].resize(tile.size);
    for (int t = 0; t < tile.size; t++) workspace.subsets[0][t] = t;
    workspace.rotated = workspace.chunk.head = -1;
}

// Runs the instructions from `first` to `end`. Unless `first` is 0, each tile's workspace has run those before.
EXPORTED Status run_tiles(Workspaces* workspaces, const Program* program, int first, int end, const Tile* tiles,
                          int count, int workers, int threads) {
    auto work = [&](int worker) {
        Team team{workers > 1 ? 1 : threads, worker};
        for (const Tile* tile = tiles; tile < tiles + count; tile++) {
            if (tile->worker != worker) continue;
            Workspace& workspace = (*workspaces)[tile->workspace];
            if (!first) start_tile(workspace, *program, *tile);
            for (int i = first; i < end; i++) {
                program->instructions[i].kernel({program->instructions[i], *tile, team, workspace});
            }
        }
    };
    return guarded([&] {
        if (int(workspaces->size()) < std::max(count, workers)) workspaces->resize(std::max(count, workers));
        if (workers > 1) return in_parallel(threads, workers, work);
        WithoutSubnormals mode;
        AmxRegisters registers;
        work(0);
    });
}

EXPORTED Status pack_weights(Weight* const* weights, int count, int with_transposes, int threads) {
    return guarded([&] { in_parallel(threads, count, [&](int i) { weights[i]->pack(with_transposes); }); });
}

EXPORTED Status collect_gradients(Weight* const* weights, int count, int threads) {
    return guarded([&] {
        in_parallel(threads, threads, [&](int part) {
            for (int i = 0; i < count; i++) {
                int64_t rows = weights[i]->stack.rows;
                weights[i]->collect(rows * part / threads, rows * (part + 1) / threads);
            }
        });
    });
}

EXPORTED Status sparse_rows(const Weight* weight, int64_t* most) {
    *most = weight->sparse_rows();
    return DONE;
}

EXPORTED Status collect_sparse(Weight* weight, int64_t* rows, float* values, int64_t* count) {
    *count = weight->collect_sparse(rows, values);
    return DONE;
}
