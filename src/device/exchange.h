/* This rank's side of the operations across ranks, in host memory. The exchange itself happens between
 * `begin` and `end`, which leaves the result in `out`. */
#pragma once

#include "device/device.h"

size_t exchange_scratch_bytes(const yoke_array *array, size_t rows);

/* The caller then puts the operation's input, if it has one, at `own`. */
struct exchange exchange_begin(const yoke_array *array, size_t rows, float *scratch, float *out, float **own);
void exchange_end(const yoke_array *array, size_t rows, const float *scratch, float *out);
