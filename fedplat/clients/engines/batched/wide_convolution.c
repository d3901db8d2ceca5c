/* Convolutions with channels enough to fill a vector, a client at a time, with an optional ReLU and max-pooling.
 *
 * Images and kernels have their channels last. A convolution is then a matrix product that reads each patch where it
 * lies, through tables of offsets. Behind a max-pooling, most errors are zero, and the backward pass skips those.
 * The structure is mirrored in wide_convolution.py.
 */
#include "depthwise.h"
#include "products.h"

typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

typedef struct {
    /* A kernel has `taps` weights, in runs of `run` that lie together in the image. `group` samples are done at once. */
    int64_t pixels, line, channels, padded, filters, positions, taps, run, windows, window, group, relu, is_depthwise;
    Table place;    /* of each line of pixels, in the padded image */
    Table tap;      /* of each weight of a kernel, from the kernel's position */
    Table position; /* of the kernel, for each output of each sample of a group */
    Table member;   /* the outputs in each pooling window; NULL if there is no pooling */
    int64_t clients, batch, w_client, b_client;
    const float *x, *w, *b;
    float *y;
    int8_t *winners; /* the member that each pooled output is, or -1 if the ReLU stops its gradient */
    const float *dy;
    float *dx, *dw, *db; /* any may be NULL */
} Convolution;

static int has_padding(const Convolution *c) { return c->padded != c->pixels * c->channels; }

/* Gives the samples' images, which are copied to `image` if they need padding. */
static const float *pad(const Convolution *c, int64_t first, int64_t samples, float *image) {
    if (!has_padding(c)) return c->x + first * c->padded;
    int64_t lines = c->pixels / c->line, length = c->line * c->channels;
    for (int64_t i = 0; i < samples * lines; i++)
        memcpy(image + i / lines * c->padded + c->place[i % lines], c->x + (first * lines + i) * length, length * sizeof(float));
    return image;
}

static void unpad(const Convolution *c, int64_t first, int64_t samples, const float *image) {
    int64_t lines = c->pixels / c->line, length = c->line * c->channels;
    for (int64_t i = 0; i < samples * lines; i++)
        memcpy(c->dx + (first * lines + i) * length, image + i / lines * c->padded + c->place[i % lines], length * sizeof(float));
}

/* The share of a tensor, with `each` values a sample, that the group after the one ending at `end` takes. */
static void expect(const Convolution *c, Ahead *ahead, int place, const float *values, int64_t each, int64_t end) {
    ahead->next[place] = values ? values + end * each : NULL;
    ahead->end[place] = values ? values + least(end + c->group, c->clients * c->batch) * each : NULL;
}

static void pool(const Convolution *given, const float *outputs, int64_t sample) {
    const Convolution c = *given;
    for (int64_t w = 0, at = sample * c.windows; w < c.windows; w++, at++)
        for (int64_t f = 0; f < c.filters; f += LANES) {
            Table member = c.member + w * c.window;
            vec best = load(outputs + member[0] * c.filters + f, c.filters - f);
            ints winner = {0};
            for (int32_t m = 1; m < c.window; m++) {
                vec value = load(outputs + member[m] * c.filters + f, c.filters - f);
                ints wins = (value > best) | (value != value);
                best = choose(wins, value, best), winner = (wins & m) | (~wins & winner);
            }
            ints stopped = c.relu ? best <= 0 : (ints){0};
            store(c.y + at * c.filters + f, c.filters - f, choose(stopped, (vec){0}, best));
            *(bytes *)(c.winners + at * padded_to(c.filters, LANES) + f) = __builtin_convertvector(winner | stopped, bytes);
        }
}

/* Both passes return 0 if there was no memory. */
int wide_forward(const Convolution *c) {
    int64_t filters = c->filters;
    float *weights = floats(c->taps * filters), *image = floats(c->group * c->padded), *outputs = floats(c->group * c->positions * filters);
    int has_room = weights && image && outputs;
    if (has_room) memset(image, 0, c->group * c->padded * sizeof(float));
    for (int64_t client = 0; has_room && client < c->clients; client++) {
        if (!client || c->w_client) transposed_copy(c->w + client * c->w_client, c->taps, filters, c->taps, weights, filters);
        const float *bias = c->b ? c->b + client * c->b_client : NULL;
        for (int64_t done = 0; done < c->batch; done += c->group) {
            int64_t first = client * c->batch + done, samples = least(c->group, c->batch - done), rows = samples * c->positions;
            float *out = c->member ? outputs : c->y + first * c->positions * filters;
            const float *x = pad(c, first, samples, image);
            Ahead ahead = {0};
            expect(c, &ahead, 0, c->x, c->pixels * c->channels, first + samples);
            if (c->is_depthwise) depthwise_forward(&(Depthwise){rows, c->taps, filters, c->position, c->tap, x, weights}, bias, out);
            else multiply(&(Product){rows, c->taps, filters, 0, x, 0, 0, weights, filters, 1, out, filters, bias, c->position, c->tap, NULL, &ahead});
            for (int64_t s = 0; c->member && s < samples; s++) pool(c, outputs + s * c->positions * filters, first + s);
            for (int64_t i = 0, count = rows * filters; !c->member && c->relu && i < count; i += LANES)
                store(out + i, count - i, rectified(load(out + i, count - i)));
        }
    }
    free(weights), free(image), free(outputs);
    return has_room;
}

