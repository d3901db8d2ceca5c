/* Scaled dot-product attention with a mask and dropout, a head at a time, so that its scores stay in the cache.
 *
 * Scores are held as (keys, queries), so each lane has a query and the softmax needs no sum across lanes.
 * The structures are mirrored in attention.py.
 */
#include "dropout.h"
#include "products.h"

/* A tensor of (clients, batch, heads, rows, values), whose last stride is 1. */
typedef struct {
    float *first;
    int64_t client, sample, head, row;
} Heads;

typedef struct {
    Dropout dropout; /* with no keys if there is none */
    /* The mask is added to the scores. It has a row for each key, with one value unless `masks_each_query`. */
    int64_t clients, batch, heads, queries, keys, width, value_width, masks_each_query;
    double scale;
    float *shares; /* the softmax, with each row padded to whole vectors */
    Heads q, k, v, mask, out, dq, dk, dv; /* in the backward pass, `out` has its errors */
} Attention;

static float *at(const Attention *a, const Heads *t, int64_t head) {
    return t->first + head / a->heads / a->batch * t->client + head / a->heads % a->batch * t->sample + head % a->heads * t->head;
}

/* A head's rows lie far apart, so the processor does not foresee them. */
INLINED void fetch_next(const Attention *a, const Heads *t, int64_t head, int64_t rows, int64_t width) {
    if (head + 1 == a->clients * a->batch * a->heads) return;
    for (const float *row = at(a, t, head + 1); rows--; row += t->row)
        for (int64_t i = 0; i < width; i += 16) __builtin_prefetch(row + i, 0, 2);
}

INLINED vec factors(const Attention *a, int64_t head, int64_t query, int64_t key) {
    if (!a->dropout.keys) return spread(1);
    const Dropout *d = &a->dropout;
    int64_t each = a->batch * a->heads;
    uint32_t own = head % each, keys = numbered(d, a->keys);
    if (d->pitch) own = own / a->heads * d->pitch + own % a->heads;
    uint32_t first = (own * numbered(d, a->queries) + (uint32_t)query) * keys + (uint32_t)key;
    return dropout_factors(d, head / each, (words)lane_numbers() * keys + first);
}

#define EACH_KEY for (int64_t key = 0, i = query; key < a.keys; key++, i += stride)

/* Both passes return 0 if there was no memory. */
int attention_forward(const Attention *given) {
    const Attention a = *given;
    int64_t stride = padded_to(a.queries, LANES);
    float *dropped = floats(a.keys * stride), *shares = a.shares;
    if (!dropped) return 0;
    for (int64_t head = 0; head < a.clients * a.batch * a.heads; head++, shares += a.keys * stride) {
        fetch_next(&a, &a.q, head, a.queries, a.width), fetch_next(&a, &a.k, head, a.keys, a.width);
        multiply(&(Product){a.keys, a.width, a.queries, 0, at(&a, &a.k, head), a.k.row, 1, at(&a, &a.q, head), 1, a.q.row, shares, stride});
        fetch_next(&a, &a.v, head, a.keys, a.value_width), fetch_next(&a, &a.out, head, a.queries, a.value_width);
        const float *mask = a.mask.first ? at(&a, &a.mask, head) : NULL;
        for (int64_t query = 0, left = a.queries; left > 0; query += LANES, left -= LANES) {
            vec top = spread(-INFINITY), total = {0};
            EACH_KEY {
                vec score = load(shares + i, left) * (float)a.scale;
                if (mask) score += a.masks_each_query ? load(mask + key * a.mask.row + query, left) : spread(mask[key * a.mask.row]);
                *(loose_vec *)(shares + i) = score, top = choose(score > top, score, top);
            }
            /* As in PyTorch, a query that may see no key gives zeros. */
            top = choose(top == -INFINITY, (vec){0}, top);
            EACH_KEY {
                __builtin_prefetch(shares + a.keys * stride + i, 0, 2);
                total += *(loose_vec *)(shares + i) = exponential(LOAD(shares + i) - top);
            }
            vec inverse = choose(total == 0, total, 1 / total);
            EACH_KEY *(vec *)(dropped + i) = (*(loose_vec *)(shares + i) *= inverse) * factors(&a, head, query, key);
        }
        multiply(&(Product){a.queries, a.keys, a.value_width, 0, dropped, 1, stride, at(&a, &a.v, head), a.v.row, 1, at(&a, &a.out, head), a.out.row});
    }
    free(dropped);
    return 1;
}

int attention_backward(const Attention *given) {
    const Attention a = *given;
    int64_t stride = padded_to(a.queries, LANES);
    float *dropped = floats(2 * a.keys * stride), *errors = dropped + a.keys * stride, *shares = a.shares;
    if (!dropped) return 0;
    for (int64_t head = 0; head < a.clients * a.batch * a.heads; head++, shares += a.keys * stride) {
        const float *d_out = at(&a, &a.out, head);
        fetch_next(&a, &a.v, head, a.keys, a.value_width), fetch_next(&a, &a.out, head, a.queries, a.value_width);
        multiply(&(Product){a.keys, a.value_width, a.queries, 0, at(&a, &a.v, head), a.v.row, 1, d_out, 1, a.out.row, errors, stride});
        for (int64_t query = 0, left = a.queries; left > 0; query += LANES, left -= LANES) {
            vec total = {0};
            EACH_KEY {
                __builtin_prefetch(shares + a.keys * stride + i, 0, 2);
                vec share = *(vec *)(dropped + i) = LOAD(shares + i) * factors(&a, head, query, key);
                total += *(vec *)(errors + i) = share * load(errors + i, left);
            }
            EACH_KEY *(vec *)(errors + i) = (*(vec *)(errors + i) - LOAD(shares + i) * total) * (float)a.scale;
        }
        fetch_next(&a, &a.q, head, a.queries, a.width), fetch_next(&a, &a.dv, head, a.keys, a.value_width);
        multiply(&(Product){a.keys, a.queries, a.value_width, 0, dropped, stride, 1, d_out, a.out.row, 1, at(&a, &a.dv, head), a.dv.row});
        fetch_next(&a, &a.k, head, a.keys, a.width), fetch_next(&a, &a.dk, head, a.keys, a.width);
        multiply(&(Product){a.keys, a.queries, a.width, 0, errors, stride, 1, at(&a, &a.q, head), a.q.row, 1, at(&a, &a.dk, head), a.dk.row});
        fetch_next(&a, &a.dq, head, a.queries, a.width);
        multiply(&(Product){a.queries, a.keys, a.width, 0, errors, 1, stride, at(&a, &a.k, head), a.k.row, 1, at(&a, &a.dq, head), a.dq.row});
    }
    free(dropped);
    return 1;
}
