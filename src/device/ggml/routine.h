/* A program on a GPU. These are its calls in struct device_calls. */
#pragma once

#include "device/ggml/unit.h"

struct program *routine_create(struct device *device, const struct part *part,
                               const struct capacity *capacity, const struct program *twin);
void routine_free(struct program *program);
bool routine_start(struct program *program, const struct step *step);
bool routine_advance(struct program *program, struct exchange *exchange);
bool routine_move_cache(struct program *program, const yoke_array *array, const struct run *run,
                        void *records, bool inwards);
