#include "plan/partition.h"

#include <math.h>
#include <stdlib.h>

static size_t layer_count(const struct plan_candidate *scheme)
{
    return scheme->sheets[0]->ledger->model->decoder.layers;
}

static bool holds(const struct plan_candidate *scheme, size_t rank, const struct layer_cost *layers, struct load load,
                  double extra)
{
    struct occupancy held = estimate_occupancy(scheme, rank, layers, load);
    return (double)(occupancy_peak(&held) + held.unused) <= scheme->cluster->machines[rank].memory * extra;
}

/* Where a stage that starts at layer `first` must end at the latest. Fails if even no layers are too many. */
static bool find_reach(const struct plan_candidate *scheme, size_t stage, size_t first, struct load load,
                       double extra, size_t *reach)
{
    const struct stage_costs *sheet = scheme->sheets[stage];
    *reach = layer_count(scheme);
    for (size_t member = 0; member < sheet->width; member++) {
        struct layer_cost layers = sheet_sum(sheet, member, stage == 0, first, first);
        if (!holds(scheme, stage * sheet->width + member, &layers, load, extra))
            return false;
        for (size_t layer = first; layer < *reach; layer++) {
            tally_add(&layers, sheet_entry(sheet, member, sheet->ledger->entry_of[layer]));
            if (!holds(scheme, stage * sheet->width + member, &layers, load, extra))
                *reach = layer;
        }
    }
    return true;
}

bool cutting_fits(const struct plan_candidate *scheme, struct load load, double extra)
{
    size_t done = 0;
    for (size_t stage = 0; stage < scheme->plan.stages; stage++)
        if (!find_reach(scheme, stage, done, load, extra, &done))
            return false;
    return done == layer_count(scheme);
}

size_t cutting_longest(const struct plan_candidate *scheme, size_t sequences)
{
    size_t context = scheme->sheets[0]->ledger->model->decoder.context;
    if (cutting_fits(scheme, (struct load){sequences, context}, 1))
        return context;
    size_t fitting = 0; /* in pages */
    for (size_t too_many = divide_up(context, PAGE_TOKENS); too_many - fitting > 1;) {
        size_t middle = (fitting + too_many) / 2;
        *(cutting_fits(scheme, (struct load){sequences, middle * PAGE_TOKENS}, 1) ? &fitting : &too_many) =
            middle;
    }
    return fitting * PAGE_TOKENS;
}

double cutting_extra(const struct plan_candidate *scheme, struct load load)
{
    double enough = 1, too_little = 1;
    for (; !cutting_fits(scheme, load, enough); enough *= 2)
        too_little = enough;
    while (enough > too_little * 1.001) {
        double middle = (enough + too_little) / 2;
        *(cutting_fits(scheme, load, middle) ? &enough : &too_little) = middle;
    }
    return enough;
}

/* The best way to give the first so many layers to the first so many stages. */
struct best {
    double squares; /* the sum of the stages' squared costs over their speeds, least when all take equally
                       long */
    size_t first;   /* of the last stage */
};

bool cutting_balance(const double *layer_costs, size_t layers, double head_cost, const double *speeds,
                     size_t stages, const size_t *reaches, size_t *bounds)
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
                if (reaches && reaches[stage * (layers + 1) + first] < end)
                    break;
                cost += first < end ? layer_costs[first] : 0;
                double before = stage > 0 ? table[(stage - 1) * (layers + 1) + first].squares
                                : first   ? INFINITY
                                          : 0;
                if (before + cost * cost / speeds[stage] < best->squares)
                    *best = (struct best){before + cost * cost / speeds[stage], first};
            }
        }
    bounds[stages] = layers;
    for (size_t stage = stages; stage-- > 0;)
        bounds[stage] = table[stage * (layers + 1) + bounds[stage + 1]].first;
    free(table);
    return true;
}

static double bytes_read(const struct stage_costs *sheet, size_t entry)
{
    double bytes = 0;
    for (size_t member = 0; member < sheet->width; member++)
        bytes += (double)sheet_entry(sheet, member, entry)->cost.read_bytes;
    return bytes;
}

/* One sequence decodes as fast on any cut, so it is made for prompts. Many keep all stages busy at once. */
bool cutting_cut(struct plan_candidate *scheme, struct load load, double extra, bool batched)
{
    struct plan *plan = &scheme->plan;
    const struct stage_costs *sheet = scheme->sheets[0];
    size_t layers = layer_count(scheme), *reaches = allocate(plan->stages * (layers + 1), sizeof *reaches);
    double *costs = allocate(layers, sizeof *costs), speeds[GROUP_MOST_RANKS] = {0};
    bool ok = costs && reaches;
    for (size_t layer = 0; ok && layer < layers; layer++)
        costs[layer] = bytes_read(sheet, sheet->ledger->entry_of[layer]);
    for (size_t rank = 0; rank < plan->stages * plan->width; rank++)
        speeds[rank / plan->width] += plan->shares[rank];
    for (size_t stage = 0; ok && stage < plan->stages; stage++)
        for (size_t first = 0, reach = 0; first <= layers; first++) {
            if (first == 0 || (stage > 0 && reach < layers))
                find_reach(scheme, stage, first, load, extra, &reach);
            reaches[stage * (layers + 1) + first] = reach;
        }
    ok = ok &&
         cutting_balance(costs, layers, bytes_read(sheet, ENTRY_HEAD) / (batched ? 1 : PROMPT_TOKENS_EACH),
                         speeds, plan->stages, reaches, plan->bounds);
    free(reaches);
    free(costs);
    return ok;
}
