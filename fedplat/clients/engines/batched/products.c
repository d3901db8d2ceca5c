/* Many small matrix products, one for each client. A BLAS library spends longer on each call than on its sums.
 *
 * Both kernels work on 5 rows by 2 vectors or columns, which suits the usual batch sizes and fits 16 registers.
 */
#include "products.h"

#define LOAD(address) (*(const loose_vec *)(address))
#define ROWS 5

INLINED ints lane_numbers(void) {
    ints numbers;
    UNROLLED for (int l = 0; l < LANES; l++) numbers[l] = l;
    return numbers;
}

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
void dots(const Product *given) {
    /* A copy, which no store can change, stays in registers. */
    const Product copy = *given, *p = &copy;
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

INLINED void mix_block(const Product *p, const float *const *a, const float *b, float *out, int64_t j, int rows, int add, int is_whole) {
    int64_t at[2] = {is_whole ? j : least(j, p->columns - LANES), is_whole ? j + LANES : p->columns - LANES};
    vec sum[ROWS][2];
    UNROLLED for (int m = 0; m < ROWS; m++) UNROLLED for (int n = 0; n < 2; n++) {
        sum[m][n] = (vec){0};
        if (add && m < rows) sum[m][n] = LOAD(out + m * p->out_row + at[n]);
    }
    for (int64_t k = 0, in_a = 0; k < p->depth; k++, in_a += p->a_step, b += p->b_step) {
        vec first = LOAD(b + at[0]), second = LOAD(b + at[1]);
        UNROLLED for (int m = 0; m < ROWS; m++) {
            sum[m][0] += a[m][in_a] * first;
            sum[m][1] += a[m][in_a] * second;
        }
    }
    UNROLLED for (int m = 0; m < ROWS; m++) UNROLLED for (int n = 0; n < 2; n++) {
        if (m >= rows) continue;
        loose_vec *to = (loose_vec *)(out + m * p->out_row + at[n]);
        /* The last block's vectors end where the row does, and leave alone what an earlier one has written. */
        if (!is_whole) sum[m][n] = choose(lane_numbers() >= (int32_t)(j + n * LANES - at[n]), sum[m][n], *to);
        *to = sum[m][n];
    }
}

/* Row i of out is the rows of b, which lie b_step apart, mixed by row i of a. There are at least LANES columns. */
void mix(const Product *given) {
    const Product copy = *given, *p = &copy;
    for (int64_t c = 0; c < p->clients; c++)
        for (int64_t i = 0; i < p->rows; i += ROWS) {
            const float *a[ROWS], *b = p->b + c * p->b_client;
            float *out = p->out + c * p->out_client + i * p->out_row;
            UNROLLED for (int m = 0; m < ROWS; m++) a[m] = p->a + c * p->a_client + least(i + m, p->rows - 1) * p->a_row;
            int64_t j = 0, rows = least(ROWS, p->rows - i);
            if (rows == ROWS && p->add)
                for (; j + 2 * LANES <= p->columns; j += 2 * LANES) mix_block(p, a, b, out, j, ROWS, 1, 1);
            for (; j + 2 * LANES <= p->columns; j += 2 * LANES) mix_block(p, a, b, out, j, rows, p->add, 1);
            if (j < p->columns) mix_block(p, a, b, out, j, rows, p->add, 0);
        }
}

/* Some rows of bytes, each divided by `full_scale`. */
void take_bytes(const uint8_t *pool, int64_t width, const int64_t *rows, int64_t count, float full_scale, float *out) {
    for (int64_t row = 0; row < count; row++, out += width) {
        const uint8_t *from = pool + rows[row] * width, *next = pool + rows[least(row + 2, count - 1)] * width;
        for (int64_t i = 0; i < least(width, 1024); i += 64) __builtin_prefetch(next + i);
        _Pragma("omp simd") for (int64_t i = 0; i < width; i++) out[i] = from[i] / full_scale;
    }
}
