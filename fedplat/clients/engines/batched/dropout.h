/* Whether an element is kept follows from its client's key and its own number. dropout.py has the same hash. */
#pragma once
#include "vectors.h"

typedef uint32_t words __attribute__((vector_size(4 * LANES)));

/* Two words of `keys` for each client. An element is kept, times `scale`, if its hash is at least `threshold`.
 * Unless `pitch` is 0, elements are numbered as if each dimension had that size. */
typedef struct {
    const uint32_t *keys;
    int64_t threshold;
    double scale;
    int64_t pitch;
} Dropout;

INLINED uint32_t numbered(const Dropout *d, int64_t size) { return d->pitch ? d->pitch : size; }

INLINED vec dropout_factors(const Dropout *d, int64_t client, words numbers) {
    words h = numbers * 0x9E3779B1u + d->keys[2 * client];
    h = (h ^ (h >> 16)) * 0x7FEB352Du + d->keys[2 * client + 1];
    h = (h ^ (h >> 15)) * 0x846CA68Bu;
    return choose((ints)h >= (int32_t)d->threshold, spread(d->scale), (vec){0});
}
