#include "models/pooling.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "hub/hub.h"
#include "hub/repository.h"
#include "models/blocks/decoder.h"

static const char TRANSFORMER_FILE[] = "sentence_bert_config.json",
                  MODEL_FILE[] = "config_sentence_transformers.json",
                  TOKENIZER_FILE[] = "tokenizer_config.json";

static bool is_classifier(const json_t *config)
{
    const char *architecture = json_string_value(json_array_get(json_member(config, "architectures"), 0));
    return architecture && strstr(architecture, "ForSequenceClassification");
}

/* The end of a Python name, which stays when a class moves between versions. */
static const char *class_of(const char *name)
{
    const char *dot = name ? strrchr(name, '.') : NULL;
    return dot ? dot + 1 : name ? name : "";
}

static bool add_file(json_t *files, const char *key, const char *folder, const char *name, bool required)
{
    json_t *file = json_read_object(folder, name, required);
    return file && (json_object_set_new(files, key, file) == 0 || failure("out of memory"));
}

/* Its config goes under its class's name. */
static bool add_module(json_t *files, const char *folder, const json_t *module)
{
    const char *type = class_of(json_text(module, "type")), *path = json_text(module, "path");
    if (strcmp(type, "Transformer") == 0 && !(path && *path))
        return true;
    if (strcmp(type, "Normalize") == 0)
        return json_object_set_new(files, type, json_true()) == 0 || failure("out of memory");
    if (strcmp(type, "Pooling") != 0 && strcmp(type, "LogitScore") != 0)
        return failure("the module %.80s in '%.80s' is not supported", type, path ? path : "");
    if (!path || !is_plain_path(path))
        return failure("the module %s needs a path within the model's folder", type);
    char *name = format_text("%s/config.json", path);
    bool ok = name && add_file(files, type, folder, name, true);
    free(name);
    return ok;
}

static bool add_modules(json_t *files, const char *folder)
{
    char *path = format_text("%s/" HUB_MODULES_FILE, folder);
    json_t *modules = path ? json_read(path) : NULL;
    bool ok = modules && (json_is_array(modules) || failure("%s must hold a list", path));
    for (size_t i = 0; ok && i < json_array_size(modules); i++)
        ok = add_module(files, folder, json_array_get(modules, i)) || failure_within("%s", path);
    json_decref(modules);
    free(path);
    return ok;
}

/* Only the two settings, since the file may list thousands of tokens. */
static bool add_truncation(json_t *files, const char *folder)
{
    json_t *config = json_read_object(folder, TOKENIZER_FILE, false);
    bool ok = config;
    json_object_set_new(files, TOKENIZER_FILE,
                        json_pack("{s:O*, s:O*}", "model_max_length", json_member(config, "model_max_length"),
                                  "truncation_side", json_member(config, "truncation_side")));
    json_decref(config);
    return ok;
}

bool pooling_complete_config(const char *folder, const struct family *family, json_t *config)
{
    bool has_modules = folder_has(folder, HUB_MODULES_FILE);
    if (!has_modules && !family->is_encoder && !is_classifier(config))
        return true;
    json_t *files = json_new_object();
    return (json_object_set_new(config, POOLING_FILES_KEY, files) == 0 || failure("out of memory")) &&
           (!has_modules || add_modules(files, folder)) &&
           add_file(files, TRANSFORMER_FILE, folder, TRANSFORMER_FILE, false) &&
           add_file(files, MODEL_FILE, folder, MODEL_FILE, false) && add_truncation(files, folder);
}

/* Older files have a flag for each mode, and the mean's is on unless it is turned off. */
static enum pooling_mode read_mode(const struct scope *module)
{
    static const char *const flags[] = {[POOLING_CLS] = "pooling_mode_cls_token",
                                        [POOLING_MAX] = "pooling_mode_max_tokens",
                                        [POOLING_MEAN] = "pooling_mode_mean_tokens",
                                        [POOLING_MEAN_SQRT_LEN] = "pooling_mode_mean_sqrt_len_tokens",
                                        [POOLING_WEIGHTED_MEAN] = "pooling_mode_weightedmean_tokens",
                                        [POOLING_LAST_TOKEN] = "pooling_mode_lasttoken"};
    config_require(module, config_flag(module, "include_prompt", true),
                   "include_prompt false is not supported");
    if (config_has(module, "pooling_mode"))
        return POOLING_CLS + config_word(module, "pooling_mode",
                                         "cls|max|mean|mean_sqrt_len_tokens|weightedmean|lasttoken");
    enum pooling_mode chosen = POOLING_NONE;
    for (enum pooling_mode mode = POOLING_CLS; mode < COUNT_OF(flags); mode++) {
        if (!config_flag(module, flags[mode], false))
            continue;
        config_require(module, !chosen, "%s beside another pooling mode is not supported", flags[mode]);
        chosen = mode;
    }
    return chosen ? chosen : POOLING_MEAN;
}

