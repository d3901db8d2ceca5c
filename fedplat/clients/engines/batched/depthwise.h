/* What depthwise.c offers. */
#pragma once
#include "vectors.h"

/* Outputs of a convolution in which each filter reads one channel. All arrays have their channels last. */
typedef struct {
    int64_t outputs, taps, channels;
    Table position, tap; /* an output's tap lies in the image at the sum of the two */
    const float *image, *weights;
} Depthwise;

/* The bias may be NULL. */
void depthwise_forward(const Depthwise *d, const float *bias, float *out);
/* It adds to the errors of the image and of the weights, either of which may be NULL. */
void depthwise_backward(const Depthwise *d, const float *errors, float *image_errors, float *dw);
