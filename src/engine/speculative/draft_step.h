/* Inside the proposer: fills and runs a step of the speculator. */
#pragma once

#include "engine/speculative/proposer.h"

static inline size_t model_state_bytes(const struct scheduler *scheduler)
{
    return scheduler->info->model->decoder.state_width * sizeof(float);
}

/* 1 for an MTP layer or EAGLE, which compute a position from the state there and the token after it. */
static inline size_t draft_lookahead(const struct scheduler *scheduler)
{
    return speculator_needs_states(scheduler) && !scheduler->info->speculator.block;
}

struct step draft_step_begin(struct scheduler *scheduler);
void draft_step_add(struct scheduler *scheduler, struct step *step, struct sequence *sequence,
                    struct seq_chunk chunk);

/* Adds rows of input that are zero but for `size` bytes at `offset`. Those are `stride` apart in `bytes`. */
struct input_rows {
    const void *bytes;
    size_t count, offset, size, stride;
};

bool draft_step_add_input(struct scheduler *scheduler, struct input_rows rows);

/* Adds the positions from those that are done up to `end`. */
bool draft_step_add_known(struct scheduler *scheduler, struct step *step, struct sequence *sequence,
                          size_t end);

/* Gives all rows' states, or NULL. */
const float *draft_step_run(struct scheduler *scheduler, const struct step *step);

/* Runs the speculator's head on at most HEAD_ROWS states, and answers a request for each. */
bool draft_step_sample(struct scheduler *scheduler, const float *states,
                       const struct sample_request *requests, size_t count, struct sample *samples);

/* For the token at `position`, as the sequence's own sampling would draw it. NULL takes the likeliest. */
struct sample_request draft_request(const struct scheduler *scheduler, const struct sequence *sequence,
                                    size_t row, size_t position);

/* Logits that are NaN or Inf make a draft token of the lowest grade. */
struct draft_token draft_of_sample(const struct sample *sample);
