#include "cluster/plan.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "graph/cost.h"
#include "graph/split.h"

_Static_assert((int)GROUP_MOST_RANKS <= (int)MOST_SHARES, "all ranks may be one stage");

/* Most tokens are in prompts. Those pass the layers and the cables, but not the head. */
enum { TOKENS_FOR_EACH_DECODED = 8 };

/* A byte takes this much longer through a cable than out of memory, as with Thunderbolt 5 on a Mac Studio. */
enum { CABLE_SLOWNESS = 100 };

/* The best way to give the first so many layers to the first so many stages. */
struct best {
    double squares; /* the sum of the stages' squared costs over their speeds, least when all take equally
                       long */
    size_t first;   /* of the last stage */
};

bool plan_pipeline(const double *layer_costs, size_t layers, double head_cost, const double *speeds,
                   size_t stages, size_t *bounds)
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

bool plan_portion(const struct plan *plan, const struct model *model, size_t rank, struct portion *portion)
{
    size_t stage = rank / plan->width, first = plan->bounds[stage], end = plan->bounds[stage + 1];
    struct part *layers = &portion->parts[PART_LAYERS], *head = &portion->parts[PART_HEAD];
    const yoke_array *last = model->states[model->decoder.layers];
    *portion = (struct portion){0};
    if (plan->width == 1)
        return part_trace(layers, stage == 0 ? NULL : model->states[first], model->states[end]) &&
               (stage > 0 || part_trace(head, last, model->logits));
    struct share share = {rank % plan->width, plan->width, plan->shares + stage * plan->width,
                          plan->whole_experts};
    return (portion->graph = graph_create()) &&
           split_layers(portion->graph, &share, stage == 0, model->states + first, end - first + 1, layers) &&
           (stage > 0 || split_head(portion->graph, &share, last, model->logits, head));
}

void portion_free(struct portion *portion)
{
    for (size_t i = 0; i < COUNT_OF(portion->parts); i++)
        part_free(&portion->parts[i]);
    graph_free(portion->graph);
    portion->graph = NULL;
}

static bool is_word(const char *given, const char *word)
{
    return strcmp(given ? given : "auto", word) == 0;
}

static bool choose_stages(struct plan *plan, size_t ranks, const struct wishes *wishes)
{
    bool tensor = is_word(wishes->split, "tensor"), pipeline = is_word(wishes->split, "pipeline");
    if (!tensor && !pipeline && !is_word(wishes->split, "auto"))
        return failure("the split must be auto, pipeline or tensor, not %.80s", wishes->split);
    plan->stages = wishes->stages ? wishes->stages : tensor ? 1 : ranks;
    plan->width = ranks / plan->stages;
    if (ranks % plan->stages)
        return failure("%zu stages cannot have equally many of %zu ranks", plan->stages, ranks);
    return !pipeline || plan->width == 1 ||
           failure("a pipeline of %zu ranks has %zu stages; for %zu, ask for a tensor split", ranks, ranks,
                   plan->stages);
}

static bool is_share(double share)
{
    return share >= 1e-6 && share <= 1e15;
}

/* Read as JSON, which no locale changes. */
static bool read_shares(struct plan *plan, size_t ranks, const char *text)
{
    char *listed = text ? format_text("[%s]", text) : NULL;
    json_t *list = listed ? json_loads(listed, JSON_DECODE_INT_AS_REAL, NULL) : NULL;
    bool ok = !text || json_array_size(list) == ranks;
    for (size_t rank = 0; ok && rank < ranks; rank++)
        ok = is_share(plan->shares[rank] = text ? json_number_value(json_array_get(list, rank)) : 1);
    json_decref(list);
    free(listed);
    return ok ||
           failure("the shares must be %zu positive numbers between commas, one for each rank, not %.80s",
                   ranks, text);
}

