#include "api/plan.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>

#include "api/plan_suggestions.h"
#include "base/json.h"
#include "base/oom.h"
#include "device/ggml/footprint.h"
#include "engine/engine.h"
#include "hub/gguf_files.h"
#include "text/output_parser/tool_format.h"
#include "worker/capability_probe.h"
#include "worker/plan_history.h"

enum { USUAL_CONTEXT = 8192 };

static const double PROBE_SECONDS = 0.5;

static const char *const CAUSE_NAMES[CAUSES] = {"memory bandwidth", "arithmetic", "starting operations",
                                                "link latency",     "link speed", "waiting for GPUs"};

struct planning {
    struct plan_query query;
    const yoke_plan_settings *settings;
    struct cluster cluster;
    struct cost_table cost_table;
    struct load load; /* that the figures are for */
};

static json_t *json_of_delay(const struct delay *delay)
{
    json_t *causes = json_new_object();
    for (enum cause cause = 0; cause < CAUSES; cause++)
        json_object_set_new(causes, CAUSE_NAMES[cause], json_real(delay->of[cause]));
    return causes;
}

/* As if every machine drew its full power throughout. */
static json_t *joules_in(const struct cluster *cluster, double seconds)
{
    double watts = 0;
    for (size_t rank = 0; rank < cluster->count; rank++) {
        if (!cluster->machines[rank].watts)
            return json_null();
        watts += cluster->machines[rank].watts;
    }
    return json_real(watts * seconds);
}

static json_t *json_of_estimate(const struct plan_estimate *estimate, size_t context)
{
    const struct plan_candidate *candidate = &estimate->candidate;
    const struct plan *plan = &candidate->plan;
    struct delay token = estimate_token(candidate, context), prompt = estimate_prompt(candidate, context);
    double token_seconds = delay_seconds(&token), prompt_seconds = delay_seconds(&prompt);
    bool has_experts = plan->tp_size > 1 && candidate->stage_costs[0]->cost_table->whole.cost.chooses;
    return json_pack("{s:b, s:s, s:I, s:s*, s:I, s:I, s:f, s:f, s:f, s:o, s:o, s:s, s:s, s:o, s:o}", "fits",
                     estimate->fits, "split", plan->tp_size > 1 ? "tensor" : "pipeline", "stages",
                     (json_int_t)plan->stages, "experts",
                     !has_experts          ? NULL
                     : plan->whole_experts ? "whole"
                                           : "sliced",
                     "missing_bytes", (json_int_t)estimate->missing, "longest_context",
                     (json_int_t)estimate->longest, "generation_tps", 1 / token_seconds, "prompt_tps",
                     (double)context / prompt_seconds, "ttft_s", prompt_seconds,
                     "generation_joules_per_token", joules_in(candidate->cluster, token_seconds),
                     "prompt_joules_per_token",
                     joules_in(candidate->cluster, prompt_seconds / (double)context), "bottleneck",
                     CAUSE_NAMES[delay_cause(&token)], "prompt_bottleneck", CAUSE_NAMES[delay_cause(&prompt)],
                     "token_seconds", json_of_delay(&token), "prompt_seconds", json_of_delay(&prompt));
}

static json_t *json_of_rank(const struct planning *self, const struct plan_estimate *estimate, size_t rank)
{
    const struct plan *plan = &estimate->candidate.plan;
    const struct machine_info *machine = &self->cluster.machines[rank];
    struct memory_use held = plan_memory_use(estimate, rank, self->load);
    size_t stage = rank / plan->tp_size;
    double shares = 0;
    for (size_t member = 0; member < plan->tp_size; member++)
        shares += plan->shares[stage * plan->tp_size + member];
    double error = 0;
    ggml_device_expected_error(machine->kind, self->cost_table.model->graph, &error);
    return json_pack("{s:o, s:I, s:I, s:I, s:f, s:I, s:I, s:I, s:I, s:I, s:f, s:I, s:I, s:I}", "host",
                     json_of_text(machine->name), "stage", (json_int_t)stage, "first_layer",
                     (json_int_t)plan->bounds[stage], "layers",
                     (json_int_t)(plan->bounds[stage + 1] - plan->bounds[stage]), "share",
                     plan->shares[rank] / shares, "weights_bytes", (json_int_t)held.weights, "cache_bytes",
                     (json_int_t)held.cache, "scratch_bytes", (json_int_t)held.scratch, "memory_bytes",
                     (json_int_t)(memory_use_peak(&held) - held.added), "device_memory_bytes",
                     (json_int_t)memory_use_peak(&held), "weight_error", error, "synchronisations",
                     (json_int_t)estimate_synchronisations(&estimate->candidate, rank), "reserved_bytes",
                     (json_int_t)held.unused, "limit_bytes", (json_int_t)machine->memory);
}

