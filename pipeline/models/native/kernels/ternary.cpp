// Products with ternary weights of 2 bits each, in integers. The values have a token in each row.
//
// Activations are rounded to 8 bits, with a scale for each token. A second round of 8 bits can take what the first has
// left over, which makes the product nearly exact.
#include "call.h"

constexpr int PER_WORD = 16;  // Byte b of a word has the weight of column 4·s + b in its bits 2·s and 2·s + 1.

// The weights plus 1, for LANES rows of the matrix at a time. Each row's scale follows its words.
struct Packed {
    Lanes* data;
    int words;

    Packed(void* memory, const Stack& stack)
        : data(static_cast<Lanes*>(memory)), words((stack.columns + PER_WORD - 1) / PER_WORD) {}
    Lanes* block(int index) const { return data + int64_t(index) * (words + 1); }
};

EXPORTED Status packed_size(int64_t* bytes, const Weight* weight) {
    *bytes = panels_for(weight->stack.rows) * (Packed(nullptr, weight->stack).words + 1) * int64_t(sizeof(Lanes));
    return DONE;
}

static void pack_block(const Weight& weight, const Packed& packed, int block) {
    static thread_local Buffer stored, turned;
    Matrix rows = stored.shaped(std::min(LANES, weight.stack.rows - block * LANES), weight.stack.columns);
    Lanes scales = 0.0f;
    for (int i = 0; i < rows.rows; i++) {
        weight.read_row(rows, i, block * LANES + i);
        auto [tensor, start] = weight.locate(block * LANES + i);
        scales[i] = tensor.row_scales[start / rows.columns];
    }
    Matrix columns = transposed(turned, rows);
    for (int word = 0; word < packed.words; word++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Words bits = {};
            for (int i = 0; i < std::min(PER_WORD, columns.rows - word * PER_WORD); i++) {
                Floats own = columns.data[word * PER_WORD + i].part[v];
                bits |= (Words)((own < 0) - (own > 0) + 1) << (i % 4 * 8 + i / 4 * 2);
            }
            packed.block(block)[word].part[v] = (Floats)bits;
        }
    }
    packed.block(block)[packed.words] = scales;
}

// The caller's threads share the weights out.
EXPORTED Status pack_ternary(const Weight* weight, void* memory) {
    return guarded([&] {
        for (int block = 0; block < panels_for(weight->stack.rows); block++) {
            pack_block(*weight, Packed(memory, weight->stack), block);
        }
    });
}

// A token's activations in 8 bits, or what that rounding has left over.
struct Rounded {
    const Word* words;
    float scale;
    int32_t sum;
};

static void round_token(Rounded* rounds, int count, int8_t* bytes, int padded, const float* x, int size) {
    static thread_local Buffer scratch, integers;
    Ints* wholes = reinterpret_cast<Ints*>(integers.shaped(1, padded).data);
    Matrix left = scratch.shaped(1, size);
    left.read_row(0, x);
    Lanes largest = 1e-30f;
    for (int p = 0; p < left.panels(); p++) largest = larger(largest, larger(left.data[p], 0.0f - left.data[p]));
    float scale = *std::max_element(&largest[0], &largest[0] + LANES) / 127;
    for (int round = 0; round < count; round++, bytes += padded, scale /= 254) {
        Floats *values = left.data->part, sum = {};
        for (int i = 0; i < padded / WIDTH; i++) {
            Floats whole = i * WIDTH < size ? (values[i] * (1 / scale) + 0x1.8p23f) - 0x1.8p23f : Floats{};
            if (i * WIDTH < size) values[i] -= whole * scale;
            sum += whole;
            wholes[i] = __builtin_convertvector(whole, Ints);
        }
        _Pragma("omp simd") for (int i = 0; i < padded; i++) bytes[i] = reinterpret_cast<const Word*>(wholes)[i];
        rounds[round] = {reinterpret_cast<const Word*>(bytes), scale, int32_t(sum_of(sum))};
    }
}

