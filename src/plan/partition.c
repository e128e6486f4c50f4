#include "plan/partition.h"

#include <math.h>
#include <stdlib.h>

static size_t layer_count(const struct plan_candidate *candidate)
{
    return candidate->stage_costs[0]->cost_table->model->decoder.layers;
}

static bool holds(const struct plan_candidate *candidate, size_t rank, const struct layer_cost *layers,
                  struct load load, double extra)
{
    struct memory_use held = estimate_memory_use(candidate, rank, layers, load);
    return (double)(memory_use_peak(&held) + held.unused) <=
           candidate->cluster->machines[rank].memory * extra;
}

/* Where a stage that starts at layer `first` must end at the latest. Fails if even no layers are too many. */
static bool find_limit(const struct plan_candidate *candidate, size_t stage, size_t first, struct load load,
                       double extra, size_t *limit)
{
    const struct stage_costs *stage_cost = candidate->stage_costs[stage];
    *limit = layer_count(candidate);
    for (size_t member = 0; member < stage_cost->width; member++) {
        struct layer_cost layers = stage_cost_sum(stage_cost, member, stage == 0, first, first);
        if (!holds(candidate, stage * stage_cost->width + member, &layers, load, extra))
            return false;
        for (size_t layer = first; layer < *limit; layer++) {
            layer_cost_add(&layers,
                           stage_cost_entry(stage_cost, member, stage_cost->cost_table->entry_of[layer]));
            if (!holds(candidate, stage * stage_cost->width + member, &layers, load, extra))
                *limit = layer;
        }
    }
    return true;
}

bool partition_fits(const struct plan_candidate *candidate, struct load load, double extra)
{
    size_t done = 0;
    for (size_t stage = 0; stage < candidate->plan.stages; stage++)
        if (!find_limit(candidate, stage, done, load, extra, &done))
            return false;
    return done == layer_count(candidate);
}

size_t partition_longest(const struct plan_candidate *candidate, size_t sequences)
{
    size_t context = candidate->stage_costs[0]->cost_table->model->decoder.context;
    if (partition_fits(candidate, (struct load){sequences, context}, 1))
        return context;
    size_t fitting = 0; /* in pages */
    for (size_t too_many = divide_up(context, PAGE_TOKENS); too_many - fitting > 1;) {
        size_t middle = (fitting + too_many) / 2;
        *(partition_fits(candidate, (struct load){sequences, middle * PAGE_TOKENS}, 1) ? &fitting
                                                                                       : &too_many) = middle;
    }
    return fitting * PAGE_TOKENS;
}

double partition_extra(const struct plan_candidate *candidate, struct load load)
{
    double enough = 1, too_little = 1;
    for (; !partition_fits(candidate, load, enough); enough *= 2)
        too_little = enough;
    while (enough > too_little * 1.001) {
        double middle = (enough + too_little) / 2;
        *(partition_fits(candidate, load, middle) ? &enough : &too_little) = middle;
    }
    return enough;
}

/* The best way to give the first so many layers to the first so many stages. */
struct best {
    double squares; /* the sum of the stages' squared costs over their speeds, least when all take equally
                       long */
    size_t first;   /* of the last stage */
};

bool partition_balance(const double *layer_costs, size_t layers, double head_cost, const double *speeds,
                       size_t stages, const size_t *limits, size_t fewest, size_t *bounds)
{
    struct best *table = allocate(stages * (layers + 1), sizeof *table);
    if (!table)
        return false;
    for (size_t stage = 0; stage < stages; stage++)
        for (size_t end = 0; end <= layers; end++) {
            struct best *best = &table[stage * (layers + 1) + end];
            double cost = stage == 0 ? head_cost : 0;
            best->squares = INFINITY;
            for (size_t first = end + 1; first-- > 0;) {
                if (limits && limits[stage * (layers + 1) + first] < end)
                    break;
                cost += first < end ? layer_costs[first] : 0;
                double before = stage > 0 ? table[(stage - 1) * (layers + 1) + first].squares
                                : first   ? INFINITY
                                          : 0;
                if (end - first >= fewest && before + cost * cost / speeds[stage] < best->squares)
                    *best = (struct best){before + cost * cost / speeds[stage], first};
            }
        }
    bounds[stages] = isinf(table[stages * (layers + 1) - 1].squares) ? 0 : layers;
    for (size_t stage = stages; stage-- > 0;)
        bounds[stage] = table[stage * (layers + 1) + bounds[stage + 1]].first;
    free(table);
    return true;
}

static double bytes_read(const struct stage_costs *stage_cost, size_t entry)
{
    double bytes = 0;
    for (size_t member = 0; member < stage_cost->width; member++)
        bytes += (double)stage_cost_entry(stage_cost, member, entry)->cost.read_bytes;
    return bytes;
}

/* One sequence decodes as fast on any cut, so it is made for prompts. Many keep all stages busy at once. */
bool partition_layers(struct plan_candidate *candidate, struct load load, double extra, bool batched)
{
    struct plan *plan = &candidate->plan;
    const struct stage_costs *stage_cost = candidate->stage_costs[0];
    size_t layers = layer_count(candidate), *limits = allocate(plan->stages * (layers + 1), sizeof *limits);
    double *costs = allocate(layers, sizeof *costs), speeds[GROUP_MOST_RANKS] = {0};
    bool ok = costs && limits;
    for (size_t layer = 0; ok && layer < layers; layer++)
        costs[layer] = bytes_read(stage_cost, stage_cost->cost_table->entry_of[layer]);
    for (size_t rank = 0; rank < plan->stages * plan->tp_size; rank++)
        speeds[rank / plan->tp_size] += plan->shares[rank];
    for (size_t stage = 0; ok && stage < plan->stages; stage++)
        for (size_t first = 0, limit = 0; first <= layers; first++) {
            if (first == 0 || (stage > 0 && limit < layers))
                find_limit(candidate, stage, first, load, extra, &limit);
            limits[stage * (layers + 1) + first] = limit;
        }
    ok = ok && partition_balance(costs, layers,
                                 bytes_read(stage_cost, ENTRY_HEAD) / (batched ? 1 : PROMPT_TOKENS_EACH),
                                 speeds, plan->stages, limits, 0, plan->bounds);
    free(limits);
    free(costs);
    return ok;
}
