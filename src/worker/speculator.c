#include "worker/speculator.h"

#include "models/mtp.h"
#include "text/tokenizer.h"
#include "worker/model_setup.h"

enum speculation_method { METHOD_AUTO, METHOD_OFF, METHOD_LOOKUP, METHOD_DRAFT, METHOD_MTP, METHODS };

static const char *const METHOD_NAMES[METHODS] = {"auto", "off", "lookup", "draft", "mtp"};

/* Models of one family pad the same vocabulary to different sizes, and later ones add special tokens. */
enum { MOST_ADDED_TOKENS = 128 };

/* More sequences than this leave a step little room for draft tokens. */
enum { DRAFTING_SEQUENCES = 4 };

static enum speculation_method method_of(const struct speculation_settings *settings)
{
    enum speculation_method method = METHOD_AUTO;
    while (settings->method && method < METHODS && strcmp(settings->method, METHOD_NAMES[method]) != 0)
        method++;
    return method;
}

bool speculation_check(const struct speculation_settings *settings)
{
    enum speculation_method method = method_of(settings);
    if (method == METHODS)
        return failure("--speculate takes auto, off, lookup, draft or mtp, not '%s'", settings->method);
    if (method == METHOD_DRAFT && !settings->draft_model)
        return failure("--speculate draft needs --draft-model");
    return !settings->draft_model || (method != METHOD_LOOKUP && method != METHOD_MTP) ||
           failure("--speculate %s has no use for --draft-model", settings->method);
}

static bool compare_tokens(struct tokenizer *const tokenizers[2])
{
    size_t sizes[2] = {tokenizer_size(tokenizers[0]), tokenizer_size(tokenizers[1])};
    size_t common = smaller(sizes[0], sizes[1]);
    if (larger(sizes[0], sizes[1]) - common > MOST_ADDED_TOKENS)
        return failure("it has %zu tokens, not %zu", sizes[1], sizes[0]);
    struct buffer bytes[2] = {0};
    bool ok = true;
    for (int32_t token = 0; ok && (size_t)token < common; token++) {
        for (size_t i = 0; ok && i < 2; i++) {
            buffer_truncate(&bytes[i], 0);
            ok = buffer_append(&bytes[i], "", 0) && tokenizer_bytes(tokenizers[i], token, &bytes[i]);
        }
        if (ok &&
            (bytes[0].size != bytes[1].size || memcmp(bytes[0].data, bytes[1].data, bytes[0].size) != 0))
            ok = failure("token %d stands for other text", token);
    }
    buffer_free(&bytes[0]);
    buffer_free(&bytes[1]);
    return ok;
}

static bool check_vocabulary(const struct worker_settings *settings, const struct model *model,
                             const struct model *draft_model)
{
    if (!model_check_generates(draft_model))
        return failure_within("the draft model");
    const char *folders[2] = {model->checkpoint.folder, draft_model->checkpoint.folder};
    struct tokenizer *tokenizers[2] = {0};
    bool ok = !tokenizer_present(folders[0]) || !tokenizer_present(folders[1]) ||
              ((tokenizers[0] = tokenizer_load(folders[0])) && (tokenizers[1] = tokenizer_load(folders[1])));
    size_t size = model->decoder.vocabulary, draft_size = draft_model->decoder.vocabulary;
    if (ok &&
        !(tokenizers[1] ? compare_tokens(tokenizers)
                        : draft_size == size || failure("it has %zu tokens, not %zu", draft_size, size)))
        ok = failure_within("the draft model %s has another vocabulary than %s",
                            settings->speculation.draft_model, settings->model);
    tokenizer_free(tokenizers[0]);
    tokenizer_free(tokenizers[1]);
    return ok;
}

bool speculator_open(struct worker *worker)
{
    const struct worker_settings *settings = worker->settings;
    struct model *model = worker->model;
    enum speculation_method method = method_of(&settings->speculation);
    if (!speculation_check(&settings->speculation))
        return false;
    if (method == METHOD_OFF || method == METHOD_LOOKUP || model->pooling.mode)
        return true;
    if (method == METHOD_MTP)
        return model_add_mtp(model);
    if (!settings->speculation.draft_model) {
        bool ok = settings->random || model_add_any_mtp(model);
        model->speculator.optional = model->speculator.logits != NULL;
        return ok;
    }
    return worker_add_draft(worker) && (!model->speculator.draft_model ||
                                        check_vocabulary(settings, model, model->speculator.draft_model));
}

size_t speculator_most(const struct worker *worker)
{
    const struct speculation_settings *settings = &worker->settings->speculation;
    return method_of(settings) == METHOD_OFF || worker->model->pooling.mode ? 0
           : settings->most ? smaller(settings->most, MOST_DRAFTS)
                            : USUAL_DRAFTS;
}

bool speculator_uses_ngrams(const struct worker *worker)
{
    enum speculation_method method = method_of(&worker->settings->speculation);
    return method == METHOD_AUTO || method == METHOD_LOOKUP;
}

size_t speculator_states_wanted(const struct worker *worker, size_t sequences)
{
    size_t most = speculator_most(worker);
    return most ? (most + 1) * larger(worker->plan.stages, smaller(sequences, DRAFTING_SEQUENCES)) : 0;
}

json_t *json_of_speculation(uint64_t drafted, uint64_t accepted)
{
    return json_pack("{s:I, s:I, s:o}", "guessed_tokens", (json_int_t)drafted, "accepted_tokens",
                     (json_int_t)accepted, "acceptance_rate",
                     drafted ? json_real((double)accepted / (double)drafted) : json_null());
}
