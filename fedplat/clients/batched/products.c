/* Many small matrix products, one for each client. A BLAS library spends longer on each call than on its sums.
 *
 * Both kernels work on 5 rows by 2 vectors or columns, which suits the usual batch sizes and fits 16 registers.
 */
#include "vectors.h"

/* The order of the fields is mirrored in products.py. Strides count floats. */
typedef struct {
    int64_t clients, rows, depth, columns, add;
    int64_t a_client, a_row, a_step, b_client, b_step, out_client, out_row;
    const float *a, *b;
    float *out;
} Product;

#define LOAD(address) (*(const loose_vec *)(address))
#define ROWS 5

INLINED ints lane_numbers(void) {
    ints numbers;
    UNROLLED for (int l = 0; l < LANES; l++) numbers[l] = l;
    return numbers;
}

INLINED int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* The sum of the lanes of `a` in the first lane, and that of `b` in the second. */
INLINED vec sums(vec a, vec b) {
    vec both = ZIP(a, b, LOW) + ZIP(a, b, HIGH);
    UNROLLED for (int left = LANES / 2; left > 1; left /= 2) {
        vec shifted;
        UNROLLED for (int l = 0; l < LANES; l++) shifted[l] = both[(l + left) % LANES];
        both += shifted;
    }
    return both;
}

/* out[i, j] is row i of a times row j of b, which lie b_step apart. The depth is at least LANES. */
void dots(const Product *p) {
    int64_t whole = p->depth / LANES * LANES, last = p->depth - LANES;
    /* The last vector ends where the row does, and its lanes that were already counted are masked. */
    ints is_new = lane_numbers() >= (int32_t)(whole - last);
    for (int64_t c = 0; c < p->clients; c++)
        for (int64_t j = 0; j < p->columns; j += 2)
            for (int64_t i = 0; i < p->rows; i += ROWS) {
                const float *a[ROWS], *b[2];
                vec sum[ROWS][2];
                UNROLLED for (int m = 0; m < ROWS; m++) {
                    a[m] = p->a + c * p->a_client + least(i + m, p->rows - 1) * p->a_row;
                    sum[m][0] = sum[m][1] = (vec){0};
                }
                UNROLLED for (int n = 0; n < 2; n++) b[n] = p->b + c * p->b_client + least(j + n, p->columns - 1) * p->b_step;
                for (int64_t k = 0; k < whole; k += LANES) {
                    vec first = LOAD(b[0] + k), second = LOAD(b[1] + k);
                    UNROLLED for (int m = 0; m < ROWS; m++) {
                        vec own = LOAD(a[m] + k);
                        KEEP_IN_REGISTER(own);
                        sum[m][0] += own * first;
                        sum[m][1] += own * second;
                    }
                }
                UNROLLED for (int m = 0; m < ROWS; m++) {
                    if (whole < p->depth)
                        UNROLLED for (int n = 0; n < 2; n++)
                            sum[m][n] += choose(is_new, LOAD(a[m] + last) * LOAD(b[n] + last), (vec){0});
                    if (i + m >= p->rows) continue;
                    float *out = p->out + c * p->out_client + (i + m) * p->out_row + j;
                    vec both = sums(sum[m][0], sum[m][1]);
                    out[0] = both[0] + (p->add ? out[0] : 0);
                    if (j + 1 < p->columns) out[1] = both[1] + (p->add ? out[1] : 0);
                }
            }
}

/* Row i of out is the rows of b, which lie b_step apart, mixed by row i of a. There are at least LANES columns. */
void mix(const Product *p) {
    for (int64_t c = 0; c < p->clients; c++)
        for (int64_t i = 0; i < p->rows; i += ROWS)
            for (int64_t j = 0; j < p->columns; j += 2 * LANES) {
                const float *a[ROWS], *b = p->b + c * p->b_client;
                int64_t at[2] = {least(j, p->columns - LANES), least(j + LANES, p->columns - LANES)};
                vec sum[ROWS][2];
                UNROLLED for (int m = 0; m < ROWS; m++) {
                    a[m] = p->a + c * p->a_client + least(i + m, p->rows - 1) * p->a_row;
                    sum[m][0] = sum[m][1] = (vec){0};
                }
                for (int64_t k = 0, in_a = 0; k < p->depth; k++, in_a += p->a_step, b += p->b_step) {
                    vec first = LOAD(b + at[0]), second = LOAD(b + at[1]);
                    UNROLLED for (int m = 0; m < ROWS; m++) {
                        sum[m][0] += a[m][in_a] * first;
                        sum[m][1] += a[m][in_a] * second;
                    }
                }
                int is_whole = j + 2 * LANES <= p->columns;
                UNROLLED for (int m = 0; m < ROWS; m++) UNROLLED for (int n = 0; n < 2; n++) {
                    if (i + m >= p->rows) continue;
                    loose_vec *out = (loose_vec *)(p->out + c * p->out_client + (i + m) * p->out_row + at[n]);
                    vec value = sum[m][n];
                    if (p->add) value += *out;
                    if (!is_whole) value = choose(lane_numbers() >= (int32_t)(j + n * LANES - at[n]), value, *out);
                    *out = value;
                }
            }
}

/* Some rows of bytes, each divided by `full_scale`. */
void take_bytes(const uint8_t *pool, int64_t width, const int64_t *rows, int64_t count, float full_scale, float *out) {
    for (int64_t row = 0; row < count; row++, out += width) {
        const uint8_t *from = pool + rows[row] * width, *next = pool + rows[least(row + 2, count - 1)] * width;
        for (int64_t i = 0; i < least(width, 1024); i += 64) __builtin_prefetch(next + i);
        int64_t i = 0;
        for (; i + LANES <= width; i += LANES) {
            ints values;
            UNROLLED for (int l = 0; l < LANES; l++) values[l] = from[i + l];
            *(loose_vec *)(out + i) = __builtin_convertvector(values, vec) / full_scale;
        }
        for (; i < width; i++) out[i] = from[i] / full_scale;
    }
}
