// The arithmetic of a native step, in the vector extensions of GCC and Clang. Only this file and `amx.h` know
// instruction sets.
#pragma once

#include <cstdint>
#include <cstring>

// Tests define these two, to run another CPU's vector width and blocking on this one.
#ifndef VECTOR_FLOATS
#if defined(__AVX512F__)
#define VECTOR_FLOATS 16
#define VECTOR_REGISTERS 32
#elif defined(__AVX__)
#define VECTOR_FLOATS 8
#define VECTOR_REGISTERS 16
#elif defined(__aarch64__)
#define VECTOR_FLOATS 4
#define VECTOR_REGISTERS 32
#else
#define VECTOR_FLOATS 4
#define VECTOR_REGISTERS 16
#endif
#endif

#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && VECTOR_FLOATS == 4
#include <arm_neon.h>
#elif defined(__AVX512BF16__) && defined(__clang__)
#include <immintrin.h>
#endif

#if defined(__AVX512BF16__)
constexpr const char* INSTRUCTIONS = "AVX-512 with bf16";
#elif defined(__AVX512F__)
constexpr const char* INSTRUCTIONS = "AVX-512";
#elif defined(__AVX2__)
constexpr const char* INSTRUCTIONS = "AVX2";
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr const char* INSTRUCTIONS = "NEON with bf16";
#elif defined(__aarch64__)
constexpr const char* INSTRUCTIONS = "NEON";
#else
constexpr const char* INSTRUCTIONS = "plain vectors";
#endif

#define INLINE inline __attribute__((always_inline))
#define NOT_INLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

constexpr int WIDTH = VECTOR_FLOATS;
// A product keeps BLOCK_ROWS × VECTORS sums in registers: three quarters of them.
constexpr int VECTORS = WIDTH == 4 && VECTOR_REGISTERS == 32 ? 4 : 2;
constexpr int BLOCK_ROWS = VECTOR_REGISTERS * 3 / 4 / VECTORS;
constexpr int LANES = WIDTH * VECTORS;

typedef float Floats __attribute__((vector_size(4 * WIDTH), may_alias));
typedef uint32_t Word __attribute__((may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * WIDTH), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * WIDTH), may_alias));

INLINE Floats splat(float value) { return value - Floats{}; }

// Rounds two vectors to bf16, and packs them into the halves of each word.
INLINE Floats paired(Floats low, Floats high) {
    return (Floats)((((Words)low + 0x8000) >> 16) | (((Words)high + 0x8000) & 0xffff0000));
}

// Adds the dot product of each word's two bf16 numbers to the sum.
INLINE Floats dot_pairs(Floats sum, Floats a, Floats b) {
#if defined(__AVX512BF16__) && VECTOR_FLOATS == 16 && defined(__clang__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(__AVX512BF16__) && VECTOR_FLOATS == 16
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // <immintrin.h> would add half a second of compiling.
    return sum;
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && VECTOR_FLOATS == 4
    return (Floats)vbfdotq_f32((float32x4_t)sum, (bfloat16x8_t)a, (bfloat16x8_t)b);
#else
    sum += (Floats)((Words)a & 0xffff0000) * (Floats)((Words)b & 0xffff0000);
    return sum + (Floats)((Words)a << 16) * (Floats)((Words)b << 16);
#endif
}

// Rounds two vectors times a factor to int16, and packs them likewise.
INLINE Floats paired_integers(Floats low, Floats high, Floats factor) {
    const float rounder = 0x1.8p23f;  // It leaves the nearest integer in the low bits.
    return (Floats)(((Words)(low * factor + rounder) & 0xffff) | (Words)(high * factor + rounder) << 16);
}

// Adds the dot product of each word's two int16 numbers to the sum, which is an integer too.
//
// It is faster than floats on the x86 CPUs that have two multipliers for integers, which Zen 1 and 2 don't.
#if (defined(__AVX512BW__) && VECTOR_FLOATS == 16) || (defined(__AVX2__) && VECTOR_FLOATS == 8)
#if defined(__znver1__) || defined(__znver2__)
constexpr bool HAS_INT16_PRODUCTS = false;
#else
constexpr bool HAS_INT16_PRODUCTS = true;
#endif
INLINE Floats dot_integer_pairs(Floats sum, Floats a, Floats b) {
#if defined(__AVX512VNNI__) && VECTOR_FLOATS == 16
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__) && VECTOR_FLOATS == 8
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    Floats products;
    asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#endif
    return sum;
}
#else
constexpr bool HAS_INT16_PRODUCTS = false;
INLINE Floats dot_integer_pairs(Floats sum, Floats a, Floats b) {
    Words low = (Words)((Ints)((Words)a << 16) >> 16) * (Words)((Ints)((Words)b << 16) >> 16);
    return (Floats)((Words)sum + low + (Words)((Ints)a >> 16) * (Words)((Ints)b >> 16));
}
#endif

