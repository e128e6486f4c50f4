/* The folder's name has a hash of all that is in it, so it is never stale, and many processes may write it.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "base/json_fields.h"
#include "base/random.h"
#include "hub/hub.h"
#include "hub/settings.h"
#include "models/gguf/architecture.h"
#include "models/gguf/gguf.h"
#include "models/gguf/tokenizer.h"

enum { CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, IMAGE_PROCESSOR, COMPANIONS };

static const char *const FILE_NAMES[] = {"config.json", "generation_config.json", "tokenizer.json",
                                         "tokenizer_config.json", HUB_IMAGE_PROCESSOR_FILE};

static json_t *generation_config(const json_t *values, json_t *stops)
{
    json_t *temperature = json_member(values, "general.sampling.temp");
    return json_pack("{s:O, s:O*, s:O*, s:O*, s:O*, s:O*}", "eos_token_id", stops, "temperature", temperature,
                     "top_k", json_member(values, "general.sampling.top_k"), "top_p",
                     json_member(values, "general.sampling.top_p"), "min_p",
                     json_member(values, "general.sampling.min_p"), "repetition_penalty",
                     json_member(values, "general.sampling.penalty_repeat"));
}

static json_t *config_of(struct store *store, const struct gguf_metadata *metadata,
                         const struct tensors *tensors, bool any_model)
{
    const char *name = json_text(metadata->values, "general.architecture");
    const struct gguf_architecture *architecture = gguf_architecture_named(metadata->path, name);
    return architecture ? gguf_make_config(architecture, store, metadata, tensors)
           : any_model  ? json_pack("{s:o}", "model_type", json_sprintf("%s in GGUF", name ? name : "(none)"))
                        : NULL;
}

/* Takes the config, which is NULL after a failure. A file without tokens still gives logits. */
static bool compose(const struct gguf_metadata *metadata, const struct tensors *tensors, json_t *config,
                    struct buffer texts[static COMPANIONS])
{
    json_t *of_tokenizer = json_new_object(), *stops = json_new_array(), *processor = json_new_object();
    config = config ? gguf_add_tower(config, metadata, tensors, processor) : NULL;
    bool ok = config && (!metadata->tokens.count ||
                         gguf_describe_tokenizer(metadata, &texts[TOKENIZER], of_tokenizer, stops));
    json_t *generation = generation_config(metadata->values, stops);
    ok = ok && json_append(&texts[CONFIG], config) && json_append(&texts[GENERATION_CONFIG], generation) &&
         json_append(&texts[TOKENIZER_CONFIG], of_tokenizer) &&
         (!json_object_size(processor) || json_append(&texts[IMAGE_PROCESSOR], processor));
    json_decref(processor);
    json_decref(generation);
    json_decref(stops);
    json_decref(of_tokenizer);
    json_decref(config);
    return ok;
}

static char *write_folder(const struct buffer texts[static COMPANIONS])
{
    uint64_t hash = 0;
    for (size_t i = 0; i < COMPANIONS; i++)
        hash = texts[i].size ? hash_bytes(hash, texts[i].data, texts[i].size) : hash;
    char *root = hub_own_cache(), *folder = root ? format_text("%s/gguf-1/%016" PRIx64, root, hash) : NULL;
    bool ok = folder && folder_create(folder);
    for (size_t i = 0; ok && i < COMPANIONS; i++) {
        char *path = format_text("%s/%s", folder, FILE_NAMES[i]);
        ok = path &&
             (texts[i].size == 0 || file_exists(path) || file_write(path, texts[i].data, texts[i].size));
        free(path);
    }
    if (!ok && folder)
        error_set("%s; a GGUF file's config and tokenizer go there, so make room, or set YOKE_CACHE",
                  error_message());
    free(root);
    if (!ok)
        free(folder);
    return ok ? folder : NULL;
}

char *gguf_write_companions(struct store *store, bool any_model)
{
    struct arena arena = {0};
    struct tensors tensors = {0};
    struct gguf_metadata metadata = {0};
    struct buffer texts[COMPANIONS] = {0};
    bool ok = gguf_list_store(store, &arena, &tensors, &metadata) && tensors_sort(&tensors) &&
              compose(&metadata, &tensors, config_of(store, &metadata, &tensors, any_model), texts);
    char *folder = ok ? write_folder(texts) : NULL;
    for (size_t i = 0; i < COMPANIONS; i++)
        buffer_free(&texts[i]);
    gguf_metadata_free(&metadata);
    free(tensors.items);
    arena_free(&arena);
    return folder;
}
