/* Inside the scheduler: the steps that are in flight. schedule.c makes them, and outputs.c ends them. */
#pragma once

#include "engine/scheduler.h"

/* The oldest has the age 0. */
static inline struct inflight_batch *inflight_at(const struct scheduler *scheduler, size_t age)
{
    return &scheduler->inflight_batches[(scheduler->oldest + age) % scheduler->depth];
}

/* Takes the result of a call to the executor, in which a failure is a fault. */
static inline bool executed(struct scheduler *scheduler, bool ok)
{
    scheduler->broken = !ok;
    return ok;
}

static inline bool await_part(struct scheduler *scheduler, enum part_kind part)
{
    return executed(scheduler, scheduler->executor->backend->wait(scheduler->executor, part));
}

size_t tokens_waiting(const struct scheduler *scheduler);

/* Sends a step if there is work and room for one. */
bool schedule_step(struct scheduler *scheduler);

/* Rows whose logits are computed together. */
struct logits_batch {
    size_t count;
    uint32_t step_rows[HEAD_ROWS];
    struct logits_row {
        struct sequence *sequence;
        size_t position;
    } rows[HEAD_ROWS];
};

/* While the device samples all of a batch, queues the step that takes those tokens, if that pays. */
bool schedule_step_ahead(struct scheduler *scheduler, const struct logits_batch *batch);

/* Ends the oldest step, unless it is not back yet and need not `wait`. */
bool process_step_outputs(struct scheduler *scheduler, bool wait, bool read);

/* Tells the listener that so many more rows are done. */
void report_progress(struct scheduler *scheduler, size_t rows);
