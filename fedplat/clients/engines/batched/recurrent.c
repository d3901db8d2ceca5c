/* One LSTM or GRU layer, a client at a time, so that its weights and its gates stay in the cache.
 *
 * The structure is mirrored in recurrent.py.
 */
#include "products.h"

/* A weight or a bias: the first client's, the stride to the next one's, and the gradients of all. Any may be NULL. */
typedef struct {
    const float *values;
    int64_t client;
    float *gradients;
} Parameter;

typedef struct {
    /* An LSTM has 4 `gates`, and a GRU 3. Tensors are (clients, time, batch, values). */
    int64_t clients, time, batch, features, width, gates;
    Parameter given, held, given_bias, held_bias; /* of the products with the inputs, and with the state */
    const float *x;
    float *hidden, *cells; /* with the first state before the others */
    float *kept;           /* 4 values for each unit: an LSTM's gates, or a GRU's and what the state gives its candidate */
    const float *d_hidden;
    float *dx, *d_state, *d_cell; /* the last two are of the last state at first, and of the first in the end */
} Layer;

#define EACH_UNIT(l) \
    for (int64_t row = 0; row < (l).batch; row++) \
        for (int64_t j = 0, left = (l).width, unit = row * (l).width; left > 0; j += LANES, left -= LANES, unit += LANES)
#define KEPT(gate) (kept + (4 * row + (gate)) * l.width + j)
#define IN(rows, gate) ((rows) + row * stride + (gate) * l.width + j)

static const float *of(Parameter p, int64_t client) { return p.values ? p.values + client * p.client : NULL; }

/* A stride that is no power of two spreads the rows over the whole cache. */
static int64_t stride_for(int64_t count) { return padded_to(count, 32) + 16; }

static void step_forward(const Layer l, const float *held, int64_t stride, float *kept, float *hidden, float *cells) {
    int64_t state = l.batch * l.width;
#define SUM(gate) (load(KEPT(gate), left) + load(IN(held, gate), left))
    if (l.gates == 4) {
        /* In two loops, since each is then short enough for the processor to work on several units at once. */
        EACH_UNIT(l) UNROLLED for (int g = 0; g < 4; g++) store(KEPT(g), left, g == 2 ? hyperbolic_tangent(SUM(g)) : sigmoid(SUM(g)));
        EACH_UNIT(l) {
            vec next = load(KEPT(1), left) * load(cells + unit, left) + load(KEPT(0), left) * load(KEPT(2), left);
            store(cells + state + unit, left, next);
            store(hidden + state + unit, left, load(KEPT(3), left) * hyperbolic_tangent(next));
        }
    } else
        EACH_UNIT(l) {
            vec reset = sigmoid(SUM(0)), keep = sigmoid(SUM(1)), offered = load(IN(held, 2), left);
            vec gate[4] = {reset, keep, hyperbolic_tangent(load(KEPT(2), left) + reset * offered), offered};
            UNROLLED for (int g = 0; g < 4; g++) store(KEPT(g), left, gate[g]);
            store(hidden + state + unit, left, gate[2] + keep * (load(hidden + unit, left) - gate[2]));
        }
}

/* Both passes return 0 if there was no memory. */
int recurrent_forward(const Layer *layer) {
    const Layer l = *layer;
    int64_t outputs = l.gates * l.width, stride = stride_for(outputs), state = l.batch * l.width, rows = l.time * l.batch;
    float *weights = floats((l.width + l.batch) * stride), *held = weights + l.width * stride;
    if (!weights) return 0;
    for (int64_t client = 0; client < l.clients; client++) {
        multiply(&(Product){rows, l.features, outputs, 0, l.x + client * rows * l.features, l.features, 1, of(l.given, client), 1,
                            l.features, l.kept + client * l.time * 4 * state, 4 * l.width, of(l.given_bias, client)});
        if (!client || l.held.client) transposed_copy(of(l.held, client), l.width, outputs, l.width, weights, stride);
        Ahead ahead = {0};
        if (client + 1 < l.clients) {
            expect_values(&ahead, 1, of(l.given, client + 1), outputs * l.features);
            expect_values(&ahead, 2, of(l.held, client + 1), outputs * l.width);
        }
        for (int64_t now = client * l.time, before = (now + client) * state; now < (client + 1) * l.time; now++, before += state) {
            expect_values(&ahead, 0, l.kept + now * 4 * state, 4 * state);
            multiply(&(Product){l.batch, l.width, outputs, 0, l.hidden + before, l.width, 1, weights, stride, 1, held, stride,
                                of(l.held_bias, client), .ahead = &ahead});
            step_forward(l, held, stride, l.kept + now * 4 * state, l.hidden + before, l.cells + before);
        }
    }
    free(weights);
    return 1;
}

