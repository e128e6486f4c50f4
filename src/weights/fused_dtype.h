/* The type of floats that a matrix needs once an adapter is added in. */
#pragma once

#include "weights/weight.h"

/* Makes `dtype` F32 if it would round too much of the adapter away, by a sample of the rows. */
bool widen_for_adapter(struct weight *weight, struct pool *pool, enum dtype *dtype);
