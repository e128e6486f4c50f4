/* DeepSeek's engram: n-gram embeddings over a vocabulary in which tokens that differ only in case, accents or
 * white space are one. */
#pragma once

#include "models/family.h"

/* A family's `complete_config`. It adds each token's id in that vocabulary, as engram_token_map. */
bool engram_add_token_map(const char *folder, const json_t *text_config, json_t *config);

/* Gives the streams with the layer's engram added, or as they are if engram_layer_ids lacks the layer. */
yoke_array *engram(const struct scope *s, const struct decoder *decoder, size_t layer, yoke_array *token_ids,
                   yoke_array *streams);
