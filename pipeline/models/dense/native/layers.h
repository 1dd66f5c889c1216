// RMSNorm, SwiGLU and dropout, forward and backward. A gradient's name is its value's with a d in front.
#pragma once

#include "tiles.h"
#include "weights.h"

// Writes x / √(mean(x²) + ε), and the factor of each token. `unit` may be `x`.
inline void normalise(const Matrix& unit, const Matrix& factors, const Matrix& x, float eps) {
    for (int p = 0; p < x.panels(); p++) {
        const Lanes* from = x.panel(p);
        Lanes* to = unit.panel(p);
        Lanes squares = 0.0f;
        for (int i = 0; i < x.rows; i++) squares += from[i] * from[i];
        Lanes factor = *factors.panel(p) = 1.0f / sqrt_of(squares / float(x.rows) + eps);
        for (int i = 0; i < x.rows; i++) to[i] = from[i] * factor;
    }
}

inline Matrix with_norm_weight(Buffer& out, const Matrix& unit, const NormWeight& norm) {
    Matrix y = out.shaped(unit.rows, unit.columns);
    for (int p = 0; p < y.panels(); p++) {
        const Lanes* from = unit.panel(p);
        Lanes* to = y.panel(p);
        for (int i = 0; i < y.rows; i++) to[i] = from[i] * norm.values[i];
    }
    return y;
}

// The backward pass of RMSNorm and its weight. `dx` may be `dy`.
inline void norm_backward(const Worker& worker, const Matrix& dx, Into into, const Matrix& dy, const Matrix& unit,
                          const Matrix& factors, const NormWeight& norm) {
    Lanes* dweight = norm.share_of(worker);
    const float* weights = norm.values;
    for (int p = 0; p < dy.panels(); p++) {
        const Lanes *from = dy.panel(p), *units = unit.panel(p);
        Lanes* to = dx.panel(p);
        Lanes along = 0.0f;
        for (int i = 0; i < dy.rows; i++) {
            Lanes both = from[i] * units[i];
            dweight[i] += both;
            along += both * weights[i];
        }
        along = along / float(dy.rows);
        Lanes factor = *factors.panel(p);
        for (int i = 0; i < dy.rows; i++) {
            Lanes own = (from[i] * weights[i] - units[i] * along) * factor;
            to[i] = into == Into::add ? to[i] + own : own;
        }
    }
}

// A norm of the residual stream, with what its backward pass needs.
struct Normed {
    Buffer unit, factors;

    Matrix forward(Buffer& out, const Matrix& x, const NormWeight& norm, float eps) {
        normalise(unit.shaped(x.rows, x.columns), factors.shaped(1, x.columns), x, eps);
        return with_norm_weight(out, unit, norm);
    }
};

// `both` stacks the gate projection above the up projection.
inline Matrix swiglu(Buffer& out, const Matrix& both) {
    Matrix hidden = out.shaped(both.rows / 2, both.columns);
    for (int p = 0; p < both.panels(); p++) {
        const Lanes *gates = both.panel(p), *ups = gates + hidden.rows;
        Lanes* to = hidden.panel(p);
        for (int i = 0; i < hidden.rows; i++) to[i] = gates[i] * ups[i] / (1.0f + exp_of(0.0f - gates[i]));
    }
    return hidden;
}

// In position: overwrites `both` with its gradient, and `dhidden` with the recomputed hidden activations.
inline void swiglu_backward(const Matrix& both, const Matrix& dhidden) {
    for (int p = 0; p < both.panels(); p++) {
        Lanes *gates = both.panel(p), *ups = gates + dhidden.rows, *hidden = dhidden.panel(p);
        for (int i = 0; i < dhidden.rows; i++) {
            Lanes open = 1.0f / (1.0f + exp_of(0.0f - gates[i]));
            Lanes silu = gates[i] * open, up = ups[i], gradient = hidden[i];
            gates[i] = gradient * up * (open + silu - silu * open);
            ups[i] = gradient * silu;
            hidden[i] = silu * up;
        }
    }
}

// Counter-based dropout: the mask is a hash of the seed, the token's index in the batch, the site and the feature.
class Dropout {
  public:
    void start(const Tile& tile, uint32_t seed, int columns) {
        Matrix all = keys.shaped(1, columns);
        all.clear();
        for (int t = 0; t < tile.size(); t++) {
            *reinterpret_cast<Word*>(&all.at(0, t)) = scrambled(scrambled(uint32_t(tile.positions[t])) ^ seed);
        }
    }

    // `to` may be `from`. The backward pass is the same operation.
    Matrix apply(const Matrix& to, Into into, const Matrix& from, float rate, int site) const {
        Words threshold = Words{} + uint32_t(rate * 4294967295.0);
        float scale = 1 / (1 - rate);
        for (int p = 0; p < from.panels(); p++) {
            const Lanes *source = from.panel(p), key = *keys.panel(p);
            Lanes* target = to.panel(p);
            for (int i = 0; i < from.rows; i++) {
                Lanes kept = source[i] * scale;
                uint32_t counter = (uint32_t(site) << 16 | i) * 0x9e3779b9u;
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    if (rate) kept.part[v] = scrambled((Words)key.part[v] + counter) >= threshold ? kept.part[v] : 0;
                }
                target[i] = into == Into::add ? target[i] + kept : kept;
            }
        }
        return to;
    }

  private:
    Buffer keys;
};
