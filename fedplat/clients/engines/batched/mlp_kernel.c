/* Training under cross-entropy for an MLP (linear layers with ReLU between them), a client at a time.
 *
 * A client's whole task runs here, with no padding and with what it has seen still in the cache. The errors carry
 * -lr / batch size, so they are ready-made steps, or for Adam -1 / batch size. The structures are mirrored in mlp_kernel.py.
 */
#include "optimizer.h"

/* The rows that share each reading of the first layer's weight. */
enum { BLOCK = 240 };

typedef struct {
    int64_t inputs, outputs, trains, is_plain; /* a plain step only adds the gradient, and any other follows the rule */
    Rule rule;
    const float *weight, *bias; /* as the task found them; the bias may be NULL */
    const float *turned;        /* a factored layer's weight again, as (inputs, outputs) */
    float *first, *second;      /* the moments of the weight and then the bias, for the client in hand */
    /* A factored layer keeps every row of inputs and errors, and its weight is the shared one plus their product.
     * Any other has `own`, a copy for each client, and keeps only the step in hand. */
    float *seen, *errors, *own, *own_bias;
    /* Where clients have values of their own, the place of each one's. Those are trained in place of `own`. */
    float *const *given, *const *given_bias;
    float *squares; /* the sum of the squares of each client's delta in `own` */
} Layer;

static int is_dense(const Layer *layer) { return layer->own || layer->given; }

static float *weight_of(const Layer *layer, int64_t client) {
    return layer->given ? layer->given[client] : layer->own ? layer->own + client * layer->inputs * layer->outputs : NULL;
}

static float *bias_of(const Layer *layer, int64_t client) {
    return layer->given_bias ? layer->given_bias[client] : layer->own_bias + client * layer->outputs;
}

typedef struct {
    int64_t clients, depth, all_rows;
    const int64_t *steps, *counts, *rows, *labels; /* for each client, each of its steps, and each of their rows */
    const float *rates;
    const void *pool; /* of bytes if there is a full scale, else of floats */
    float *first;     /* for a factored first layer, every row's inputs times the shared weight */
    float *scores, *overlap, *sums, *losses;
    float *bounds; /* for each client, a number that is finite only if its factored deltas are */
    double full_scale;
} Chunk;

static void times(int64_t rows, int64_t depth, int64_t columns, const float *a, int64_t a_row, int64_t a_step,
                  const float *b, int is_transposed, float *out, int add) {
    multiply(&(Product){rows, depth, columns, add, a, a_row, a_step, b, is_transposed ? 1 : columns, is_transposed ? depth : 1, out, columns});
}

/* Adds to `out` what the client's earlier rows have added to the weight: (values near') far. */
static void correct(const Chunk *chunk, int64_t count, int64_t past, const float *values, const float *near,
                    int64_t near_width, const float *far, int64_t far_width, float *out) {
    if (!past) return;
    times(count, near_width, past, values, near_width, 1, near, 1, chunk->overlap, 0);
    times(count, past, far_width, chunk->overlap, past, 1, far, 0, out, 1);
}

static float squares(const float *values, int64_t count) {
    float sum = 0;
    _Pragma("omp simd reduction(+:sum)") for (int64_t i = 0; i < count; i++) sum += values[i] * values[i];
    return sum;
}

static float *seen_at(const Layer *layer, int64_t row) { return layer->seen + (is_dense(layer) ? 0 : row * layer->inputs); }
static float *errors_at(const Layer *layer, int64_t row) { return layer->errors + (is_dense(layer) ? 0 : row * layer->outputs); }

static void gather(const Chunk *chunk, const Layer *layer, int64_t row, int64_t count) {
    int64_t inputs = layer->inputs;
    float *x = seen_at(layer, row);
    if (chunk->full_scale) take_bytes(chunk->pool, inputs, chunk->rows + row, count, chunk->all_rows - row, chunk->full_scale, x);
    else
        for (int64_t i = 0; i < count; i++)
            memcpy(x + i * inputs, (const float *)chunk->pool + chunk->rows[row + i] * inputs, inputs * sizeof(float));
}

static void times_shared(const Layer *layer, int64_t count, const float *x, float *z) {
    times(count, layer->inputs, layer->outputs, x, layer->inputs, 1, layer->turned, 0, z, 0);
}

/* The client's rows begin at `start`, and the step's at `row`. */
static void step_forward(const Chunk *chunk, const Layer *layers, int64_t client, int64_t start, int64_t row, int64_t count) {
    for (int64_t l = 0; l < chunk->depth; l++) {
        const Layer *layer = layers + l;
        int64_t inputs = layer->inputs, outputs = layer->outputs, is_last = l + 1 == chunk->depth;
        float *x = seen_at(layer, row), *z = is_last ? chunk->scores : seen_at(layer + 1, row);
        if (!l && is_dense(layer)) gather(chunk, layer, row, count);
        if (is_dense(layer)) times(count, inputs, outputs, x, inputs, 1, weight_of(layer, client), 1, z, 0);
        else if (l) times_shared(layer, count, x, z);
        else memcpy(z, chunk->first + row * outputs, count * outputs * sizeof(float));
        if (!is_dense(layer) && layer->trains) correct(chunk, count, row - start, x, seen_at(layer, start), inputs, errors_at(layer, start), outputs, z);
        const float *bias = bias_of(layer, client);
        for (int64_t i = 0; i < count; i++, z += outputs) _Pragma("omp simd") for (int64_t j = 0; j < outputs; j++) {
            float value = z[j] + bias[j];
            z[j] = !is_last & (value < 0) ? 0 : value;
        }
    }
}

