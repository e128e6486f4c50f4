/* Speculative decoding, inside the scheduler: makes the draft tokens that are worth a step's time, and
 * verifies them as tokens come.
 */
#pragma once

#include "engine/scheduler.h"

/* Sequences that are to have a chunk in the next step. Each has its last token waiting, or else is to go
 * ahead of its steps in flight with draft tokens alone. */
struct decode_batch {
    struct sequence *sequences[MOST_SEQUENCES];
    size_t ends[MOST_SEQUENCES]; /* of their chunks */
    size_t count;
    size_t stages; /* as in struct draft_candidate */
};

/* Whether a sequence with steps in flight and no token waiting might go ahead. */
bool speculation_may_lead(struct scheduler *scheduler, struct sequence *sequence);

/* Sets the batch's ends. One that is not beyond what was sent means no run. */
bool speculation_plan(struct scheduler *scheduler, struct decode_batch *batch);

/* Follows a consumer that had the logits after all `known` tokens, and may have appended one. */
void speculation_verify(struct scheduler *scheduler, struct sequence *sequence, size_t known);

/* Whether draft tokens are likely to gain more for the next step than queueing it ahead would. */
bool speculation_is_promising(const struct scheduler *scheduler, const struct sequence *sequence);
