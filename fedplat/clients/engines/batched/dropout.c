/* Dropout in one pass, which keeps no mask: the backward pass makes the same one again. */
#include "dropout.h"

typedef struct {
    Dropout dropout;
    int64_t clients, count;
    const float *x;
    float *y;
} Dropping;

void drop(const Dropping *given) {
    const Dropping d = *given;
    for (int64_t client = 0, at = 0; client < d.clients; client++, at += d.count)
        for (int64_t i = 0, left = d.count; left > 0; i += LANES, left -= LANES) {
            vec factors = dropout_factors(&d.dropout, client, (words)lane_numbers() + (uint32_t)i);
            store(d.y + at + i, left, load(d.x + at + i, left) * factors);
        }
}
