#include "plan/planner.h"

#include <math.h>
#include <stdlib.h>

#include "plan/partition.h"

/* Plans are compared on a prompt of this length and its reply. They keep room for a longer one if they can.
 */
enum { TYPICAL_PROMPT = 2048, ROOMY_CONTEXT = 32768 };

/* A tensor group's shares go from its ranks' speeds to their memories in so many steps, until the load fits.
 */
enum { BLENDS = 4 };

/* Timings vary, and a plan should not vary with them. Machines this near in speed count as equal, and wider
 * stages must gain this much. */
static const double SAME_SPEED = 1.3, WORTHWHILE = 1.15;

static bool is_word(const char *given, const char *word)
{
    return strcmp(given ? given : "auto", word) == 0;
}

bool plan_options_stages(const struct plan_options *plan_options, size_t ranks, size_t *stages)
{
    bool tensor = is_word(plan_options->split, "tensor"), pipeline = is_word(plan_options->split, "pipeline");
    *stages = plan_options->stages ? plan_options->stages : tensor ? 1 : pipeline ? ranks : 0;
    if (!tensor && !pipeline && !is_word(plan_options->split, "auto"))
        return failure("the split must be auto, pipeline or tensor, not %.80s", plan_options->split);
    if (!is_word(plan_options->experts, "auto") && !is_word(plan_options->experts, "whole") &&
        !is_word(plan_options->experts, "sliced"))
        return failure("experts must be auto, whole or sliced, not %.80s", plan_options->experts);
    if (*stages && ranks % *stages)
        return failure("%zu stages cannot have equally many of %zu ranks", *stages, ranks);
    return !pipeline || *stages == ranks ||
           failure("a pipeline of %zu ranks has %zu stages; for %zu, ask for tensor parallelism", ranks,
                   ranks, *stages);
}

static double typical_seconds(const struct plan_candidate *candidate)
{
    size_t prompt = smaller(TYPICAL_PROMPT, candidate->stage_costs[0]->cost_table->model->decoder.context);
    struct delay first = estimate_prompt(candidate, prompt), later = estimate_token(candidate, prompt);
    return delay_seconds(&first) + delay_seconds(&later) * (double)prompt / PROMPT_TOKENS_EACH;
}

/* How fast each machine would be alone, beside the first. */
static bool find_speeds(struct cost_table *cost_table, const struct cluster *cluster, double *speeds)
{
    struct cluster *one = allocate(1, sizeof *one);
    struct plan_candidate alone = {one, .plan = {1, 1, .bounds = {0, cost_table->model->decoder.layers}}};
    double measured[GROUP_MOST_RANKS] = {0};
    bool ok = one;
    for (size_t rank = 0; ok && rank < cluster->count; rank++) {
        one->machines[0] = cluster->machines[rank];
        ok = (alone.stage_costs[0] = cost_table_stage_cost(cost_table, one->machines, 1, NULL, false));
        if (!ok)
            break;
        measured[rank] = 1 / typical_seconds(&alone);
        size_t like = 0;
        while (fabs(log(measured[rank] / measured[like])) > log(SAME_SPEED))
            like++;
        speeds[rank] = like < rank ? speeds[like] : measured[rank] / measured[0];
    }
    free(one);
    return ok;
}

/* What a rank has left for its share. */
static double spare_memory(const struct cost_table *cost_table, const struct plan_candidate *candidate,
                           size_t rank)
{
    size_t fixed =
        plan_overhead(&candidate->plan, cost_table->model, rank) + cost_table->whole.footprint.scratch;
    if (rank == 0)
        fixed += tower_memory_total(&cost_table->towers[candidate->cluster->machines->kind]);
    return fmax(candidate->cluster->machines[rank].memory - (double)fixed, 1);
}

