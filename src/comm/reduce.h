/* The arithmetic of sums, maxima and minima, for each yoke_type. */
#pragma once

#include "yoke/comm.h"

enum reduce_op { REDUCE_SUM, REDUCE_MAX, REDUCE_MIN };

enum { TYPES = YOKE_U64 + 1 };

struct element_type {
    const char *name;
    size_t size;
    /* `out` may be `a` or `b`, but may not overlap them otherwise. */
    void (*reduce)(enum reduce_op how, void *out, const void *a, const void *b, size_t count);
};

extern const struct element_type ITEM_TYPES[TYPES];
