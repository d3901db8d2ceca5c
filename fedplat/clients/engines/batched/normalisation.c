/* BatchNorm and GroupNorm of images with their channels last, with an optional residual link and ReLU or ReLU6.
 *
 * A unit is what shares its statistics: a client's batch, or one sample. The structure is mirrored in normalisation.py.
 */
#include "vectors.h"

/* Sums are taken over so many rows at a time, which keeps their rounding small and their rows in the cache. */
enum { ROWS = 64 };

typedef struct {
    /* `group` channels in a row share their statistics. Those that are `fixed` owe nothing to the values. */
    int64_t units, units_a_client, rows, channels, group, is_fixed, relu, weight_client, bias_client;
    double eps, ceiling; /* the ReLU gives no more than its ceiling */
    const int64_t *real_rows; /* of each unit; NULL if none is padding */
    const float *x, *weight, *bias;
    float *mean, *variance; /* for each unit and channel */
    const float *added;     /* may be NULL */
    float *y;               /* the backward pass has it only for a ReLU behind a link, and then fills `passed` */
    const float *dy;
    float *passed, *dx, *dw, *db;
} Norm;

#define EACH_VECTOR(n) for (int64_t f = 0, left = (n).channels; left > 0; f += LANES, left -= LANES)

/* A block is gone through a column at a time, which the processor does not foresee. So the next one is fetched. */
INLINED vec read_ahead(const Norm *n, const float *values, int64_t i, int64_t left) {
    __builtin_prefetch(values + i + ROWS * n->channels, 0, 2);
    return load(values + i, left);
}

static int64_t real_rows(const Norm *n, int64_t unit) { return n->real_rows ? n->real_rows[unit] : n->rows; }

/* Replaces each channel's sum by its group's mean. */
static void average(const Norm *n, float *sums, int64_t rows) {
    for (float *group = sums; group < sums + n->channels; group += n->group) {
        float total = 0;
        for (int64_t f = 0; f < n->group; f++) total += group[f];
        for (int64_t f = 0; f < n->group; f++) group[f] = total / (rows * n->group);
    }
}

/* The mean of the values, or else of their squared distances from `center`. */
INLINED void moment(const Norm *n, const float *x, int64_t rows, const float *center, float *result) {
    memset(result, 0, n->channels * sizeof(float));
    for (int64_t first = 0; first < rows; first += ROWS) EACH_VECTOR(*n) {
        vec sum = {0}, from = center ? load(center + f, left) : sum;
        for (int64_t row = first; row < least(first + ROWS, rows); row++) {
            vec value = read_ahead(n, x, row * n->channels + f, left) - from;
            sum += center ? value * value : value;
        }
        store(result + f, left, load(result + f, left) + sum);
    }
    average(n, result, rows);
}

/* Each unit's running statistics, which are NULL if there are none. */
typedef struct {
    float *mean, *variance;
    double momentum;
} Running;

void norm_statistics(const Norm *given, const Running *running) {
    const Norm n = *given;
    for (int64_t unit = 0, at = 0; unit < n.units; unit++, at += n.channels) {
        moment(&n, n.x + at * n.rows, real_rows(&n, unit), NULL, n.mean + at);
        moment(&n, n.x + at * n.rows, real_rows(&n, unit), n.mean + at, n.variance + at);
        float share = running->momentum, unbiased = real_rows(&n, unit) / (real_rows(&n, unit) - 1.0);
        for (int64_t i = at; running->mean && i < at + n.channels; i++) {
            running->mean[i] += share * (n.mean[i] - running->mean[i]);
            running->variance[i] += share * (unbiased * n.variance[i] - running->variance[i]);
        }
    }
}

typedef struct { vec mean, inverse, weight, scale, bias; } Terms;

INLINED Terms terms_of(const Norm *n, int64_t unit, int64_t f, int64_t left) {
    int64_t client = unit / n->units_a_client, at = unit * n->channels + f;
    vec inverse = 1 / root(load(n->variance + at, left) + (float)n->eps);
    vec weight = n->weight ? load(n->weight + client * n->weight_client + f, left) : spread(1);
    vec bias = n->bias ? load(n->bias + client * n->bias_client + f, left) : (vec){0};
    return (Terms){load(n->mean + at, left), inverse, weight, inverse * weight, bias};
}