// A block's weights with a byte each: four columns in each word.
INLINE Lanes unpacked(const Lanes* block, unsigned index) {
    EACH_VECTOR((Floats)((Words)block[index / 4].part[v] >> 2 * (index % 4) & 0x03030303));
}

// The products of one block with ROWS rounds. `weights(i)` gives the block's columns from 4·i on.
template <int ROWS, class Weights>
INLINE void multiply_packed(Lanes* results, const Weights& weights, int words, const Rounded* rounds) {
    const Word* inputs[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        results[r] = float(-rounds[r].sum);
        inputs[r] = rounds[r].words;
    }
    for (int first = 0; first < 4 * words; first += MOST_SMALL_DOTS) {
        Ints sums[ROWS][VECTORS] = {};
        for (int word = first / 4, end = std::min(words, word + MOST_SMALL_DOTS / 4); word < end; word++) {
            UNROLLED for (int i = 0; i < 4; i++) {
                Lanes own = weights(4u * word + i);
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    Words four = inputs[r][4 * word + i] + Words{};
                    UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] =
                        dot_small(sums[r][v], (Words)own.part[v], four);
                }
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                results[r].part[v] += __builtin_convertvector(small_sums(sums[r][v]), Floats);
            }
        }
    }
}

constexpr int MANY_ROWS = VECTOR_REGISTERS / 2 / VECTORS;

// For more than one token, it unpacks the block once.
NOT_INLINE static void multiply_block(const Features y, int at, const Lanes* block, int words, const Rounded* rounds,
                                      int count, int each) {
    static thread_local Buffer scratch;
    Lanes results[MANY_ROWS], *bytes = count > 2 ? scratch.shaped(4 * words, LANES).data : nullptr;
    for (int i = 0; bytes && i < 4 * words; i++) bytes[i] = unpacked(block, i);
    for (int first = 0, t = 0; first < count; first += MANY_ROWS) {
        if (bytes) multiply_packed<MANY_ROWS>(results, [=](unsigned i) { return bytes[i]; }, words, rounds + first);
        if (!bytes) multiply_packed<2>(results, [=](unsigned i) { return unpacked(block, i); }, words, rounds);
        for (int r = 0; r < std::min(MANY_ROWS, count - first); r += each) {
            Lanes sum = results[r] * rounds[first + r].scale;
            if (each == 2) sum += results[r + 1] * rounds[first + r + 1].scale;
            write_lanes(y[t++] + at, sum * block[words], y.size - at);
        }
    }
}

// The first of the `integers` is the number of rounds for each token: 1 or 2.
KERNEL(ternary_linear) {
    constexpr int TOKENS_AT_ONCE = 64;  // Their results then stay in the cache from block to block.
    static thread_local std::vector<int8_t> all_bytes;
    static thread_local std::vector<Rounded> all_rounds;
    Features y = call.rows(0), x = call.rows(1);
    Packed packed(call.instruction.data, call.weight().stack);
    int each = call.instruction.integers[0], tokens = call.size(), count = each * tokens;
    int padded = packed.words * PER_WORD;
    if (!tokens) return;
    all_bytes.resize(size_t(count) * padded);
    all_rounds.resize(count + MANY_ROWS);
    int8_t* bytes = all_bytes.data();
    Rounded* rounds = all_rounds.data();
    call.team.of(tokens < 16 ? 1 : call.team.threads).each(tokens, [=](int t) {
        round_token(rounds + each * t, each, bytes + size_t(each) * t * padded, padded, x[t], x.size);
    });
    std::fill_n(rounds + count, MANY_ROWS, rounds[0]);
    Team team = call.team.of(int64_t(count) * x.size * y.size < 1 << 17 ? 1 : call.team.threads);
    for (int first = 0; first < tokens; first += TOKENS_AT_ONCE) {
        team.each(panels_for(y.size), [=](int block) {
            multiply_block({y[first], y.size, y.stride}, block * LANES, packed.block(block), packed.words,
                           rounds + each * first, each * std::min(TOKENS_AT_ONCE, tokens - first), each);
        });
    }
}
