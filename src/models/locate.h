/* From what a user calls a model to what model_open_with takes. */
#pragma once

#include "hub/hub.h"

/* As hub_open, but the folder always has config.json and the tokenizer's files, also for GGUF. With HUB_TEXT
 * there is no store. */
char *model_locate(const char *name, enum hub_files files, struct store **store, hub_progress *progress,
                   void *context);
