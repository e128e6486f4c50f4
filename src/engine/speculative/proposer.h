/* Inside the scheduler: runs the guesser, which is a draft or the prediction layer.
 *
 * It must compute every token, but need not do so at once. While no guess is wanted of it, it falls behind
 * and catches up with many tokens in a step. It does so at the latest before a page joins the kept prefixes.
 */
#pragma once

#include "engine/scheduler.h"

static inline bool has_guesser(const struct scheduler *scheduler)
{
    return scheduler->leader->stage.model->guesser.logits;
}

/* Whether it needs the model's last states for all tokens. */
static inline bool guesser_hears(const struct scheduler *scheduler)
{
    return scheduler->leader->stage.model->guesser.input;
}

/* A draft computes a prompt's runs along with the model, so that it has the same snapshots and windows. Call
 * the first before a run's pages are covered, and the second after the step was sent. */
bool drafter_catch_up(struct scheduler *scheduler, struct sequence *sequence);
bool drafter_follow(struct scheduler *scheduler, const struct step *step);

/* Tells it that the tokens from `position` up to `end` were right, with their last `states`. */
bool drafter_hear(struct scheduler *scheduler, struct sequence *sequence, size_t position, size_t end,
                  const float *states);

/* Whether it can add a guess to a sequence's. */
bool drafter_ready(struct scheduler *scheduler, struct sequence *sequence);

/* Adds one to each of these. */
bool drafter_guess(struct scheduler *scheduler, struct sequence *const *sequences, size_t count);
