/* A program on a GPU. These are its calls in struct device_backend. */
#pragma once

#include "device/ggml/backend_device.h"
#include "device/host_program.h"

struct host_program *executable_create(struct device *device, const struct subgraph *part,
                                       const struct capacity *capacity, const struct host_program *twin);
void executable_free(struct host_program *program);
bool executable_start(struct host_program *program, const struct step *step);
bool executable_advance(struct host_program *program, struct pending_collective *exchange);
bool executable_move_cache(struct host_program *program, const yoke_array *array,
                           const struct seq_chunk *chunk, void *records, bool inwards);
