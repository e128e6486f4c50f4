/* yoke/engine.h: opening and closing an engine. */
#include "api/engine.h"

#include "api/generate.h"
#include "base/file.h"
#include "base/json.h"
#include "base/system.h"

/* For models without a chat template. It reads mlx-lm's `role_mapping`. */
static const char PLAIN_TEMPLATE[] =
    "{% set roles = role_mapping | default({'system': 'SYSTEM: ', 'user': 'USER: ', "
    "'assistant': 'ASSISTANT: ', 'stop': '\\n'}) %}"
    "{% for message in messages %}"
    "{{ roles.get(message.role, '') }}{{ message.content }}{{ roles.get('stop', '') }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ roles.get('assistant', '').rstrip() }}{% endif %}";

void yoke_engine_defaults(yoke_engine_settings *settings, size_t size)
{
    const yoke_engine_settings defaults = {
        size, 32, 8, 128, 32, .prefix_cache_bytes = SIZE_MAX, .disk_cache_bytes = USUAL_DISK_CACHE_BYTES};
    memset(settings, 0, size);
    memcpy(settings, &defaults, smaller(size, sizeof defaults));
}

static bool check_settings(const yoke_engine_settings *settings)
{
    if (settings->max_sequences < 1 || settings->max_sequences > MOST_SEQUENCES)
        return failure_as(YOKE_INVALID, "max_sequences must be from 1 to %d", MOST_SEQUENCES);
    if (settings->image_folder && !folder_exists(settings->image_folder))
        return failure_as(YOKE_INVALID, "image_folder: %s is no folder", settings->image_folder);
    return settings->max_prefills >= 1 || failure_as(YOKE_INVALID, "max_prefills must be at least 1");
}

static bool load_text_processor(yoke_model *model, const char *template)
{
    struct text_processor *text_processor = &model->text_processor;
    const struct model *described = model->leader.worker.model;
    if (!text_processor_load(text_processor, described, model->settings.random, template))
        return false;
    if (chat_template_present(text_processor->chat))
        return true;
    chat_template_free(text_processor->chat);
    text_processor->chat = NULL;
    return text_processor_load(text_processor, described, model->settings.random, PLAIN_TEMPLATE);
}

static json_t *parse_variables(const char *text)
{
    json_t *variables = text ? json_parse("template_variables", text, strlen(text)) : json_new_object();
    if (json_is_object(variables))
        return variables;
    if (variables)
        error_set("template_variables must be a JSON object");
    error_set_code(YOKE_INVALID);
    json_decref(variables);
    return NULL;
}

bool api_engine_create(yoke_engine *engine, yoke_model *model, const yoke_engine_settings *given)
{
    yoke_engine_settings settings;
    yoke_generate_settings defaults;
    yoke_engine_defaults(&settings, sizeof settings);
    yoke_generate_defaults(&defaults, sizeof defaults);
    engine->model = model;
    if (!api_adopt(&settings, sizeof settings, given) || !check_settings(&settings) ||
        (settings.defaults && !api_adopt(&defaults, sizeof defaults, settings.defaults)) ||
        !load_text_processor(model, settings.chat_template))
        return false;
    const struct model *described = model->leader.worker.model;
    if (described->pooling.mode) { /* it only prefills, and seldom the same twice */
        settings.max_prefills = settings.max_sequences;
        settings.disk_cache_bytes = 0;
    }
    if (described->family->is_encoder)
        settings.cached_prompts = 0;
    struct engine_settings core = {smaller(settings.max_queue, INT32_MAX),
                                   settings.max_prefills,
                                   smaller(settings.cached_prompts, INT32_MAX),
                                   defaults.max_tokens,
                                   api_sampling(model, &defaults),
                                   parse_variables(settings.template_variables),
                                   {settings.fetch_image_urls, .folder = settings.image_folder},
                                   settings.cached_prompts ? settings.disk_cache_bytes : 0};
    if (!core.template_variables)
        return false;
    engine->kv_request = (struct kv_request){
        model->step_rows, settings.max_sequences, true,
        .prefix_bytes = settings.cached_prompts ? smaller(settings.prefix_cache_bytes, INT64_MAX) : 0};
    engine_create(&engine->core, core, &model->text_processor, &model->recovery);
    engine->created = true;
    return true;
}

bool api_engine_load(yoke_engine *engine)
{
    return api_load_for(engine->model, &engine->kv_request) &&
           engine_open(&engine->core, &engine->model->scheduler);
}

void api_engine_destroy(yoke_engine *engine)
{
    if (engine->created)
        engine_free(&engine->core);
}

/* What the opening thread waits for. */
struct engine_start {
    yoke_engine *engine;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool ended, loaded;
    struct saved_error error;
};

/* The thread that loads a model may be pinned to a core, so that is not the caller's. */
static void *load_and_run(void *argument)
{
    struct engine_start *start = argument;
    yoke_engine *engine = start->engine;
    bool loaded = api_engine_load(engine);
    pthread_mutex_lock(&start->lock);
    start->error = error_save();
    start->loaded = loaded;
    start->ended = true;
    pthread_cond_signal(&start->changed);
    pthread_mutex_unlock(&start->lock);
    if (loaded)
        engine_run(&engine->core);
    return NULL;
}

