#include "api/model.h"

#include <stdlib.h>

#include "base/json.h"
#include "worker/follower.h"

void yoke_load_defaults(yoke_load_settings *settings, size_t size)
{
    memset(settings, 0, size);
    settings->size = size;
}

bool api_adopt(void *defaults, size_t size, const void *given)
{
    size_t given_size = given ? *(const size_t *)given : 0;
    if (given_size < sizeof given_size)
        return failure_as(YOKE_INVALID, "settings must start from their defaults function");
    if (given_size > size)
        return failure_as(YOKE_INVALID,
                          "the program was built for a later yoke than this library, which is " YOKE_VERSION);
    memcpy(defaults, given, given_size);
    return true;
}

/* Tokens that see each other must fit one step: an encoder's input, or an image beside every sequence that
 * decodes. */
static void widen_steps(yoke_model *model)
{
    const struct model *described = model->leader.worker.model;
    const struct tower *tower = model_tower(described);
    if (tower && tower->bidirectional)
        model->step_rows = larger(model->step_rows, tower->most_tokens + MOST_SEQUENCES);
    if (described->family->is_encoder)
        model->step_rows = larger(model->step_rows, described->decoder.context);
    model->leader.plan_options.rows = model->step_rows;
}

yoke_model *api_open(const yoke_load_settings *given, yoke_group *group)
{
    yoke_model *model = group ? allocate(1, sizeof *model) : NULL;
    if (!model) {
        yoke_group_leave(group);
        return NULL;
    }
    yoke_load_settings settings;
    yoke_load_defaults(&settings, sizeof settings);
    bool ok =
        api_adopt(&settings, sizeof settings, given) && (settings.model || failure("no model was named")) &&
        (settings.step_tokens <= MOST_STEP_ROWS || failure("step_tokens may be at most %d", MOST_STEP_ROWS));
    model->followed = group;
    model->step_rows = settings.step_tokens ? settings.step_tokens : USUAL_STEP_ROWS;
    model->settings = (struct worker_settings){
        .model = settings.model,
        .adapter = settings.adapter_path,
        .quantize = settings.quantize,
        .exceptions = settings.quantize_except,
        .device = settings.device,
        .random = settings.random_weights,
        .precise = settings.precise,
        .threads = settings.threads,
        .memory_limit = settings.memory_limit,
        .kv_bits = settings.kv_bits,
        .plan_options = {settings.split,
                         settings.experts,
                         settings.shares,
                         settings.stages,
                         {1, settings.context_tokens},
                         .rows = model->step_rows},
        .speculation = {settings.speculate, settings.draft_model, .most = settings.draft_tokens},
        .text_only = settings.text_only,
        .max_image_tokens = settings.max_image_tokens,
        .progress = settings.on_download,
        .context = settings.context,
    };
    ok = ok && (model->settings.heartbeat = heartbeat_create()) &&
         heartbeat_start(model->settings.heartbeat, group);
    if (ok && yoke_group_rank(group) == 0) {
        model->followed = NULL;
        ok = leader_open(&model->leader, group, &model->settings);
        recovery_open(&model->recovery, &model->leader);
    }
    if (ok && yoke_group_rank(group) == 0)
        widen_steps(model);
    if (ok)
        return model;
    yoke_close(model);
    return NULL;
}

void api_expect(yoke_model *model, size_t tokens)
{
    struct load *load = &model->leader.plan_options.load;
    load->context = larger(load->context, tokens);
}

bool api_load_for(yoke_model *model, const struct kv_request *kv_request)
{
    api_expect(model, model->prompt.count);
    if (!recovery_load(&model->recovery, kv_request))
        return false;
    leader_executor_open(&model->executor, &model->recovery);
    return scheduler_create(&model->scheduler, &model->executor.executor);
}

bool api_load(yoke_model *model, size_t sequences)
{
    return (model->settings.pulling || model_check_generates(model->leader.worker.model)) &&
           api_load_for(model, &(struct kv_request){.rows = model->step_rows, .sequences = sequences});
}

