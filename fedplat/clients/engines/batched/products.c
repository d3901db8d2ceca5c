/* Matrix products for each client. On small ones a BLAS library spends longer on each call than on its sums, and it
 * cannot read a convolution's patches where they lie.
 *
 * The result is made a tile at a time, which stays in the registers: some rows by a panel of a few vectors.
 */
#include "products.h"

#if LANES == 16
enum { WIDEST = 4 };
#else
enum { WIDEST = 2 };
#endif
/* A panel is read so deep at once, to stay in the cache. Copying it together pays once so many rows read it. */
enum { DEEPEST = 256, MANY_ROWS = 32, DOT_ROWS = 5, COPIED_ROWS = 48, RUN = 8, SUMS_A_LINE = 64, ROWS_AHEAD = 10 };
/* A b with no more floats than this is likely to be in the cache. */
enum { CACHED = 1 << 15, BLOCK_OF_A = 1 << 16 };
/* How a tile finds the entries of a. A narrow panel has so many rows that their pointers take all the registers, unless
 * the entries lie in runs, along the depth or across the rows, that one pointer reaches. */
enum { STRIDED, TABLED, RUNS_OF_STEPS, RUNS_OF_ROWS };

INLINED void fetch(Ahead *ahead, int64_t lines) {
    for (int i = 0; i < STRETCHES && lines > 0; i++) {
        const float *next = ahead->next[i];
        for (; next < ahead->end[i] && lines > 0; next += 16, lines--) __builtin_prefetch(next, 0, 2);
        ahead->next[i] = next;
    }
}

INLINED void fetch_coming(Coming *c, int64_t until) {
    for (; c->done < least(until, c->runs); c->done++)
        for (int64_t i = 0; i < c->length; i += 16) __builtin_prefetch(c->first + c->done * c->stride + i, 0, 2);
}

INLINED void tiles(const Product *given, const int rows, const int vectors, const int reading) {
    /* A copy, which no store can change, stays in registers. */
    const Product p = *given;
    const int64_t last = p.columns - (vectors - 1) * LANES;
    for (int64_t i = 0; i < p.rows; i += rows) {
        const float *a[16], *b = p.b;
        vec sum[16][WIDEST];
        if (p.ahead) fetch(p.ahead, p.depth * rows * vectors / SUMS_A_LINE + 1);
        if (p.coming) fetch_coming(p.coming, p.coming->done + p.coming->runs * rows / p.rows + 1);
        UNROLLED for (int m = 0; m < rows; m++) {
            int64_t row = least(i + m, p.rows - 1);
            a[m] = reading == RUNS_OF_ROWS && m ? a[0] + m : p.a + (p.a_rows ? p.a_rows[row] : row * p.a_row);
            UNROLLED for (int n = 0; n < vectors; n++) sum[m][n] = (vec){0};
        }
        const int run = reading == RUNS_OF_STEPS ? RUN : 1, is_whole = reading >= RUNS_OF_STEPS;
        for (int64_t k = 0, stepped = 0; k < p.depth; k += run, stepped += run * p.a_step) {
            int64_t at = reading == STRIDED || (is_whole && !p.a_steps) ? stepped : p.a_steps[k];
            UNROLLED for (int j = 0; j < run; j++, b += is_whole ? vectors * LANES : p.b_down) {
                vec passing[WIDEST];
                UNROLLED for (int n = 0; n < vectors; n++) passing[n] = is_whole || n + 1 < vectors ? LOAD(b + n * LANES) : load(b + n * LANES, last);
                UNROLLED for (int m = 0; m < rows; m++) UNROLLED for (int n = 0; n < vectors; n++) sum[m][n] += a[m][at + j] * passing[n];
            }
        }
        if (p.bias) UNROLLED for (int n = 0; n < vectors; n++) {
            vec bias = load(p.bias + n * LANES, n + 1 < vectors ? LANES : last);
            UNROLLED for (int m = 0; m < rows; m++) sum[m][n] += bias;
        }
        UNROLLED for (int m = 0; m < rows; m++) {
            if (i + m >= p.rows) break;
            float *out = p.out + (p.out_rows ? p.out_rows[i + m] : (i + m) * p.out_row);
            if (p.add) UNROLLED for (int n = 0; n < vectors; n++) sum[m][n] += load(out + n * LANES, n + 1 < vectors ? LANES : last);
            UNROLLED for (int n = 0; n < vectors; n++) store(out + n * LANES, n + 1 < vectors ? LANES : last, sum[m][n]);
        }
    }
}

