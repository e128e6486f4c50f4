/* This rank's side of the operations across ranks, in host memory. The exchange itself happens between
 * `begin` and `end`, which leaves the result in `out`. */
#pragma once

#include "device/host_program.h"

size_t host_collective_scratch_bytes(const yoke_array *array, size_t rows);

/* The floats that each rank has in a gather, for one row. */
size_t host_collective_widest_range(const struct gather *gather);

/* The caller then puts the operation's input, if it has one, at `own`. */
struct pending_collective host_collective_begin(const yoke_array *array, size_t rows, float *scratch,
                                                float *out, float **own);
void host_collective_end(const yoke_array *array, size_t rows, const float *scratch, float *out);