/* Splits that the model does not allow are left out. */
static json_t *other_splits(struct planning *self, const struct plan_estimate *chosen)
{
    json_t *others = json_new_array();
    for (size_t stages = self->cluster.count; stages > 0; stages--) {
        struct plan_estimate other;
        if (self->cluster.count % stages == 0 && stages != chosen->candidate.plan.stages &&
            planner_try(&self->cost_table, &self->cluster, &self->query.plan_options, stages, &other))
            json_array_append_new(others, json_of_estimate(&other, self->load.context));
    }
    return others;
}

static json_t *fewer_machines(struct planning *self, const struct plan_estimate *chosen)
{
    struct machine_subset *fewer = allocate(1, sizeof *fewer);
    json_t *result = NULL;
    if (fewer && suggest_fewer_machines(&self->query, &self->cost_table, chosen, self->load.context, fewer)) {
        json_t *ranks = json_new_array();
        for (size_t i = 0; i < fewer->cluster.count; i++)
            json_array_append_new(ranks, json_integer((json_int_t)fewer->ranks[i]));
        result = json_of_estimate(&fewer->estimate, self->load.context);
        json_object_set_new(result, "ranks", ranks);
    }
    free(fewer);
    return result;
}

static json_t *json_of_tower(const struct planning *self)
{
    const struct tower_memory *tower = &self->cost_table.towers[self->cluster.machines->kind];
    return tower->weights
               ? json_pack("{s:i, s:I, s:I}", "rank", 0, "weights_bytes", (json_int_t)tower->weights,
                           "reserved_bytes", (json_int_t)tower->activations)
               : json_null();
}

static json_t *describe(struct planning *self, const struct plan_estimate *estimate)
{
    const struct model *model = self->cost_table.model;
    size_t asked = self->query.plan_options.load.context;
    self->load = (struct load){
        1, asked ? asked : smaller(USUAL_CONTEXT, estimate->fits ? estimate->longest : PAGE_TOKENS)};
    json_t *result = json_of_estimate(estimate, self->load.context), *ranks = json_new_array();
    for (size_t rank = 0; rank < self->cluster.count; rank++)
        json_array_append_new(ranks, json_of_rank(self, estimate, rank));
    json_t *more = json_pack(
        "{s:b, s:b, s:b, s:I, s:I, s:I, s:o, s:o, s:o?, s:o, s:o}", "estimated", true, "measured_machines",
        !self->settings->machines, "from_headers", !model->checkpoint.random, "context",
        (json_int_t)self->load.context, "weights_bytes", (json_int_t)self->cost_table.whole.cost.weight_bytes,
        "table_bytes", (json_int_t)self->cost_table.whole.cost.table_bytes, "ranks", ranks, "other_splits",
        other_splits(self, estimate), "fewer_machines",
        estimate->fits ? fewer_machines(self, estimate) : NULL, "remedies",
        estimate->fits ? json_new_array() : suggest_remedies(&self->query, &self->cost_table, estimate),
        "cluster", cluster_to_json(&self->cluster));
    struct chat_template *chat = chat_template_load(model->checkpoint.folder);
    json_object_update_new(more, engine_describe_model(model, chat ? tool_format_of(chat) : NULL));
    chat_template_free(chat);
    json_object_set_new(more, "vision_tower", json_of_tower(self));
    if (json_object_update_new(result, more) == 0)
        return result;
    json_decref(result);
    return NULL;
}

