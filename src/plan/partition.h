/* Cuts a model's layers into stages: as evenly in time as the ranks' memory allows. */
#pragma once

#include "plan/estimate.h"

/* Whether some cut lets every rank hold its part of the load, with `extra` times its memory. */
bool cutting_fits(const struct plan_candidate *candidate, struct load load, double extra);

/* The most tokens for each sequence with which that is so, or 0. */
size_t cutting_longest(const struct plan_candidate *candidate, size_t sequences);

/* The least `extra` with which it is so. */
double cutting_extra(const struct plan_candidate *candidate, struct load load);

/* Sets the plan's bounds, by its shares. Some cut must fit. */
bool cutting_cut(struct plan_candidate *candidate, struct load load, double extra, bool batched);

/* Cuts layers into stages whose costs go with their speeds as nearly as they can. The first also bears
 * `head_cost`. `reaches` is NULL or [stages][layers + 1]: how far a stage that starts at a layer may go. */
bool cutting_balance(const double *layer_costs, size_t layers, double head_cost, const double *speeds,
                     size_t stages, const size_t *reaches, size_t *bounds);
