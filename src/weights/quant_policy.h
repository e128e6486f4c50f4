/* Which matrices to quantise, and to what. */
#pragma once

#include "weights/weight.h"

struct policy_exception {
    const char *text, *pattern;
    bool quantize, matched;
    struct format format;
};

struct quant_policy {
    bool quantize;
    bool applied; /* to any weight */
    struct format format;
    struct policy_exception *exceptions;
    size_t exception_count;
};

/* `format` may be NULL. `exceptions` is NULL, or PATTERN[=FORMAT] items joined by commas. A pattern is a
 * part of a matrix's name, and may hold shell wildcards. The first that matches decides. */
bool quant_policy_parse(struct quant_policy *policy, struct arena *arena, const char *format,
                        const char *exceptions);

/* Sets the format of a weight that has more bits, unless it is a router or groups do not divide its rows.
 * `dtype` is the model's, for one that is quantised already. */
void quant_policy_apply(struct quant_policy *policy, struct weight *weight, enum dtype dtype);

/* Fails if an exception has matched nothing. */
bool quant_policy_check(const struct quant_policy *policy);
