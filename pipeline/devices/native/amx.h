// Products in bf16 on Intel's matrix unit, AMX. Its eight registers hold 16 × 16 words each.
#pragma once

#include "operands.h"

enum class Into { replace, add };

#if defined(__AMX_BF16__) && defined(__linux__) && VECTOR_FLOATS == 16 && !defined(AMX_MULTIPLY)
#include <sys/syscall.h>
#include <unistd.h>

// A test defines these in plain C++.
#define AMX_PERMITTED() (syscall(SYS_arch_prctl, 0x1023, 18) == 0)  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
#define AMX_CONFIGURE(layout) asm volatile("ldtilecfg %0" ::"m"(layout))
#define AMX_RELEASE() asm volatile("tilerelease")
#define AMX_ZERO(t) asm volatile("tilezero %tmm" #t)
#define AMX_LOAD(t, from, step) asm volatile("tileloadd (%0,%1), %%tmm" #t ::"r"(from), "r"(step) : "memory")
#define AMX_STREAM(t, from, step) asm volatile("tileloaddt1 (%0,%1), %%tmm" #t ::"r"(from), "r"(step) : "memory")
#define AMX_STORE(t, to, step) asm volatile("tilestored %%tmm" #t ", (%0,%1)" ::"r"(to), "r"(step) : "memory")
#define AMX_MULTIPLY(c, a, b) asm volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #c)
#endif

#ifdef AMX_MULTIPLY
// An old kernel or a sandbox may refuse the permission to use AMX.
inline const bool HAS_AMX = AMX_PERMITTED();

// Configures the tile registers while a thread multiplies. PyTorch configures them differently between steps.
struct AmxRegisters {
    AmxRegisters() {
        alignas(64) static const struct {
            uint8_t palette = 1, unused[15] = {};
            uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
            uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
        } layout;
        if (HAS_AMX) AMX_CONFIGURE(layout);
    }
    ~AmxRegisters() {
        if (HAS_AMX) AMX_RELEASE();
    }
};

// Computes LANES rows of one panel of C, and prefetches the next block of C.
INLINE void amx_block(Lanes* c, const Lanes* next, const Lanes* a, ptrdiff_t a_stride, const Lanes* b, int steps,
                      Into into) {
    constexpr ptrdiff_t ROW = sizeof(Lanes);
    if (into == Into::add) {
        AMX_LOAD(0, c[0].part, ROW);
        AMX_LOAD(1, c[0].part + 1, ROW);
        AMX_LOAD(2, c[HALF].part, ROW);
        AMX_LOAD(3, c[HALF].part + 1, ROW);
    } else {
        AMX_ZERO(0);
        AMX_ZERO(1);
        AMX_ZERO(2);
        AMX_ZERO(3);
    }
    for (int step = 0; step < steps; step++, a += a_stride, b += HALF) {
        AMX_LOAD(4, a, ROW / 2);
        AMX_STREAM(6, b->part, ROW);
        AMX_MULTIPLY(0, 4, 6);
        AMX_STREAM(7, b->part + 1, ROW);
        AMX_MULTIPLY(1, 4, 7);
        AMX_LOAD(5, a + HALF / 2, ROW / 2);
        AMX_MULTIPLY(2, 5, 6);
        AMX_MULTIPLY(3, 5, 7);
        if (next && step < 8) {
            UNROLLED for (int line = 0; line < 8; line++) __builtin_prefetch(next[4 * step].part + line, 0, 2);
        }
    }
    AMX_STORE(0, c[0].part, ROW);
    AMX_STORE(1, c[0].part + 1, ROW);
    AMX_STORE(2, c[HALF].part, ROW);
    AMX_STORE(3, c[HALF].part + 1, ROW);
}

// A block of A's rows stays in the first-level cache, while B streams from the second.
NOT_INLINE inline void amx_multiply(const Matrix& c, const Operand& a, const Operand& b, Into into) {
    constexpr int STEPS = 16;
    for (int first = 0; first < a.panels(); first += STEPS, into = Into::add) {
        int steps = std::min(STEPS, a.panels() - first);
        for (int row = 0; row < a.rows; row += LANES) {
            const Lanes* block = a.data + first * a.stride + row / 2;
            int rows = std::min(LANES, a.rows - row);
            for (int p = 0; p < b.panels(); p++) {
                const Lanes* panel = b.data + p * b.stride + first * HALF;
                Lanes* own = c.panel(p) + row;
                if (rows == LANES) {
                    const Lanes* next = p + 1 < b.panels() ? own + c.stride : c.data + row + LANES;
                    amx_block(own, next, block, a.stride, panel, steps, into);
                    continue;
                }
                Lanes edge[LANES] = {};
                std::copy_n(own, into == Into::add ? rows : 0, edge);
                amx_block(edge, nullptr, block, a.stride, panel, steps, into);
                std::copy_n(edge, rows, own);
            }
        }
    }
}
#else
constexpr bool HAS_AMX = false;

struct AmxRegisters {
    AmxRegisters() {}
};

inline void amx_multiply(const Matrix&, const Operand&, const Operand&, Into) {}
#endif
