/* 3x3 convolutions with a stride of 1 by Winograd's F(2x2, 3x3), which takes 16 products where a direct one takes 36.
 *
 * A tile is 2x2 outputs. Its 4x4 inputs and each kernel are transformed to 16 values, and each of those 16 planes is one
 * matrix product over the channels. The transforms only add and halve, so they cost little precision. The backward pass
 * is the transpose of each step. Images and kernels have their channels last. The structure is mirrored in winograd.py.
 */
#include "products.h"

/* So many tiles are transformed at once, and stay in the cache. */
enum { TILES = 60, PLANES = 16 };

typedef struct {
    int64_t height, width, channels, filters, top, left, relu, clients, batch, w_client, b_client;
    const float *x, *w, *b;
    float *y;
    const float *dy;
    float *dx, *dw, *db; /* any may be NULL */
} Winograd;

/* One client's inputs or outputs, or their errors. A tile's pixels begin `top` and `left` before its outputs. */
typedef struct { float *first; int64_t height, width, channels, top, left; } Images;
/* Some tiles of a client, each of whose images has `down` rows of `across` tiles. */
typedef struct { int64_t first, count, down, across; } Block;

#define EACH_VECTOR(count) for (int64_t f = 0, left = (count); left > 0; f += LANES, left -= LANES)
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)

/* The transforms along one side, in place. Each second one is the transpose of the first. */
#define AT(i) v[(i) * s]
INLINED void lift_inputs(vec *v, int s) { vec b = AT(1), c = AT(2); AT(0) -= c, AT(1) = b + c, AT(2) = c - b, AT(3) = b - AT(3); }
INLINED void lower_inputs(vec *v, int s) { vec b = AT(1), c = AT(2); AT(1) = b - c + AT(3), AT(2) = b + c - AT(0), AT(3) = -AT(3); }
INLINED void lift_kernel(vec *v, int s) { vec ends = AT(0) + AT(2), b = AT(1); AT(3) = AT(2), AT(1) = (ends + b) / 2, AT(2) = (ends - b) / 2; }
INLINED void lower_kernel(vec *v, int s) { vec both = (AT(1) + AT(2)) / 2; AT(0) += both, AT(1) = (AT(1) - AT(2)) / 2, AT(2) = both + AT(3); }
INLINED void lower_outputs(vec *v, int s) { AT(0) += AT(1) + AT(2), AT(1) -= AT(2) + AT(3); }
INLINED void lift_outputs(vec *v, int s) { vec b = AT(1); AT(1) = AT(0) + b, AT(2) = AT(0) - b, AT(3) = -b; }
#define LIFT(what, v, side) { EACH(i, side) lift_##what(v + 4 * i, 1); EACH(i, 4) lift_##what(v + i, 4); }
#define LOWER(what, v, side) { EACH(i, 4) lower_##what(v + i, 4); EACH(i, side) lower_##what(v + 4 * i, 1); }

/* With one line more, so that the planes do not meet in one set of the cache. */
static int64_t plane_of(int64_t count) { return padded_to(count, 32) + 16; }

/* A tile's `side` x `side` pixels. Those beyond the image are `outside`. */
INLINED void pixels_of(const Images *in, const Block *block, int64_t tile, const int side, float *outside, float **pixel) {
    uint32_t number = block->first + tile, line = number / (uint32_t)block->across, sample = line / (uint32_t)block->down;
    int64_t top = 2 * (line - sample * block->down) - in->top, left = 2 * (number - line * block->across) - in->left;
    float *image = in->first + sample * in->height * in->width * in->channels;
    if (top >= 0 && left >= 0 && top + side <= in->height && left + side <= in->width) {
        EACH(i, side) EACH(j, side) pixel[4 * i + j] = image + (top * in->width + left) * in->channels + (i * in->width + j) * in->channels;
        return;
    }
    EACH(i, side) EACH(j, side) {
        int is_inside = ((uint64_t)(top + i) < (uint64_t)in->height) & ((uint64_t)(left + j) < (uint64_t)in->width);
        pixel[4 * i + j] = is_inside ? image + ((top + i) * in->width + left + j) * in->channels : outside;
    }
}

/* Each plane gets `rows` x `columns` values. A kernel's 9 lie `tap` apart. */
static void lift_kernels(const float *w, int64_t rows, int64_t columns, int64_t row, int64_t tap, float *to) {
    for (int64_t r = 0, plane = plane_of(rows * columns); r < rows; r++) EACH_VECTOR(columns) {
        vec v[PLANES];
        EACH(i, 3) EACH(j, 3) v[4 * i + j] = load(w + r * row + (3 * i + j) * tap + f, left);
        LIFT(kernel, v, 3)
        EACH(p, PLANES) store(to + p * plane + r * columns + f, left, v[p]);
    }
}

