// Muon, AdamW and clipping on the memory of PyTorch's tensors. `muon.py` and `optimizers.py` are the definitions.
#include "products.h"
#include "sinkhorn.h"
#include "threads.h"

// A parameter, or a stretch of one. Muon has no squares, and clipping uses only the gradient.
struct Slot {
    float *weights, *gradient, *mean, *squares;
    int32_t rows, columns;
};

struct Rates {
    float lr, weight_decay, beta1, beta2, eps;
    float count;  // Of AdamW's updates, with this one.
};

inline float norm_of(const Matrix& x) {
    double total = 0;
    for (int p = 0; p < x.panels(); p++) {
        Lanes squares = 0.0f;
        for (int i = 0; i < x.rows; i++) squares += x.panel(p)[i] * x.panel(p)[i];
        total += sum_of(squares);
    }
    return __builtin_sqrt(total);
}

// Returns the divisor.
inline float to_unit_norm(const Matrix& x, float margin = 1) {
    float norm = norm_of(x) * margin + 1e-12f;
    Lanes factor = 1 / norm;
    for (int p = 0; p < x.panels(); p++) {
        for (int i = 0; i < x.rows; i++) x.panel(p)[i] *= factor;
    }
    return norm;
}

class Muon {
  public:
    void update(const Slot& slot, const Rates& rates, const float* quintics, int steps, bool bf16) {
        x.shaped(slot.rows, slot.columns);
        for (int i = 0; i < slot.rows; i++) {
            for (int column = 0; column < slot.columns; column += LANES) {
                int at = i * slot.columns + column, count = slot.columns - column;
                Lanes gradient = read_lanes(slot.gradient + at, count), mean = read_lanes(slot.mean + at, count);
                mean += (gradient - mean) * (1 - rates.beta1);
                write_lanes(slot.mean + at, mean, count);
                x.panel(column / LANES)[i] = gradient + (mean - gradient) * rates.beta1;
            }
        }
        to_unit_norm(x);
        float size = bf16 ? iterate_in_bf16(quintics, steps) : iterate_on_gram(quintics, steps);
        size *= __builtin_sqrtf(std::max(1.0f, float(slot.rows) / slot.columns));
        Lanes kept = 1 - rates.lr * rates.weight_decay, stride = rates.lr * size;
        for (int i = 0; i < slot.rows; i++) {
            for (int column = 0; column < slot.columns; column += LANES) {
                int at = i * slot.columns + column, count = slot.columns - column;
                Lanes weights = read_lanes(slot.weights + at, count);
                write_lanes(slot.weights + at, weights * kept - x.panel(column / LANES)[i] * stride, count);
            }
        }
    }

  private:
    // From G and G², in place of the latter: a·I + b·G + c·G².
    static Matrix polynomial(const Matrix& square, const Matrix& gram, const float* terms, float scale) {
        Lanes b = terms[1] * scale, c = terms[2] * scale;
        for (int p = 0; p < gram.panels(); p++) {
            Lanes* own = square.panel(p);
            for (int i = 0; i < gram.rows; i++) own[i] = own[i] * c + gram.panel(p)[i] * b;
        }
        for (int i = 0; i < gram.rows; i++) square.at(i, i) += terms[0] * scale;
        return square;
    }

    // Both iterations make `x` nearly orthogonal, and return a factor that it still lacks.
    // Here all squares are polynomials of the Gram matrix, so they commute, and their products are symmetric.
    float iterate_on_gram(const float* quintics, int steps) {
        auto product = [](const Matrix& c, const Matrix& a, const Matrix& b) {
            return multiply_symmetric(c, operand(a), operand(b));
        };
        bool tall = x.rows > x.columns;
        int side = std::min(x.rows, x.columns);
        Matrix turned = transposed(other, x);
        Matrix gram = squares[0].shaped(side, side), factor = squares[1].shaped(side, side);
        Matrix all = squares[2].shaped(side, side), spare = squares[3].shaped(side, side);
        float norm = to_unit_norm(tall ? product(gram, turned, x) : product(gram, x, turned));
        for (int step = 0; step < steps; step++) {
            Matrix own = polynomial(product(step ? factor : all, gram, gram), gram, quintics + 3 * step, 1);
            if (step + 1 < steps) product(gram, product(spare, own, gram), own);
            if (step) {
                product(spare, own, all);
                std::swap(all, spare);
            }
        }
        std::swap(x, other);
        multiply(x.shaped(other.rows, other.columns), operand(tall ? other : all), operand(tall ? all : other));
        return 1 / __builtin_sqrtf(norm);
    }