// `dot_bytes` adds the dot product of each word's four weights and four activations, of 8 bits each, to the sum.
//
// x86 multiplies unsigned by signed bytes, so WEIGHT_OFFSET is added to its weights. Without VNNI it first sums pairs
// of products in 16 bits, which activations within ±63 cannot overflow.
#if (defined(__AVX512VNNI__) && VECTOR_FLOATS == 16) || (defined(__AVXVNNI__) && VECTOR_FLOATS == 8)
constexpr int WEIGHT_OFFSET = 128, LARGEST_ACTIVATION = 127;
constexpr bool HAS_BYTE_PRODUCTS = true;
INLINE Ints dot_bytes(Ints sum, Words weights, Words activations) {
#if VECTOR_FLOATS == 16
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(activations));
#endif
    return sum;
}
#elif (defined(__AVX512BW__) && VECTOR_FLOATS == 16) || (defined(__AVX2__) && VECTOR_FLOATS == 8)
#define SUMS_BYTES_IN_16_BITS
constexpr int WEIGHT_OFFSET = 128, LARGEST_ACTIVATION = 63;
constexpr bool HAS_BYTE_PRODUCTS = true;
INLINE Ints dot_bytes(Ints sum, Words weights, Words activations) {
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(products)
        : "v"(weights), "v"(activations), "v"(Ints{} + 0x10001));
    return sum;
}
#elif defined(__ARM_FEATURE_DOTPROD) && VECTOR_FLOATS == 4
constexpr int WEIGHT_OFFSET = 0, LARGEST_ACTIVATION = 127;
constexpr bool HAS_BYTE_PRODUCTS = true;
INLINE Ints dot_bytes(Ints sum, Words weights, Words activations) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(activations));
    return sum;
}
#else
constexpr int WEIGHT_OFFSET = 0, LARGEST_ACTIVATION = 127;
constexpr bool HAS_BYTE_PRODUCTS = false;
INLINE Ints dot_bytes(Ints sum, Words weights, Words activations) {
    UNROLLED for (int shift = 0; shift < 32; shift += 8) {
        sum += ((Ints)(weights << shift) >> 24) * ((Ints)(activations << shift) >> 24);
    }
    return sum;
}
#endif

// `dot_small` is `dot_bytes` for weights from 0 to 2 and activations within ±127. After at most MOST_SMALL_DOTS of
// them, `small_sums` gives the sums. Without VNNI they fit 16 bits until then, which saves a multiplication.
constexpr int MOST_SMALL_DOTS = 64;

INLINE Ints dot_small(Ints sum, Words weights, Words activations) {
#ifdef SUMS_BYTES_IN_16_BITS
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(activations));
    return sum;
#else
    return dot_bytes(sum, weights, activations);
#endif
}

INLINE Ints small_sums(Ints sum) {
#ifdef SUMS_BYTES_IN_16_BITS
    return ((Ints)((Words)sum << 16) >> 16) + (sum >> 16);
#else
    return sum;
#endif
}

