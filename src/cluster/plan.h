/* Who computes what.
 *
 * A job is a pipeline of stages. A stage is `width` consecutive ranks, which share out each of its layers. */
#pragma once

#include "comm/group.h"
#include "graph/share.h"
#include "models/model.h"

/* What a person asked for, as in yoke_load_settings. */
struct wishes {
    const char *split, *experts, *shares;
    size_t stages;
    bool batched; /* whether many sequences will decode at once */
};

struct plan {
    size_t stages, width;
    size_t bounds[GROUP_MOST_RANKS +
                  1]; /* stage s has the layers from bounds[s] up to bounds[s + 1], maybe none */
    double shares[GROUP_MOST_RANKS]; /* by rank */
    bool whole_experts;
};

bool plan_make(struct plan *plan, const struct model *model, size_t ranks, const struct wishes *wishes);

/* A plan as it travels between ranks. */
json_t *plan_to_json(const struct plan *plan);
bool plan_from_json(struct plan *plan, const json_t *json, const struct model *model, size_t ranks);

/* What one rank computes. */
struct portion {
    struct graph *graph;  /* NULL if the parts are of the model's own graph */
    struct part parts[2]; /* only ranks of the first stage have a head */
};

enum { PART_LAYERS, PART_HEAD };

/* Free the portion after a failure too. */
bool plan_portion(const struct plan *plan, const struct model *model, size_t rank, struct portion *portion);
void portion_free(struct portion *portion);

/* Cuts layers into stages whose costs go with their speeds as nearly as they can. The first also bears
 * `head_cost`. */
bool plan_pipeline(const double *layer_costs, size_t layers, double head_cost, const double *speeds,
                   size_t stages, size_t *bounds);
