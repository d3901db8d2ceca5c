/* Vectors of LANES floats, which the build gives, in the extension that gcc and clang share. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float loose_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef int32_t loose_ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef const int32_t *Table;

#if LANES == 4
#define LOW 0, 4, 1, 5
#define HIGH 2, 6, 3, 7
#elif LANES == 8
#define LOW 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#endif
#ifdef __clang__
#define ZIP(a, b, half) __builtin_shufflevector(a, b, half)
#else
#define ZIP(a, b, half) __builtin_shuffle(a, b, (ints){half})
#endif
#define LOAD(address) ((vec) * (const loose_vec *)(address))
#define UNROLLED _Pragma("GCC unroll 16")
#define INLINED static inline __attribute__((always_inline))

/* Otherwise the compiler loads the value again for each product that it is in. */
#if defined(__AVX2__) && LANES == 8 || defined(__AVX512F__)
#define KEEP_IN_REGISTER(value) __asm__("" : "+v"(value))
#else
#define KEEP_IN_REGISTER(value)
#endif

INLINED vec choose(ints where, vec a, vec b) { return (vec)((where & (ints)a) | (~where & (ints)b)); }

INLINED int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINED int64_t padded_to(int64_t count, int64_t block) { return (count + block - 1) / block * block; }

INLINED vec spread(float value) { return value - (vec){0}; }

INLINED ints lane_numbers(void) {
    ints numbers;
    UNROLLED for (int l = 0; l < LANES; l++) numbers[l] = l;
    return numbers;
}

/* These two touch only the first `count` floats, if that is fewer than a vector's. The other lanes read as zero. */
INLINED vec load(const float *from, int64_t count) {
#if defined(__AVX512F__) && LANES == 16
    return _mm512_maskz_loadu_ps((1u << least(count, LANES)) - 1, from);
#else
    if (__builtin_expect(count >= LANES, 1)) return LOAD(from);
#if defined(__AVX2__) && LANES == 8
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < (int32_t)count));
#else
    vec part = {0};
    memcpy(&part, from, count * sizeof(float));
    return part;
#endif
#endif
}

INLINED void store(float *to, int64_t count, vec value) {
    if (__builtin_expect(count >= LANES, 1)) *(loose_vec *)to = value;
    else
#if defined(__AVX512F__) && LANES == 16
        _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#elif defined(__AVX2__) && LANES == 8
        _mm256_maskstore_ps(to, (__m256i)(lane_numbers() < (int32_t)count), value);
#else
        memcpy(to, &value, count * sizeof(float));
#endif
}

INLINED vec widened(const uint8_t *bytes) {
#if defined(__AVX512F__) && LANES == 16
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)bytes)));
#elif defined(__AVX2__) && LANES == 8
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)bytes)));
#else
    vec values;
    UNROLLED for (int l = 0; l < LANES; l++) values[l] = bytes[l];
    return values;
#endif
}

INLINED void transpose(vec *square) {
    UNROLLED for (int pass = 1; pass < LANES; pass *= 2) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = ZIP(square[i], square[i + LANES / 2], LOW);
            zipped[2 * i + 1] = ZIP(square[i], square[i + LANES / 2], HIGH);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

INLINED vec root(vec x) {
#if defined(__AVX512F__) && LANES == 16
    return _mm512_sqrt_ps(x);
#elif defined(__AVX2__) && LANES == 8
    return _mm256_sqrt_ps(x);
#else
    UNROLLED for (int l = 0; l < LANES; l++) x[l] = sqrtf(x[l]);
    return x;
#endif
}

/* As in PyTorch, a NaN passes. */
INLINED vec rectified(vec x) { return choose(x < 0, (vec){0}, x); }

/* For x within +-87, e^x = power (1 + the result), where the power is one of two and the rest a Taylor series. */
INLINED vec reduced_exp(vec x, vec *power) {
    /* Adding 1.5 x 2^23 rounds to a whole number, and leaves that in the lowest bits. */
    vec shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
    vec r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    *power = (vec)(((ints)shifted + 127) << 23);
    return r + r * r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f))))));
}

INLINED vec clamped(vec x, float most) { return choose(x > most, spread(most), choose(x < -most, spread(-most), x)); }

INLINED vec exponential(vec x) {
    vec power, rest = reduced_exp(clamped(x, 87), &power);
    return choose(x < -87, (vec){0}, power + power * rest);
}

INLINED vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

INLINED vec hyperbolic_tangent(vec x) {
    vec power, rest = reduced_exp(clamped(2 * x, 40), &power), less_one = power * rest + (power - 1);
    return less_one / (less_one + 2);
}

/* Room for so many floats, on the boundary of a cache line; NULL if there is no memory. */
INLINED float *floats(int64_t count) { return aligned_alloc(64, padded_to(count + 1, 16) * sizeof(float)); }
