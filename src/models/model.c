#include "models/model.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "models/draft_head.h"
#include "models/gguf/gguf.h"

/* A type without a family wraps a text model, whose config is text_config. */
static const struct model_type {
    const char *name;
    const struct family *family;
    const char *mlx_root;
    const struct tower_family *tower;
} types[] = {
    {"llama", &LLAMA, "model.", NULL},
    {"mistral", &MISTRAL, "model.", NULL},
    {"mistral3", NULL, "language_model.model.", &PIXTRAL_TOWER},
    {"mixtral", &MIXTRAL, "model.", NULL},
    {"ministral3", &MINISTRAL3, "model.", NULL},
    {"qwen2", &QWEN2, "model.", NULL},
    {"qwen3", &QWEN3, "model.", NULL},
    {"qwen3_moe", &QWEN3_MOE, "model.", NULL},
    {"qwen3_next", &QWEN3_NEXT, "model.", NULL},
    {"qwen3_5", &QWEN3_5, "language_model.model.", &QWEN3_5_TOWER},
    {"qwen3_5_text", &QWEN3_5, "language_model.model.", NULL},
    {"qwen3_5_moe", &QWEN3_5_MOE, "language_model.model.", &QWEN3_5_TOWER},
    {"qwen3_5_moe_text", &QWEN3_5_MOE, "language_model.model.", NULL},
    {"qwen4_exp", &QWEN4_EXP, "language_model.model.", NULL},
    {"qwen4_exp_text", &QWEN4_EXP, "language_model.model.", NULL},
    {"muse_spark", &MUSE_SPARK, "model.language_model.", &MUSE_TOWER},
    {"muse_spark_text", &MUSE_SPARK, "model.language_model.", NULL},
    {"muse_glimmer", &MUSE_GLIMMER, "language_model.model.", &MUSE_TOWER},
    {"muse_glimmer_text", &MUSE_GLIMMER, "language_model.model.", NULL},
    {"deepseek_v3", &DEEPSEEK_V3, "model.", NULL},
    {"kimi_k2", &DEEPSEEK_V3, "model.", NULL},
    {"kimi_k25", NULL, "language_model.model.", NULL},
    {"deepseek_v32", &DEEPSEEK_V32, "model.", NULL},
    {"deepseek_v4", &DEEPSEEK_V4, "model.", NULL},
    {"deepseek_v41", &DEEPSEEK_V41, "language_model.", NULL},
    {"glm4_moe", &GLM4_MOE, "model.", NULL},
    {"glm_moe_dsa", &GLM_MOE_DSA, "model.", NULL},
    {"glm5_next", &GLM5_NEXT, "language_model.model.", NULL},
    {"glm5_next_text", &GLM5_NEXT, "language_model.model.", NULL},
    {"gpt_oss", &GPT_OSS, "model.", NULL},
    {"gemma3", &GEMMA3, "language_model.model.", NULL},
    {"gemma3_text", &GEMMA3, "model.", NULL},
    {"gemma4", &GEMMA4, "language_model.model.", &GEMMA4_TOWER},
    {"gemma4_text", &GEMMA4, "model.", NULL},
    {"minimax_m2", &MINIMAX_M2, "model.", NULL},
    {"minimax_m3_vl", &MINIMAX_M3, "language_model.model.", NULL},
    {"minimax_m3_vl_text", &MINIMAX_M3, "language_model.model.", NULL},
    {"phi3", &PHI3, "model.", NULL},
    {"idefics3", NULL, "language_model.model.", &IDEFICS3_TOWER},
    {"bert", &BERT, "", NULL},
};

/* Vision and audio towers, tables that we compute, and the scales and biases of a quantised KV cache or
 * query.
 */
static const char *const unneeded[] = {
    "visual.*",
    "vision_*",
    "audio_tower.*",
    "multi_modal_projector.*",
    "mm_projector.*",
    "connector.*",
    "patch_merge_mlp.*",
    "embed_vision.*",
    "embed_audio.*",
    "*.rotary_emb.inv_freq",
    "rotary_emb.inv_freq",
    "*_attn.*[qkv]_scale",
    "*_attn.*[qkv]_zero_point",
    "*_attn.*[kv]_bias",
    "*_attn.*prob_scale",
    "*_attn.*_bmm_quantizer.*",
};

static const struct model_type *find_type(const char *path, const json_t *config, const char *usual)
{
    const char *name = json_member(config, "model_type") ? json_text(config, "model_type") : usual;
    for (size_t i = 0; name && i < COUNT_OF(types); i++)
        if (strcmp(name, types[i].name) == 0)
            return &types[i];
    if (name)
        error_set("%s: model_type %.80s is not supported; these are:", path, name);
    else
        error_set("%s: model_type is missing; these are supported:", path);
    for (size_t i = 0; i < COUNT_OF(types); i++)
        error_set("%s %s", error_message(), types[i].name);
    return NULL;
}

