/* The sums of a depthwise convolution. Several outputs stay in registers while the taps pass, a vector of channels wide. */
#include "depthwise.h"

enum { OUTPUTS = 7 };

/* The compiler makes a version for whole blocks, in which no load or store needs a mask. */
#define EACH_BLOCK(d, block, ...) \
    for (int64_t first = 0, count; first < (d).outputs; first += count) { \
        count = first + OUTPUTS <= (d).outputs ? OUTPUTS : 1; \
        for (int64_t f = 0, left = (d).channels; left > 0; f += LANES, left -= LANES) \
            if (count == 1) block(d, first, 1, f, left, __VA_ARGS__); \
            else if (left < LANES) block(d, first, OUTPUTS, f, left, __VA_ARGS__); \
            else block(d, first, OUTPUTS, f, LANES, __VA_ARGS__); \
    }

INLINED void forward(const Depthwise d, int64_t first, const int count, int64_t f, int64_t left, const float *bias, float *out) {
    vec sum[OUTPUTS];
    int64_t at[OUTPUTS];
    UNROLLED for (int m = 0; m < count; m++) at[m] = d.position[first + m], sum[m] = bias ? load(bias + f, left) : (vec){0};
    for (int64_t k = 0; k < d.taps; k++) {
        const float *image = d.image + d.tap[k] + f;
        vec weight = load(d.weights + k * d.channels + f, left);
        UNROLLED for (int m = 0; m < count; m++) sum[m] += load(image + at[m], left) * weight;
    }
    UNROLLED for (int m = 0; m < count; m++) store(out + (first + m) * d.channels + f, left, sum[m]);
}

void depthwise_forward(const Depthwise *given, const float *bias, float *out) {
    const Depthwise d = *given;
    EACH_BLOCK(d, forward, bias, out)
}

INLINED void backward(const Depthwise d, int64_t first, const int count, int64_t f, int64_t left, const float *errors,
                      float *image_errors, float *dw) {
    vec error[OUTPUTS];
    int64_t at[OUTPUTS];
    UNROLLED for (int m = 0; m < count; m++) at[m] = d.position[first + m], error[m] = load(errors + (first + m) * d.channels + f, left);
    UNROLLED for (int m = 0; m < count; m++) __builtin_prefetch(errors + (first + m + 2 * OUTPUTS) * d.channels + f, 0, 2);
    for (int64_t k = 0; dw && k < d.taps; k++) {
        const float *image = d.image + d.tap[k] + f;
        vec sum = {0};
        UNROLLED for (int m = 0; m < count; m++) sum += error[m] * load(image + at[m], left);
        store(dw + k * d.channels + f, left, load(dw + k * d.channels + f, left) + sum);
    }
    for (int64_t k = 0; image_errors && k < d.taps; k++) {
        float *to = image_errors + d.tap[k] + f;
        vec weight = load(d.weights + k * d.channels + f, left);
        UNROLLED for (int m = 0; m < count; m++) store(to + at[m], left, load(to + at[m], left) + error[m] * weight);
    }
}

void depthwise_backward(const Depthwise *given, const float *errors, float *image_errors, float *dw) {
    const Depthwise d = *given;
    EACH_BLOCK(d, backward, errors, image_errors, dw)
}
