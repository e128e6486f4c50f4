/* What every rank did during a phase of a benchmark, from their reports before and after it. */
#pragma once

#include "base/system.h"
#include "engine/leader_executor.h"
#include "engine/scheduler.h"

/* The ranks' reports at one time, and how far each rank's clock is ahead of rank 0's. */
struct readings {
    json_t *reports;
    double ahead[GROUP_MOST_RANKS];
    double doubt; /* the most that any of those may be wrong by */
};

struct bench_phase {
    double start, end; /* on rank 0's clock */
    struct readings before, after;
};

/* The ranks must be metered and idle. Free a zeroed phase after a failure too. */
bool phase_begin(struct bench_phase *phase, struct scheduler *scheduler);
bool phase_end(struct bench_phase *phase, struct scheduler *scheduler);
void phase_free(struct bench_phase *phase);

static inline size_t phase_ranks(const struct bench_phase *phase)
{
    return json_array_size(phase->after.reports);
}

/* A member of a rank's worker_report, or NULL. */
const json_t *reading_of(const struct readings *readings, size_t rank, const char *key);

/* Moves a time from a rank's clock to rank 0's. The clocks are taken to drift evenly during the phase. */
double phase_time(const struct bench_phase *phase, size_t rank, double time);
