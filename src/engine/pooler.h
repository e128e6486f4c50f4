/* Pools the rows that an embedding model or a reranker gives for one input. */
#pragma once

#include "models/model.h"

/* Zeroed, it has had no row. */
struct pooler {
    float *values;
};

/* The first position whose row counts, and the one after the last, in an input of so many tokens. */
struct range pooler_positions(const struct pooling *pooling, size_t tokens);

bool pooler_add(struct pooler *pooler, const struct model *model, size_t position, const float *row);

/* Turns `values` into the first `dimensions` of the embedding, or into a reranker's one score. */
void pooler_finish(struct pooler *pooler, const struct pooling *pooling, size_t tokens, size_t dimensions,
                   bool normalizes);

void pooler_free(struct pooler *pooler);
