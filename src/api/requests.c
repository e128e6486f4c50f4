/* yoke/engine.h: submitting and cancelling requests. engine/request.c has the polling. */
#include "api/engine.h"
#include "base/descriptor.h"
#include "base/json.h"

/* Of a request's JSON. The server allows less, and adds a few levels. */
enum { DEEPEST_REQUEST = 256 };

/* A conversation is copied up to twice on its way to the template, where JSON is not counted. */
static bool parse_body(struct yoke_request *request, const char *json, size_t size)
{
    size_t before = request->memory->used;
    request->params.body = json_parse_within("the request", json, size, DEEPEST_REQUEST);
    if (!request->params.body)
        return false;
    if (!json_is_object(request->params.body))
        return failure("the request must be a JSON object");
    return memory_tracker_reserve(request->memory, 2 * (request->memory->used - before));
}

static bool check_prompts(const struct model *model, const struct request_params *params)
{
    size_t context = params->context, most = context - !params->pooled_model;
    for (const struct tokens *prompt = params->prompts; prompt < params->prompts + params->prompt_count;
         prompt++) {
        if (prompt->count == 0)
            return failure("the prompt is empty");
        /* Agents know these words, and shorten their history on them. */
        if (prompt->count > most)
            return failure_as(
                YOKE_CONTEXT_LENGTH,
                "prompt is too long: %zu tokens > %zu maximum; the maximum context length is %zu tokens%s%s",
                prompt->count, most, context,
                context < model->decoder.context ? ", which is what memory holds" : "",
                params->cut_short ? "; only the start of the prompt was counted" : "");
        if (!model_check_tokens(model, prompt->ids, prompt->count))
            return false;
    }
    return true;
}

/* What the caller needs to keep the embeddings or logprobs is reserved, so that a request is not refused
 * after it was computed. Logprobs take two more words for each token, and a buffer grows to twice its size.
 */
static bool reserve_results(const struct yoke_request *request)
{
    const struct request_params *params = &request->params;
    if (params->pooled_model)
        return memory_tracker_reserve(request->memory,
                                      2 * params->prompt_count * params->dimensions * sizeof(float));
    bool limited = params->max_tokens != SIZE_MAX || params->endless;
    size_t tokens = 0;
    for (size_t i = 0; params->scored && i < params->prompt_count; i++) {
        size_t prompt = params->prompts[i].count,
               completion = smaller(params->max_tokens, params->context - prompt);
        tokens += params->copies * ((params->echoes ? prompt : 0) + (limited ? completion : 0));
    }
    return memory_tracker_reserve(request->memory,
                                  2 * tokens * (2 + params->alternatives) * sizeof(yoke_logprob));
}

/* A thread that has entered a memory tracker, as the server's do, has the request charged to that one. */
static struct yoke_request *create_request(yoke_engine *engine)
{
    if (!engine->created && !api_leads(engine->model))
        return NULL;
    size_t context = engine_stats(&engine->core).context;
    if (context == 0) {
        error_set("the model is still loading");
        error_set_code(YOKE_UNAVAILABLE);
        return NULL;
    }
    struct memory_tracker *entered = memory_tracker_enter(NULL);
    memory_tracker_enter(entered);
    struct yoke_request *request = allocate(1, sizeof *request);
    if (!request)
        return NULL;
    request_init(request);
    request->engine = &engine->core;
    request->params.context = context;
    request->own_memory.pool = &engine->core.request_memory;
    request->memory = entered ? entered : &request->own_memory;
    return request;
}

static bool blame_request(void)
{
    if (yoke_error_code() == YOKE_FAILED)
        error_set_code(YOKE_INVALID);
    return false;
}

static bool describe(struct yoke_request *request)
{
    const struct request_params *params = &request->params;
    if (!(request->prompt_tokens = allocate(params->prompt_count, sizeof *request->prompt_tokens)))
        return false;
    for (size_t i = 0; i < params->prompt_count; i++)
        request->prompt_tokens[i] = params->prompts[i].count;
    request->info = (yoke_request_info){params->prompt_count, params_choices(params), request->prompt_tokens,
                                        params->streams,      params->scored,         params->alternatives,
                                        request->wakeup[0]};
    return true;
}

