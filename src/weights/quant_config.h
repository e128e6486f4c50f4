/* What a config's quantization_config says. It may be NULL. */
#pragma once

#include "base/json.h"
#include "weights/weight.h"

/* The rows and columns of an FP8 block, or zeros. */
void quant_config_block(const json_t *quantization, size_t block[2]);

/* For random weights, which have no tensors to tell: sets the format of one that is quantised. */
bool quant_config_format(const json_t *quantization, struct weight *weight);
