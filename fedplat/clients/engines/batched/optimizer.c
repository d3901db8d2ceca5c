/* The step of SGD with momentum, Adam and AdamW, in one pass over the weights and the moments. */
#include "optimizer.h"

/* A linear layer's gradient is formed in blocks of this many floats, and so never leaves the cache. */
enum { BLOCK = 6144, BLOCK_ROWS = 6 };

typedef struct { float momentum, first_share, beta_2, second_share, eps, decay, pull, kept, rate, correction; } Factors;

static Factors factors_of(const Rule *rule, float rate, int64_t step) {
    if (rule->beta_2 < 0) return (Factors){.momentum = rule->momentum, .decay = rate * rule->decay, .pull = rate * rule->pull};
    return (Factors){rule->momentum, 1 - rule->momentum, rule->beta_2, 1 - rule->beta_2, rule->eps, rule->decay, rule->pull,
                     1 - rate * rule->decoupled_decay, rate / (1 - pow(rule->momentum, step)), 1 / sqrt(1 - pow(rule->beta_2, step))};
}

INLINED void step_vector(const Factors *f, const Trained *t, int64_t i, int64_t count, vec step) {
    vec value = load(t->values + i, count);
    if (f->decay) step -= f->decay * value;
    if (f->pull) step -= f->pull * (value - load(t->start + i, count));
    if (t->second) {
        vec first = f->first_share * step, second = f->second_share * step * step;
        if (t->step > 1) first += f->momentum * load(t->first + i, count), second += f->beta_2 * load(t->second + i, count);
        store(t->first + i, count, first);
        store(t->second + i, count, second);
        value *= f->kept, step = f->rate * first / (root(second) * f->correction + f->eps);
    } else if (t->first) {
        if (t->step > 1) step += f->momentum * load(t->first + i, count);
        store(t->first + i, count, step);
    }
    store(t->values + i, count, value + step);
}

static void step_run(const Factors f, const Trained t, int64_t first, const float *gradient, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) step_vector(&f, &t, first + i, LANES, LOAD(gradient + i));
    if (i < count) step_vector(&f, &t, first + i, count - i, load(gradient + i, count - i));
}

void descend(const Rule *rule, float rate, Trained trained, const float *gradient, int64_t count) {
    step_run(factors_of(rule, rate, trained.step), trained, 0, gradient, count);
}

void descend_product(const Rule *rule, float rate, Trained trained, const Product *product) {
    float block[BLOCK] __attribute__((aligned(64)));
    Factors factors = factors_of(rule, rate, trained.step);
    int64_t wide = least(product->columns, BLOCK / BLOCK_ROWS), tall = BLOCK / BLOCK_ROWS / wide * BLOCK_ROWS;
    for (int64_t i = 0; i < product->rows; i += tall)
        for (int64_t j = 0; j < product->columns; j += wide) {
            Product part = *product;
            part.rows = least(tall, product->rows - i), part.out_row = part.columns = least(wide, product->columns - j);
            part.a += i * part.a_row, part.b += j * part.b_across, part.out = block, part.add = 0;
            multiply(&part);
            if (part.columns == product->columns) step_run(factors, trained, i * part.columns, block, part.rows * part.columns);
            else
                for (int64_t row = 0; row < part.rows; row++)
                    step_run(factors, trained, (i + row) * product->columns + j, block + row * part.columns, part.columns);
        }
}

/* Each client's values lie `count` apart. Without a gradient, that of a client is its errors' x its inputs. */
typedef struct {
    Rule rule;
    Trained first;
    int64_t clients, count;
    const float *rates, *gradient, *inputs, *errors;
    int64_t rows, width;
} Steps;

void descend_each(const Steps *s) {
    for (int64_t c = 0, at = 0; c < s->clients; c++, at += s->count) {
        Trained t = s->first;
        t.values += at, t.first = t.first ? t.first + at : NULL, t.second = t.second ? t.second + at : NULL;
        if (s->gradient) descend(&s->rule, s->rates[c], t, s->gradient + at, s->count);
        else {
            int64_t outputs = s->count / s->width;
            Ahead ahead = {0};
            expect_next(&ahead, 0, s->inputs + c * s->rows * s->width, s->rows * s->width);
            expect_next(&ahead, 1, s->errors + c * s->rows * outputs, s->rows * outputs);
            descend_product(&s->rule, s->rates[c], t, &(Product){outputs, s->rows, s->width, 0,
                            s->errors + c * s->rows * outputs, 1, outputs, s->inputs + c * s->rows * s->width, s->width, 1, .ahead = &ahead});
        }
    }
}