    // bf16 is too coarse to carry the Gram matrix from step to step, so each step forms it anew.
    float iterate_in_bf16(const float* quintics, int steps) {
        constexpr float MARGIN = 1.04f;  // Rounding must not lift a singular value above 1, where the quintics soar.
        bool tall = x.rows > x.columns;
        int side = std::min(x.rows, x.columns);
        Matrix gram = squares[0].shaped(side, side), square = squares[1].shaped(side, side);
        for (int step = 0; step < steps; step++) {
            if (tall) {
                multiply(gram, left.left_transposed(x, Numbers::bf16), right.right(x, Numbers::bf16));
            } else {
                multiply(gram, left.left(x, Numbers::bf16), right.right_transposed(x, Numbers::bf16));
            }
            float scale = step ? 1 : 1 / __builtin_sqrtf(to_unit_norm(gram, MARGIN));
            multiply(square, left.left(gram, Numbers::bf16), right.right(gram, Numbers::bf16));
            polynomial(square, gram, quintics + 3 * step, scale);
            multiply(x, left.left(tall ? x : square, Numbers::bf16), right.right(tall ? square : x, Numbers::bf16));
        }
        return 1;
    }

    Buffer x, other, squares[4];
    OperandBuffer left, right;
};

EXPORTED Status muon_step(int threads, const Slot* slots, int count, const Rates* rates, const float* quintics,
                          int steps, int bf16) {
    return guarded([&] {
        in_parallel(threads, count, [&](int i) {
            static thread_local Muon muon;
            muon.update(slots[i], *rates, quintics, steps, bf16);
        });
    });
}

inline void adamw_update(const Slot& slot, const Rates rates) {
    float stride = rates.lr / (1 - __builtin_pow(rates.beta1, double(rates.count)));
    float correction = 1 / __builtin_sqrt(1 - __builtin_pow(rates.beta2, double(rates.count)));
    float kept = 1 - rates.lr * rates.weight_decay;
    float *weights = slot.weights, *gradients = slot.gradient, *means = slot.mean, *squares = slot.squares;
    int size = slot.rows * slot.columns;
    _Pragma("omp simd") for (int i = 0; i < size; i++) {
        float mean = means[i] += (gradients[i] - means[i]) * (1 - rates.beta1);
        float square = squares[i] = squares[i] * rates.beta2 + gradients[i] * gradients[i] * (1 - rates.beta2);
        weights[i] = weights[i] * kept - stride * mean / (__builtin_sqrtf(square) * correction + rates.eps);
    }
}

EXPORTED Status adamw_step(int threads, const Slot* slots, int count, const Rates* rates) {
    return guarded([&] { in_parallel(threads, count, [&](int i) { adamw_update(slots[i], *rates); }); });
}

// Scales the gradients to a joint norm of at most `cap`, unless that is 0. `norm` gets the norm before.
EXPORTED Status clip_gradients(int threads, const Slot* slots, int count, float cap, float* norm) {
    return guarded([&] {
        std::unique_ptr<float[]> sums(new float[count]);
        in_parallel(threads, count, [&](int i) {
            Lanes squares = 0.0f;
            for (int at = 0, size = slots[i].rows * slots[i].columns; at < size; at += LANES) {
                Lanes values = read_lanes(slots[i].gradient + at, size - at);
                squares += values * values;
            }
            sums[i] = sum_of(squares);
        });
        double total = 0;
        for (int i = 0; i < count; i++) total += sums[i];
        *norm = __builtin_sqrt(total);
        float factor = cap / (*norm + 1e-6f);
        if (!cap || factor >= 1) return;
        in_parallel(threads, count, [&](int i) {
            float* values = slots[i].gradient;
            int size = slots[i].rows * slots[i].columns;
            _Pragma("omp simd") for (int at = 0; at < size; at++) values[at] *= factor;
        });
    });
}
