/* The added tokens that transformers takes from the files beside tokenizer.json. */
#pragma once

#include "base/json.h"

/* Merges those with tokenizer.json's own list, which may be NULL. `config` is tokenizer_config.json. The
 * result has an entry of the list's form under each token's text, in the order in which they get their ids.
 */
json_t *listed_tokens(const char *folder, const json_t *config, const json_t *own);
