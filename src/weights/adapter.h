/* An adapter, as mlx-lm or PEFT saves it. For some of a model's matrices it has two thin ones, whose product
 * is added. A `full` one has new values for matrices and vectors instead. */
#pragma once

#include "weights/checkpoint.h"

/* What a new adapter is to be. */
struct lora_init {
    bool full;
    size_t rank, layers; /* it is in so many of the last layers */
    double scale;
    const char *keys; /* the ends of matrices' names, between commas; NULL for all but routers */
};

struct adapter {
    struct checkpoint checkpoint;
    json_t *config; /* adapter_config.json */
    bool peft, full;
    double scale; /* in PEFT's, before the rank divides it */
    /* A new one has these in place of a config and files. */
    struct lora_init design;
    struct parameter *parameters, *last;        /* in the model's order */
    struct parameter *latest[WHOLE_VECTOR + 1]; /* by role */
};

/* One of parameters, as yet without values. */
struct adapter *adapter_create(const struct lora_init *design);

/* Reads the config and the header, and no weights. */
struct adapter *adapter_open(const char *folder);
void adapter_close(struct adapter *adapter); /* takes NULL too */

/* With this another rank opens it, and has the supplier bring the header unless it sees the very same file.
 */
json_t *adapter_describe(const struct adapter *adapter);
struct adapter *adapter_join(const json_t *description, store_supplier *supplier, void *context);

/* A matrix's rows within those of one that a trainer adapts as a whole. */
struct placing {
    const char *name;
    size_t rows, first_row;
    size_t interleaved; /* as in a weight. Only the first parts may be */
};

static inline bool adapter_is_new(const struct adapter *adapter)
{
    return !adapter->config;
}

/* These give a weight or a vector what the design has for that place in a model of so many layers. Weights
 * with one place share their parameters. mlx-lm holds a vector with `offset` added. */
bool adapter_grow_vector(struct adapter *adapter, struct vector *vector, float offset, size_t layers);
bool adapter_grow(struct adapter *adapter, struct weight *weight, struct placing placing, size_t layers);

/* Fails unless the design gave parameters, and each of its keys did. */
bool adapter_check_design(const struct adapter *adapter);

/* These give them what an adapter from a file has in that place, if anything. */
bool adapter_attach(struct adapter *adapter, struct weight *weight, struct placing placing);
bool adapter_attach_vector(struct adapter *adapter, struct vector *vector, float offset);
