/* Convolution, with an optional ReLU and max-pooling, for many clients that each have their own weights.
 *
 * Small convolutions fill a vector register badly along any of their own dimensions. Here each lane of a vector
 * does a whole convolution of its own: it takes one client's weights and a share of that client's batch.
 * Tables of offsets stand for the shapes, so one build serves every size, stride, padding and dilation.
 *
 * The structures are mirrored in convolution.py.
 */
#include "vectors.h"

/* How many values ahead a pass over memory fetches. The processor does not follow so many rows at once. */
enum { AHEAD = 96 };

/* Every table holds offsets in bytes into an array of vectors. */
#define AT(base, offset) (*(vec *)((char *)(base) + (offset)))

typedef struct {
    int64_t inputs, padded, channels, taps, positions, windows, window, relu;
    Table place;       /* of each input, in the padded image */
    Table tap;         /* of each weight of a kernel, from the kernel's position in the padded image */
    Table position;    /* of the kernel, for each output */
    Table member;      /* of each output of each pooling window, within its channel */
    Table next;        /* 0, 1, 2... vectors */
    Table kernel;      /* of each channel's weights */
    Table plane;       /* of each channel's outputs */
} Shape;

/* A client's batch is spread over `split` lanes, with `rows` samples each. */
typedef struct { int64_t clients, batch, split, rows; } Cohort;

/* A row of floats for each lane. A lane with nothing to do has NULL: it reads zeros and writes nothing. */
typedef struct { float *row[LANES]; } Rows;

static void to_lanes(const Rows *from, int64_t count, vec *to, Table place) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec square[LANES];
        UNROLLED for (int l = 0; l < LANES; l++) {
            square[l] = (vec){0};
            if (!from->row[l]) continue;
            __builtin_prefetch(from->row[l] + i + AHEAD, 0, 2);
            square[l] = *(loose_vec *)(from->row[l] + i);
        }
        transpose(square);
        UNROLLED for (int l = 0; l < LANES; l++) AT(to, place[i + l]) = square[l];
    }
    for (; i < count; i++)
        for (int l = 0; l < LANES; l++) AT(to, place[i])[l] = from->row[l] ? from->row[l][i] : 0;
}

INLINED void from_lanes(vec *from, Table place, int64_t count, const Rows *to, int add) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec square[LANES];
        UNROLLED for (int l = 0; l < LANES; l++) square[l] = AT(from, place[i + l]);
        transpose(square);
        UNROLLED for (int l = 0; l < LANES; l++) {
            if (!to->row[l]) continue;
            loose_vec *out = (loose_vec *)(to->row[l] + i);
            __builtin_prefetch(to->row[l] + i + AHEAD, 0, 2);
            if (add) square[l] += *out;
            *out = square[l];
        }
    }
    for (; i < count; i++)
        for (int l = 0; l < LANES; l++)
            if (to->row[l]) to->row[l][i] = AT(from, place[i])[l] + (add ? to->row[l][i] : 0);
}

static Rows of_clients(const Cohort *cohort, int64_t first_lane, float *values, int64_t count) {
    Rows rows;
    for (int l = 0; l < LANES; l++) {
        int64_t client = (first_lane + l) / cohort->split;
        rows.row[l] = values && client < cohort->clients ? values + client * count : NULL;
    }
    return rows;
}

static Rows of_samples(const Cohort *cohort, int64_t first_lane, int64_t row, float *values, int64_t count) {
    Rows rows;
    for (int l = 0; l < LANES; l++) {
        int64_t client = (first_lane + l) / cohort->split, sample = (first_lane + l) % cohort->split * cohort->rows + row;
        int is_real = client < cohort->clients && sample < cohort->batch;
        rows.row[l] = is_real ? values + (client * cohort->batch + sample) * count : NULL;
    }
    return rows;
}

/* A matrix of vectors: row i's entry k is at base + own[i] + summed[k]. Its results go to out + result[i]. */
typedef struct { vec *base; int64_t count; Table own, summed, result; } Factor;

