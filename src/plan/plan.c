#include "plan/plan.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/json.h"
#include "device/host_queue.h"
#include "graph/cost.h"
#include "graph/tensor_parallel.h"
#include "models/draft_head.h"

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

static size_t description_bytes(const struct model *model)
{
    const struct adapter *adapter = model ? model->root.adapter : NULL;
    const struct draft_head *head = model ? model->speculator.head : NULL;
    return (model ? model->graph->arena.size + model->checkpoint.arena.size : 0) +
           (model && model->tower ? model->tower->graph->arena.size : 0) +
           (head ? head->checkpoint.arena.size : 0) + (adapter ? adapter->checkpoint.arena.size : 0);
}

size_t plan_overhead(const struct plan *plan, const struct model *model, size_t rank)
{
    size_t tokenizer = rank == 0 && !model->checkpoint.random ? model->decoder.vocabulary * TOKEN_BYTES : 0;
    return PROGRAM_BYTES + tokenizer + description_bytes(model) +
           description_bytes(rank == 0 ? model->speculator.draft_model : NULL) +
           smaller((plan->tp_size - 1) * PEER_BYTES, ALL_PEERS_BYTES);
}

/* Fills two parts: the layers between some states, and if there are `logits`, the head after `last`. */
static bool add_parts(struct graph *graph, const struct shard_spec *share, bool embeds,
                      yoke_array *const *states, size_t count, const yoke_array *last,
                      const yoke_array *logits, struct subgraph parts[2])
{
    if (!graph)
        return subgraph_trace(&parts[0], embeds ? NULL : states[0], states[count - 1]) &&
               (!logits || subgraph_trace(&parts[1], last, logits));
    return tensor_parallel_layers(graph, share, embeds, states, count, &parts[0]) &&
           (!logits || tensor_parallel_head(graph, share, last, logits, &parts[1]));
}

static bool add_speculator(struct rank_shard *rank_shard, const struct speculator *speculator,
                           const struct shard_spec *share)
{
    if (!speculator->logits || (speculator->draft_model && share->rank > 0))
        return true;
    return add_parts(speculator->draft_model ? NULL : rank_shard->graph, share, speculator->draft_model,
                     (yoke_array *[]){speculator->input, speculator->states}, 2, speculator->states,
                     speculator->logits, rank_shard->parts + PART_DRAFT_LAYERS);
}

bool rank_shard_make(struct rank_shard *rank_shard, const struct model *model, const struct shard_spec *share,
                     bool leads, size_t first, size_t end)
{
    *rank_shard = (struct rank_shard){0};
    return (share->ranks == 1 || (rank_shard->graph = graph_create())) &&
           boundary_cut(&rank_shard->layers, model->states, model->decoder.layers, first, end, leads) &&
           add_parts(rank_shard->graph, share, leads, rank_shard->layers.states, end - first + 1,
                     model->states[model->decoder.layers], leads ? model->logits : NULL, rank_shard->parts) &&
           (!leads || add_speculator(rank_shard, &model->speculator, share));
}

bool plan_rank_shard(const struct plan *plan, const struct model *model, size_t rank,
                     struct rank_shard *rank_shard)
{
    size_t stage = rank / plan->tp_size;
    struct shard_spec share = {rank % plan->tp_size, plan->tp_size, plan->shares + stage * plan->tp_size,
                               plan->whole_experts};
    return rank_shard_make(rank_shard, model, &share, stage == 0, plan->bounds[stage],
                           plan->bounds[stage + 1]) &&
           (rank > 0 || !model_tower(model) || tower_trace(model->tower, rank_shard->tower));
}

void rank_shard_free(struct rank_shard *rank_shard)
{
    for (size_t i = 0; i < COUNT_OF(rank_shard->parts); i++)
        subgraph_free(&rank_shard->parts[i]);
    for (size_t i = 0; i < COUNT_OF(rank_shard->tower); i++)
        subgraph_free(&rank_shard->tower[i]);
    graph_free(rank_shard->graph);
    graph_free(rank_shard->layers.graph);
    rank_shard->graph = rank_shard->layers.graph = NULL;
}

