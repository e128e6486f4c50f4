/* Copies tensors unchanged into a file of their own. */
#pragma once

#include "weights/safetensors.h"

/* Of those whose keys match one of the shell patterns, which end with NULL. */
bool export_verbatim(const struct tensors *tensors, const char *const *patterns, const char *path);