/* What transformers takes where text_config has no model_type. */
static const char *usual_text_type(const struct model_type *outer)
{
    return strcmp(outer->name, "mistral3") == 0   ? "mistral"
           : strcmp(outer->name, "idefics3") == 0 ? "llama"
                                                  : "deepseek_v3";
}

/* The text model's config, with what it leaves to the outer one. The caller owns it. */
static json_t *text_config(struct model *model, const struct model_source *source)
{
    const char *path = model->checkpoint.config_path;
    json_t *nested = json_member(model->config, "text_config");
    const struct model_type *outer = find_type(path, model->config, NULL), *inner = outer;
    if (outer && !outer->family && !(inner = find_type(path, nested, nested ? usual_text_type(outer) : NULL)))
        error_add_context("in text_config");
    if (inner && !inner->family)
        error_set("%s: text_config has model_type %s, which is no text model", path, inner->name);
    if (!inner || !inner->family)
        return NULL;
    model->type = outer->name;
    model->mlx_root = outer->mlx_root;
    model->family = inner->family;
    model->tower_family = tower_config(model->config) ? outer->tower : NULL;
    json_t *text = json_copy(json_is_object(nested) ? nested : model->config);
    if (!text) {
        error_set("out of memory");
        return NULL;
    }
    json_t *tied = json_member(model->config, "tie_word_embeddings");
    if (json_is_true(tied) || (!tied && strcmp(outer->name, "mistral3") == 0 && !source->random))
        json_object_set_new(text, "tie_word_embeddings", json_true());
    return text;
}

/* A member of the text model's config, or else of the outer one, under either of its names. */
static const json_t *either(const json_t *config, const char *key, const char *other)
{
    const json_t *configs[] = {json_member(config, "text_config"), config};
    for (size_t i = 0; i < COUNT_OF(configs); i++)
        if (json_member(configs[i], key) || json_member(configs[i], other))
            return json_member(configs[i], json_member(configs[i], key) ? key : other);
    return NULL;
}

bool model_open_checkpoint(struct checkpoint *checkpoint, const struct model_source *source,
                           const json_t *text_config, const json_t *config)
{
    const char *dtype = json_string_value(either(config, "dtype", "torch_dtype"));
    checkpoint->dtype = dtype ? dtype_of_torch(dtype) : DTYPE_BF16;
    checkpoint->fp4_experts = json_text_is(text_config, "expert_dtype", "fp4");
    checkpoint->random = source->random;
    checkpoint->borrowed_policy = source->is_draft_model;
    checkpoint->quantization = either(config, "quantization_config", "quantization");
    return (checkpoint->folder = arena_copy(&checkpoint->arena, source->folder, strlen(source->folder))) &&
           quant_policy_parse(&checkpoint->policy, &checkpoint->arena, source->quantize,
                              source->exceptions) &&
           checkpoint_open(checkpoint) &&
           (!checkpoint->store || !checkpoint->store->is_gguf || gguf_translate_tensors(checkpoint, config));
}

bool model_check_used(struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < COUNT_OF(unneeded); i++)
        checkpoint_skip(checkpoint, unneeded[i]);
    return checkpoint_check_used(checkpoint);
}

const char *model_warn(struct model *model, const char *text)
{
    char *all =
        text ? format_text("%s%s%s", model->warning ? model->warning : "", model->warning ? "; " : "", text)
             : NULL;
    const char *kept = all ? arena_copy(&model->checkpoint.arena, all, strlen(all)) : NULL;
    free(all);
    return kept ? (model->warning = kept) + strlen(kept) - strlen(text) : NULL;
}

static bool warn_of_idle_policy(struct model *model)
{
    const struct quant_policy *policy = &model->checkpoint.policy;
    if (!policy->quantize || policy->applied)
        return true;
    char *text = format_text(
        "nothing is quantised to %s: no matrix that could take it is stored with more than %zu bits",
        format_name(&policy->format), policy->format.bits);
    bool ok = model_warn(model, text);
    free(text);
    return ok;
}