/* Matrices that an earlier part has, as with a tied head, are not padded again. */
static bool subgraph_footprint(const struct rank_shard *rank_shard, enum part_kind kind,
                               const struct device_traits *device, size_t rows, struct footprint *footprint)
{
    const struct subgraph *part = &rank_shard->parts[kind];
    size_t half_rows =
        is_head(kind) || device_kind_info(device->kind)->asynchronous ? 0 : half_capacity(part, rows);
    struct footprint half = {0};
    if (!device_footprint(device, part, is_head(kind) ? HEAD_ROWS : rows, footprint) ||
        (half_rows && !device_footprint(device, part, half_rows, &half)))
        return false;
    footprint->scratch += half.scratch;
    size_t all = subgraphs_cost(part, 1).weight_bytes,
           own = subgraphs_cost(rank_shard->parts, kind + 1).weight_bytes -
                 subgraphs_cost(rank_shard->parts, kind).weight_bytes;
    if (own < all)
        footprint->padding =
            is_head(kind) ? 0 : (size_t)((double)footprint->padding * (double)own / (double)all);
    return true;
}

bool rank_shard_footprint(const struct rank_shard *rank_shard, const struct device_traits *device,
                          size_t rows, struct footprint *layers, struct footprint *head)
{
    *head = (struct footprint){0};
    if (!subgraph_footprint(rank_shard, PART_LAYERS, device, rows, layers))
        return false;
    for (enum part_kind kind = PART_HEAD; kind < PARTS && rank_shard->parts[kind].output; kind++) {
        struct footprint more;
        if (!subgraph_footprint(rank_shard, kind, device, rows, &more))
            return false;
        head->scratch += more.scratch;
        head->padding += more.padding;
        layers->slot += more.slot;
        for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++)
            layers->page[cache_group] += more.page[cache_group];
    }
    return true;
}

static bool is_share(double share)
{
    return share >= LEAST_SHARE && share <= 1e15;
}

uint64_t plan_rounding(const struct plan *plan)
{
    if (plan->tp_size == 1)
        return 0;
    uint64_t hash =
        XXH3_64bits_withSeed(plan->bounds, (plan->stages + 1) * sizeof *plan->bounds, plan->whole_experts);
    return XXH3_64bits_withSeed(plan->shares, plan->stages * plan->tp_size * sizeof *plan->shares, hash);
}

/* Read as JSON, which no locale changes. */
bool plan_read_shares(struct plan *plan, const char *text)
{
    size_t ranks = plan->stages * plan->tp_size;
    char *listed = format_text("[%s]", text);
    json_t *list = listed ? json_parse("the shares", listed, strlen(listed)) : NULL;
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
    json_t *ends = json_new_array(), *shares = json_new_array();
    for (size_t stage = 0; stage < plan->stages; stage++)
        json_array_append_new(ends, json_integer((json_int_t)plan->bounds[stage + 1]));
    for (size_t rank = 0; rank < plan->stages * plan->tp_size; rank++)
        json_array_append_new(shares, json_real(plan->shares[rank]));
    return json_pack("{s:o, s:o, s:b}", "ends", ends, "shares", shares, "whole_experts", plan->whole_experts);
}

bool plan_from_json(struct plan *plan, const json_t *json, const struct model *model, size_t ranks)
{
    const json_t *ends = json_member(json, "ends"), *shares = json_member(json, "shares");
    *plan = (struct plan){.stages = json_array_size(ends),
                          .whole_experts = json_is_true(json_member(json, "whole_experts"))};
    bool ok = plan->stages > 0 && ranks % plan->stages == 0;
    plan->tp_size = ok ? ranks / plan->stages : 0;
    for (size_t stage = 0; ok && stage < plan->stages; stage++) {
        size_t end = plan->bounds[stage + 1] = json_integer_value(json_array_get(ends, stage));
        ok = end >= plan->bounds[stage] && end <= model->decoder.layers;
    }
    for (size_t rank = 0; ok && rank < ranks; rank++)
        ok = is_share(plan->shares[rank] = json_number_value(json_array_get(shares, rank)));
    return (ok && plan->bounds[plan->stages] == model->decoder.layers) ||
           failure("rank 0 sent a plan that makes no sense");
}
