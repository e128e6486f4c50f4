/* An opened device of ggml's, with the weights that it holds. */
#pragma once

#include "device/ggml/footprint.h"
#include "device/ggml/library.h"

struct backend_device {
    struct device device;
    ggml_backend_t backend, host; /* the second is ggml's CPU, for what the first lacks */
    ggml_backend_dev_t chosen;
    unsigned refused; /* types */
    struct pool *pool;
    struct watchdog *watchdog;
    struct weight_buffer *weight_buffers;
    struct loss loss;
};

/* Whether the device can compute this. */
bool unit_takes(const struct backend_device *unit, const tensor *node);

/* To be called between freeing any of its memory and computing again. */
bool unit_refresh(struct backend_device *unit);

struct held {
    const struct weight *weight;
    struct matrix_form form;
    bool transposed, on_host;
    tensor *matrix, *factors; /* (columns, rows, matrices), and (rows, matrices) or NULL */
};

bool weights_load(struct device *device, const struct subgraph *part);
void weights_free(struct backend_device *unit);

/* The weight of an operation that was loaded. */
const struct held *weights_find(const struct backend_device *unit, const yoke_array *array);
