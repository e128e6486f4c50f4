/* Makes a checkpoint's multi-token prediction layer the model's speculator. */
#pragma once

#include "models/model.h"

/* After a failure the model is as it was. */
bool model_add_mtp(struct model *model);

/* A model whose MTP layer is absent or unusable still runs, so this fails only for lack of memory. An
 * unusable one adds to the model's warning. */
bool model_add_any_mtp(struct model *model);
