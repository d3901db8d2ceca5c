/* LayerNorm over the last values of each row, with each client's own weight and bias.
 *
 * The structure is mirrored in normalisation.py.
 */
#include "vectors.h"

typedef struct {
    int64_t clients, rows, width, weight_client, bias_client;
    double eps;
    const float *x, *weight, *bias;
    float *kept; /* each row's mean, and the inverse of its deviation */
    float *y;
    const float *dy;
    float *dx, *dw, *db; /* the last two are added to */
} LayerNorm;

/* How many floats ahead a pass fetches. The processor's own fetching stops at each page. */
enum { AHEAD = 1024 };

#define EACH_VECTOR for (int64_t f = 0, left = n.width; left > 0; f += LANES, left -= LANES)

INLINED float mean_of(vec sum, int64_t count) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
        vec shifted;
        UNROLLED for (int l = 0; l < LANES; l++) shifted[l] = sum[l ^ half];
        sum += shifted;
    }
    return sum[0] / count;
}

void layer_norm_forward(const LayerNorm *given) {
    const LayerNorm n = *given;
    for (int64_t client = 0, row = 0; client < n.clients; client++)
        for (const float *weight = n.weight + client * n.weight_client, *bias = n.bias + client * n.bias_client; row < (client + 1) * n.rows; row++) {
            const float *x = n.x + row * n.width;
            vec sum = {0}, squares = {0};
            EACH_VECTOR {
                __builtin_prefetch(x + f + AHEAD), __builtin_prefetch(n.y + row * n.width + f + AHEAD);
                sum += load(x + f, left);
            }
            float mean = mean_of(sum, n.width);
            EACH_VECTOR {
                vec centered = choose(lane_numbers() < (int32_t)least(left, LANES), load(x + f, left) - mean, (vec){0});
                squares += centered * centered;
            }
            float inverse = 1 / sqrtf(mean_of(squares, n.width) + (float)n.eps);
            EACH_VECTOR store(n.y + row * n.width + f, left, (load(x + f, left) - mean) * inverse * load(weight + f, left) + load(bias + f, left));
            n.kept[2 * row] = mean, n.kept[2 * row + 1] = inverse;
        }
}

void layer_norm_backward(const LayerNorm *given) {
    const LayerNorm n = *given;
    for (int64_t client = 0, row = 0; client < n.clients; client++)
        for (; row < (client + 1) * n.rows; row++) {
            const float *x = n.x + row * n.width, *dy = n.dy + row * n.width, *weight = n.weight + client * n.weight_client;
            float mean = n.kept[2 * row], inverse = n.kept[2 * row + 1], *dw = n.dw + client * n.width, *db = n.db + client * n.width;
            vec plain = {0}, along = {0};
            EACH_VECTOR {
                __builtin_prefetch(x + f + AHEAD), __builtin_prefetch(dy + f + AHEAD), __builtin_prefetch(n.dx + row * n.width + f + AHEAD);
                vec error = load(dy + f, left), product = error * (load(x + f, left) - mean) * inverse;
                store(db + f, left, load(db + f, left) + error);
                store(dw + f, left, load(dw + f, left) + product);
                plain += error * load(weight + f, left), along += product * load(weight + f, left);
            }
            float shift = mean_of(plain, n.width), slope = mean_of(along, n.width) * inverse;
            EACH_VECTOR store(n.dx + row * n.width + f, left,
                              (load(dy + f, left) * load(weight + f, left) - shift - (load(x + f, left) - mean) * slope) * inverse);
        }
}
