/* The config.json of a converted model. */
#pragma once

#include "models/model.h"

/* The config of the text model alone, with this `quantization` unless that is empty, and this `dtype` unless
 * that is NULL. `for_mlx` adds the spellings that mlx-lm needs. The caller owns the result. */
json_t *model_export_config(const struct model *model, json_t *quantization, const char *dtype, bool for_mlx);
