/* What products.c offers. */
#pragma once
#include "vectors.h"

/* What will be needed next. A product fetches it a little at a time, so that memory works while the sums are made. */
enum { STRETCHES = 3 };
typedef struct { const float *next[STRETCHES], *end[STRETCHES]; } Ahead;

/* For values that are `each` apart from one client to the next. Those that would flush the cache are left alone. */
INLINED void expect_next(Ahead *ahead, int place, const float *values, int64_t each) {
    ahead->next[place] = values + each, ahead->end[place] = values + (each <= 1 << 16 ? 2 : 1) * each;
}

INLINED void expect_values(Ahead *ahead, int place, const float *values, int64_t count) {
    ahead->next[place] = values, ahead->end[place] = values + count;
}

/* The panel of b that a product copies next: so many runs of `length` floats, of which `done` have been fetched. */
typedef struct { const float *first; int64_t runs, length, stride, done; } Coming;

/* out = a b + bias, which is added to `out` if `add`. The order of the fields is mirrored in products.py.
 * Strides count floats. A table of offsets, where there is one, takes the place of its stride. */
typedef struct {
    int64_t rows, depth, columns, add;
    const float *a;
    int64_t a_row, a_step;
    const float *b;
    int64_t b_down, b_across;
    float *out;
    int64_t out_row;
    const float *bias;
    Table a_rows, a_steps, out_rows;
    Ahead *ahead; /* may be NULL */
    Coming *coming; /* only `multiply` sets it */
} Product;

void multiply(const Product *p);
void transposed_copy(const float *from, int64_t from_row, int64_t rows, int64_t columns, float *to, int64_t to_row);
void add_rows(const float *values, int64_t rows, int64_t columns, int64_t stride, float *total);
void take_bytes(const uint8_t *pool, int64_t width, const int64_t *rows, int64_t count, int64_t known, float full_scale, float *out);
