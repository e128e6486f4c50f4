/* Finds out what a job's ranks and links can do, and makes a plan of that. */
#pragma once

#include "worker/worker.h"

/* For rank 0, whose stage is open. Every rank tells its device and memory. They also time their
 * links, and then their devices, all at once and for a few times `seconds`. */
bool capability_probe_lead(const struct worker *worker, const struct cost_table *cost_table, double seconds,
                           struct cluster *cluster);

/* Another rank's part, on a MESSAGE_PROBE. `held` is the device of its last job, or NULL. */
bool capability_probe_follow(yoke_group *job, const struct worker_settings *settings,
                             const struct device *held, const json_t *order);

/* Probes as far as the options and earlier plans leave a choice, and sets the stage's plan, or else its
 * `needless_rank`. Fails if none fits. */
bool capability_probe_plan(struct worker *worker, const struct plan_options *plan_options);

/* Adds this build's version to an order that may be a follower's first, and checks it there. */
json_t *protocol_stamp(json_t *order);
bool protocol_check_stamp(const json_t *order);

/* As planner_choose, but until the model fits it leaves out the vision tower, and then a speculator that
 * nobody asked for. The cost table is made anew for that. */
bool capability_probe_choose(struct worker *worker, struct cost_table *cost_table,
                             const struct cluster *cluster, const struct plan_options *plan_options,
                             struct plan_estimate *estimate);
