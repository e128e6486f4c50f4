/* Makes a GGUF file look like the checkpoint that it was converted from. */
#pragma once

#include "weights/checkpoint.h"

/* Writes the config, tokenizer and chat template that its metadata stands for, under their usual names, into
 * a folder of yoke's cache. Gives that folder, to free. With `any_model`, the architecture need not be one of
 * ours. */
char *gguf_write_companions(struct store *store, bool any_model);

/* Gives the tensors of an open checkpoint the keys that families ask for, and says how the converter changed
 * them. `config` is that of the companions. */
bool gguf_translate_tensors(struct checkpoint *checkpoint, const json_t *config);