#define TILES(rows, vectors) \
    static __attribute__((noinline)) void tiles_##rows##_##vectors(const Product *p) { \
        if (p->a_steps) tiles(p, rows, vectors, TABLED); \
        else tiles(p, rows, vectors, STRIDED); \
    }
TILES(10, 1)
#if LANES == 16
TILES(10, 2) TILES(8, 3) TILES(5, 3) TILES(6, 4) TILES(5, 4)
#else
TILES(6, 2) TILES(5, 2)
#endif

#if LANES == 16
static int lies_in_runs(Table offsets, int64_t stride, int64_t count, int run) {
    if (count % run || !offsets) return count % run == 0 && stride == 1;
    for (int64_t i = 0; i < count; i += run)
        for (int j = 1; j < run; j++)
            if (offsets[i + j] != offsets[i] + j) return 0;
    return 1;
}

/* Returns whether the entries lie so. */
static __attribute__((noinline)) int tiles_in_runs(const Product *p, int64_t vectors) {
    if (vectors > 2 || p->columns != vectors * LANES || p->b_down != p->columns) return 0;
    if (lies_in_runs(p->a_steps, p->a_step, p->depth, RUN)) vectors == 1 ? tiles(p, 10, 1, RUNS_OF_STEPS) : tiles(p, 8, 2, RUNS_OF_STEPS);
    else if (vectors == 1 && lies_in_runs(p->a_rows, p->a_row, p->rows, 16)) tiles(p, 16, 1, RUNS_OF_ROWS);
    else if (vectors == 2 && lies_in_runs(p->a_rows, p->a_row, p->rows, 8)) tiles(p, 8, 2, RUNS_OF_ROWS);
    else return 0;
    return 1;
}
#endif

static void panel(const Product *p, int64_t vectors) {
#if LANES == 16
    if (tiles_in_runs(p, vectors)) return;
#endif
    if (vectors == 1) tiles_10_1(p);
#if LANES == 16
    else if (vectors == 2) tiles_10_2(p);
    else if (vectors == 3) (8 * padded_to(p->rows, 5) < 7 * padded_to(p->rows, 8) ? tiles_5_3 : tiles_8_3)(p);
    else (padded_to(p->rows, 5) + p->rows / 20 < padded_to(p->rows, 6) ? tiles_5_4 : tiles_6_4)(p);
#else
    else (padded_to(p->rows, 5) + p->rows / 20 < padded_to(p->rows, 6) ? tiles_5_2 : tiles_6_2)(p);
#endif
}

void transposed_copy(const float *from, int64_t from_row, int64_t rows, int64_t columns, float *to, int64_t to_row) {
    for (int64_t i = 0; i < rows; i += LANES)
        for (int64_t j = 0; j < columns; j += LANES) {
            vec square[LANES];
            UNROLLED for (int l = 0; l < LANES; l++) square[l] = load(from + least(i + l, rows - 1) * from_row + j, columns - j);
            transpose(square);
            UNROLLED for (int l = 0; l < LANES; l++)
                if (j + l < columns) store(to + (j + l) * to_row + i, rows - i, square[l]);
        }
}

/* Points the panel at a copy of its share of b, with the rows end to end. */
static void pack(Product *p, float *to, int64_t width) {
    if (p->b_across != 1) transposed_copy(p->b, p->b_across, p->columns, p->depth, to, width);
    else
        for (int64_t k = 0; k < p->depth; k++)
            for (int64_t j = 0; j < width; j += LANES) *(vec *)(to + k * width + j) = load(p->b + k * p->b_down + j, p->columns - j);
    p->b = to, p->b_down = width;
}

/* Steps of a power of two through a would all meet in one set of the cache, so some rows at a time are copied. */
static void panel_of_copies(const Product *p, int64_t vectors) {
    float copied[DEEPEST * COPIED_ROWS] __attribute__((aligned(64)));
    for (int64_t i = 0; i < p->rows; i += COPIED_ROWS) {
        Product part = *p;
        part.rows = least(COPIED_ROWS, p->rows - i), part.a = copied, part.a_step = COPIED_ROWS, part.out += i * p->out_row;
        for (int64_t k = 0; k < p->depth; k++)
            for (int64_t m = 0; m < part.rows; m += LANES) *(vec *)(copied + k * COPIED_ROWS + m) = load(p->a + k * p->a_step + i + m, part.rows - m);
        panel(&part, vectors);
    }
}

