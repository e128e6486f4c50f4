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

bool wishes_stages(const struct wishes *wishes, size_t ranks, size_t *stages)
{
    bool tensor = is_word(wishes->split, "tensor"), pipeline = is_word(wishes->split, "pipeline");
    *stages = wishes->stages ? wishes->stages : tensor ? 1 : pipeline ? ranks : 0;
    if (!tensor && !pipeline && !is_word(wishes->split, "auto"))
        return failure("the split must be auto, pipeline or tensor, not %.80s", wishes->split);
    if (!is_word(wishes->experts, "auto") && !is_word(wishes->experts, "whole") &&
        !is_word(wishes->experts, "sliced"))
        return failure("experts must be auto, whole or sliced, not %.80s", wishes->experts);
    if (*stages && ranks % *stages)
        return failure("%zu stages cannot have equally many of %zu ranks", *stages, ranks);
    return !pipeline || *stages == ranks ||
           failure("a pipeline of %zu ranks has %zu stages; for %zu, ask for a tensor split", ranks, ranks,
                   *stages);
}

static double typical_seconds(const struct plan_candidate *scheme)
{
    size_t prompt = smaller(TYPICAL_PROMPT, scheme->sheets[0]->ledger->model->decoder.context);
    struct delay first = estimate_prompt(scheme, prompt), later = estimate_token(scheme, prompt);
    return delay_seconds(&first) + delay_seconds(&later) * (double)prompt / PROMPT_TOKENS_EACH;
}