#define EACH_BLOCK(n, count) for (int64_t first = 0; first < (count); first += ROWS) EACH_VECTOR(n)
#define EACH_ROW(n, count) \
    for (int64_t i = ((unit * (n).rows + first) * (n).channels + f), end = i + least(ROWS, (count) - first) * (n).channels; i < end; i += (n).channels)

void norm_forward(const Norm *given) {
    const Norm n = *given;
    for (int64_t unit = 0; unit < n.units; unit++) EACH_BLOCK(n, n.rows) {
        Terms t = terms_of(&n, unit, f, left);
        EACH_ROW(n, n.rows) {
            vec y = (read_ahead(&n, n.x, i, left) - t.mean) * t.scale + t.bias;
            if (n.added) y += read_ahead(&n, n.added, i, left);
            store(n.y + i, left, n.relu ? choose(y > (float)n.ceiling, spread(n.ceiling), rectified(y)) : y);
        }
    }
}

/* Whether the ReLU stops the error of this value. */
INLINED ints is_cut(const Norm *n, vec y) { return (y <= 0) | (y >= (float)n->ceiling); }

/* Through the ReLU behind a link. */
INLINED vec pass_on(const Norm *n, int64_t i, int64_t left) {
    vec error = choose(is_cut(n, read_ahead(n, n->y, i, left)), (vec){0}, read_ahead(n, n->dy, i, left));
    store(n->passed + i, left, error);
    return error;
}

INLINED vec error_at(const Norm *n, const Terms *t, int64_t i, int64_t left, vec centered) {
    if (n->y) return load(n->passed + i, left);
    vec error = read_ahead(n, n->dy, i, left);
    return n->relu ? choose(is_cut(n, centered * t->scale + t->bias), (vec){0}, error) : error;
}

/* `dw` and `db` are added to. It returns 0 if there was no memory. */
int norm_backward(const Norm *given) {
    const Norm n = *given;
    float *plain = floats(2 * n.channels), *along = plain + n.channels;
    for (int64_t unit = 0; plain && unit < n.units; unit++) {
        int64_t rows = real_rows(&n, unit), own = unit / n.units_a_client * n.channels;
        for (int64_t i = (unit * n.rows + rows) * n.channels, left = (n.rows - rows) * n.channels; n.y && left > 0; i += LANES, left -= LANES)
            pass_on(&n, i, left);
        memset(plain, 0, 2 * n.channels * sizeof(float));
        EACH_BLOCK(n, rows) {
            Terms t = terms_of(&n, unit, f, left);
            vec sum = {0}, product = {0};
            EACH_ROW(n, rows) {
                vec centered = read_ahead(&n, n.x, i, left) - t.mean;
                vec error = n.y ? pass_on(&n, i, left) : error_at(&n, &t, i, left, centered);
                sum += error, product += error * centered;
            }
            store(plain + f, left, load(plain + f, left) + sum);
            store(along + f, left, load(along + f, left) + product * t.inverse);
        }
        EACH_VECTOR(n) {
            vec weight = n.is_fixed ? (vec){0} : terms_of(&n, unit, f, left).weight;
            store(n.db + own + f, left, load(n.db + own + f, left) + load(plain + f, left));
            store(n.dw + own + f, left, load(n.dw + own + f, left) + load(along + f, left));
            store(plain + f, left, load(plain + f, left) * weight);
            store(along + f, left, load(along + f, left) * weight);
        }
        if (!n.dx) continue;
        average(&n, plain, rows), average(&n, along, rows);
        EACH_BLOCK(n, rows) {
            Terms t = terms_of(&n, unit, f, left);
            vec shift = load(plain + f, left) * t.inverse, slope = load(along + f, left) * t.inverse * t.inverse;
            EACH_ROW(n, rows) {
                vec centered = read_ahead(&n, n.x, i, left) - t.mean;
                __builtin_prefetch(n.dx + i + ROWS * n.channels, 1, 2);
                store(n.dx + i, left, error_at(&n, &t, i, left, centered) * t.scale - shift - centered * slope);
            }
        }
        memset(n.dx + (unit * n.rows + rows) * n.channels, 0, (n.rows - rows) * n.channels * sizeof(float));
    }
    int had_room = plain != NULL;
    free(plain);
    return had_room;
}