static bool read_params(struct request_params *params, yoke_request_kind kind, struct engine *engine)
{
    const struct pooling *pooling = &engine->model->pooling;
    if (kind == YOKE_LOGITS)
        return model_check_generates(engine->model) && params_read_logits(params, engine);
    if (kind == YOKE_CHAT || kind == YOKE_COMPLETION)
        return model_check_generates(engine->model) &&
               (kind == YOKE_CHAT ? params_read_chat(params, engine)
                                  : params_read_completion(params, engine));
    if (!pooling->mode)
        return failure("this model generates text, and is neither an embedding model nor a reranker");
    if (kind == YOKE_RERANK)
        return params_read_rerank(params, engine);
    return pooling->score ? failure("this model is a reranker, which gives no embeddings")
                          : params_read_embedding(params, engine);
}

static bool queue_request(struct yoke_request *request, yoke_request_kind kind, const char *json, size_t size)
{
    struct request_params *params = &request->params;
    struct engine *engine = request->engine;
    if (!parse_body(request, json, size) || !read_params(params, kind, engine) ||
        !check_prompts(engine->model, params))
        return blame_request();
    memory_tracker_shrink(request->memory);
    return reserve_results(request) && descriptor_pipe(request->wakeup) && describe(request) &&
           engine_join(engine, request);
}

yoke_request *yoke_submit(yoke_engine *engine, yoke_request_kind kind, const char *json, size_t size)
{
    struct yoke_request *request = create_request(engine);
    if (!request)
        return NULL;
    struct memory_tracker *before = memory_tracker_enter(request->memory);
    bool ok = queue_request(request, kind, json, size);
    memory_tracker_enter(before);
    if (ok)
        return request;
    memory_tracker_explain(request->memory);
    yoke_request_free(request);
    return NULL;
}

/* A request with its prompt, however long that is, which is never queued. */
static struct yoke_request *read_prompt(yoke_engine *engine, yoke_request_kind kind, const char *json,
                                        size_t size)
{
    struct yoke_request *request = create_request(engine);
    if (!request)
        return NULL;
    struct request_params *params = &request->params;
    struct memory_tracker *before = memory_tracker_enter(request->memory);
    params->context = INT32_MAX;
    bool ok = (parse_body(request, json, size) &&
               (kind == YOKE_CHAT ? params_read_conversation(params, request->engine)
                                  : params_read_completion(params, request->engine))) ||
              blame_request();
    memory_tracker_enter(before);
    if (ok)
        return request;
    memory_tracker_explain(request->memory);
    yoke_request_free(request);
    return NULL;
}

int32_t *yoke_engine_tokenize(yoke_engine *engine, yoke_request_kind kind, const char *json, size_t size,
                              size_t *count)
{
    struct yoke_request *request = read_prompt(engine, kind, json, size);
    const struct tokens *prompt = request ? request->params.prompts : NULL;
    int32_t *ids = prompt ? allocate(prompt->count + 1, sizeof *ids) : NULL;
    if ((*count = ids ? prompt->count : 0))
        memcpy(ids, prompt->ids, *count * sizeof *ids);
    yoke_request_free(request);
    return ids;
}

char *yoke_engine_render(yoke_engine *engine, const char *json, size_t size, size_t *text_size)
{
    struct yoke_request *request = read_prompt(engine, YOKE_CHAT, json, size);
    struct buffer text = {0};
    if (request && !text_unescape(request->params.text.data, request->params.text.size, &text))
        buffer_free(&text);
    yoke_request_free(request);
    *text_size = text.size;
    return text.data;
}

void yoke_cancel(yoke_request *request)
{
    request_fail(request, YOKE_CANCELLED, "the request was cancelled");
    engine_wake(request->engine);
}

void yoke_request_free(yoke_request *request)
{
    if (!request)
        return;
    struct memory_tracker *before = memory_tracker_enter(request->memory);
    engine_leave(request->engine, request);
    request_destroy(request);
    memory_tracker_enter(before);
    memory_tracker_close(&request->own_memory);
    deallocate(request);
}