/* How fast each machine would be alone, beside the first. */
static bool find_speeds(struct ledger *ledger, const struct cluster *cluster, double *speeds)
{
    struct cluster *one = allocate(1, sizeof *one);
    struct plan_candidate alone = {one, .plan = {1, 1, .bounds = {0, ledger->model->decoder.layers}}};
    double measured[GROUP_MOST_RANKS] = {0};
    bool ok = one;
    for (size_t rank = 0; ok && rank < cluster->count; rank++) {
        one->machines[0] = cluster->machines[rank];
        ok = (alone.sheets[0] = ledger_sheet(ledger, one->machines, 1, NULL, false));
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
static double spare_memory(const struct ledger *ledger, const struct plan_candidate *scheme, size_t rank)
{
    size_t fixed = plan_overhead(&scheme->plan, ledger->model, rank) + ledger->whole.footprint.scratch;
    return fmax(scheme->cluster->machines[rank].memory - (double)fixed, 1);
}

/* A stage keeps the sum of its ranks' speeds, by which the layers are cut. Says whether the blend matters. */
static bool blend_shares(const struct ledger *ledger, struct plan_candidate *scheme, const double *speeds,
                         double blend)
{
    struct plan *plan = &scheme->plan;
    bool matters = false;
    for (size_t first = 0; first < plan->stages * plan->width; first += plan->width) {
        double speed = 0, memory = 0;
        for (size_t rank = first; rank < first + plan->width; rank++) {
            speed += speeds[rank];
            memory += spare_memory(ledger, scheme, rank);
        }
        for (size_t rank = first; rank < first + plan->width; rank++) {
            double by_memory = spare_memory(ledger, scheme, rank) / memory * speed;
            matters |= fabs(by_memory / speeds[rank] - 1) > 0.01;
            plan->shares[rank] = fmax(speeds[rank] + blend * (by_memory - speeds[rank]), LEAST_SHARE);
        }
    }
    return matters;
}

static bool find_sheets(struct ledger *ledger, struct plan_candidate *scheme)
{
    const struct plan *plan = &scheme->plan;
    for (size_t stage = 0; stage < plan->stages; stage++)
        if (!(scheme->sheets[stage] =
                  ledger_sheet(ledger, scheme->cluster->machines + stage * plan->width, plan->width,
                               plan->shares + stage * plan->width, plan->whole_experts)))
            return false;
    return true;
}

static struct load least_load(const struct wishes *wishes)
{
    return (struct load){larger(wishes->load.sequences, 1), larger(wishes->load.context, 1)};
}

static size_t roomy_context(const struct ledger *ledger, const struct wishes *wishes)
{
    return larger(smaller(ROOMY_CONTEXT, ledger->model->decoder.context), wishes->load.context);
}

struct occupancy outlook_occupancy(const struct plan_estimate *outlook, size_t rank, struct load load)
{
    const struct plan *plan = &outlook->scheme.plan;
    size_t stage = rank / plan->width;
    struct layer_cost layers = sheet_sum(outlook->scheme.sheets[stage], rank % plan->width, stage == 0,
                                    plan->bounds[stage], plan->bounds[stage + 1]);
    return estimate_occupancy(&outlook->scheme, rank, &layers, load);
}

static double missing_on(const struct plan_estimate *outlook, size_t rank, struct load load)
{
    struct occupancy held = outlook_occupancy(outlook, rank, load);
    double missing =
        (double)(occupancy_peak(&held) + held.unused) - outlook->scheme.cluster->machines[rank].memory;
    return missing > 0 ? missing : 0;
}

/* Cuts the layers for the shares that the outlook's plan has, and judges the result. */
static bool complete(struct ledger *ledger, const struct wishes *wishes, struct plan_estimate *outlook)
{
    struct plan_candidate *scheme = &outlook->scheme;
    struct load least = least_load(wishes), load = least;
    if (!find_sheets(ledger, scheme))
        return false;
    outlook->longest = cutting_longest(scheme, least.sequences);
    outlook->fits = outlook->longest >= least.context;
    load.context = larger(smaller(roomy_context(ledger, wishes), outlook->longest), least.context);
    if (!cutting_cut(scheme, load, outlook->fits ? 1 : cutting_extra(scheme, load), wishes->batched))
        return false;
    outlook->seconds = typical_seconds(scheme);
    outlook->missing = 0;
    for (size_t rank = 0; rank < scheme->cluster->count; rank++)
        outlook->missing += missing_on(outlook, rank, least);
    return true;
}

/* Fitting comes first, then room for a useful context, and then speed. */
static bool is_better(const struct plan_estimate *a, const struct plan_estimate *b, size_t roomy, double margin)
{
    if (!a->fits || !b->fits)
        return a->fits || (!b->fits && a->missing * margin < b->missing);
    size_t room = smaller(a->longest, roomy), other = smaller(b->longest, roomy);
    return room > 2 * other || (other <= 2 * room && a->seconds * margin < b->seconds);
}

static bool try_shares(struct ledger *ledger, const struct wishes *wishes, const double *speeds,
                       struct plan_estimate *best)
{
    size_t roomy = roomy_context(ledger, wishes), longest = 0;
    if (wishes->shares)
        return plan_read_shares(&best->scheme.plan, wishes->shares) && complete(ledger, wishes, best);
    struct plan_estimate next = *best;
    for (size_t blend = 0; blend <= BLENDS && longest < ledger->model->decoder.context; blend++) {
        bool matters = blend_shares(ledger, &next.scheme, speeds, (double)blend / BLENDS);
        if (!complete(ledger, wishes, &next))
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
bool planner_try(struct ledger *ledger, const struct cluster *cluster, const struct wishes *wishes,
                 size_t stages, struct plan_estimate *outlook)
{
    double speeds[GROUP_MOST_RANKS] = {0};
    size_t width = cluster->count / stages;
    *outlook = (struct plan_estimate){
        .scheme = {cluster,
                   .plan = {stages, width, .whole_experts = width > 1 && is_word(wishes->experts, "whole")}}};
    struct plan_estimate whole = *outlook;
    whole.scheme.plan.whole_experts = true;
    if (!find_speeds(ledger, cluster, speeds) || !try_shares(ledger, wishes, speeds, outlook))
        return false;
    if (width == 1 || !ledger->whole.cost.chooses || !is_word(wishes->experts, "auto") ||
        (wastes_picks(cluster) && outlook->fits))
        return true;
    if (!try_shares(ledger, wishes, speeds, &whole))
        return false;
    if (is_better(&whole, outlook, roomy_context(ledger, wishes), 1))
        *outlook = whole;
    return true;
}

/* A split that the model does not allow is no failure unless it was asked for. A pipeline always is one. */
bool planner_choose(struct ledger *ledger, const struct cluster *cluster, const struct wishes *wishes,
                    struct plan_estimate *outlook)
{
    size_t ranks = cluster->count, asked, context = ledger->model->decoder.context;
    if (wishes->load.context > context)
        return failure("%zu tokens are beyond the model's context of %zu", wishes->load.context, context);
    if (!wishes_stages(wishes, ranks, &asked) ||
        !planner_try(ledger, cluster, wishes, asked ? asked : ranks, outlook))
        return false;
    for (size_t stages = ranks - 1; !asked && stages > 0 && (cluster->timed || !outlook->fits); stages--) {
        struct plan_estimate wider;
        if (ranks % stages == 0 && planner_try(ledger, cluster, wishes, stages, &wider) &&
            is_better(&wider, outlook, roomy_context(ledger, wishes),
                      outlook->scheme.plan.width == 1 ? WORTHWHILE : 1))
            *outlook = wider;
    }
    return true;
}

static bool is_as_wished(const struct plan *plan, const struct wishes *wishes)
{
    struct plan wished = *plan;
    size_t ranks = plan->stages * plan->width, stages;
    if (!wishes_stages(wishes, ranks, &stages) || (stages && stages != plan->stages) ||
        (wishes->shares && !plan_read_shares(&wished, wishes->shares)))
        return false;
    for (size_t rank = 0; rank < ranks; rank++)
        if (wished.shares[rank] != plan->shares[rank])
            return false;
    return plan->width == 1 || !is_word(wishes->experts, plan->whole_experts ? "sliced" : "whole");
}

static bool holds_load(const struct plan_estimate *outlook, struct load load)
{
    for (size_t rank = 0; rank < outlook->scheme.cluster->count; rank++)
        if (missing_on(outlook, rank, load) > 0)
            return false;
    return true;
}

bool planner_judge(struct ledger *ledger, const struct wishes *wishes, const struct plan_estimate *best,
                   const struct plan *plan, struct plan_estimate *outlook)
{
    *outlook = (struct plan_estimate){.scheme = {best->scheme.cluster, .plan = *plan}};
    if (!is_as_wished(plan, wishes))
        return true;
    if (!find_sheets(ledger, &outlook->scheme))
        return false;
    struct load load = least_load(wishes);
    load.context = larger(load.context, smaller(best->longest, roomy_context(ledger, wishes)) / 2);
    outlook->fits = holds_load(outlook, load);
    outlook->longest = cutting_longest(&outlook->scheme, load.sequences);
    outlook->seconds = typical_seconds(&outlook->scheme);
    return true;
}

bool planner_pipeline_fits(struct ledger *ledger, const struct cluster *cluster, const struct wishes *wishes)
{
    struct plan_candidate scheme = {cluster, .plan = {cluster->count, .width = 1}};
    return find_sheets(ledger, &scheme) && cutting_fits(&scheme, least_load(wishes), 1);
}

bool outlook_check(const struct plan_estimate *outlook, const struct wishes *wishes)
{
    const struct cluster *cluster = outlook->scheme.cluster;
    struct load load = least_load(wishes);
    size_t worst = 0;
    if (outlook->fits)
        return true;
    for (size_t rank = 0; rank < cluster->count; rank++)
        worst = missing_on(outlook, rank, load) > missing_on(outlook, worst, load) ? rank : worst;
    struct occupancy held = outlook_occupancy(outlook, worst, load);
    error_set("the model does not fit by %.3g GB", outlook->missing / 1e9);
    if (outlook->longest)
        error_set("%s with %zu tokens, though it does with %zu", error_message(), load.context,
                  outlook->longest);
    return failure(
        "%s: rank %zu on %s needs %.3g GB for weights and %.3g GB beside them, but may use %.3g GB",
        error_message(), worst, cluster->machines[worst].name, (double)(held.weights + held.added) / 1e9,
        (double)(held.cache + held.scratch + held.unused) / 1e9, cluster->machines[worst].memory / 1e9);
}
