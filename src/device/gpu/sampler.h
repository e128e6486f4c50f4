/* Turns sample requests into the data that kernels/sample.h reads. */
#pragma once

#include "device/gpu/command_list.h"

/* For rows of so many logits. Its kernel is then still to be compiled. */
struct gpu_sampler *gpu_sampler_create(struct gpu *gpu, size_t width);
void gpu_sampler_free(struct gpu_sampler *sampler); /* takes NULL too */

/* Takes as many requests as its memory holds, which is at least one. */
bool gpu_sampler_encode(struct gpu_sampler *sampler, struct gpu_view logits,
                        const struct sample_request *requests, size_t *count, struct command_list *list);

/* Once those commands have run. */
void gpu_sampler_read(const struct gpu_sampler *sampler, struct sample *samples);