static void lower_kernels(const float *from, int64_t filters, int64_t channels, float *dw) {
    for (int64_t r = 0, plane = plane_of(filters * channels); r < filters; r++) EACH_VECTOR(channels) {
        vec v[PLANES];
        EACH(p, PLANES) v[p] = load(from + p * plane + r * channels + f, left);
        LOWER(kernel, v, 3)
        EACH(i, 3) EACH(j, 3) store(dw + (9 * r + 3 * i + j) * channels + f, left, v[4 * i + j]);
    }
}

static void lift_images(const Images x, const Block block, float *zeros, float *to) {
    for (int64_t t = 0, plane = plane_of(TILES * x.channels); t < block.count; t++) {
        float *pixel[PLANES];
        pixels_of(&x, &block, t, 4, zeros, pixel);
        EACH_VECTOR(x.channels) {
            vec v[PLANES];
            EACH(p, PLANES) v[p] = load(pixel[p] + f, left);
            LIFT(inputs, v, 4)
            EACH(p, PLANES) store(to + p * plane + t * x.channels + f, left, v[p]);
        }
    }
}

/* Adds to `dx`, since the tiles' inputs overlap. */
static void lower_images(const Images dx, const Block block, float *unused, const float *from) {
    for (int64_t t = 0, plane = plane_of(TILES * dx.channels); t < block.count; t++) {
        float *pixel[PLANES];
        pixels_of(&dx, &block, t, 4, unused, pixel);
        EACH_VECTOR(dx.channels) {
            vec v[PLANES];
            EACH(p, PLANES) v[p] = load(from + p * plane + t * dx.channels + f, left);
            LOWER(inputs, v, 4)
            EACH(p, PLANES) store(pixel[p] + f, left, load(pixel[p] + f, left) + v[p]);
        }
    }
}

static void lower_results(const Images y, const Block block, float *unused, const float *from, const float *bias, int relu) {
    for (int64_t t = 0, plane = plane_of(TILES * y.channels); t < block.count; t++) {
        float *pixel[PLANES];
        pixels_of(&y, &block, t, 2, unused, pixel);
        EACH_VECTOR(y.channels) {
            vec v[PLANES], added = bias ? load(bias + f, left) : (vec){0};
            EACH(p, PLANES) v[p] = load(from + p * plane + t * y.channels + f, left);
            LOWER(outputs, v, 2)
            EACH(i, 2) EACH(j, 2) store(pixel[4 * i + j] + f, left, relu ? rectified(v[4 * i + j] + added) : v[4 * i + j] + added);
        }
    }
}

/* `y` has no values unless there is a ReLU. */
static void lift_errors(const Images dy, const Images y, const Block block, float *zeros, float *to) {
    for (int64_t t = 0, plane = plane_of(TILES * dy.channels); t < block.count; t++) {
        float *error[PLANES], *output[PLANES] = {0};
        pixels_of(&dy, &block, t, 2, zeros, error);
        if (y.first) pixels_of(&y, &block, t, 2, zeros, output);
        EACH_VECTOR(dy.channels) {
            vec v[PLANES];
            EACH(i, 2) EACH(j, 2) v[4 * i + j] = load(error[4 * i + j] + f, left);
            if (y.first) EACH(i, 2) EACH(j, 2) v[4 * i + j] = choose(load(output[4 * i + j] + f, left) <= 0, (vec){0}, v[4 * i + j]);
            LIFT(outputs, v, 2)
            EACH(p, PLANES) store(to + p * plane + t * dy.channels + f, left, v[p]);
        }
    }
}

static Images inputs_of(const Winograd *c, const float *all, int64_t client) {
    int64_t each = c->batch * c->height * c->width * c->channels;
    return (Images){all ? (float *)all + client * each : NULL, c->height, c->width, c->channels, c->top, c->left};
}

static Images outputs_of(const Winograd *c, const float *all, int64_t client) {
    int64_t height = c->height + 2 * c->top - 2, width = c->width + 2 * c->left - 2;
    return (Images){all ? (float *)all + client * c->batch * height * width * c->filters : NULL, height, width, c->filters};
}

