/* A LoRA adapter, as mlx-lm or PEFT saves it: for some of a model's matrices, two thin ones whose product is
 * added to it. */
#pragma once

#include "weights/checkpoint.h"

/* What a new adapter is to be. */
struct adapter_design {
    size_t rank, layers; /* it is in so many of the last layers */
    double scale;
    const char *keys; /* the ends of matrices' names, between commas; NULL for all but routers */
};

struct adapter {
    struct checkpoint checkpoint;
    json_t *config; /* adapter_config.json */
    bool peft;
    double scale; /* in PEFT's, before the rank divides it */
    /* A new one has these in place of a config and files. */
    struct adapter_design design;
    struct parameter *parameters, *last; /* in the model's order */
};

/* One whose factors are parameters, as yet without values. */
struct adapter *adapter_create(const struct adapter_design *design);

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

/* Gives a weight new factors, if the design has any for that place in a model of so many layers. Weights with
 * one place share their parameters. */
bool adapter_grow(struct adapter *adapter, struct weight *weight, struct placing placing, size_t layers);

/* Fails unless the design gave parameters, and each of its keys did. */
bool adapter_check_design(const struct adapter *adapter);

/* Sets a weight's low_rank, if the adapter has one in that place. */
bool adapter_attach(struct adapter *adapter, struct weight *weight, struct placing placing);
