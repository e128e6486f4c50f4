/* mlx_lm.lora's YAML file, as flags of `yoke lora`. */
#pragma once

#include "base/memory.h"
#include "cli/options.h"

/* Appends them. Their texts live in the arena. */
bool lora_config_read(const char *path, struct arena *arena, struct words *words);
