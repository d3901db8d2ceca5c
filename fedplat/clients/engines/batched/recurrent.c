/* All the time steps of one LSTM or GRU layer, a client at a time, so that its weights stay in the cache.
 *
 * The product with the layer's inputs is `given`. The structure is mirrored in recurrent.py.
 */
#include "products.h"

typedef struct {
    /* An LSTM has 4 `gates`, and a GRU 3. Tensors are (clients, time, batch, values). */
    int64_t clients, time, batch, width, gates, w_client, b_client;
    const float *given, *w, *b;
    float *hidden, *cells; /* with the first state before the others */
    float *kept;           /* 4 values for each unit: an LSTM's gates, or a GRU's and what the state gives its candidate */
    const float *d_hidden;
    float *d_given, *d_held;  /* the errors at the two products, which in an LSTM are one tensor */
    float *d_state, *d_cell; /* (clients, batch, width): of the last state at first, and of the first in the end */
} Layer;

#define EACH_UNIT(l) \
    for (int64_t row = 0; row < (l).batch; row++) \
        for (int64_t j = 0, left = (l).width, unit = row * (l).width; left > 0; j += LANES, left -= LANES, unit += LANES)
#define GATE(values, count, gate) ((values) + (row * (count) + (gate)) * l.width + j)

/* It returns 0 if there was no memory. */
int recurrent_forward(const Layer *layer) {
    const Layer l = *layer;
    /* A stride that is no power of two spreads the weights over the whole cache. */
    int64_t outputs = l.gates * l.width, stride = padded_to(outputs, 32) + 16, state = l.batch * l.width;
    float *weights = floats(l.width * stride);
    if (!weights) return 0;
    for (int64_t client = 0; client < l.clients; client++) {
        if (!client || l.w_client) transposed_copy(l.w + client * l.w_client, l.width, outputs, l.width, weights, stride);
        for (int64_t now = client * l.time; now < (client + 1) * l.time; now++) {
            const float *given = l.given + now * l.gates * state, *bias = l.b ? l.b + client * l.b_client : NULL;
            float *kept = l.kept + now * 4 * state, *hidden = l.hidden + (now + client) * state;
            multiply(&(Product){l.batch, l.width, outputs, 0, hidden, l.width, 1, weights, stride, 1, kept, 4 * l.width, bias});
#define SUM(gate) (load(GATE(given, l.gates, gate), left) + load(GATE(kept, 4, gate), left))
            if (l.gates == 4) EACH_UNIT(l) {
                float *cell = l.cells + (now + client) * state + unit;
                vec gate[4] = {sigmoid(SUM(0)), sigmoid(SUM(1)), hyperbolic_tangent(SUM(2)), sigmoid(SUM(3))};
                vec next = gate[1] * load(cell, left) + gate[0] * gate[2];
                UNROLLED for (int g = 0; g < 4; g++) store(GATE(kept, 4, g), left, gate[g]);
                store(cell + state, left, next);
                store(hidden + state + unit, left, gate[3] * hyperbolic_tangent(next));
            }
            else EACH_UNIT(l) {
                vec reset = sigmoid(SUM(0)), keep = sigmoid(SUM(1)), held = load(GATE(kept, 4, 2), left);
                vec gate[4] = {reset, keep, hyperbolic_tangent(load(GATE(given, 3, 2), left) + reset * held), held};
                UNROLLED for (int g = 0; g < 4; g++) store(GATE(kept, 4, g), left, gate[g]);
                store(hidden + state + unit, left, gate[2] + keep * (load(hidden + unit, left) - gate[2]));
            }
        }
    }
    free(weights);
    return 1;
}

void recurrent_backward(const Layer *layer) {
    const Layer l = *layer;
    int64_t outputs = l.gates * l.width, state = l.batch * l.width;
    for (int64_t client = 0; client < l.clients; client++)
        for (int64_t now = (client + 1) * l.time - 1; now >= client * l.time; now--) {
            float *d_given = l.d_given + now * l.gates * state, *d_held = l.d_held + now * l.gates * state;
            float *d_state = l.d_state + client * state;
            const float *kept = l.kept + now * 4 * state;
            EACH_UNIT(l) {
                int64_t before = (now + client) * state + unit;
                vec gate[4], error = load(d_state + unit, left) + load(l.d_hidden + before + state, left);
                UNROLLED for (int g = 0; g < 4; g++) gate[g] = load(GATE(kept, 4, g), left);
                if (l.gates == 4) {
                    float *d_cell = l.d_cell + client * state + unit;
                    vec squashed = hyperbolic_tangent(load(l.cells + before + state, left));
                    vec inner = load(d_cell, left) + error * gate[3] * (1 - squashed * squashed);
                    store(GATE(d_given, 4, 0), left, inner * gate[2] * gate[0] * (1 - gate[0]));
                    store(GATE(d_given, 4, 1), left, inner * load(l.cells + before, left) * gate[1] * (1 - gate[1]));
                    store(GATE(d_given, 4, 2), left, inner * gate[0] * (1 - gate[2] * gate[2]));
                    store(GATE(d_given, 4, 3), left, error * squashed * gate[3] * (1 - gate[3]));
                    store(d_cell, left, inner * gate[1]);
                } else {
                    vec candidate = error * (1 - gate[1]) * (1 - gate[2] * gate[2]);
                    vec at[3] = {candidate * gate[3] * gate[0] * (1 - gate[0]),
                                 error * (load(l.hidden + before, left) - gate[2]) * gate[1] * (1 - gate[1]), candidate};
                    UNROLLED for (int g = 0; g < 3; g++) {
                        store(GATE(d_given, 3, g), left, at[g]);
                        store(GATE(d_held, 3, g), left, g < 2 ? at[g] : at[g] * gate[0]);
                    }
                    store(d_state + unit, left, error * gate[1]);
                }
            }
            multiply(&(Product){l.batch, outputs, l.width, l.gates == 3, d_held, outputs, 1, l.w + client * l.w_client, l.width, 1, d_state, l.width});
        }
}