/* A stage keeps the sum of its ranks' speeds, by which the layers are cut. Says whether the blend matters. */
static bool blend_shares(const struct cost_table *cost_table, struct plan_candidate *candidate,
                         const double *speeds, double blend)
{
    struct plan *plan = &candidate->plan;
    bool matters = false;
    for (size_t first = 0; first < plan->stages * plan->tp_size; first += plan->tp_size) {
        double speed = 0, memory = 0;
        for (size_t rank = first; rank < first + plan->tp_size; rank++) {
            speed += speeds[rank];
            memory += spare_memory(cost_table, candidate, rank);
        }
        for (size_t rank = first; rank < first + plan->tp_size; rank++) {
            double by_memory = spare_memory(cost_table, candidate, rank) / memory * speed;
            matters |= fabs(by_memory / speeds[rank] - 1) > 0.01;
            plan->shares[rank] = fmax(speeds[rank] + blend * (by_memory - speeds[rank]), LEAST_SHARE);
        }
    }
    return matters;
}

static bool find_stage_costs(struct cost_table *cost_table, struct plan_candidate *candidate)
{
    const struct plan *plan = &candidate->plan;
    for (size_t stage = 0; stage < plan->stages; stage++)
        if (!(candidate->stage_costs[stage] = cost_table_stage_cost(
                  cost_table, candidate->cluster->machines + stage * plan->tp_size, plan->tp_size,
                  plan->shares + stage * plan->tp_size, plan->whole_experts)))
            return false;
    return true;
}

static struct load least_load(const struct plan_options *plan_options)
{
    return (struct load){larger(plan_options->load.sequences, 1), larger(plan_options->load.context, 1)};
}

static size_t roomy_context(const struct cost_table *cost_table, const struct plan_options *plan_options)
{
    return larger(smaller(ROOMY_CONTEXT, cost_table->model->decoder.context), plan_options->load.context);
}

struct memory_use plan_memory_use(const struct plan_estimate *estimate, size_t rank, struct load load)
{
    const struct plan *plan = &estimate->candidate.plan;
    size_t stage = rank / plan->tp_size;
    struct layer_cost layers = stage_cost_sum(estimate->candidate.stage_costs[stage], rank % plan->tp_size,
                                              stage == 0, plan->bounds[stage], plan->bounds[stage + 1]);
    return estimate_memory_use(&estimate->candidate, rank, &layers, load);
}

static double missing_on(const struct plan_estimate *estimate, size_t rank, struct load load)
{
    struct memory_use held = plan_memory_use(estimate, rank, load);
    double missing =
        (double)(memory_use_peak(&held) + held.unused) - estimate->candidate.cluster->machines[rank].memory;
    return missing > 0 ? missing : 0;
}

/* Cuts the layers for the shares that the estimate's plan has, and judges the result. */
static bool complete(struct cost_table *cost_table, const struct plan_options *plan_options,
                     struct plan_estimate *estimate)
{
    struct plan_candidate *candidate = &estimate->candidate;
    struct load least = least_load(plan_options), load = least;
    if (!find_stage_costs(cost_table, candidate))
        return false;
    estimate->longest = partition_longest(candidate, least.sequences);
    estimate->fits = estimate->longest >= least.context;
    load.context = larger(smaller(roomy_context(cost_table, plan_options), estimate->longest), least.context);
    if (!partition_layers(candidate, load, estimate->fits ? 1 : partition_extra(candidate, load),
                          plan_options->batched))
        return false;
    estimate->seconds = typical_seconds(candidate);
    estimate->missing = 0;
    for (size_t rank = 0; rank < candidate->cluster->count; rank++)
        estimate->missing += missing_on(estimate, rank, least);
    return true;
}

/* Fitting comes first, then room for a useful context, and then speed. */
static bool is_better(const struct plan_estimate *a, const struct plan_estimate *b, size_t roomy,
                      double margin)
{
    if (!a->fits || !b->fits)
        return a->fits || (!b->fits && a->missing * margin < b->missing);
    size_t room = smaller(a->longest, roomy), other = smaller(b->longest, roomy);
    return room > 2 * other || (other <= 2 * room && a->seconds * margin < b->seconds);
}

