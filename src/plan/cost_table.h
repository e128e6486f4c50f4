/* What each layer costs each rank of a stage. A model has only a few kinds of layer, so the graph is split
 * and walked once for each kind, and not for each layer of each plan that is tried. */
#pragma once

#include "graph/cost.h"
#include "plan/machines.h"
#include "plan/plan.h"

struct layer_cost {
    struct cost cost;
    struct footprint footprint;
};

/* For the ranks of a stage with some shares and devices. */
struct stage_costs {
    const struct cost_table *cost_table;
    size_t width;
    double shares[GROUP_MOST_RANKS];
    enum device_kind kinds[GROUP_MOST_RANKS];
    bool whole_experts;
    struct stage_costs *next;
    struct layer_cost layer_costs[]; /* [width][entries] */
};

enum { ENTRY_EMBEDDING, ENTRY_HEAD, ENTRY_FIRST_KIND };

struct cost_table {
    const struct model *model;
    struct device_traits traits; /* of every rank, but for the kind */
    size_t rows;                 /* in a step, at most */
    size_t entries;
    size_t *entry_of;                         /* [layers] */
    size_t *examples;                         /* [entries]: a layer of each kind */
    struct layer_cost whole;                  /* all on one CPU */
    struct tower_memory towers[DEVICE_KINDS]; /* by the kind of rank 0 */
    struct stage_costs *stage_costs;
    struct arena arena;
};

/* Close it after a failure too. */
bool cost_table_open(struct cost_table *cost_table, const struct model *model, const struct device *device,
                     size_t rows);
void cost_table_close(struct cost_table *cost_table);

/* For so many machines. The cost table owns it. */
const struct stage_costs *cost_table_stage_cost(struct cost_table *cost_table,
                                                const struct machine_info *machines, size_t width,
                                                const double *shares, bool whole_experts);

static inline const struct layer_cost *stage_cost_entry(const struct stage_costs *stage_cost, size_t member,
                                                        size_t entry)
{
    return &stage_cost->layer_costs[member * stage_cost->cost_table->entries + entry];
}

/* Of the layers from `first` up to `end`, after the embedding if the stage `embeds`. */
struct layer_cost stage_cost_sum(const struct stage_costs *stage_cost, size_t member, bool embeds,
                                 size_t first, size_t end);

/* Scratch is used by one part after another, and so does not add up. */
void layer_cost_add(struct layer_cost *layer_cost, const struct layer_cost *more);
