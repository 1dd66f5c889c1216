// Kernels that treat each number alone. The step and decoding share them.
#pragma once

#include "call.h"

KERNEL(clear) {
    call.elementwise([] { return Lanes(0.0f); });
}

KERNEL(scale) {
    call.elementwise<1>([factor = call.instruction.real](const Lanes& x) { return x * factor; });
}

// a + real · b
KERNEL(add) {
    call.elementwise<1, 2>([factor = call.instruction.real](const Lanes& a, const Lanes& b) { return a + b * factor; });
}

KERNEL(times) {
    call.elementwise<1, 2>([](const Lanes& a, const Lanes& b) { return a * b; });
}

// SiLU(gate) ⊙ up
KERNEL(swiglu) {
    call.elementwise<1, 2>([](const Lanes& gate, const Lanes& up) { return gate * up * sigmoid(gate); });
}
