/* What products.c offers. */
#include "vectors.h"

/* The order of the fields is mirrored in products.py. Strides count floats. */
typedef struct {
    int64_t clients, rows, depth, columns, add;
    int64_t a_client, a_row, a_step, b_client, b_step, out_client, out_row;
    const float *a, *b;
    float *out;
} Product;

void dots(const Product *given);
void mix(const Product *given);
void take_bytes(const uint8_t *pool, int64_t width, const int64_t *rows, int64_t count, float full_scale, float *out);
