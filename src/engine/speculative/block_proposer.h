/* Inside the proposer: a round of a block draft. */
#pragma once

#include "engine/scheduler.h"

/* As proposer_propose. The sequences have no draft tokens, and all states up to their last tokens. */
bool block_propose(struct scheduler *scheduler, struct sequence *const *sequences, const size_t *limits,
                   size_t count);
