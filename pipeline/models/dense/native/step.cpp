// The forward and the backward pass of the dense decoder. `network.py` is the reference.
//
// Threads split the rows, not the operations: each takes its tiles through the whole model, so that activations stay
// in its own cache, and adds to gradients of its own. The gradients are summed when all tiles are done.
#include "attention.h"
#include "head.h"
#include "threads.h"

struct Shape {
    int32_t layers, workers, threads;
    Heads heads;
    int32_t qk_norm, tied, bf16;
    float eps, dropout, input_dropout;
    const float* cos_sin;
};

struct Block {
    NormWeight attention_norm, head_norms[2], mlp_norm;
    Linear qkv, out, gate_up, down;
};

struct BlockActivations {
    Normed attention_input, mlp_input;
    Attended attended;
    Buffer gate_up;
};

struct Workspace : Worker {
    std::unique_ptr<BlockActivations[]> blocks;
    Normed final_input;
    Attention attention;
    Dropout dropout;
    HeadLoss loss;
    std::vector<int> ids;
    Buffer stream, normed, branch, hidden, dqkv;
};

class Decoder {
  public:
    // The parameters come in the order in which they are bound here.
    Decoder(const Shape& given, const Parameter* next)
        : shape(given), blocks(new Block[given.layers]), workspaces(new Workspace[given.workers]) {
        auto bind_linear = [&](Linear& linear, int parts) {
            linear.bind(std::exchange(next, next + parts), parts, shape.workers);
            linears.push_back(&linear);
        };
        auto bind_norm = [&](NormWeight& norm) {
            norm.bind(*next++, shape.workers);
            norms.push_back(&norm);
        };
        bind_linear(embedding, 1);
        if (!shape.tied) bind_linear(own_head, 1);
        bind_norm(final_norm);
        for (Block* block = blocks.get(); block < blocks.get() + shape.layers; block++) {
            bind_norm(block->attention_norm);
            bind_linear(block->qkv, 3);
            for (int i = 0; shape.qk_norm && i < 2; i++) bind_norm(block->head_norms[i]);
            bind_linear(block->out, 1);
            bind_norm(block->mlp_norm);
            bind_linear(block->gate_up, 2);
            bind_linear(block->down, 1);
        }
        for (int number = 0; number < shape.workers; number++) {
            workspaces[number].number = number;
            workspaces[number].bf16 = shape.bf16;
            workspaces[number].blocks.reset(new BlockActivations[shape.layers]);
        }
    }

    bool has_ids_of(const Batch& batch) const {
        auto known = [&](int64_t id) { return id >= 0 && id < embedding.rows; };
        for (int position = 0; position < batch.rows * batch.length; position++) {
            if (!known(batch.tokens[position])) return false;
            if (!known(batch.targets[position]) && batch.targets[position] != IGNORE) return false;
        }
        return true;
    }

    void run(const Batch& batch, bool trains) {
        in_parallel(shape.threads, linears.size(), [&](int i) {
            static thread_local Buffer scratch;
            bool is_table = linears[i] == &embedding || linears[i] == &own_head;
            if (!is_table || (linears[i] == &head() && !batch.draw_rates)) {
                linears[i]->pack(scratch, shape.bf16, trains);
            }
        });
        std::vector<Tile> tiles = tiles_of(batch, shape.workers);
        in_parallel(shape.threads, shape.workers, [&](int number) {
            for (const Tile& tile : tiles) {
                if (tile.worker != number) continue;
                forward(workspaces[number], batch, tile, trains);
                if (trains) backward(workspaces[number], tile);
            }
        });
        if (trains) collect();
    }

  private:
    Linear& head() { return shape.tied ? embedding : own_head; }
    const NormWeight* head_norms(const Block& block) const { return shape.qk_norm ? block.head_norms : nullptr; }

    void drop_inputs(const Workspace& own, const Matrix& x) const {
        if (shape.input_dropout) own.dropout.apply(x, Into::replace, x, shape.input_dropout, 2 * shape.layers);
    }

