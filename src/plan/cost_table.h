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
    const struct ledger *ledger;
    size_t width;
    double shares[GROUP_MOST_RANKS];
    enum device_kind kinds[GROUP_MOST_RANKS];
    bool whole_experts;
    struct stage_costs *next;
    struct layer_cost tallies[]; /* [width][entries] */
};

enum { ENTRY_EMBEDDING, ENTRY_HEAD, ENTRY_FIRST_KIND };

struct ledger {
    const struct model *model;
    struct device_traits traits; /* of every rank, but for the kind */
    size_t rows;                 /* in a step, at most */
    size_t entries;
    size_t *entry_of;   /* [layers] */
    size_t *examples;   /* [entries]: a layer of each kind */
    struct layer_cost whole; /* all on one CPU */
    struct stage_costs *sheets;
    struct arena arena;
};

/* Close it after a failure too. */
bool ledger_open(struct ledger *ledger, const struct model *model, const struct device *device, size_t rows);
void ledger_close(struct ledger *ledger);

/* For so many machines. The ledger owns it. */
const struct stage_costs *ledger_sheet(struct ledger *ledger, const struct machine_facts *machines, size_t width,
                                 const double *shares, bool whole_experts);

static inline const struct layer_cost *sheet_entry(const struct stage_costs *sheet, size_t member, size_t entry)
{
    return &sheet->tallies[member * sheet->ledger->entries + entry];
}

/* Of the layers from `first` up to `end`, after the embedding if the stage `embeds`. */
struct layer_cost sheet_sum(const struct stage_costs *sheet, size_t member, bool embeds, size_t first, size_t end);

/* Scratch is used by one part after another, and so does not add up. */
void tally_add(struct layer_cost *tally, const struct layer_cost *more);