/* Gives the errors at the two products. `before` is the place of the step's first state. */
static void step_backward(const Layer l, const float *kept, int64_t before, int64_t client, float *d_given, float *d_held, int64_t stride) {
    int64_t state = l.batch * l.width;
    float *d_state = l.d_state + client * state, *d_cell = l.d_cell + client * state;
    EACH_UNIT(l) {
        vec gate[4], error = load(d_state + unit, left) + load(l.d_hidden + before + state + unit, left);
        UNROLLED for (int g = 0; g < 4; g++) gate[g] = load(KEPT(g), left);
        if (l.gates == 4) {
            vec squashed = hyperbolic_tangent(load(l.cells + before + state + unit, left));
            vec inner = load(d_cell + unit, left) + error * gate[3] * (1 - squashed * squashed);
            store(IN(d_given, 0), left, inner * gate[2] * gate[0] * (1 - gate[0]));
            store(IN(d_given, 1), left, inner * load(l.cells + before + unit, left) * gate[1] * (1 - gate[1]));
            store(IN(d_given, 2), left, inner * gate[0] * (1 - gate[2] * gate[2]));
            store(IN(d_given, 3), left, error * squashed * gate[3] * (1 - gate[3]));
            store(d_cell + unit, left, inner * gate[1]);
        } else {
            vec candidate = error * (1 - gate[1]) * (1 - gate[2] * gate[2]);
            vec at[3] = {candidate * gate[3] * gate[0] * (1 - gate[0]),
                         error * (load(l.hidden + before + unit, left) - gate[2]) * gate[1] * (1 - gate[1]), candidate};
            UNROLLED for (int g = 0; g < 3; g++) {
                store(IN(d_given, g), left, at[g]);
                store(IN(d_held, g), left, g < 2 ? at[g] : at[g] * gate[0]);
            }
            store(d_state + unit, left, error * gate[1]);
        }
    }
}

static void gradients(const Layer *l, Parameter weight, Parameter bias, int64_t client, const float *errors, const float *inputs, int64_t width,
                      Ahead *ahead) {
    int64_t outputs = l->gates * l->width, stride = stride_for(outputs), rows = l->time * l->batch;
    if (weight.gradients)
        multiply(&(Product){outputs, rows, width, 0, errors, 1, stride, inputs, width, 1, weight.gradients + client * outputs * width, width, .ahead = ahead});
    if (!bias.gradients) return;
    memset(bias.gradients + client * outputs, 0, outputs * sizeof(float));
    add_rows(errors, rows, outputs, stride, bias.gradients + client * outputs);
}

int recurrent_backward(const Layer *layer) {
    const Layer l = *layer;
    int64_t outputs = l.gates * l.width, stride = stride_for(outputs), state = l.batch * l.width, rows = l.time * l.batch;
    float *d_given = floats(2 * rows * stride), *d_held = d_given + (l.gates == 3) * rows * stride;
    if (!d_given) return 0;
    for (int64_t client = 0; client < l.clients; client++) {
        int64_t first = client * (l.time + 1) * state;
        for (int64_t now = l.time - 1, at = now * l.batch * stride; now >= 0; now--, at -= l.batch * stride) {
            step_backward(l, l.kept + (client * l.time + now) * 4 * state, first + now * state, client, d_given + at, d_held + at, stride);
            Ahead ahead;
            expect_values(&ahead, 0, l.kept + (client * l.time + now - 1) * 4 * state, 4 * state);
            expect_values(&ahead, 1, l.cells + first + (now - 1) * state, state);
            expect_values(&ahead, 2, l.d_hidden + first + now * state, state);
            multiply(&(Product){l.batch, outputs, l.width, l.gates == 3, d_held + at, stride, 1, of(l.held, client), l.width, 1,
                                l.d_state + client * state, l.width, .ahead = now ? &ahead : NULL});
        }
        Ahead ahead = {0};
        expect_values(&ahead, 0, l.x + client * rows * l.features, rows * l.features);
        gradients(layer, l.held, l.held_bias, client, d_held, l.hidden + first, l.width, &ahead);
        if (l.dx) expect_values(&ahead, 0, of(l.given, client), outputs * l.features);
        gradients(layer, l.given, l.given_bias, client, d_given, l.x + client * rows * l.features, l.features, &ahead);
        if (client + 1 < l.clients) expect_values(&ahead, 0, of(l.held, client + 1), outputs * l.width);
        if (l.dx)
            multiply(&(Product){rows, outputs, l.features, 0, d_given, stride, 1, of(l.given, client), l.features, 1,
                                l.dx + client * rows * l.features, l.features, .ahead = &ahead});
    }
    free(d_given);
    return 1;
}
