/* Inside the folder: a GGUF file's tokenizer, as transformers would save it. */
#pragma once

#include "weights/gguf.h"

/* Fills the empty `text` with tokenizer.json. It gives `config` the special tokens and chat templates of
 * tokenizer_config.json, and the list `stops` the ids that end a reply. */
bool gguf_describe_tokenizer(const struct gguf_metadata *metadata, struct buffer *text, json_t *config,
                             json_t *stops);
