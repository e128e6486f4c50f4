/* Inside the scheduler: runs the speculator, which is a draft model, a draft head or the MTP layer.
 *
 * It must compute every token, but need not do so at once. While no draft token is wanted of it, it falls
 * behind and catches up with many tokens in a step. It does so at the latest before a page joins the cached
 * prefixes.
 */
#pragma once

#include "engine/scheduler.h"

static inline bool has_speculator(const struct scheduler *scheduler)
{
    return scheduler->info->speculator.present;
}

/* Whether it needs the model's last states for all tokens. */
static inline bool speculator_needs_states(const struct scheduler *scheduler)
{
    return scheduler->info->speculator.needs_states;
}

/* A draft model computes a prompt's chunks along with the model, so that it has the same snapshots and
 * windows. Call the first before a chunk's pages are covered, and the second after the step was sent. */
bool proposer_catch_up(struct scheduler *scheduler, struct sequence *sequence);
bool proposer_follow(struct scheduler *scheduler, const struct step *step);

/* Tells it that the tokens from `position` up to `end` were right, with their last `states`. */
bool proposer_take_states(struct scheduler *scheduler, struct sequence *sequence, size_t position, size_t end,
                          const float *states);

/* Whether it can add a draft token to a sequence's. */
bool proposer_ready(struct scheduler *scheduler, struct sequence *sequence);

/* Adds one to each of these, or a block of at most its `limits`. */
bool proposer_propose(struct scheduler *scheduler, struct sequence *const *sequences, const size_t *limits,
                      size_t count);