/* Its name has stood in three places. */
static bool has_sigmoid(const struct scope *s, const json_t *model_file)
{
    const char *name = json_text(model_file, "activation_fn");
    if (!name)
        name = json_text(json_member(s->outer, "sentence_transformers"), "activation_fn");
    if (!name)
        name = json_text(s->outer, "sbert_ce_default_activation_function");
    bool sigmoid = !name || strcmp(class_of(name), "Sigmoid") == 0;
    config_require(s, sigmoid || strcmp(class_of(name), "Identity") == 0,
                   "the activation function %.80s is not supported", name);
    return sigmoid;
}

static void read_score(const struct scope *s, const json_t *files, const struct decoder *decoder,
                       struct pooling *pooling)
{
    struct scope module = config_within(s, json_member(files, "LogitScore"));
    pooling->score = module.config ? SCORE_LOGITS : SCORE_CLASSIFIER;
    pooling->sigmoid = has_sigmoid(s, json_member(files, MODEL_FILE));
    if (pooling->score == SCORE_CLASSIFIER) {
        size_t labels = json_object_size(json_member(s->outer, "id2label"));
        labels = labels ? labels : config_size(s, "num_labels", 2);
        config_require(s, labels == 1, "a reranker has one label, but this classifier has %zu", labels);
        return;
    }
    bool has_false = config_has(&module, "false_token_id");
    pooling->true_token = config_large(&module, "true_token_id", 0);
    pooling->false_token = has_false ? config_large(&module, "false_token_id", 0) : SIZE_MAX;
    config_require(s, larger(pooling->true_token, has_false ? pooling->false_token : 0) < decoder->vocabulary,
                   "LogitScore names a token beyond the vocabulary");
}

static void read_inputs(const struct scope *s, const json_t *files, const struct decoder *decoder,
                        struct pooling *pooling)
{
    struct scope transformer = config_within(s, json_member(files, TRANSFORMER_FILE));
    const json_t *tokenizer = json_member(files, TOKENIZER_FILE),
                 *model_file = json_member(files, MODEL_FILE);
    double tokenizer_limit = json_number_value(json_member(tokenizer, "model_max_length"));
    size_t usual = tokenizer_limit >= 1 && tokenizer_limit < (double)decoder->context
                       ? (size_t)tokenizer_limit
                       : decoder->context;
    pooling->max_tokens = smaller(config_size(&transformer, "max_seq_length", usual), decoder->context);
    pooling->truncates_left = json_text_is(tokenizer, "truncation_side", "left");
    pooling->templated = json_member(json_member(transformer.config, "modality_config"), "message");
    pooling->adds_generation_prompt = json_is_true(
        json_member(json_member(json_member(transformer.config, "processing_kwargs"), "chat_template"),
                    "add_generation_prompt"));
    pooling->prompts = json_member(model_file, "prompts");
    pooling->default_prompt = json_text(model_file, "default_prompt_name");
    config_require(s, !config_flag(&transformer, "do_lower_case", false),
                   "do_lower_case in %s is not supported", TRANSFORMER_FILE);
}

struct pooling pooling_configure(const struct scope *s, const struct family *family,
                                 const struct decoder *decoder)
{
    const json_t *files = json_member(s->outer, POOLING_FILES_KEY);
    struct scope module = config_within(s, json_member(files, "Pooling"));
    struct pooling pooling = {.normalizes = json_member(files, "Normalize")};
    if (!files && !family->is_encoder)
        return pooling;
    if (!module.config && (json_member(files, "LogitScore") || is_classifier(s->outer))) {
        pooling.mode = family->is_encoder ? POOLING_CLS : POOLING_LAST_TOKEN;
        read_score(s, files, decoder, &pooling);
    } else {
        pooling.mode = read_mode(&module);
    }
    read_inputs(s, files, decoder, &pooling);
    config_require(s, pooling.score != SCORE_LOGITS || !family->is_encoder, "LogitScore needs a decoder");
    config_require(s, family->is_encoder || family->head == decoder_head || pooling.score == SCORE_LOGITS,
                   "this family is not supported as an embedding model or a classifier");
    return pooling;
}

static yoke_array *ones(struct graph *graph, size_t count)
{
    float *numbers = allocate(count, sizeof *numbers);
    for (size_t i = 0; numbers && i < count; i++)
        numbers[i] = 1;
    yoke_array *array = numbers ? yoke_numbers(graph, SHAPE(count), numbers) : graph_fail(graph);
    free(numbers);
    return array;
}

yoke_array *pooling_head(const struct scope *s, const struct pooling *pooling, const struct family *family,
                         const struct decoder *decoder, yoke_array *x)
{
    if (pooling->score == SCORE_LOGITS)
        return family->head(s, decoder, x);
    if (family->is_encoder) {
        x = pooling->score ? family->head(s, decoder, x) : x;
    } else {
        x = rms_norm(s, "norm", x, decoder->epsilon);
        x = pooling->score ? linear_exact(s, "score", x, 1) : x;
    }
    skip(s, "lm_head.*");
    return yoke_multiply(x, ones(s->graph, decoder->hidden));
}

const char *pooling_task(const struct pooling *pooling)
{
    return pooling->score ? "rerank" : pooling->mode ? "embed" : "generate";
}