/* The errors of the convolution's own outputs, from those behind the ReLU and the pooling. */
static const float *errors_of(const Convolution *given, int64_t first, int64_t samples, float *errors) {
    const Convolution c = *given;
    int64_t count = samples * c.positions * c.filters, start = first * c.windows * c.filters;
    if (!c.member && !c.relu) return c.dy + start;
    for (int64_t i = 0; !c.member && i < count; i += LANES)
        store(errors + i, count - i, choose(load(c.y + start + i, count - i) <= 0, (vec){0}, load(c.dy + start + i, count - i)));
    if (c.member) memset(errors, 0, count * sizeof(float));
    for (int64_t s = 0, at = first * c.windows; c.member && s < samples; s++)
        for (int64_t w = 0; w < c.windows; w++, at++)
            for (int64_t f = 0, left = c.filters; left > 0; f += LANES, left -= LANES) {
                ints winner = __builtin_convertvector(*(bytes *)(c.winners + at * padded_to(c.filters, LANES) + f), ints);
                vec error = load(c.dy + at * c.filters + f, left);
                for (int32_t m = 0; m < c.window; m++) {
                    float *to = errors + (s * c.positions + c.member[w * c.window + m]) * c.filters + f;
                    store(to, left, load(to, left) + choose(winner == m, error, (vec){0}));
                }
            }
    return errors;
}

/* What a backward pass works with, for one group of one client. */
typedef struct {
    int64_t first, samples;
    const float *w, *image;
    float *image_errors, *dw, *db;
} Group;

static void dense_backward(const Convolution *given, const Group *g, float *room) {
    const Convolution c = *given;
    const float *errors = errors_of(given, g->first, g->samples, room);
    int64_t rows = g->samples * c.positions, filters = c.filters;
    if (g->db) add_rows(errors, rows, filters, filters, g->db);
    if (c.is_depthwise)
        return depthwise_backward(&(Depthwise){rows, c.taps, filters, c.position, c.tap, g->image, g->w}, errors,
                                  c.dx ? g->image_errors : NULL, c.dw ? g->dw : NULL);
    Ahead ahead;
    expect(given, &ahead, 0, c.dw ? c.x : NULL, c.pixels * c.channels, g->first + g->samples);
    expect(given, &ahead, 1, c.dy, c.windows * filters, g->first + g->samples);
    expect(given, &ahead, 2, c.dx, c.pixels * c.channels, g->first);
    if (c.dw) multiply(&(Product){c.taps, rows, filters, 1, g->image, 0, 0, errors, filters, 1, g->dw, filters, NULL, c.tap, c.position, NULL, &ahead});
    for (int64_t k = 0; c.dx && k < c.taps; k += c.run)
        multiply(&(Product){rows, filters, c.run, 1, errors, filters, 1, g->w + k, c.taps, 1, g->image_errors + c.tap[k], .out_rows = c.position, &ahead});
}

/* An error that is not zero, and the offset of the values that it multiplies. */
typedef struct { float error; int32_t offset; } Entry;

INLINED void gather_vectors(const Entry *entry, int64_t count, const float *from, float *to, const int vectors) {
    vec sum[12];
    UNROLLED for (int n = 0; n < vectors; n++) sum[n] = LOAD(to + n * LANES);
    for (const Entry *end = entry + count; entry < end; entry++)
        UNROLLED for (int n = 0; n < vectors; n++) sum[n] += entry->error * LOAD(from + entry->offset + n * LANES);
    UNROLLED for (int n = 0; n < vectors; n++) *(loose_vec *)(to + n * LANES) = sum[n];
}

/* Adds each entry's error times its `length` values to `to`. */
static void gather(const Entry *entries, int64_t count, const float *from, float *to, int64_t length) {
    for (int64_t left = count ? length / LANES : 0, done; left; left -= done, from += done * LANES, to += done * LANES)
        if (left >= 12) gather_vectors(entries, count, from, to, done = 12);
        else if (left >= 10) gather_vectors(entries, count, from, to, done = 10);
        else if (left >= 8) gather_vectors(entries, count, from, to, done = 8);
        else if (left >= 6) gather_vectors(entries, count, from, to, done = 6);
        else if (left >= 3) gather_vectors(entries, count, from, to, done = 3);
        else gather_vectors(entries, count, from, to, done = 1);
}

