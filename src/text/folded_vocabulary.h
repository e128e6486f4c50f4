/* A vocabulary in which tokens are one if they differ only in case, accents, compatibility forms or white
 * space. */
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

/* A list with each token's id in it, which the caller owns; or NULL. Ids count up in the order of first use.
 */
json_t *folded_vocabulary(const struct tokenizer *tokenizer);