/* The sum of the lanes of each vector, in the first lanes. */
INLINED vec totals(const vec *each) {
    vec all = ZIP(each[0], each[WIDEST / 2], LOW) + ZIP(each[0], each[WIDEST / 2], HIGH);
#if LANES == 16
    vec odd = ZIP(each[1], each[3], LOW) + ZIP(each[1], each[3], HIGH);
    all = ZIP(all, odd, LOW) + ZIP(all, odd, HIGH);
#endif
    UNROLLED for (int left = LANES / 2; left >= WIDEST; left /= 2) {
        vec shifted;
        UNROLLED for (int l = 0; l < LANES; l++) shifted[l] = all[(l + left) % LANES];
        all += shifted;
    }
    return all;
}

/* For a b whose columns lie in rows, and too few rows of a to pay for turning it. */
static void dots(const Product *given) {
    const Product p = *given;
    for (int64_t j = 0; j < p.columns; j += WIDEST)
        for (int64_t i = 0; i < p.rows; i += DOT_ROWS) {
            const float *a[DOT_ROWS], *b[WIDEST];
            vec sum[DOT_ROWS][WIDEST];
            UNROLLED for (int m = 0; m < DOT_ROWS; m++) {
                a[m] = p.a + least(i + m, p.rows - 1) * p.a_row;
                UNROLLED for (int n = 0; n < WIDEST; n++) sum[m][n] = (vec){0};
            }
            UNROLLED for (int n = 0; n < WIDEST; n++) b[n] = p.b + least(j + n, p.columns - 1) * p.b_across;
#define DOT_STEP(count) { \
    vec passing[WIDEST]; \
    UNROLLED for (int n = 0; n < WIDEST; n++) passing[n] = count >= LANES ? LOAD(b[n] + k) : load(b[n] + k, count); \
    UNROLLED for (int m = 0; m < DOT_ROWS; m++) { \
        vec own = count >= LANES ? LOAD(a[m] + k) : load(a[m] + k, count); \
        KEEP_IN_REGISTER(own); \
        UNROLLED for (int n = 0; n < WIDEST; n++) sum[m][n] += own * passing[n]; \
    } \
}
            int64_t k = 0, columns = least(WIDEST, p.columns - j);
            for (; k + LANES <= p.depth; k += LANES) DOT_STEP(LANES)
            if (k < p.depth) DOT_STEP(p.depth - k)
            vec bias = p.bias ? load(p.bias + j, columns) : (vec){0};
            UNROLLED for (int m = 0; m < DOT_ROWS; m++) {
                if (i + m >= p.rows) break;
                float *out = p.out + (i + m) * p.out_row + j;
                store(out, columns, totals(sum[m]) + (p.add ? bias + load(out, columns) : bias));
            }
        }
}

/* The panel that begins at row `k` and column `j` of b. It may be empty. */
static Coming coming_at(const Product *p, int64_t k, int64_t j, int64_t deep) {
    int64_t depth = least(deep, p->depth - k), columns = least(WIDEST * LANES, p->columns - j);
    const float *first = p->b + k * p->b_down + j * p->b_across;
    if (columns <= 0 || depth <= 0) return (Coming){0};
    return p->b_across == 1 ? (Coming){first, depth, columns, p->b_down} : (Coming){first, columns, depth, p->b_across};
}

