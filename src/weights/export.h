/* Writes a checkpoint's tensors again, batch by batch, so that memory does not grow with the model. */
#pragma once

#include "weights/checkpoint.h"

struct export_settings {
    const char *folder;
    bool modelopt;        /* NVFP4 with a tensor scale under the source's names, and not MLX's layout */
    const char *mlx_root; /* what precedes "layers" in MLX's names */
    bool
        shifts_norms; /* mlx-lm expects norms with their one added, and convolutions as [channels, taps, 1] */
    bool dequantize;
    /* The latest that the model itself asked for. Any later are its MTP layer's, for HUB_MTP_FILE. */
    const struct weight *last_weight;
    const struct vector *last_vector;
    enum dtype dtype; /* for floats; DTYPE_OTHER keeps each as it is */
    struct pool *pool;
    /* Called before each matrix. Returning false, with an error set, stops the export. */
    bool (*progress)(void *context, uint64_t done, uint64_t total);
    void *context;
};

/* Adds any adapter in, and quantises as the checkpoint's policy says. What the layout cannot hold counts as
 * floats. `quantization` receives what config.json should say about the result, and stays empty if nothing is
 * quantised. */
bool export_checkpoint(struct checkpoint *checkpoint, const struct export_settings *settings,
                       json_t *quantization);
