#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/oom.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/output.h"
#include "cli/plan_suggestions.h"
#include "cli/plan_text.h"
#include "device/ggml/footprint.h"
#include "worker/capability_probe.h"
#include "worker/plan_history.h"

enum { USUAL_CONTEXT = 8192 };

static const double PROBE_SECONDS = 0.5;

static const char *const CAUSE_NAMES[CAUSES] = {"memory bandwidth", "arithmetic", "starting operations",
                                                "link latency",     "link speed", "waiting for GPUs"};

struct planning {
    struct plan_query question;
    const char *machines, *link;
    bool json;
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
    bool has_experts = plan->width > 1 && candidate->stage_costs[0]->cost_table->whole.cost.chooses;
    return json_pack("{s:b, s:s, s:I, s:s*, s:I, s:I, s:f, s:f, s:f, s:o, s:o, s:s, s:s, s:o, s:o}", "fits",
                     estimate->fits, "split", plan->width > 1 ? "tensor" : "pipeline", "stages",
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
    size_t stage = rank / plan->width;
    double shares = 0;
    for (size_t member = 0; member < plan->width; member++)
        shares += plan->shares[stage * plan->width + member];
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
            planner_try(&self->cost_table, &self->cluster, &self->question.plan_options, stages, &other))
            json_array_append_new(others, json_of_estimate(&other, self->load.context));
    }
    return others;
}

static json_t *fewer_machines(struct planning *self, const struct plan_estimate *chosen)
{
    struct machine_subset *fewer = allocate(1, sizeof *fewer);
    json_t *result = NULL;
    if (fewer &&
        suggest_fewer_machines(&self->question, &self->cost_table, chosen, self->load.context, fewer)) {
        json_t *ranks = json_new_array();
        for (size_t i = 0; i < fewer->cluster.count; i++)
            json_array_append_new(ranks, json_integer((json_int_t)fewer->ranks[i]));
        result = json_of_estimate(&fewer->estimate, self->load.context);
        json_object_set_new(result, "ranks", ranks);
    }
    free(fewer);
    return result;
}

static json_t *describe(struct planning *self, const struct plan_estimate *estimate)
{
    const struct model *model = self->cost_table.model;
    size_t asked = self->question.plan_options.load.context;
    self->load = (struct load){
        1, asked ? asked : smaller(USUAL_CONTEXT, estimate->fits ? estimate->longest : PAGE_TOKENS)};
    json_t *result = json_of_estimate(estimate, self->load.context), *ranks = json_new_array();
    for (size_t rank = 0; rank < self->cluster.count; rank++)
        json_array_append_new(ranks, json_of_rank(self, estimate, rank));
    json_t *more = json_pack(
        "{s:b, s:b, s:b, s:I, s:I, s:o, s:o, s:o?, s:o, s:o}", "estimated", true, "measured_machines",
        !self->machines, "from_headers", !model->checkpoint.random, "context", (json_int_t)self->load.context,
        "weights_bytes", (json_int_t)self->cost_table.whole.cost.weight_bytes, "ranks", ranks, "other_splits",
        other_splits(self, estimate), "fewer_machines",
        estimate->fits ? fewer_machines(self, estimate) : NULL, "remedies",
        estimate->fits ? json_new_array() : suggest_remedies(&self->question, &self->cost_table, estimate),
        "cluster", cluster_to_json(&self->cluster));
    if (json_object_update_new(result, more) == 0)
        return result;
    json_decref(result);
    return NULL;
}

static bool name_machines(struct planning *self)
{
    const struct model_flags *flags = self->question.flags;
    if (!cluster_describe(&self->cluster, self->machines, self->link))
        return failure_within("--machines");
    for (size_t rank = 0; flags->memory_limits && rank < self->cluster.count; rank++) {
        size_t limit;
        if (!memory_limit_of(flags, rank, self->cluster.count, &limit))
            return false;
        self->cluster.machines[rank].memory = (double)limit;
    }
    return true;
}

static bool plan(yoke_model *model, void *context)
{
    struct planning *self = context;
    const struct worker *stage = &model->leader.worker;
    const struct plan_options *plan_options = &self->question.plan_options;
    struct plan_estimate estimate;
    self->question.plan_options = model->leader.plan_options;
    json_t *result = NULL;
    bool ok =
        cost_table_open(&self->cost_table, stage->model, stage->device, plan_options->rows) &&
        (self->machines ? name_machines(self)
                        : capability_probe_lead(stage, &self->cost_table, PROBE_SECONDS, &self->cluster)) &&
        planner_choose(&self->cost_table, &self->cluster, plan_options, &estimate);
    if (ok && !self->machines)
        plan_history_recall(stage, &self->cost_table, plan_options, &estimate);
    ok = ok && ((result = describe(self, &estimate)) || failure("the plan cannot be written as JSON"));
    ok = ok && (oom_count() == 0 || failure("out of memory while comparing plans"));
    if (ok && !self->json)
        print_plan(result);
    ok = ok && (!self->json || print_json(json_incref(result))) && plan_check_fit(&estimate, plan_options);
    json_decref(result);
    cost_table_close(&self->cost_table);
    return ok;
}

/* A folder without weights, or a config file, is planned from the config. */
static bool lacks_weights(const char *model)
{
    DIR *folder = opendir(model);
    bool lacks = folder || errno == ENOTDIR;
    for (struct dirent *entry; folder && lacks && (entry = readdir(folder));)
        lacks = fnmatch("*.safetensors", entry->d_name, 0) != 0;
    if (folder)
        closedir(folder);
    return lacks;
}

int command_plan(int argc, char **argv)
{
    struct model_flags model;
    struct planning self = {.question.flags = &model};
    const struct flag own[] = {
        {"--machines", "LIST",
         "Named ones, such as 2xm5-ultra-512,dgx-spark, or a JSON file (default: time the ranks)",
         .text = &self.machines},
        {"--link", "tb5|10gbe|1gbe", "What joins them (default: the best that they have)",
         .text = &self.link},
        {"--json", NULL, "Print one object with the plan, also if it does not fit", .on = &self.json},
        {0},
    };
    const struct flag *tables[] = {own, model_flags_table(&model), model.ranks.table, NULL};
    const struct usage usage = {
        "plan", "--model MODEL [--machines LIST | --hosts A,B] [flags]",
        "Says whether a model fits, how the ranks would share it, and how fast it should run. It downloads "
        "no\n"
        "weights. Named machines are m3-ultra, m5-ultra, dgx-spark and strix-halo, with any memory size.\n",
        tables, NULL};
    int status = parse_model_flags(&usage, &model, argc, argv);
    if (status != KEEP_GOING)
        return status;
    if (self.machines && (model.ranks.ranks || model.ranks.hosts || model.ranks.hostfile))
        return usage_error(usage.command, "--machines contradicts --ranks, --hosts and --hostfile");
    if (self.link && !self.machines)
        return usage_error(usage.command, "--link needs --machines; real links are measured");
    model.settings.random_weights |= lacks_weights(model.settings.model);
    model.imagined = self.machines;
    return run_model(&model, argc, argv, plan, &self);
}
