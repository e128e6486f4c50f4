#include "cluster/plan.h"

#include <stdlib.h>

#include "base/json.h"
#include "graph/cost.h"
#include "graph/split.h"

_Static_assert((int)GROUP_MOST_RANKS <= (int)MOST_SHARES, "all ranks may be one stage");

/* Shorter chunks read the weights too often. */
enum { SHORTEST_CHUNK = 32 };

/* Measured on Linux: the program with its libraries, the tokenizer for each token, and the buffers for a
 * tensor group's other ranks. */
enum { PROGRAM_BYTES = 14 << 20, TOKEN_BYTES = 64, PEER_BYTES = 5 << 20, ALL_PEERS_BYTES = 16 << 20 };

/* While a pipeline fills and drains, stages idle for its longest chunk each. So prompts go in many more
 * chunks than there are stages, all of one size. */
size_t plan_chunk(const struct plan *plan, size_t tokens)
{
    return plan->stages == 1 ? SIZE_MAX
                             : round_up(divide_up(tokens, 16 * (plan->stages - 1)), SHORTEST_CHUNK);
}

size_t plan_overhead(const struct plan *plan, const struct model *model, size_t rank)
{
    size_t tokenizer = rank == 0 && !model->checkpoint.random ? model->decoder.vocabulary * TOKEN_BYTES : 0;
    return PROGRAM_BYTES + tokenizer + model->graph->arena.size + model->checkpoint.arena.size +
           smaller((plan->width - 1) * PEER_BYTES, ALL_PEERS_BYTES);
}

bool portion_make(struct portion *portion, const struct model *model, const struct share *share, bool leads,
                  size_t first, size_t end)
{
    struct part *layers = &portion->parts[PART_LAYERS], *head = &portion->parts[PART_HEAD];
    const yoke_array *last = model->states[model->decoder.layers];
    *portion = (struct portion){0};
    if (share->ranks == 1)
        return part_trace(layers, leads ? NULL : model->states[first], model->states[end]) &&
               (!leads || part_trace(head, last, model->logits));
    return (portion->graph = graph_create()) &&
           split_layers(portion->graph, share, leads, model->states + first, end - first + 1, layers) &&
           (!leads || split_head(portion->graph, share, last, model->logits, head));
}

bool plan_portion(const struct plan *plan, const struct model *model, size_t rank, struct portion *portion)
{
    size_t stage = rank / plan->width;
    struct share share = {rank % plan->width, plan->width, plan->shares + stage * plan->width,
                          plan->whole_experts};
    return portion_make(portion, model, &share, stage == 0, plan->bounds[stage], plan->bounds[stage + 1]);
}

void portion_free(struct portion *portion)
{
    for (size_t i = 0; i < COUNT_OF(portion->parts); i++)
        part_free(&portion->parts[i]);
    graph_free(portion->graph);
    portion->graph = NULL;
}

size_t half_capacity(const struct part *part, size_t rows)
{
    return rows >= 2 * HALF_UNIT && parts_cost(part, 1).exchanges ? rows / 2 + HALF_UNIT / 2 : 0;
}

bool portion_footprint(const struct portion *portion, const struct device_traits *device, size_t rows,
                       struct footprint *layers, struct footprint *head)
{
    const struct part *parts = portion->parts;
    size_t half_rows = half_capacity(&parts[PART_LAYERS], rows);
    struct footprint half = *head = (struct footprint){0};
    bool ok = device_footprint(device, &parts[PART_LAYERS], rows, layers) &&
              (!half_rows || device_footprint(device, &parts[PART_LAYERS], half_rows, &half)) &&
              (!parts[PART_HEAD].output || device_footprint(device, &parts[PART_HEAD], HEAD_ROWS, head));
    layers->scratch += half.scratch;
    if (parts_cost(parts, COUNT_OF(portion->parts)).weight_bytes <
        parts_cost(&parts[PART_LAYERS], 1).weight_bytes + parts_cost(&parts[PART_HEAD], 1).weight_bytes)
        head->padding = 0; /* it is tied to the embedding */
    return ok;
}

static bool is_share(double share)
{
    return share >= LEAST_SHARE && share <= 1e15;
}

/* Read as JSON, which no locale changes. */
bool plan_read_shares(struct plan *plan, const char *text)
{
    size_t ranks = plan->stages * plan->width;
    char *listed = format_text("[%s]", text);
    json_t *list = listed ? json_loads(listed, JSON_DECODE_INT_AS_REAL, NULL) : NULL;
    bool ok = json_array_size(list) == ranks;
    for (size_t rank = 0; ok && rank < ranks; rank++)
        ok = is_share(plan->shares[rank] = json_number_value(json_array_get(list, rank)));
    json_decref(list);
    free(listed);
    return ok ||
           failure("the shares must be %zu positive numbers between commas, one for each rank, not %.80s",
                   ranks, text);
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
    return (ok && plan->bounds[plan->stages] == model->decoder.layers) ||
           failure("rank 0 sent a plan that makes no sense");
}
