/* Cuts a model's layers into stages: as evenly in time as the ranks' memory allows. */
#pragma once

#include "plan/estimate.h"

/* Whether some cut lets every rank hold its part of the load, with `extra` times its memory. */
bool partition_fits(const struct plan_candidate *candidate, struct load load, double extra);

/* The most tokens for each sequence with which that is so, or 0. */
size_t partition_longest(const struct plan_candidate *candidate, size_t sequences);

/* The least `extra` with which it is so. */
double partition_extra(const struct plan_candidate *candidate, struct load load);

/* Sets the plan's bounds, by its shares. Some cut must fit. */
bool partition_layers(struct plan_candidate *candidate, struct load load, double extra, bool batched);

/* Cuts layers into stages whose costs go with their speeds as nearly as they can. The first also bears
 * `head_cost`. `limits` is NULL or [stages][layers + 1]: how far a stage that starts at a layer may go. Each
 * stage gets at least `fewest` layers. If no partition is within those limits, the last bound is 0. */
bool partition_balance(const double *layer_costs, size_t layers, double head_cost, const double *speeds,
                       size_t stages, const size_t *limits, size_t fewest, size_t *bounds);
