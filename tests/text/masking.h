#pragma once

#include <math.h>

#include "text/grammar.h"

/* As a sampler does with the matcher's mask. */
static inline bool mask_logits(struct matcher *matcher, float *logits, size_t vocabulary)
{
    const uint8_t *allowed = matcher_allowed(matcher);
    for (size_t i = 0; allowed && i < vocabulary; i++)
        logits[i] = allowed[i] ? logits[i] : -INFINITY;
    return allowed;
}