/* Sets out[i, j] to the sum over k of a[i, k] b[j, k], or adds that to it. It works in blocks of 3 by 4, which fill 16 registers. */
INLINED void product(Factor a, Factor b, int64_t depth, vec *out, int add) {
    if (padded_to(a.count, 3) * padded_to(b.count, 4) > padded_to(a.count, 4) * padded_to(b.count, 3)) {
        Factor other = a;
        a = b;
        b = other;
    }
    for (int64_t i = 0; i < a.count; i += 3)
        for (int64_t j = 0; j < b.count; j += 4) {
            const char *left[3], *right[4];
            vec sum[3][4];
            UNROLLED for (int m = 0; m < 3; m++) left[m] = (char *)a.base + a.own[i + m < a.count ? i + m : i];
            UNROLLED for (int n = 0; n < 4; n++) right[n] = (char *)b.base + b.own[j + n < b.count ? j + n : j];
            UNROLLED for (int m = 0; m < 3; m++) UNROLLED for (int n = 0; n < 4; n++) sum[m][n] = (vec){0};
            _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) {
                int64_t in_left = a.summed[k], in_right = b.summed[k];
                vec held[3];
                UNROLLED for (int m = 0; m < 3; m++) held[m] = AT(left[m], in_left);
                UNROLLED for (int n = 0; n < 4; n++) {
                    vec passing = AT(right[n], in_right);
                    KEEP_IN_REGISTER(passing);
                    UNROLLED for (int m = 0; m < 3; m++) sum[m][n] += held[m] * passing;
                }
            }
            int is_whole = i + 3 <= a.count && j + 4 <= b.count;
            UNROLLED for (int m = 0; m < 3; m++) UNROLLED for (int n = 0; n < 4; n++) {
                if (!is_whole && (i + m >= a.count || j + n >= b.count)) continue;
                vec *to = &AT(out, a.result[i + m] + b.result[j + n]);
                *to = add ? *to + sum[m][n] : sum[m][n];
            }
        }
}

typedef struct { vec *weights, *biases, *image, *outputs, *pooled, *weight_errors, *image_errors; } Room;

static vec *make_room(const Shape *s, Room *room) {
    int64_t weights = s->channels * s->taps;
    int64_t sizes[] = {weights, s->channels, s->padded, s->channels * s->positions, s->channels * s->windows, weights, s->padded};
    vec **parts[] = {&room->weights, &room->biases, &room->image, &room->outputs, &room->pooled, &room->weight_errors, &room->image_errors};
    int64_t total = 0;
    for (int i = 0; i < 7; i++) total += sizes[i];
    vec *all = aligned_alloc(sizeof(vec), total * sizeof(vec)), *next = all;
    if (!all) return NULL;
    for (int i = 0; i < 7; next += sizes[i++]) *parts[i] = next;
    memset(room->image, 0, s->padded * sizeof(vec));
    return all;
}

/* `winners` gets the member of each window that the gradient goes back to, or -1 where the ReLU stops it.
 * Both functions return 0 if there was no memory. */