/* One sequence decodes as fast on any cut, so it is made for prompts. Many keep all stages busy at once. */
static bool cut_layers(struct plan *plan, const struct model *model, bool batched)
{
    size_t layers = model->decoder.layers;
    double *costs = allocate(layers + 1, sizeof *costs), speeds[GROUP_MOST_RANKS] = {0};
    bool ok = costs;
    for (size_t i = 0; ok && i <= layers; i++) {
        struct part part;
        ok = part_trace(&part, model->states[i], i < layers ? model->states[i + 1] : model->logits);
        costs[i] = (double)parts_cost(&part, 1).read_bytes;
        part_free(&part);
    }
    for (size_t rank = 0; rank < plan->stages * plan->width; rank++)
        speeds[rank / plan->width] += plan->shares[rank];
    ok = ok && plan_pipeline(costs, layers, costs[layers] / (batched ? 1 : TOKENS_FOR_EACH_DECODED), speeds,
                             plan->stages, plan->bounds);
    free(costs);
    return ok;
}

/* The time for a token, as the bytes that a rank with its stage's mean share would read in it. */
static bool estimate(const struct plan *plan, const struct model *model, double *time)
{
    *time = 0;
    for (size_t first = 0; first < plan->stages * plan->width; first += plan->width) {
        double mean = 0, slowest = 0, exchanged = 0;
        for (size_t rank = first; rank < first + plan->width; rank++) {
            struct portion portion;
            bool ok = plan_portion(plan, model, rank, &portion);
            struct cost cost = parts_cost(portion.parts, COUNT_OF(portion.parts));
            portion_free(&portion);
            if (!ok)
                return failure_within("rank %zu", rank);
            mean += plan->shares[rank] / (double)plan->width;
            slowest = fmax(slowest, (double)cost.read_bytes / plan->shares[rank]);
            exchanged = (double)cost.exchanged_bytes;
        }
        *time += slowest * mean + exchanged * CABLE_SLOWNESS * TOKENS_FOR_EACH_DECODED;
    }
    return true;
}

/* Slices load every rank alike whichever experts a token picks. Whole experts need smaller sums where each
 * one's output is normalised, and divide better where they are narrow. */
static bool place_experts(struct plan *plan, const struct model *model, const char *wish)
{
    plan->whole_experts = is_word(wish, "whole");
    if (!is_word(wish, "auto"))
        return plan->whole_experts || is_word(wish, "sliced") ||
               failure("experts must be auto, whole or sliced, not %.80s", wish);
    if (plan->width == 1)
        return true;
    struct plan other = *plan;
    other.whole_experts = true;
    double sliced, whole;
    if (!estimate(plan, model, &sliced) || !estimate(&other, model, &whole))
        return false;
    plan->whole_experts = whole < sliced;
    return true;
}

bool plan_make(struct plan *plan, const struct model *model, size_t ranks, const struct wishes *wishes)
{
    *plan = (struct plan){0};
    return choose_stages(plan, ranks, wishes) && read_shares(plan, ranks, wishes->shares) &&
           cut_layers(plan, model, wishes->batched) && place_experts(plan, model, wishes->experts);
}

json_t *plan_to_json(const struct plan *plan)
{
    json_t *ends = json_array(), *shares = json_array();
    for (size_t stage = 0; stage < plan->stages; stage++)
        json_array_append_new(ends, json_integer((json_int_t)plan->bounds[stage + 1]));
    for (size_t rank = 0; rank < plan->stages * plan->width; rank++)
        json_array_append_new(shares, json_real(plan->shares[rank]));
    return json_pack("{s:o, s:o, s:b}", "ends", ends, "shares", shares, "whole_experts", plan->whole_experts);
}

bool plan_from_json(struct plan *plan, const json_t *json, const struct model *model, size_t ranks)
{
    const json_t *ends = json_member(json, "ends"), *shares = json_member(json, "shares");
    *plan = (struct plan){.stages = json_array_size(ends),
                          .whole_experts = json_is_true(json_member(json, "whole_experts"))};
    bool ok = plan->stages > 0 && ranks % plan->stages == 0;
    plan->width = ok ? ranks / plan->stages : 0;
    for (size_t stage = 0; ok && stage < plan->stages; stage++) {
        size_t end = plan->bounds[stage + 1] = json_integer_value(json_array_get(ends, stage));
        ok = end >= plan->bounds[stage] && end <= model->decoder.layers;
    }
    for (size_t rank = 0; ok && rank < ranks; rank++)
        ok = is_share(plan->shares[rank] = json_number_value(json_array_get(shares, rank)));
    return ok || failure("rank 0 sent a plan that makes no sense");
}