static bool name_machines(struct planning *self)
{
    const yoke_plan_settings *settings = self->settings;
    size_t limits = settings->memory_limit_count;
    if (!cluster_describe(&self->cluster, settings->machines, settings->link)) {
        error_add_context("machines");
        error_set_code(YOKE_INVALID);
        return false;
    }
    if (limits > 1 && limits != self->cluster.count)
        return failure_as(YOKE_INVALID, "memory_limits has %zu values for %zu rank%s", limits,
                          self->cluster.count, self->cluster.count > 1 ? "s" : "");
    for (size_t rank = 0; limits && rank < self->cluster.count; rank++) {
        self->cluster.machines[rank].memory = (double)settings->memory_limits[rank % limits];
        self->cluster.machines[rank].installed_memory = 0;
    }
    return true;
}

static json_t *make_plan(struct planning *self, struct worker *worker, char *misfit)
{
    const struct plan_options *options = &self->query.plan_options;
    bool named = self->settings->machines;
    struct plan_estimate estimate;
    if (!cost_table_open(&self->cost_table, worker->model, worker->device, options->rows))
        return NULL;
    if (!(named ? name_machines(self)
                : capability_probe_lead(worker, &self->cost_table, PROBE_SECONDS, &self->cluster)))
        return NULL;
    if (!capability_probe_choose(worker, &self->cost_table, &self->cluster, options, &estimate))
        return NULL;
    if (!named)
        plan_history_recall(worker, &self->cost_table, options, &estimate, &(size_t){0});
    json_t *plan = describe(self, &estimate);
    *misfit = 0;
    if (!plan)
        error_set("the plan cannot be written as JSON");
    else if (!plan_check_fit(&estimate, options))
        error_copy(misfit);
    return plan;
}

json_t *api_plan(yoke_model *model, const yoke_load_settings *opened_with, const yoke_plan_settings *settings,
                 char misfit[static ERROR_CAPACITY])
{
    size_t ooms = oom_count();
    struct planning *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    self->query = (struct plan_query){opened_with, model->leader.plan_options};
    self->settings = settings;
    json_t *plan = make_plan(self, &model->leader.worker, misfit);
    cost_table_close(&self->cost_table);
    free(self);
    if (!plan || oom_count() == ooms)
        return plan;
    error_set("out of memory while comparing plans");
    json_decref(plan);
    return NULL;
}

/* A folder without weights, or a config file, is planned from the config. */
static bool lacks_weights(const char *model)
{
    struct store *gguf;
    bool is_gguf = !gguf_find_local(model, &gguf) || gguf;
    store_close(gguf);
    if (is_gguf)
        return false;
    DIR *folder = opendir(model);
    bool lacks = folder || errno == ENOTDIR;
    for (struct dirent *entry; folder && lacks && (entry = readdir(folder));)
        lacks = fnmatch("*.safetensors", entry->d_name, 0) != 0;
    if (folder)
        closedir(folder);
    return lacks;
}

void api_plan_prepare(yoke_load_settings *model, const yoke_plan_settings *settings)
{
    model->random_weights |= model->model && lacks_weights(model->model);
    if (settings->machines)
        model->device = "cpu";
}

void yoke_plan_defaults(yoke_plan_settings *settings, size_t size)
{
    memset(settings, 0, size);
    settings->size = size;
}

char *yoke_plan(const yoke_load_settings *given_model, const yoke_plan_settings *given)
{
    yoke_load_settings load;
    yoke_plan_settings settings;
    yoke_load_defaults(&load, sizeof load);
    yoke_plan_defaults(&settings, sizeof settings);
    if (!api_adopt(&load, sizeof load, given_model) || !api_adopt(&settings, sizeof settings, given))
        return NULL;
    api_plan_prepare(&load, &settings);
    yoke_model *model = settings.machines ? api_open(&load, group_alone()) : api_start(&load, false);
    if (!model)
        return NULL;
    char misfit[ERROR_CAPACITY];
    json_t *plan = yoke_rank(model) == 0 ? api_plan(model, &load, &settings, misfit)
                   : yoke_follow(model)  ? json_new_object()
                                         : NULL;
    char *text = plan ? json_dumps(plan, JSON_ROUNDED) : NULL;
    json_decref(plan);
    yoke_close(model);
    return text;
}
