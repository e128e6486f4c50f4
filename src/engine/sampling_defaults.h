/* How a model's publisher wants it sampled, for whatever a caller leaves open. */
#pragma once

#include "device/sampling.h"
#include "models/model.h"

/* From generation_config.json. It is greedy if that says nothing, or `do_sample` is false. */
bool sampling_of_model(const struct model *model, struct sampling *sampling);

/* Replaces each number that is NaN, and each count that is SAMPLING_OPEN, with that of `usual`. */
#define SAMPLING_OPEN (SIZE_MAX - 1)
void sampling_inherit(struct sampling *sampling, const struct sampling *usual);