static bool try_shares(struct cost_table *cost_table, const struct plan_options *plan_options,
                       const double *speeds, struct plan_estimate *best)
{
    size_t roomy = roomy_context(cost_table, plan_options), longest = 0;
    if (plan_options->shares)
        return plan_read_shares(&best->candidate.plan, plan_options->shares) &&
               complete(cost_table, plan_options, best);
    struct plan_estimate next = *best;
    for (size_t blend = 0; blend <= BLENDS && longest < cost_table->model->decoder.context; blend++) {
        bool matters = blend_shares(cost_table, &next.candidate, speeds, (double)blend / BLENDS);
        if (!complete(cost_table, plan_options, &next))
            return false;
        if (blend == 0 || is_better(&next, best, roomy, 1))
            *best = next;
        longest = larger(longest, next.longest);
        if (!matters)
            break;
    }
    best->longest = longest;
    return true;
}

static bool wastes_picks(const struct cluster *cluster)
{
    size_t rank = 0;
    while (rank < cluster->count && !device_kind_info(cluster->machines[rank].kind)->computes_every_pick)
        rank++;
    return rank < cluster->count;
}

/* Slices load every rank alike whichever experts a token picks. Whole experts need smaller sums where each
 * one's output is normalised, and divide better where they are narrow. ggml with whole experts computes
 * every pick, also those of other ranks, so it has them only where slices do not fit. */
bool planner_try(struct cost_table *cost_table, const struct cluster *cluster,
                 const struct plan_options *plan_options, size_t stages, struct plan_estimate *estimate)
{
    double speeds[GROUP_MOST_RANKS] = {0};
    size_t width = cluster->count / stages;
    *estimate = (struct plan_estimate){
        .candidate = {
            cluster,
            .plan = {stages, width, .whole_experts = width > 1 && is_word(plan_options->experts, "whole")}}};
    struct plan_estimate whole = *estimate;
    whole.candidate.plan.whole_experts = true;
    if (!find_speeds(cost_table, cluster, speeds) || !try_shares(cost_table, plan_options, speeds, estimate))
        return false;
    if (width == 1 || !cost_table->whole.cost.chooses || !is_word(plan_options->experts, "auto") ||
        (wastes_picks(cluster) && estimate->fits))
        return true;
    if (!try_shares(cost_table, plan_options, speeds, &whole))
        return false;
    if (is_better(&whole, estimate, roomy_context(cost_table, plan_options), 1))
        *estimate = whole;
    return true;
}

/* A split that the model does not allow is no failure unless it was asked for. A pipeline always is one. */
bool planner_choose(struct cost_table *cost_table, const struct cluster *cluster,
                    const struct plan_options *plan_options, struct plan_estimate *estimate)
{
    size_t ranks = cluster->count, asked, context = cost_table->model->decoder.context;
    if (plan_options->load.context > context)
        return failure("%zu tokens are beyond the model's context of %zu", plan_options->load.context,
                       context);
    if (!plan_options_stages(plan_options, ranks, &asked) ||
        !planner_try(cost_table, cluster, plan_options, asked ? asked : ranks, estimate))
        return false;
    for (size_t stages = ranks - 1; !asked && stages > 0 && (cluster->timed || !estimate->fits); stages--) {
        struct plan_estimate wider;
        if (ranks % stages == 0 && planner_try(cost_table, cluster, plan_options, stages, &wider) &&
            is_better(&wider, estimate, roomy_context(cost_table, plan_options),
                      estimate->candidate.plan.tp_size == 1 ? WORTHWHILE : 1))
            *estimate = wider;
    }
    return true;
}

/* The link that then joins its neighbours was not timed, and counts as the one before those. */
static void remove_machine(const struct cluster *cluster, size_t rank, struct cluster *rest)
{
    *rest = *cluster;
    rest->count = cluster->count - 1;
    for (size_t later = rank; later < rest->count; later++) {
        rest->machines[later] = cluster->machines[later + 1];
        rest->links[later] = cluster->links[later + 1];
    }
    rest->links[rank - 1] = cluster->links[(rank + cluster->count - 2) % cluster->count];
}