/* The rows of b from `k` on, at most `deep` of them, a panel at a time. */
static void panels(const Product *p, int64_t k, int64_t deep) {
    float packed[DEEPEST * WIDEST * LANES] __attribute__((aligned(64)));
    for (int64_t j = 0, vectors, left = padded_to(p->columns, LANES) / LANES; left; j += vectors * LANES, left -= vectors) {
        /* A last panel of one vector would be slow. */
        vectors = left == WIDEST + 1 && WIDEST > 2 ? WIDEST - 1 : least(left, WIDEST);
        Product part = *p;
        part.columns = least(vectors * LANES, p->columns - j), part.depth = least(deep, p->depth - k);
        part.b += k * p->b_down + j * p->b_across, part.out += j;
        part.add |= k > 0, part.bias = p->bias && !k ? p->bias + j : NULL;
        if (p->a_steps) part.a_steps += k;
        else part.a += k * p->a_step;
        if (p->b_across != 1 || (p->rows > MANY_ROWS && p->b_down > vectors * LANES)) pack(&part, packed, vectors * LANES);
        Coming coming;
        if (part.b == packed && p->rows > MANY_ROWS && p->depth * p->columns > CACHED) {
            coming = left > vectors ? coming_at(p, k, j + vectors * LANES, deep) : coming_at(p, k + deep, 0, deep);
            part.coming = &coming;
        }
        (p->a_row == 1 && p->a_step && p->a_step % 128 == 0 && part.depth > 64 ? panel_of_copies : panel)(&part, vectors);
    }
}

/* The rows or the columns of b lie together, and only where its rows do may there be tables. */
void multiply(const Product *p) {
    int is_thin = p->rows <= 4 * DOT_ROWS || 2 * p->columns <= LANES;
    if (p->b_across != 1 && p->a_step == 1 && is_thin && p->depth >= 3 * LANES) return dots(p);
    int64_t blocks = padded_to(p->depth, DEEPEST) / DEEPEST;
    int64_t deep = blocks > 1 ? padded_to(padded_to(p->depth, blocks) / blocks, LANES) : DEEPEST;
    /* Every panel reads the same block of a, which should still be in the cache. */
    int64_t shares = p->a_rows || p->out_rows || p->columns <= WIDEST * LANES ? 1 : p->rows * least(deep, p->depth) / BLOCK_OF_A + 1;
    int64_t tall = padded_to(padded_to(p->rows, shares) / shares, 30);
    for (int64_t i = 0; i < p->rows; i += tall) {
        Product block = *p;
        block.rows = least(tall, p->rows - i), block.a += i * p->a_row, block.out += i * p->out_row;
        for (int64_t k = 0; !k || k < p->depth; k += deep) panels(&block, k, deep);
    }
}

typedef struct {
    Product first;
    int64_t clients, a_client, b_client, out_client, bias_client;
} Products;

void multiply_each(const Products *all) {
    Product p = all->first;
    for (int64_t c = 0; c < all->clients; c++, p.a += all->a_client, p.b += all->b_client, p.out += all->out_client) {
        Ahead ahead;
        expect_next(&ahead, 0, p.b, all->b_client), expect_next(&ahead, 1, p.a, all->a_client), expect_next(&ahead, 2, p.out, all->out_client);
        p.ahead = c + 1 < all->clients ? &ahead : NULL;
        multiply(&p);
        if (p.bias) p.bias += all->bias_client;
    }
}

void add_rows(const float *values, int64_t rows, int64_t columns, int64_t stride, float *total) {
    for (int64_t first = 0; first < rows; first += 8)
        for (int64_t f = 0, left = columns; left > 0; f += LANES, left -= LANES) {
            vec sum = {0};
            for (int64_t row = first; row < least(first + 8, rows); row++) sum += load(values + row * stride + f, left);
            store(total + f, left, load(total + f, left) + sum);
        }
}

typedef struct {
    int64_t clients, rows, columns;
    const float *values;
    float *totals;
} Rows;

void add_rows_of_each(const Rows *r) {
    for (int64_t c = 0; c < r->clients; c++) add_rows(r->values + c * r->rows * r->columns, r->rows, r->columns, r->columns, r->totals + c * r->columns);
}

/* The first `count` of some `known` rows of bytes, each divided by `full_scale`. Later ones are fetched meanwhile. */
void take_bytes(const uint8_t *pool, int64_t width, const int64_t *rows, int64_t count, int64_t known, float full_scale, float *out) {
    for (int64_t row = 0; row < count; row++, out += width) {
        const uint8_t *from = pool + rows[row] * width, *next = pool + rows[least(row + ROWS_AHEAD, known - 1)] * width;
        int64_t i = 0;
        for (; i < least(width, 1024) + 63; i += 64) __builtin_prefetch(next + i, 0, 2);
        for (i = 0; i + LANES <= width; i += LANES) *(loose_vec *)(out + i) = widened(from + i) / full_scale;
        for (; i < width; i++) out[i] = from[i] / full_scale;
    }
}
