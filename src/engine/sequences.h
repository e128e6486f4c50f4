/* Inside the scheduler: one sequence's tokens and pages, apart from the steps that compute them. */
#pragma once

#include "engine/scheduler.h"

static inline struct cached cached_of(struct sequence *sequence, size_t count)
{
    return (struct cached){sequence->tokens.ids, count, sequence->lists};
}

static inline bool keeps_prefixes(const struct scheduler *scheduler)
{
    return scheduler->prefixes.most[REACH_ALL] > 0;
}

static inline size_t waiting_in(const struct sequence *sequence)
{
    return sequence->tokens.count - sequence->sent;
}

/* Gives the sequence the pages with which to compute from what was sent up to `end`. */
bool sequence_cover(struct scheduler *scheduler, struct sequence *sequence, size_t end);

/* Drops its pages, and keeps its tokens. */
void sequence_forget_cache(struct scheduler *scheduler, struct sequence *sequence);

/* Empties it, and tells its listener the thread's error. Returns whether the run goes on. */
bool sequence_fail(struct scheduler *scheduler, struct sequence *sequence, bool passing);
