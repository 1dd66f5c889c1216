// Activation functions. For each, `apply_…` computes y from x, and `reverse_…` turns dy into dx.
#include "call.h"

INLINE Lanes magnitude(const Lanes& x) { return larger(x, 0.0f - x); }
INLINE Lanes sign_of(const Lanes& x) { return where_at_most(x, 0.0f, where_at_most(0.0f, x, 0.0f, -1.0f), 1.0f); }

// log(1 + x) for x from 0 to 1, as 2·artanh(x / (2 + x)).
INLINE Lanes log1p_of(const Lanes& x) {
    Lanes s = x / (2.0f + x), series = 0.0f;
    UNROLLED for (int power = 13; power > 0; power -= 2) series = series * s * s + 2.0f / power;
    return series * s;
}

// `floor` is the instruction's `real`.
#define FUNCTION(name, value, slope)                                                           \
    KERNEL(apply_##name) {                                                                     \
        [[maybe_unused]] float floor = call.instruction.real;                                  \
        call.elementwise<1>([=](const Lanes& x) { return value; });                            \
    }                                                                                          \
    KERNEL(reverse_##name) {                                                                   \
        [[maybe_unused]] float floor = call.instruction.real;                                  \
        call.elementwise<0, 1>([=](const Lanes& dy, const Lanes& x) { return dy * (slope); }); \
    }

FUNCTION(exp, exp_of(x), exp_of(x))
FUNCTION(sigmoid, sigmoid(x), sigmoid(x) * sigmoid(0.0f - x))
FUNCTION(silu, x* sigmoid(x), silu_slope(x, sigmoid(x)))
FUNCTION(tanh, tanh_of(x), 1.0f - tanh_of(x) * tanh_of(x))
FUNCTION(softplus, larger(x, 0.0f) + log1p_of(exp_of(0.0f - magnitude(x))), sigmoid(x))
FUNCTION(relu_squared, larger(x, 0.0f) * x, larger(x, 0.0f) * 2.0f)
// 1 / max(|x|, floor)
FUNCTION(reciprocal, 1.0f / larger(magnitude(x), floor),
         where_at_most(magnitude(x), floor, 0.0f, -1.0f / (x * magnitude(x))))
// sign(x) · √max(|x|, floor)
FUNCTION(signed_root, sign_of(x) * sqrt_of(larger(magnitude(x), floor)),
         where_at_most(magnitude(x), floor, 0.0f, 0.5f / sqrt_of(magnitude(x))))
