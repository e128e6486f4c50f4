/* Stand-ins for trained weights. They depend on the name and the place alone, so any split sees the same. */
#pragma once

#include "weights/format.h"

/* Fills batch number `batch` of a weight with values whose deviation is about 0.02. */
void random_rows(const char *name, size_t batch, struct rows *rows);

void random_vector(const char *name, float typical, size_t count, float *values);
void random_indices(const char *name, size_t limit, size_t count, float *values);
