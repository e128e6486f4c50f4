/* Products of plain floats, for operations on the backward pass, whose both sides are activations. */
#pragma once

#include "device/cpu/kernels.h"

/* Lines of floats that lie `pitch` apart. */
struct strided_rows {
    const float *first;
    size_t pitch, count;
};

/* Adds the products of each line's first `depth` items with a panel [depth][PANEL] to sums [lines][PANEL]. */
void dense_multiply(const struct kernels *kernels, struct strided_rows x, const float *panel, size_t depth,
                    float *sums);

/* Writes the first `width` items of each line, at most PANEL, as a panel [lines][PANEL] with zeros beside. */
void dense_pack(struct strided_rows from, size_t width, float *panel);

/* Writes the first `width` items of each line as a column of [width][pitch]. It keeps all their bits. */
void dense_transpose(struct strided_rows from, size_t width, float *to, size_t pitch);

/* These two sum in PARTS parts. */
float dense_sum(const float *x, size_t count);
float dense_dot(const float *a, const float *b, size_t count);
