/* A weight in the CPU's layout. */
#pragma once

#include "base/watchdog.h"
#include "device/cpu/layout.h"
#include "weights/weight.h"

struct matrix {
    const struct weight *weight;
    struct weight_layout layout;
    size_t panels, panel_bytes; /* in each matrix of the stack */
    uint8_t *data;              /* [matrices][panels][panel_bytes] */
    float *factors;             /* [matrices][panels][PANEL], with the layout's unit */
};

/* Describes the matrix, and returns the bytes that it takes. */
size_t matrix_describe(struct matrix *matrix, const struct weight *weight);

/* Reads the weights, one after another, into that many zeroed bytes, aligned to a line. */
bool matrices_load(struct matrix *matrices, size_t count, uint8_t *memory, struct pool *pool,
                   struct watchdog *watchdog);

/* Reads again those of them that have a parameter. */
bool matrices_refresh(struct matrix *matrices, size_t count, struct pool *pool, struct watchdog *watchdog);

/* Lays a batch out as one zeroed panel. */
void pack_panel(const struct weight_layout *layout, const struct rows *rows, uint8_t *panel);