static bool start_thread(yoke_engine *engine)
{
    struct engine_start start = {engine, PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    if (!(engine->threaded = system_start_thread(&engine->thread, load_and_run, &start)))
        return false;
    pthread_mutex_lock(&start.lock);
    while (!start.ended)
        pthread_cond_wait(&start.changed, &start.lock);
    pthread_mutex_unlock(&start.lock);
    pthread_cond_destroy(&start.changed);
    pthread_mutex_destroy(&start.lock);
    error_restore(&start.error);
    return start.loaded;
}

yoke_engine *yoke_engine_open(const yoke_load_settings *model, const yoke_engine_settings *settings)
{
    yoke_engine *engine = allocate(1, sizeof *engine);
    if (engine && (engine->model = api_start(model, true))) {
        if (yoke_rank(engine->model) > 0 ||
            (api_engine_create(engine, engine->model, settings) && start_thread(engine)))
            return engine;
    }
    yoke_code code = yoke_error_code();
    yoke_engine_close(engine);
    error_set_code(code);
    return NULL;
}

int yoke_engine_rank(const yoke_engine *engine)
{
    return engine->created ? 0 : yoke_rank(engine->model);
}

bool yoke_engine_follow(yoke_engine *engine)
{
    return engine->created ? failure_as(YOKE_INVALID, "rank 0 leads, and cannot follow")
                           : yoke_follow(engine->model);
}

bool yoke_engine_takes_images(const yoke_engine *engine)
{
    return engine->created && model_tower(engine->core.model);
}

void yoke_engine_drain(yoke_engine *engine)
{
    if (engine->created)
        engine_drain(&engine->core);
}

void yoke_engine_abort(yoke_engine *engine)
{
    yoke_engine_drain(engine);
    if (engine->created)
        engine_fail_requests(&engine->core, "the engine shut down before the completion was finished");
}

void yoke_engine_close(yoke_engine *engine)
{
    if (!engine)
        return;
    yoke_engine_abort(engine);
    if (engine->threaded)
        pthread_join(engine->thread, NULL);
    api_engine_destroy(engine);
    yoke_close(engine->model);
    deallocate(engine);
}

char *yoke_engine_status(yoke_engine *engine)
{
    if (!engine->created && !api_leads(engine->model))
        return NULL;
    json_t *status = engine_status(&engine->core);
    char *text = json_dumps(status, JSON_COMPACT);
    json_decref(status);
    return text;
}

static json_t *json_of_ids(const struct tokens *tokens)
{
    json_t *ids = json_new_array();
    for (size_t i = 0; i < tokens->count; i++)
        json_array_append_new(ids, json_integer(tokens->ids[i]));
    return ids;
}

char *yoke_engine_describe(const yoke_engine *engine)
{
    if (!engine->created && !api_leads(engine->model))
        return NULL;
    const struct text_processor *text_processor = engine->core.text_processor;
    const struct model *model = engine->core.model;
    const char *template = chat_template_source(text_processor->chat);
    struct tokens special = {0};
    json_t *description =
        !text_processor->tokenizer || tokenizer_added(text_processor->tokenizer, true, &special)
            ? json_pack("{s:o, s:I, s:o, s:o, s:o, s:s?, s:s?}", "config", json_deep_copy(model->config),
                        "vocab_size", (json_int_t)text_processor->vocabulary, "stop_token_ids",
                        json_of_ids(&text_processor->stops), "special_token_ids", json_of_ids(&special),
                        "special_tokens", json_deep_copy(chat_template_special_tokens(text_processor->chat)),
                        "chat_template", template && strcmp(template, PLAIN_TEMPLATE) != 0 ? template : NULL,
                        "warning", model->warning)
            : NULL;
    char *text = json_dumps(description, JSON_COMPACT);
    json_decref(description);
    tokens_free(&special);
    return text;
}

char *yoke_token_bytes(const yoke_engine *engine, int32_t token, size_t *size)
{
    if (!engine->created && !api_leads(engine->model))
        return NULL;
    const struct tokenizer *tokenizer = engine->core.text_processor->tokenizer;
    struct buffer bytes = {0};
    bool ok = buffer_append(&bytes, "", 0) &&
              (tokenizer ? tokenizer_bytes(tokenizer, token, &bytes) : buffer_print(&bytes, "%d", token));
    if (!ok)
        buffer_free(&bytes);
    *size = bytes.size;
    return bytes.data;
}

char *yoke_engine_detokenize(yoke_engine *engine, const int32_t *tokens, size_t count, size_t *size)
{
    if (!engine->created && !api_leads(engine->model))
        return NULL;
    const struct text_processor *text_processor = engine->core.text_processor;
    struct buffer text = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = (size_t)tokens[i] < text_processor->vocabulary ||
             failure_as(YOKE_INVALID, "tokens: item %zu is not a token id below %zu", i,
                        text_processor->vocabulary);
    if (!ok || !text_processor_decode(text_processor, tokens, count, &text))
        buffer_free(&text);
    *size = text.size;
    return text.data;
}
