/* Chooses among GGUF files, and finds them on this machine. Sets of names are the keys of JSON objects. */
#pragma once

#include "hub/store.h"

/* Whether there is one that may be a model, and not a sidecar such as an mmproj. */
bool gguf_any_model(const json_t *names);

/* Adds the names of a model's parts to `chosen`, and then those of its sidecars: an mmproj and an MTP layer.
 * `variant` is a file's name, a quantisation such as Q4_K_M, or NULL. `place` is for errors. */
bool gguf_choose(const json_t *names, const char *variant, const char *place, json_t *chosen);

size_t gguf_count_sidecars(const json_t *chosen);

/* By its name or its first bytes. */
bool gguf_is_file(const char *path);

/* Gives a store if `model` is such a file, a folder that has only such models, or a name that LM Studio or
 * Ollama has one for. Otherwise the store is NULL. */
bool gguf_find_local(const char *model, struct store **store);