    void forward(Workspace& own, const Batch& batch, const Tile& tile, bool trains) {
        int columns = panels_for(tile.size()) * LANES;
        float dropout = trains ? shape.dropout : 0;
        own.attention.start(tile, shape.heads, shape.cos_sin, batch.length, columns, shape.bf16);
        own.dropout.start(tile, batch.seed, columns);
        own.ids.resize(tile.size());
        own.by_token.shaped(tile.size(), embedding.columns);
        for (int t = 0; t < tile.size(); t++) {
            own.ids[t] = batch.tokens[tile.positions[t]];
            own.by_token.read_row(t, embedding.row(own.ids[t]));
        }
        Matrix x = transpose(own.stream.shaped(embedding.columns, columns), own.by_token);
        if (trains) drop_inputs(own, x);
        for (int layer = 0; layer < shape.layers; layer++) {
            Block& block = blocks[layer];
            BlockActivations& saved = own.blocks[trains ? layer : 0];
            Matrix normed = saved.attention_input.forward(own.normed, x, block.attention_norm, shape.eps);
            block.qkv.forward(own, saved.attended.qkv, normed);
            Matrix attended = own.attention.forward(saved.attended, head_norms(block), shape.eps);
            own.dropout.apply(x, Into::add, block.out.forward(own, own.branch, attended), dropout, 2 * layer);

            normed = saved.mlp_input.forward(own.normed, x, block.mlp_norm, shape.eps);
            Matrix hidden = swiglu(own.hidden, block.gate_up.forward(own, saved.gate_up, normed));
            own.dropout.apply(x, Into::add, block.down.forward(own, own.branch, hidden), dropout, 2 * layer + 1);
        }
        Matrix normed = own.final_input.forward(own.normed, x, final_norm, shape.eps);
        own.loss.run(own, head(), batch, tile, normed, trains);
    }

    // Starts from the gradient that the loss left in `normed`. `stream` now holds the residual stream's gradient.
    void backward(Workspace& own, const Tile& tile) {
        Matrix dx = own.stream;
        auto through_norm = [&](const Normed& input, const NormWeight& norm, Into into) {
            norm_backward(own, dx, into, own.normed, input.unit, input.factors, norm);
        };
        auto through_dropout = [&](int site) {
            return shape.dropout ? own.dropout.apply(own.branch, Into::replace, dx, shape.dropout, site) : dx;
        };
        through_norm(own.final_input, final_norm, Into::replace);
        for (int layer = shape.layers - 1; layer >= 0; layer--) {
            Block& block = blocks[layer];
            BlockActivations& saved = own.blocks[layer];
            Matrix dbranch = through_dropout(2 * layer + 1);
            block.down.input_gradient(own, own.hidden, dbranch);
            swiglu_backward(saved.gate_up, own.hidden);
            block.down.add_gradient(own, dbranch, own.hidden);
            Matrix normed = with_norm_weight(own.normed, saved.mlp_input.unit, block.mlp_norm);
            block.gate_up.backward(own, own.normed, saved.gate_up, normed);
            through_norm(saved.mlp_input, block.mlp_norm, Into::add);

            Matrix dattended = block.out.backward(own, own.hidden, through_dropout(2 * layer), saved.attended.out);
            Matrix dqkv = own.attention.backward(own, own.dqkv, saved.attended, dattended, head_norms(block));
            normed = with_norm_weight(own.normed, saved.attention_input.unit, block.attention_norm);
            block.qkv.backward(own, own.normed, dqkv, normed);
            through_norm(saved.attention_input, block.attention_norm, Into::add);
        }
        drop_inputs(own, dx);
        embedding.add_rows(own, transposed(own.by_token, dx), own.ids.data(), tile.size());
    }

    void collect() {
        in_parallel(shape.threads, shape.threads, [&](int part) {
            for (Linear* linear : linears) {
                int64_t rows = linear->rows;
                linear->collect(rows * part / shape.threads, rows * (part + 1) / shape.threads);
            }
            for (size_t i = part; i < norms.size(); i += shape.threads) norms[i]->collect();
        });
    }

    Shape shape;
    Linear embedding, own_head;
    NormWeight final_norm;
    std::unique_ptr<Block[]> blocks;
    std::vector<Linear*> linears;
    std::vector<NormWeight*> norms;
    std::unique_ptr<Workspace[]> workspaces;
};

EXPORTED Status decoder_new(Decoder** made, const Shape* shape, const Parameter* parameters) {
    return guarded([&] { *made = new Decoder(*shape, parameters); });
}

EXPORTED Status decoder_run(Decoder* decoder, const Batch* batch, int trains) {
    return decoder->has_ids_of(*batch) ? guarded([&] { decoder->run(*batch, trains); }) : BAD_INPUT;
}

EXPORTED Status decoder_delete(Decoder* decoder) {
    return guarded([&] { delete decoder; });
}
