/* The plans that a model has run with on some hosts. Using one again saves timing the hosts, gives the same
 * bits, and needs only the slices that the disks have. docs/planning.md has the rules and the file's format.
 */
#pragma once

#include "worker/worker.h"

/* Replaces the outlook, which is the best new one, if an earlier plan serves. Returns whether it did. */
bool plan_history_recall(const struct worker *stage, struct ledger *ledger, const struct wishes *wishes,
                         struct plan_estimate *outlook);

/* All that a plan was chosen for, but what differs between commands. */
uint64_t plan_history_key(const struct worker *stage, const struct cluster *cluster,
                          const struct wishes *wishes);

/* Adds the stage's plan, as far as the disk allows. It is `sliced` if some rank has slices for it. */
void plan_history_add(const struct worker *stage, bool sliced);
