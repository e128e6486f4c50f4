/* What tells one model from another, in every release and wherever its folder is. Unlike model_fingerprint,
 * it looks at the values of the weights, since two fine-tunes have the same shapes and headers. */
#pragma once

#include "models/model.h"

struct identity {
    uint64_t config;  /* whatever its spacing and the order of its keys */
    uint64_t weights; /* however they are spread over files, and any adapter; 0 if they are random */
};

/* Reads a sample of every tensor, not the whole model, and fetches what this machine lacks of it. Saved
 * prompt caches hold the result, so how it is computed is part of their format. */
bool model_identify(const struct model *model, struct identity *identity);

/* Appends the regions of that sample. */
bool model_want_sample(const struct model *model, struct byte_regions *wanted);

/* One number from a far smaller sample, with which ranks compare their folders at each start. */
bool model_quick_fingerprint(const struct model *model, uint64_t *hash);

/* Of the configs alone: the model's, any adapter's and any draft head's. */
uint64_t model_hash_configs(const struct model *model);