// Tells the core that this thread only waits.
INLINE void relax() {
#if defined(__SSE2__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// exp(x), within 3e-7 of the true value. Arguments are clamped to the range of normal results, and NaN stays NaN.
INLINE Floats exp_of(Floats x) {
    x = x < splat(-87.0f) ? splat(-87.0f) : x;
    x = x > splat(88.0f) ? splat(88.0f) : x;
    const float rounder = 12583039.0f;  // 1.5 · 2²³ + 127 leaves the biased exponent in the low bits.
    Floats shifted = x * 1.44269504f + rounder;
    Floats whole = shifted - rounder;
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats series = ((((r * 8.2903148e-3f + 4.1897918e-2f) * r + 0.16667636f) * r + 0.4999915f) * r + 0.9999997f) * r;
    return (series + 1.0f) * (Floats)((Words)shifted << 23);
}

// A bijective hash of 32 bits, for one word or a vector. Random numbers are hashes of counters.
template <class Bits>
INLINE Bits scrambled(Bits x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bu;  // The finaliser of MurmurHash3.
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}

// Subnormal numbers, which a softmax makes plenty of, take a hundred cycles on some x86 CPUs.
struct WithoutSubnormals {
#ifdef __SSE__
    unsigned before = __builtin_ia32_stmxcsr();
    WithoutSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~WithoutSubnormals() { __builtin_ia32_ldmxcsr(before); }
#else
    WithoutSubnormals() {}
#endif
};

// LANES numbers: one row of a panel.
struct Lanes {
    Floats part[VECTORS];

    Lanes() = default;
    INLINE Lanes(float value) { UNROLLED for (int v = 0; v < VECTORS; v++) part[v] = splat(value); }
    INLINE Lanes(const Lanes& other) { *this = other; }
    // The default would copy through memory, in pieces of 16 bytes.
    INLINE Lanes& operator=(const Lanes& other) {
        UNROLLED for (int v = 0; v < VECTORS; v++) part[v] = other.part[v];
        return *this;
    }
    INLINE float& operator[](int lane) { return reinterpret_cast<float*>(part)[lane]; }
};

#define EACH_VECTOR(expression)                                             \
    Lanes result;                                                           \
    UNROLLED for (int v = 0; v < VECTORS; v++) result.part[v] = expression; \
    return result

INLINE Lanes operator+(const Lanes& a, const Lanes& b) { EACH_VECTOR(a.part[v] + b.part[v]); }
INLINE Lanes operator-(const Lanes& a, const Lanes& b) { EACH_VECTOR(a.part[v] - b.part[v]); }
INLINE Lanes operator*(const Lanes& a, const Lanes& b) { EACH_VECTOR(a.part[v] * b.part[v]); }
INLINE Lanes operator/(const Lanes& a, const Lanes& b) { EACH_VECTOR(a.part[v] / b.part[v]); }
INLINE void operator+=(Lanes& a, const Lanes& b) { a = a + b; }
INLINE void operator*=(Lanes& a, const Lanes& b) { a = a * b; }
INLINE Lanes larger(const Lanes& a, const Lanes& b) { EACH_VECTOR(a.part[v] > b.part[v] ? a.part[v] : b.part[v]); }
INLINE Lanes exp_of(const Lanes& x) { EACH_VECTOR(exp_of(x.part[v])); }

// `yes` where a ≤ b, and `no` elsewhere.
INLINE Lanes where_at_most(const Lanes& a, const Lanes& b, const Lanes& yes, const Lanes& no) {
    EACH_VECTOR(a.part[v] <= b.part[v] ? yes.part[v] : no.part[v]);
}

inline Lanes sqrt_of(Lanes x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

INLINE float sum_of(Floats x) {
    typedef float Four __attribute__((vector_size(16), may_alias));
    const Four* quarters = reinterpret_cast<const Four*>(&x);
    Four sum = quarters[0];
    UNROLLED for (int i = 1; i < WIDTH / 4; i++) sum += quarters[i];
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

INLINE Floats folded(const Lanes& x) {
    Floats sum = x.part[0];
    UNROLLED for (int v = 1; v < VECTORS; v++) sum += x.part[v];
    return sum;
}

INLINE float sum_of(const Lanes& x) { return sum_of(folded(x)); }

// Loads from memory of any alignment. Lanes past `count` are 0.
INLINE Lanes read_lanes(const float* from, int64_t count) {
    Lanes lanes = 0.0f;
    if (count >= LANES) {
        UNROLLED for (int v = 0; v < VECTORS; v++) std::memcpy(&lanes.part[v], from + v * WIDTH, sizeof(Floats));
        return lanes;
    }
    Lanes few = 0.0f;
    std::memcpy(few.part, from, count * sizeof(float));
    return few;
}

INLINE void write_lanes(float* to, const Lanes& lanes, int64_t count) {
    if (count >= LANES) {
        UNROLLED for (int v = 0; v < VECTORS; v++) std::memcpy(to + v * WIDTH, &lanes.part[v], sizeof(Floats));
        return;
    }
    Lanes few = lanes;
    std::memcpy(to, few.part, count * sizeof(float));
}