static bool record(struct model *model, struct adapter *adapter)
{
    const struct family *family = model->family;
    struct graph *graph = model->graph;
    struct scope *root = &model->root;
    if (!(model->defaults = json_parse(model->type, family->defaults, strlen(family->defaults))))
        return false;
    *root = (struct scope){.graph = graph,
                           .checkpoint = &model->checkpoint,
                           .adapter = adapter,
                           .config = model->text_config,
                           .outer = model->config,
                           .defaults = model->defaults,
                           .warning = &model->warning,
                           .takes_images = model->tower_family};
    struct decoder *self = model->self = arena_allocate(&graph->arena, 1, family->size);
    if (!self || !checkpoint_rename(&model->checkpoint, family->renames))
        return false;
    family->configure(root, self);
    root->layers = self->layers;
    model->pooling = pooling_configure(root, family, self);
    if (!graph_check(graph) ||
        !(model->states = arena_allocate(&graph->arena, self->layers + 1, sizeof *model->states)))
        return false;
    model->states[0] = family->embed(root, self);
    if (root->takes_images && !family->embeds_images)
        model->states[0] = yoke_input_embeds(model->states[0]);
    for (size_t i = 0; i < self->layers && !graph_failed(graph); i++) {
        struct scope layer = enter_layer(root, i);
        model->states[i + 1] = family->layer(&layer, self, i, model->states[i]);
    }
    if (!graph_failed(graph)) {
        yoke_array *last = model->states[self->layers];
        self->state_width = shape_items(&last->shape);
        model->logits = model->pooling.mode ? pooling_head(root, &model->pooling, family, self, last)
                                            : family->head(root, self, last);
        self->output_width = model->pooling.mode ? width_of(model->logits) : self->vocabulary;
    }
    model->decoder = *self;
    model->last_weight = model->checkpoint.weights;
    model->last_vector = model->checkpoint.vectors;
    return graph_check(graph) && model_check_used(&model->checkpoint) &&
           (!adapter || model_check_used(&adapter->checkpoint) ||
            failure_within("the adapter is for another model, or adapts what is not supported"));
}

static bool add_stops(struct model *model, const char *file, const json_t *config)
{
    json_t *given = json_member(config, "eos_token_id");
    size_t count = json_is_array(given) ? json_array_size(given) : given != NULL;
    for (size_t i = 0; i < count; i++) {
        json_t *value = json_is_array(given) ? json_array_get(given, i) : given;
        int32_t id = (int32_t)json_integer_value(value);
        if (!json_is_integer(value) || id != json_integer_value(value))
            return failure("%s/%s: eos_token_id must be a token's id or a list of them",
                           model->checkpoint.folder, file);
        if (!tokens_append(&model->stops, &id, 1))
            return false;
    }
    return true;
}

struct model *model_open(const struct model_source *source)
{
    return model_open_with(source, NULL, NULL);
}

/* ModelOpt states its formats in a file beside the config. Only a model without weights needs to be told. */
static bool add_modelopt_config(struct model *model, const char *folder)
{
    if (either(model->config, "quantization_config", "quantization"))
        return true;
    json_t *side = json_read_object(folder, "hf_quant_config.json", false);
    bool ok = side;
    if (json_member(side, "quantization"))
        json_object_set(model->config, "quantization_config", json_member(side, "quantization"));
    json_decref(side);
    return ok;
}

static bool take_config(struct model *model, const struct model_source *source, json_t *given)
{
    const struct store *store = model->checkpoint.store;
    char *path =
        store && store->is_gguf
            ? format_text("%s", store->shards->path)
            : format_text(given && file_exists(source->folder) ? "%s" : "%s/config.json", source->folder);
    bool ok =
        path && (model->checkpoint.config_path = arena_copy(&model->checkpoint.arena, path, strlen(path)));
    free(path);
    return ok &&
           (model->config =
                given ? json_deep_copy(given) : json_read_object(source->folder, "config.json", true)) &&
           (given || !source->random || add_modelopt_config(model, source->folder));
}

struct model *model_open_with(const struct model_source *source, struct store *store, json_t *config)
{
    struct model *model = allocate(1, sizeof *model);
    if (!model) {
        store_close(store);
        return NULL;
    }
    model->checkpoint.store = store;
    bool ok =
        take_config(model, source, config) && (model->text_config = text_config(model, source)) &&
        (source->random || !model->family->complete_config ||
         model->family->complete_config(source->folder, model->text_config, model->config)) &&
        (config || pooling_complete_config(source->folder, model->family, model->config)) &&
        model_open_checkpoint(&model->checkpoint, source, model->text_config, model->config) &&
        (model->graph = graph_create()) && record(model, source->adapter) && warn_of_idle_policy(model) &&
        (config ||
         (model->generation_config = json_read_object(source->folder, "generation_config.json", false))) &&
        add_stops(model, "config.json", model->config) &&
        add_stops(model, "config.json", model->text_config) &&
        add_stops(model, "generation_config.json", model->generation_config);
    if (!ok && store)
        store_forget_headers(store);
    if (!ok)
        model_close(model);
    return ok ? model : NULL;
}

