#include "models/draft_head.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "hub/hub.h"

enum { MOST_DRAFT_LAYERS = 64 };

static const struct draft_family *find_family(const json_t *config)
{
    static const struct draft_family *const families[] = {&DFLASH, &MISTRAL_EAGLE};
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (families[i]->recognises(config))
            return families[i];
    return NULL;
}

bool is_draft_head(const json_t *config)
{
    return find_family(config);
}

static const char *config_name(const char *folder)
{
    return !file_exists_in(folder, "config.json") && file_exists_in(folder, MISTRAL_CONFIG) ? MISTRAL_CONFIG
                                                                                            : "config.json";
}

json_t *draft_read_config(const char *folder)
{
    return json_read_object(folder, config_name(folder), true);
}

struct decoder draft_configure(const struct scope *s, const struct model *model)
{
    const struct decoder *target = &model->decoder;
    struct decoder own = {.layers = config_size(s, "num_hidden_layers", REQUIRED),
                          .hidden = config_size(s, "hidden_size", REQUIRED),
                          .vocabulary = config_size(s, "vocab_size", target->vocabulary),
                          .context = config_size(s, "max_position_embeddings", target->context),
                          .epsilon = (float)config_positive(s, "rms_norm_eps", 1e-6)};
    config_word(s, "hidden_act", "silu|swish");
    config_require(s, own.layers <= MOST_DRAFT_LAYERS, "it has %zu layers, but the limit is %d", own.layers,
                   MOST_DRAFT_LAYERS);
    config_require(s, own.hidden == target->hidden && own.vocabulary == target->vocabulary,
                   "it was made for a model with a hidden size of %zu and %zu tokens, not %zu and %zu",
                   own.hidden, own.vocabulary, target->hidden, target->vocabulary);
    return own;
}

yoke_array *draft_embed(const struct scope *s, const struct model *model)
{
    const struct decoder *target = &model->decoder;
    const struct weight *table = has(s, "embed_tokens")
                                     ? find_weight(s, (struct weight){.name = "embed_tokens",
                                                                      .rows = target->vocabulary,
                                                                      .columns = target->hidden})
                                     : target->embedding;
    return table ? yoke_embed(s->graph, table) : graph_fail(s->graph);
}

yoke_array *draft_logits(const struct scope *s, const struct model *model, yoke_array *x)
{
    return has(s, "lm_head") ? linear(s, "lm_head", x, model->decoder.vocabulary)
                             : yoke_matmul(x, model_lm_head(model));
}

static bool open_files(struct draft_head *head, const struct model_source *source,
                       const struct draft_family *family)
{
    struct checkpoint *checkpoint = &head->checkpoint;
    char *path = format_text(file_exists(source->folder) ? "%s" : "%s/%s", source->folder,
                             config_name(source->folder));
    bool ok = path && (checkpoint->config_path = arena_copy(&checkpoint->arena, path, strlen(path)));
    free(path);
    if (ok && family->file && !checkpoint->store && !source->random) {
        json_t *names = json_pack("{s:b}", family->file, true);
        ok = (checkpoint->store = store_of_folder(source->folder, names));
        json_decref(names);
    }
    ok = ok && model_open_checkpoint(checkpoint, source, head->settings, head->settings) &&
         checkpoint_rename(checkpoint, family->renames);
    if (checkpoint->store)
        checkpoint->store->kind = STORE_DRAFT_HEAD;
    return ok;
}

bool model_add_draft_head(struct model *model, const struct model_source *source, struct store *store,
                          json_t *config)
{
    const struct draft_family *family = find_family(config);
    struct draft_head *head = family || failure("it is no draft head") ? allocate(1, sizeof *head) : NULL;
    if (!(model->speculator.head = head)) {
        store_close(store);
        return false;
    }
    struct checkpoint *checkpoint = &head->checkpoint;
    if ((checkpoint->store = store)) /* before it asks rank 0 for headers */
        store->kind = STORE_DRAFT_HEAD;
    head->config = json_incref(config);
    if (!((head->settings = family->settings(config)) || failure("out of memory")) ||
        !open_files(head, source, family))
        return false;
    /* One list has all weights, so that tensor-parallel ranks measure these with the model's. */
    checkpoint->weights = model->checkpoint.weights;
    family->record(&(struct scope){.graph = model->graph,
                                   .checkpoint = checkpoint,
                                   .config = head->settings,
                                   .outer = head->settings,
                                   .warning = &model->warning},
                   model);
    model->checkpoint.weights = checkpoint->weights;
    return graph_check(model->graph) && model_check_used(checkpoint);
}

void draft_head_free(struct draft_head *head)
{
    if (!head)
        return;
    checkpoint_close(&head->checkpoint);
    json_decref(head->settings);
    json_decref(head->config);
    free(head);
}
