/* What optimizer.c offers. The order of the fields is mirrored in optimizer.py. */
#pragma once
#include "products.h"

/* Adam has a `beta_2`, and SGD has -1 there. `momentum` is SGD's, or Adam's first beta. */
typedef struct { double momentum, beta_2, eps, decay, decoupled_decay, pull; } Rule;

/* One client's parameter. The moments are NULL where the rule has none, and need hold nothing before step 1. */
typedef struct {
    float *values, *first, *second;
    const float *start;
    int64_t step;
} Trained;

/* The gradient is negated, and for SGD it has the rate in it. Where `product` gives it, its `out` is not used. */
void descend(const Rule *rule, float rate, Trained trained, const float *gradient, int64_t count);
void descend_product(const Rule *rule, float rate, Trained trained, const Product *product);