void model_close(struct model *model)
{
    if (!model)
        return;
    model_close(model->speculator.draft_model);
    tokens_free(&model->stops);
    tower_close(model->tower);
    graph_free(model->graph);
    checkpoint_close(&model->checkpoint);
    draft_head_free(model->speculator.head);
    json_decref(model->generation_config);
    json_decref(model->text_config);
    json_decref(model->defaults);
    json_decref(model->config);
    free(model);
}

yoke_array *model_prediction_input(struct model *model)
{
    size_t width = model->decoder.state_width;
    yoke_array *input = model->speculator.input = graph_record(
        model->graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(DIM_TOKENS, 2 * width)});
    yoke_array *state = yoke_slice(input, 0, width);
    if (!model->family->predict_head)
        state = rms_norm(&model->root, "norm", state, model->decoder.epsilon);
    return yoke_add(state, yoke_slice(input, width, width));
}

/* An adapter's sum or a soft cap may follow it. */
const struct weight *model_lm_head(const struct model *model)
{
    const yoke_array *array = model->logits;
    while (array->operation != OP_MATMUL)
        array = array->inputs[0];
    return array->weight;
}

/* Several residual streams give their mean. */
static yoke_array *tap(yoke_array *x, size_t hidden)
{
    size_t streams = shape_items(&x->shape) / hidden;
    return streams == 1
               ? x
               : yoke_scale(yoke_flatten(yoke_sum(yoke_reshape(x, SHAPE(DIM_TOKENS, streams, hidden)), 2)),
                            1 / (float)streams);
}

void model_tap_layers(struct model *model, const size_t *layers, size_t count)
{
    struct graph *graph = model->graph;
    yoke_array **last = &model->states[model->decoder.layers], *own = *last, *all = yoke_flatten(own);
    size_t head_end = model->logits->index + 1;
    for (size_t i = 0; i < count; i++)
        all = yoke_join(all, tap(model->states[layers[i] + 1], model->decoder.hidden));
    /* The head is recorded again, to follow the wider state. */
    yoke_array **copies = arena_allocate(&graph->arena, head_end - own->index, sizeof *copies);
    if (!copies) {
        graph_fail(graph);
        return;
    }
    copies[0] = yoke_reshape(yoke_slice(all, 0, model->decoder.state_width), own->shape);
    for (size_t i = own->index + 1; i < head_end; i++) {
        yoke_array copy = *graph->arrays[i];
        for (yoke_array **input = copy.inputs; input < copy.inputs + MOST_INPUTS; input++)
            *input = *input && (*input)->index >= own->index ? copies[(*input)->index - own->index] : *input;
        copies[i - own->index] = graph_record(graph, &copy);
    }
    *last = all;
    model->logits = copies[head_end - 1 - own->index];
    model->decoder.state_width = shape_items(&all->shape);
}

bool model_add_draft(struct model *model, struct model *draft_model)
{
    if (draft_model)
        model->speculator =
            (struct speculator){draft_model, .states = draft_model->states[draft_model->decoder.layers],
                                .logits = draft_model->logits};
    return draft_model;
}

void model_drop_speculator(struct model *model)
{
    model_close(model->speculator.draft_model);
    model->speculator = (struct speculator){0};
    graph_rewind(model->graph, model->logits->index + 1);
    model->checkpoint.weights = model->last_weight;
    model->checkpoint.vectors = model->last_vector;
}

struct store *model_store(const struct model *model, size_t kind)
{
    const struct adapter *adapter = model->root.adapter;
    const struct draft_head *head = model->speculator.head;
    return kind == STORE_MODEL                ? model->checkpoint.store
           : kind == STORE_DRAFT_HEAD && head ? head->checkpoint.store
           : kind == STORE_ADAPTER && adapter ? adapter->checkpoint.store
                                              : NULL;
}

uint64_t model_fingerprint(const struct model *model)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < model->graph->count; i++)
        hash = array_fingerprint(hash, model->graph->arrays[i]);
    return hash;
}

bool model_check_generates(const struct model *model)
{
    return !model->pooling.mode ||
           failure_as(YOKE_INVALID, "this is %s, which generates no text; a server runs it for /v1/%s",
                      model->pooling.score ? "a reranker" : "an embedding model",
                      model->pooling.score ? "rerank" : "embeddings");
}

bool model_check_tokens(const struct model *model, const int32_t *tokens, size_t count)
{
    if (count > model->decoder.context)
        return failure("the prompt has %zu tokens, which is beyond the model's context of %zu", count,
                       model->decoder.context);
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || (size_t)tokens[i] >= model->decoder.vocabulary)
            return failure("token %d is outside the model's vocabulary of %zu", tokens[i],
                           model->decoder.vocabulary);
    return true;
}
