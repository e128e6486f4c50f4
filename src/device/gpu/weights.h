/* Weights on the GPU, in their own bits and in the order that kernels/dequantize.h reads them. */
#pragma once

#include "device/gpu/gpu.h"

struct panel_layout panel_layout_of(const struct weight *weight);
size_t gpu_weight_bytes(const struct weight *weight);

/* What dequantize.h needs to know. */
void define_format(struct buffer *defines, const struct format *format, size_t terms);

/* Packs and uploads a batch of rows at a time, so there is never a second copy. */
bool gpu_weights_load(struct device *device, const struct subgraph *part);
void gpu_weights_free(struct gpu *gpu);

/* These have no buffer if there is no such weight, or none at all. */
struct gpu_view gpu_weights_find(const struct gpu *gpu, const struct weight *weight);
struct gpu_view gpu_weights_largest_buffer(const struct gpu *gpu);