/* Gives the sum of the rows' losses. */
static double cross_entropy(const float *scores, const int64_t *labels, int64_t count, int64_t classes, float share, float *errors) {
    double loss = 0;
    for (int64_t i = 0; i < count; i++, scores += classes, errors += classes) {
        float top = scores[0], sum = 0;
        for (int64_t j = 1; j < classes; j++) top = scores[j] > top ? scores[j] : top;
        for (int64_t j = 0; j < classes; j++) sum += errors[j] = expf(scores[j] - top);
        loss += logf(sum) + (top - scores[labels[i]]);
        for (int64_t j = 0; j < classes; j++) errors[j] = share * (errors[j] / sum - (j == labels[i]));
    }
    return loss;
}

/* `sums` has room for the bias's gradient. */
static void descend_layer(const Layer *layer, int64_t client, float rate, int64_t step, int64_t count, float *sums) {
    int64_t inputs = layer->inputs, outputs = layer->outputs, size = inputs * outputs;
    float *first = layer->first, *second = layer->second;
    descend_product(&layer->rule, rate, (Trained){weight_of(layer, client), first, second, layer->weight, step},
                    &(Product){outputs, count, inputs, 0, layer->errors, 1, outputs, layer->seen, inputs, 1});
    if (!layer->bias) return;
    memset(sums, 0, outputs * sizeof(float));
    add_rows(layer->errors, count, outputs, outputs, sums);
    Trained bias = {bias_of(layer, client), first ? first + size : NULL, second ? second + size : NULL, layer->bias, step};
    descend(&layer->rule, rate, bias, sums, outputs);
}

static void step_backward(const Chunk *chunk, const Layer *layers, int64_t client, int64_t start, int64_t row, int64_t count,
                          int64_t step) {
    int64_t lowest = 0;
    while (lowest < chunk->depth && !layers[lowest].trains) lowest++;
    for (int64_t l = chunk->depth - 1; l >= lowest; l--) {
        const Layer *layer = layers + l;
        int64_t inputs = layer->inputs, outputs = layer->outputs;
        float *x = seen_at(layer, row), *e = errors_at(layer, row), *own = weight_of(layer, client), *bias = bias_of(layer, client);
        if (l > lowest) {
            float *earlier = errors_at(layer - 1, row);
            times(count, outputs, inputs, e, outputs, 1, own ? own : layer->weight, 0, earlier, 0);
            if (!own && layer->trains) correct(chunk, count, row - start, e, errors_at(layer, start), outputs, seen_at(layer, start), inputs, earlier);
            _Pragma("omp simd") for (int64_t i = 0; i < count * inputs; i++) earlier[i] = x[i] <= 0 ? 0 : earlier[i];
        }
        if (!layer->trains) continue;
        if (!layer->is_plain) {
            descend_layer(layer, client, chunk->rates[client], step, count, chunk->sums);
            continue;
        }
        if (own) times(outputs, count, inputs, e, 1, outputs, x, 0, own, 1);
        else chunk->bounds[client] += squares(x, count * inputs) * squares(e, count * outputs);
        if (layer->bias) add_rows(e, count, outputs, outputs, bias);
    }
}

/* Gives the sum of the squares of what is left. */
static float subtract(float *values, const float *start, int64_t count) {
    vec sums = {0};
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        vec delta = load(values + i, left) - load(start + i, left);
        store(values + i, left, delta);
        sums += delta * delta;
    }
    float sum = 0;
    UNROLLED for (int l = 0; l < LANES; l++) sum += sums[l];
    return sum;
}

static float sum_of(const float *values, int64_t count) {
    float sum = 0;
    _Pragma("omp simd reduction(+:sum)") for (int64_t i = 0; i < count; i++) sum += values[i];
    return sum;
}

/* Leaves deltas in `own` and `own_bias`, which is zeros at first. Given values that are not finite make the loss NaN. */
void train_mlp(const Chunk *chunk, const Layer *layers) {
    const int64_t *count = chunk->counts;
    const Layer *last = layers + chunk->depth - 1;
    for (int64_t client = 0, row = 0, ready = 0; client < chunk->clients; client++) {
        for (const Layer *layer = layers; layer <= last; layer++) {
            int64_t size = layer->inputs * layer->outputs;
            if (layer->given) continue;
            if (layer->own) memcpy(layer->own + client * size, layer->weight, size * sizeof(float));
            if (layer->bias) memcpy(layer->own_bias + client * layer->outputs, layer->bias, layer->outputs * sizeof(float));
        }
        int64_t start = row;
        double loss = 0;
        for (int64_t step = 0; step < chunk->steps[client]; step++, row += *count++) {
            for (; !is_dense(layers) && ready < row + *count; ready += BLOCK) {
                int64_t block = least(BLOCK, chunk->all_rows - ready);
                gather(chunk, layers, ready, block);
                times_shared(layers, block, seen_at(layers, ready), chunk->first + ready * layers->outputs);
            }
            step_forward(chunk, layers, client, start, row, *count);
            float share = (last->rule.beta_2 < 0 ? -chunk->rates[client] : -1.f) / *count;
            loss += cross_entropy(chunk->scores, chunk->labels + row, *count, last->outputs, share, errors_at(last, row));
            step_backward(chunk, layers, client, start, row, *count, step + 1);
        }
        chunk->losses[client] = loss / (row - start);
        for (const Layer *layer = layers; layer <= last; layer++) {
            int64_t size = layer->inputs * layer->outputs;
            if (layer->given && !isfinite(sum_of(layer->given[client], size) + sum_of(bias_of(layer, client), layer->outputs)))
                chunk->losses[client] = NAN;
            if (layer->given) continue;
            if (layer->own) layer->squares[client] = subtract(layer->own + client * size, layer->weight, size);
            if (layer->bias) subtract(layer->own_bias + client * layer->outputs, layer->bias, layer->outputs);
        }
    }
}
