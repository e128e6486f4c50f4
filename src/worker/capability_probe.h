/* Finds out what a job's ranks and links can do, and makes a plan of that. */
#pragma once

#include "worker/worker.h"

/* For rank 0, whose stage is open. Every rank tells its device and memory. They also time their
 * links, and then their devices, all at once and for a few times `seconds`. */
bool survey_lead(const struct worker *stage, const struct ledger *ledger, double seconds,
                 struct cluster *cluster);

/* Another rank's part, on a MESSAGE_SURVEY. */
bool survey_follow(yoke_group *job, const struct stage_settings *settings, const json_t *order);

/* Surveys as far as the wishes and earlier plans leave a choice, and sets the stage's plan. Fails if none
 * fits. */
bool survey_plan(struct worker *stage, const struct wishes *wishes);

/* Adds this build's version to an order that may be a follower's first, and checks it there. */
json_t *survey_stamp(json_t *order);
bool survey_check_stamp(const json_t *order);