int forward(const Shape *s, const Cohort *cohort, float *x, float *w, float *b, float *y, loose_ints *winners) {
    Room room;
    vec *all = make_room(s, &room);
    if (!all) return 0;
    int64_t weights = s->channels * s->taps, results = s->channels * s->windows;
    for (int64_t lane = 0; lane < cohort->clients * cohort->split; lane += LANES) {
        Rows rows = of_clients(cohort, lane, w, weights);
        to_lanes(&rows, weights, room.weights, s->next);
        rows = of_clients(cohort, lane, b, s->channels);
        to_lanes(&rows, s->channels, room.biases, s->next);
        for (int64_t row = 0; row < cohort->rows; row++) {
            rows = of_samples(cohort, lane, row, x, s->inputs);
            to_lanes(&rows, s->inputs, room.image, s->place);
            product((Factor){room.weights, s->channels, s->kernel, s->next, s->plane},
                    (Factor){room.image, s->positions, s->position, s->tap, s->next}, s->taps, room.outputs, 0);
            vec *pooled = room.pooled;
            for (int64_t c = 0; c < s->channels; c++) {
                vec *plane = room.outputs + c * s->positions;
                for (Table member = s->member; member < s->member + s->windows * s->window; member += s->window) {
                    vec best = AT(plane, member[0]);
                    ints winner = {0};
                    for (int32_t m = 1; m < s->window; m++) {
                        vec value = AT(plane, member[m]);
                        ints wins = (value > best) | (value != value);
                        best = choose(wins, value, best);
                        winner = (wins & m) | (~wins & winner);
                    }
                    best += room.biases[c];
                    ints stopped = s->relu ? best <= 0 : (ints){0};
                    *pooled++ = (vec)(~stopped & (ints)best);
                    __builtin_prefetch(winners + AHEAD, 0, 2);
                    *winners++ = winner | stopped;
                }
            }
            rows = of_samples(cohort, lane, row, y, results);
            from_lanes(room.pooled, s->next, results, &rows, 0);
        }
    }
    free(all);
    return 1;
}

/* `dw` and `db` are added to. Any of the three results may be NULL. */
int backward(const Shape *s, const Cohort *cohort, float *x, float *w, float *dy, const loose_ints *winners, float *dx,
             float *dw, float *db) {
    Room room;
    vec *all = make_room(s, &room);
    if (!all) return 0;
    int64_t weights = s->channels * s->taps, results = s->channels * s->windows;
    for (int64_t lane = 0; lane < cohort->clients * cohort->split; lane += LANES) {
        Rows rows = of_clients(cohort, lane, w, weights);
        if (dx) to_lanes(&rows, weights, room.weights, s->next);
        memset(room.weight_errors, 0, weights * sizeof(vec));
        memset(room.biases, 0, s->channels * sizeof(vec));
        for (int64_t row = 0; row < cohort->rows; row++) {
            rows = of_samples(cohort, lane, row, dy, results);
            to_lanes(&rows, results, room.pooled, s->next);
            memset(room.outputs, 0, s->channels * s->positions * sizeof(vec));
            vec *pooled = room.pooled;
            for (int64_t c = 0; c < s->channels; c++) {
                vec *plane = room.outputs + c * s->positions, total = {0};
                for (Table member = s->member; member < s->member + s->windows * s->window; member += s->window) {
                    __builtin_prefetch(winners + AHEAD, 0, 2);
                    ints error = (ints)*pooled++, winner = *winners++;
                    total += (vec)(error & (winner >= 0));
                    for (int32_t m = 0; m < s->window; m++) AT(plane, member[m]) += (vec)(error & (winner == m));
                }
                room.biases[c] += total;
            }
            if (dw) {
                rows = of_samples(cohort, lane, row, x, s->inputs);
                to_lanes(&rows, s->inputs, room.image, s->place);
                product((Factor){room.outputs, s->channels, s->plane, s->next, s->kernel},
                        (Factor){room.image, s->taps, s->tap, s->position, s->next}, s->positions, room.weight_errors, 1);
            }
            if (dx) {
                memset(room.image_errors, 0, s->padded * sizeof(vec));
                product((Factor){room.weights, s->taps, s->next, s->kernel, s->tap},
                        (Factor){room.outputs, s->positions, s->next, s->plane, s->position}, s->channels, room.image_errors, 1);
                rows = of_samples(cohort, lane, row, dx, s->inputs);
                from_lanes(room.image_errors, s->place, s->inputs, &rows, 0);
            }
        }
        rows = of_clients(cohort, lane, dw, weights);
        from_lanes(room.weight_errors, s->next, weights, &rows, 1);
        rows = of_clients(cohort, lane, db, s->channels);
        from_lanes(room.biases, s->next, s->channels, &rows, 1);
    }
    free(all);
    return 1;
}
