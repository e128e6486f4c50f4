/* The plans that a model has run with on some hosts. Using one again saves timing the hosts, gives the same
 * bits, and needs only the slices that the disks have. docs/reference/planning.md has the rules.
 */
#pragma once

#include "worker/worker.h"

/* Replaces the estimate, which is the best new one, if an earlier plan serves. Returns whether it did.
 * `needless_rank` is set if that plan had one. */
bool plan_history_recall(const struct worker *worker, struct cost_table *cost_table,
                         const struct plan_options *plan_options, struct plan_estimate *estimate,
                         size_t *needless_rank);

/* All that a plan was chosen for, but what differs between commands. */
uint64_t plan_history_key(const struct worker *worker, const struct cluster *cluster,
                          const struct plan_options *plan_options);

/* Adds a plan with the stage's key and needless rank, as far as the disk allows. It is `sliced` if some rank
 * has slices for it. */
void plan_history_add(const struct worker *worker, const struct plan *plan, bool sliced);