/* Lists the errors that are not zero, for each filter and for each output, and then goes through the lists. */
static void sparse_backward(const Convolution *given, const Group *g, Entry *by_filter, Entry *by_output, int32_t *counts) {
    const Convolution c = *given;
    int64_t windows = g->samples * c.windows, outputs = windows * c.window;
    int32_t *of_filter = counts, *of_output = counts + c.filters;
    memset(counts, 0, (c.filters + outputs) * sizeof(int32_t));
    for (int64_t w = 0, at = g->first * c.windows; w < windows; w++, at++) {
        const int8_t *winners = c.winners + at * padded_to(c.filters, LANES);
        Table position = c.position + w / c.windows * c.positions, member = c.member + w % c.windows * c.window;
        for (int32_t f = 0; f < c.filters; f++) {
            /* With no branch: an entry that does not count is written over by the next. */
            float error = c.dy[at * c.filters + f];
            int32_t counts_in = (winners[f] >= 0) & (error != 0), m = winners[f] < 0 ? 0 : winners[f];
            by_filter[f * windows + of_filter[f]] = (Entry){error, position[member[m]]};
            by_output[(w * c.window + m) * c.filters + of_output[w * c.window + m]] = (Entry){error, f * c.taps};
            of_filter[f] += counts_in, of_output[w * c.window + m] += counts_in;
        }
    }
    for (int64_t f = 0; f < c.filters; f++) {
        float total = 0;
        for (int64_t i = 0; i < of_filter[f]; i++) total += by_filter[f * windows + i].error;
        if (g->db) g->db[f] += total;
        for (int64_t k = 0; c.dw && k < c.taps; k += c.run)
            gather(by_filter + f * windows, of_filter[f], g->image + c.tap[k], g->dw + f * c.taps + k, c.run);
    }
    for (int64_t s = 0, each = c.windows * c.window; c.dx && s < g->samples; s++)
        for (int64_t k = 0; k < c.taps; k += c.run)
            for (int64_t m = 0, at = s * each; m < each; m++, at++) {
                float *patch = g->image_errors + c.position[s * c.positions + c.member[m]];
                gather(by_output + at * c.filters, of_output[at], g->w + k, patch + c.tap[k], c.run);
            }
}

int wide_backward(const Convolution *c) {
    int64_t filters = c->filters, size = c->taps * filters, windows = c->group * c->windows;
    int is_sparse = c->member && c->window >= 4 && !c->is_depthwise && c->run % LANES == 0;
    float *image = floats(c->group * c->padded), *image_errors = floats(c->group * c->padded), *turned = floats(2 * size);
    float *room = floats(is_sparse ? 2 * windows * filters * (1 + c->window) + filters + windows * c->window : c->group * c->positions * filters);
    int has_room = image && image_errors && turned && room;
    if (has_room) memset(image, 0, c->group * c->padded * sizeof(float));
    for (int64_t client = 0; has_room && client < c->clients; client++) {
        Group g = {.w = c->w + client * c->w_client, image, image_errors, turned, c->db ? c->db + client * filters : NULL};
        if (c->is_depthwise) transposed_copy(g.w, c->taps, filters, c->taps, turned + size, filters), g.w = turned + size;
        if (is_sparse && c->dw) g.dw = c->dw + client * size;
        if (c->dw) memset(g.dw, 0, size * sizeof(float));
        if (c->db) memset(g.db, 0, filters * sizeof(float));
        for (int64_t done = 0; done < c->batch; done += c->group) {
            g.first = client * c->batch + done, g.samples = least(c->group, c->batch - done);
            if (c->dw) g.image = pad(c, g.first, g.samples, image);
            if (c->dx && !has_padding(c)) g.image_errors = c->dx + g.first * c->padded;
            if (c->dx) memset(g.image_errors, 0, g.samples * c->padded * sizeof(float));
            Entry *by_filter = (Entry *)room, *by_output = by_filter + windows * filters;
            if (is_sparse) sparse_backward(c, &g, by_filter, by_output, (int32_t *)(by_output + windows * filters * c->window));
            else dense_backward(c, &g, room);
            if (c->dx && has_padding(c)) unpad(c, g.first, g.samples, image_errors);
        }
        if (c->dw && !is_sparse) transposed_copy(turned, filters, c->taps, filters, c->dw + client * size, c->taps);
    }
    free(image), free(image_errors), free(turned), free(room);
    return has_room;
}