yoke_model *yoke_load(const yoke_load_settings *settings)
{
    yoke_model *model = api_start(settings, false);
    /* The tokenizer is read with the weights. A fault in it matters only to the calls that need it. */
    if (model && yoke_rank(model) == 0)
        api_prepare_text(model);
    if (!model || yoke_rank(model) > 0 || api_load(model, 1))
        return model;
    yoke_close(model);
    return NULL;
}

void yoke_close(yoke_model *model)
{
    if (!model)
        return;
    scheduler_free(&model->scheduler);
    leader_close(&model->leader);
    recovery_close(&model->recovery);
    standby_close(model->standby);
    heartbeat_free(model->settings.heartbeat);
    yoke_group_leave(model->followed);
    embedded_leader_stop(&model->embedded);
    token_trie_free(model->token_trie);
    text_processor_free(&model->text_processor);
    tokens_free(&model->prompt);
    image_spans_free(&model->images);
    tokens_free(&model->reply_tokens);
    buffer_free(&model->reply_text);
    json_decref(model->reports);
    free(model);
}

int yoke_rank(const yoke_model *model)
{
    return yoke_group_rank(api_group(model));
}

int yoke_rank_count(const yoke_model *model)
{
    return yoke_group_size(api_group(model));
}

bool yoke_follow(yoke_model *model)
{
    return yoke_rank(model) > 0 ? follow(&model->followed, &model->settings, model->standby)
                                : failure("rank 0 leads, and cannot follow");
}

bool api_leads(const yoke_model *model)
{
    return yoke_rank(model) == 0 || failure("rank %d may only call yoke_follow", yoke_rank(model));
}

size_t yoke_vocabulary(const yoke_model *model)
{
    return api_leads(model) ? model->leader.worker.model->decoder.vocabulary : 0;
}

size_t yoke_context(const yoke_model *model)
{
    return model->leader.budget.context;
}

const char *yoke_warning(const yoke_model *model)
{
    return api_leads(model) ? model->leader.worker.model->warning : NULL;
}

const yoke_rank_report *yoke_report(yoke_model *model, int rank)
{
    json_decref(model->reports);
    model->reports = api_leads(model) ? scheduler_report(&model->scheduler) : NULL;
    const json_t *report = json_array_get(model->reports, rank);
    if (model->reports && !report)
        error_set("there is no rank %d among %d", rank, yoke_rank_count(model));
    if (!report)
        return NULL;
    const struct plan *plan = &model->leader.worker.plan;
    const size_t *bounds = plan->bounds + rank / plan->tp_size;
    for (int peer = 0; peer < yoke_rank_count(model); peer++) {
        const char *link = json_string_value(json_array_get(json_member(report, "links"), peer));
        model->report_links[peer] = link ? link : "";
    }
    model->report = (yoke_rank_report){
        .links = model->report_links,
        .host = group_host(api_group(model), rank),
        .device = json_text(report, "device"),
        .first_layer = bounds[0],
        .layer_count = bounds[1] - bounds[0],
        .threads = json_integer_value(json_member(report, "threads")),
        .weight_bytes = json_integer_value(json_member(report, "weights")),
        .cache_bytes = json_integer_value(json_member(report, "cache")),
        .peak_bytes = json_integer_value(json_member(report, "peak")),
        .added_bytes = json_integer_value(json_member(report, "added")),
        .weight_error = json_number_value(json_member(report, "weight_error")),
        .total_synchronisations = json_integer_value(json_member(report, "total_synchronisations")),
        .expired_waits = json_integer_value(json_member(report, "expired_waits")),
        .synchronisations = json_integer_value(json_member(report, "synchronisations")),
        .fallbacks = json_text(report, "fallbacks"),
        .remark = json_text(report, "remark"),
        .experts = plan->tp_size == 1 || !model->leader.cost.chooses ? NULL
                   : plan->whole_experts                             ? "whole"
                                                                     : "sliced",
    };
    return &model->report;
}
