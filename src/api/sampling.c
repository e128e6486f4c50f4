/* yoke/engine.h: a caller's own sampling, for requests of the kind YOKE_LOGITS. */
#include "api/engine.h"
#include "device/sampler.h"

static size_t vocabulary_of(const yoke_request *request)
{
    return request->engine->text_processor->vocabulary;
}

static bool choose(const yoke_request *request, const struct sampling *sampling, float *logits,
                   const int32_t *tokens, size_t count, int32_t *token)
{
    struct sampler sampler = {0};
    bool ok = model_check_tokens(request->engine->model, tokens, count) &&
              sampler_create(&sampler, sampling, vocabulary_of(request)) &&
              sampler_choose(&sampler, logits, tokens, count, token);
    sampler_free(&sampler);
    return ok;
}

bool yoke_process_logits(const yoke_request *request, float *logits, const int32_t *tokens, size_t count)
{
    struct sampling sampling = request->params.sampling;
    sampling.temperature = 0;
    return choose(request, &sampling, logits, tokens, count, &(int32_t){0});
}

bool yoke_sample(const yoke_request *request, float *logits, const int32_t *tokens, size_t count,
                 int32_t *token)
{
    struct sampling sampling = request->params.sampling;
    sampling.bias_count = 0;
    memset(sampling.penalty_tokens, 0, sizeof sampling.penalty_tokens);
    return choose(request, &sampling, logits, tokens, count, token);
}

bool yoke_resume(yoke_request *request, int32_t token)
{
    if ((size_t)token >= vocabulary_of(request))
        return failure_as(YOKE_INVALID, "token %d is outside the model's vocabulary of %zu", token,
                          vocabulary_of(request));
    if (!atomic_compare_exchange_strong(&request->callers_token, &(int32_t){TOKEN_AWAITED}, token))
        return failure_as(YOKE_INVALID, "the request does not wait for a token");
    engine_wake(request->engine);
    return true;
}
