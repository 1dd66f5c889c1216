// Trains models of odd shapes for a step without Python, and prints the loss, the gradient's norm and the next loss.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "step.cpp"
#include "updates.cpp"

uint32_t draws = 0;

int between(int least, int most) { return least + scrambled(++draws) % (most - least + 1); }

std::vector<float> noise(int count, float mean, float size) {
    std::vector<float> values(count);
    for (float& value : values) value = mean + size * between(-1000, 1000) / 1000;
    return values;
}

void train(bool bf16) {
    Shape shape = {};
    shape.layers = between(1, 2);
    shape.workers = between(1, 3);
    shape.threads = between(1, 3);
    shape.heads.groups = between(1, 2);
    shape.heads.queries = shape.heads.groups * between(1, 2);
    shape.heads.size = 2 * between(1, 18);
    shape.qk_norm = between(0, 1);
    shape.tied = between(0, 1);
    shape.bf16 = bf16;
    shape.eps = 1e-6f;
    shape.dropout = shape.input_dropout = 0.2f * between(0, 1);
    int width = between(3, 70), hidden = between(1, 70), ids = between(2, 99);
    int rows = between(1, 3), length = between(0, 3) ? between(1, 50) : between(250, 290);
    std::vector<float> cos_sin = noise(length * shape.heads.size, 0, 1), rates = noise(ids, 0.5f, 0.4f);
    shape.cos_sin = cos_sin.data();

    // Each array has memory of its own, so that a sanitiser sees where it ends.
    std::vector<std::vector<float>> memory;
    std::vector<Parameter> parameters;
    std::vector<Slot> slots;
    auto add = [&](int height, int columns, float mean) {
        memory.push_back(noise(height * columns, mean, 0.2f));
        for (int i = 0; i < 3; i++) memory.emplace_back(height * columns);
        auto own = memory.end() - 4;
        parameters.push_back({own[0].data(), own[1].data(), height, columns});
        slots.push_back({own[0].data(), own[1].data(), own[2].data(), own[3].data(), height, columns});
    };
    for (int i = shape.tied; i < 2; i++) add(ids, width, 0);
    add(width, 1, 1);
    for (int layer = 0; layer < shape.layers; layer++) {
        add(width, 1, 1);
        for (int heads : {shape.heads.queries, shape.heads.groups, shape.heads.groups}) {
            add(heads * shape.heads.size, width, 0);
        }
        for (int i = 0; i < 2 * shape.qk_norm; i++) add(shape.heads.size, 1, 1);
        add(width, shape.heads.queries * shape.heads.size, 0);
        add(width, 1, 1);
        for (int i = 0; i < 2; i++) add(hidden, width, 0);
        add(width, hidden, 0);
    }

    std::vector<int64_t> tokens(rows * length), targets(rows * length), documents(rows * length);
    for (int place = 0; place < rows * length; place++) {
        tokens[place] = between(0, ids - 1);
        targets[place] = place && between(0, 4) == 0 ? IGNORE : between(0, ids - 1);
        documents[place] = place ? documents[place - 1] + (between(0, 20) == 0) : 0;
    }
    std::vector<float> losses(rows * length);
    Batch batch = {tokens.data(), targets.data(), nullptr, nullptr, losses.data(), rows, length, 0.1f, 7};
    if (between(0, 1)) batch.documents = documents.data();
    if (between(0, 1)) batch.draw_rates = rates.data();

    Decoder* decoder;
    auto loss = [&](bool trains) {
        double sum = decoder_run(decoder, &batch, trains) == DONE ? 0 : __builtin_nan("");
        for (float one : losses) sum += one;
        return sum;
    };
    decoder_new(&decoder, &shape, parameters.data());
    double before = loss(true);
    float norm, quintics[] = {7.7f, -22.1f, 16.2f, 3.2f, -2.35f, 0.48f};
    Rates steps = {0.002f, 0.1f, 0.9f, 0.95f, 1e-3f, 1};
    clip_gradients(shape.threads, slots.data(), slots.size(), 0.5f, &norm);
    muon_step(shape.threads, slots.data(), slots.size(), &steps, quintics, 2, bf16);
    adamw_step(shape.threads, slots.data(), slots.size(), &steps);
    batch.draw_rates = nullptr;
    std::printf("%g %g %g\n", before, norm, loss(false));
    decoder_delete(decoder);
}

// The argument is the number of models.
int main(int, char** arguments) {
    for (int model = 0; model < std::atoi(arguments[1]); model++) train(model % 2);
}
