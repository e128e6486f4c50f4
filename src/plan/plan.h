/* Who computes what.
 *
 * A job is a pipeline of stages. A stage is `tp_size` consecutive ranks, which split each of its layers by
 * tensor parallelism. */
#pragma once

#include "comm/group.h"
#include "device/device.h"
#include "graph/boundary.h"
#include "graph/shard.h"
#include "plan/tower_memory.h"

/* Most tokens are in prompts: so many for each that is decoded. They pass the layers, but not the head. */
enum { PROMPT_TOKENS_EACH = 8 };

static const double LEAST_SHARE = 1e-6;

struct plan {
    size_t stages, tp_size;
    size_t bounds[GROUP_MOST_RANKS +
                  1]; /* stage s has the layers from bounds[s] up to bounds[s + 1], maybe none */
    double shares[GROUP_MOST_RANKS]; /* by rank */
    bool whole_experts;
};

/* From a list such as "2,1,1". */
bool plan_read_shares(struct plan *plan, const char *text);

/* A plan as it travels between ranks. */
json_t *plan_to_json(const struct plan *plan);
bool plan_from_json(struct plan *plan, const json_t *json, const struct model *model, size_t ranks);

/* A hash of what fixes the order of summation: equal values mean equal bits. It is 0 for any pipeline. */
uint64_t plan_rounding(const struct plan *plan);

/* How many steps may be in flight. */
static inline size_t plan_depth(const struct plan *plan)
{
    return plan->stages == 1 ? 1 : plan->stages + 1;
}

/* The most rows for a step, when prompts of so many tokens wait. */
size_t plan_chunk(const struct plan *plan, size_t tokens);

/* The bytes that a rank holds beside its weights, cache and scratch. */
size_t plan_overhead(const struct plan *plan, const struct model *model, size_t rank);

/* Only ranks of the first stage have more than layers. They share an MTP layer or a draft head as they do the
 * head, but a draft model is rank 0's alone: it is too small to pay for collectives. */
enum part_kind { PART_LAYERS, PART_HEAD, PART_DRAFT_LAYERS, PART_DRAFT_HEAD, PARTS };

static inline bool is_head(enum part_kind kind)
{
    return kind == PART_HEAD || kind == PART_DRAFT_HEAD;
}

/* What one rank computes. */
struct rank_shard {
    struct graph *graph;                /* NULL if the parts are of the model's own graph */
    struct stage_graph layers;          /* with what crosses the stage's cuts */
    struct subgraph parts[PARTS];       /* without an output where it has none */
    struct subgraph tower[TOWER_PARTS]; /* likewise */
};

/* Free the shard after a failure too. A stage that `leads` has the embedding and the head. */
bool plan_rank_shard(const struct plan *plan, const struct model *model, size_t rank,
                     struct rank_shard *rank_shard);
bool rank_shard_make(struct rank_shard *rank_shard, const struct model *model, const struct shard_spec *share,
                     bool leads, size_t first, size_t end);
void rank_shard_free(struct rank_shard *rank_shard);

/* For steps of so many rows, with the scratch of both halves. `layers` has the caches of all parts, and
 * `head` the scratch and padding of all but the layers. */
bool rank_shard_footprint(const struct rank_shard *rank_shard, const struct device_traits *device,
                          size_t rows, struct footprint *layers, struct footprint *head);
