// AMX's instructions in plain C++, after Intel's manual, for registers of 16 rows of 64 bytes.
#include <cstddef>
#include <cstdint>
#include <cstring>

inline thread_local uint16_t registers[8][16][32];

inline float widened(uint16_t half) {
    uint32_t bits = uint32_t(half) << 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
}

inline void load_register(int t, const void* from, ptrdiff_t step) {
    for (int row = 0; row < 16; row++) std::memcpy(registers[t][row], static_cast<const char*>(from) + row * step, 64);
}

inline void store_register(int t, void* to, ptrdiff_t step) {
    for (int row = 0; row < 16; row++) std::memcpy(static_cast<char*>(to) + row * step, registers[t][row], 64);
}

inline void multiply_registers(int c, int a, int b) {
    for (int m = 0; m < 16; m++) {
        float sums[16];
        std::memcpy(sums, registers[c][m], 64);
        for (int k = 0; k < 32; k++) {
            for (int n = 0; n < 16; n++) sums[n] += widened(registers[a][m][k]) * widened(registers[b][k / 2][2 * n + k % 2]);
        }
        std::memcpy(registers[c][m], sums, 64);
    }
}

#define AMX_PERMITTED() true
#define AMX_CONFIGURE(layout) (void)layout
#define AMX_RELEASE() std::memset(registers, 0, sizeof registers)
#define AMX_ZERO(t) std::memset(registers[t], 0, sizeof registers[t])
#define AMX_LOAD load_register
#define AMX_STREAM load_register
#define AMX_STORE store_register
#define AMX_MULTIPLY multiply_registers