/* The lines that the tiles after `block` begin in, or about those. Fetching past the end of an array is harmless. */
static void expect(Ahead *ahead, int place, const Images in, const Block *block) {
    int64_t line = in.width * in.channels, rows = (block->first + block->count) / block->across;
    ahead->next[place] = in.first ? in.first + (rows / block->down * in.height + rows % block->down * 2) * line : NULL;
    ahead->end[place] = in.first ? ahead->next[place] + (2 * TILES / block->across + 3) * line : NULL;
}

#define EACH_BLOCK(c, y) \
    for (Block block = {0, 0, ((y).height + 1) / 2, ((y).width + 1) / 2}; \
         (block.count = least(TILES, (c)->batch * block.down * block.across - block.first)) > 0; block.first += TILES)

/* Both passes return 0 if there was no memory. */
int winograd_forward(const Winograd *c) {
    int64_t in = c->channels, out = c->filters, u = plane_of(in * out), v = plane_of(TILES * in), m = plane_of(TILES * out);
    float *kernels = floats(PLANES * (u + v + m) + 9 * in * out + in + out);
    if (!kernels) return 0;
    float *lifted = kernels + PLANES * u, *results = lifted + PLANES * v, *turned = results + PLANES * m, *zeros = turned + 9 * in * out;
    memset(zeros, 0, in * sizeof(float));
    for (int64_t client = 0; client < c->clients; client++) {
        if (!client || c->w_client) {
            transposed_copy(c->w + client * c->w_client, 9 * in, out, 9 * in, turned, out);
            lift_kernels(turned, in, out, out, in * out, kernels);
        }
        Images x = inputs_of(c, c->x, client), y = outputs_of(c, c->y, client);
        EACH_BLOCK(c, y) {
            Ahead ahead = {0};
            expect(&ahead, 0, x, &block), expect(&ahead, 1, y, &block);
            lift_images(x, block, zeros, lifted);
            for (int p = 0; p < PLANES; p++)
                multiply(&(Product){block.count, in, out, 0, lifted + p * v, in, 1, kernels + p * u, out, 1, results + p * m, out, .ahead = &ahead});
            lower_results(y, block, zeros + in, results, c->b ? c->b + client * c->b_client : NULL, c->relu);
        }
    }
    free(kernels);
    return 1;
}

int winograd_backward(const Winograd *c) {
    int64_t in = c->channels, out = c->filters, u = plane_of(in * out), v = plane_of(TILES * in), m = plane_of(TILES * out);
    float *kernels = floats(PLANES * (2 * u + v + m) + 2 * in + out);
    if (!kernels) return 0;
    float *gradients = kernels + PLANES * u, *lifted = gradients + PLANES * u, *errors = lifted + PLANES * v, *zeros = errors + PLANES * m;
    memset(zeros, 0, (2 * in + out) * sizeof(float));
    for (int64_t client = 0; client < c->clients; client++) {
        if (c->dx && (!client || c->w_client)) lift_kernels(c->w + client * c->w_client, out, in, 9 * in, in, kernels);
        Images x = inputs_of(c, c->dw ? c->x : NULL, client), dx = inputs_of(c, c->dx, client);
        Images dy = outputs_of(c, c->dy, client), y = outputs_of(c, c->relu ? c->y : NULL, client);
        if (c->dx) memset(dx.first, 0, c->batch * dx.height * dx.width * in * sizeof(float));
        if (c->db) memset(c->db + client * out, 0, out * sizeof(float));
        EACH_BLOCK(c, dy) {
            Ahead ahead;
            expect(&ahead, 0, dy, &block), expect(&ahead, 1, x, &block), expect(&ahead, 2, dx, &block);
            lift_errors(dy, y, block, zeros, errors);
            /* That plane has the sum of a tile's errors. */
            if (c->db) add_rows(errors + 5 * m, block.count, out, out, c->db + client * out);
            if (c->dw) lift_images(x, block, zeros, lifted);
            for (int p = 0; p < PLANES; p++) {
                float *own = lifted + p * v;
                if (c->dw) multiply(&(Product){out, block.count, in, block.first > 0, errors + p * m, 1, out, own, in, 1, gradients + p * u, in, .ahead = &ahead});
                if (c->dx) multiply(&(Product){block.count, out, in, 0, errors + p * m, out, 1, kernels + p * u, in, 1, own, in, .ahead = &ahead});
            }
            if (c->dx) lower_images(dx, block, zeros + in + out, lifted);
        }
        if (c->dw) lower_kernels(gradients, out, in, c->dw + client * 9 * in * out);
    }
    free(kernels);
    return 1;
}