size_t planner_find_needless(struct cost_table *cost_table, const struct plan_options *plan_options,
                             const struct plan_estimate *estimate)
{
    const struct cluster *cluster = estimate->candidate.cluster;
    const struct plan *plan = &estimate->candidate.plan;
    struct cluster *rest =
        plan_options->stages || plan_options->shares || cluster->count < 2 ? NULL : allocate(1, sizeof *rest);
    size_t needless = 0;
    double least = INFINITY;
    for (size_t rank = 1; rest && rank < cluster->count; rank++) {
        struct plan_estimate without;
        const size_t *bounds = plan->bounds + rank / plan->tp_size;
        remove_machine(cluster, rank, rest);
        if (planner_choose(cost_table, rest, plan_options, &without) && without.fits &&
            without.seconds < least &&
            is_better(&without, estimate, roomy_context(cost_table, plan_options),
                      bounds[0] == bounds[1] ? 1 : WORTHWHILE)) {
            needless = rank;
            least = without.seconds;
        }
    }
    free(rest);
    return needless;
}

static bool is_as_wished(const struct plan *plan, const struct plan_options *plan_options)
{
    struct plan wished = *plan;
    size_t ranks = plan->stages * plan->tp_size, stages;
    if (!plan_options_stages(plan_options, ranks, &stages) || (stages && stages != plan->stages) ||
        (plan_options->shares && !plan_read_shares(&wished, plan_options->shares)))
        return false;
    for (size_t rank = 0; rank < ranks; rank++)
        if (wished.shares[rank] != plan->shares[rank])
            return false;
    return plan->tp_size == 1 || !is_word(plan_options->experts, plan->whole_experts ? "sliced" : "whole");
}

static bool holds_load(const struct plan_estimate *estimate, struct load load)
{
    for (size_t rank = 0; rank < estimate->candidate.cluster->count; rank++)
        if (missing_on(estimate, rank, load) > 0)
            return false;
    return true;
}

bool planner_judge(struct cost_table *cost_table, const struct plan_options *plan_options,
                   const struct plan_estimate *best, const struct plan *plan, struct plan_estimate *estimate)
{
    *estimate = (struct plan_estimate){.candidate = {best->candidate.cluster, .plan = *plan}};
    if (!is_as_wished(plan, plan_options))
        return true;
    if (!find_stage_costs(cost_table, &estimate->candidate))
        return false;
    struct load load = least_load(plan_options);
    load.context = larger(load.context, smaller(best->longest, roomy_context(cost_table, plan_options)) / 2);
    estimate->fits = holds_load(estimate, load);
    estimate->longest = partition_longest(&estimate->candidate, load.sequences);
    estimate->seconds = typical_seconds(&estimate->candidate);
    return true;
}

bool planner_pipeline_fits(struct cost_table *cost_table, const struct cluster *cluster,
                           const struct plan_options *plan_options)
{
    struct plan_candidate candidate = {cluster, .plan = {cluster->count, .tp_size = 1}};
    return find_stage_costs(cost_table, &candidate) &&
           partition_fits(&candidate, least_load(plan_options), 1);
}

bool plan_check_fit(const struct plan_estimate *estimate, const struct plan_options *plan_options)
{
    const struct cluster *cluster = estimate->candidate.cluster;
    struct load load = least_load(plan_options);
    size_t worst = 0;
    if (estimate->fits)
        return true;
    for (size_t rank = 0; rank < cluster->count; rank++)
        worst = missing_on(estimate, rank, load) > missing_on(estimate, worst, load) ? rank : worst;
    struct memory_use held = plan_memory_use(estimate, worst, load);
    error_set("the model does not fit by %.3g GB", estimate->missing / 1e9);
    if (estimate->longest)
        error_set("%s with %zu tokens, though it does with %zu", error_message(), load.context,
                  estimate->longest);
    return failure(
        "%s: rank %zu on %s needs %.3g GB for weights and %.3g GB beside them, but may use %.3g GB",
        error_message(), worst, cluster->machines[worst].name, (double)(held.weights + held.added) / 1e9,
        (double)(held.cache + held.scratch + held.unused) / 1e9, cluster->machines[worst].memory / 1e9);
}
