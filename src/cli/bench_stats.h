/* Adds up one phase of a benchmark over its trials: the work against the ranks' limits, energy and time. */
#pragma once

#include "cli/bench_phase.h"

/* In the order of a worker_report's `limits` and `work`. */
enum resource { READ_BYTES, QUANTIZED_PRODUCTS, FLOAT_PRODUCTS, RESOURCES };

struct bench_stats {
    double seconds, tokens;
    size_t ranks;
    struct {
        double work[RESOURCES];
        double joules, metered_seconds;
        json_t *times; /* {name: {seconds, calls}}, or NULL without a profile */
    } of[GROUP_MOST_RANKS];
};

/* A zeroed account is empty. */
bool bench_stats_add(struct bench_stats *account, const struct bench_phase *phase, size_t tokens);
void bench_stats_free(struct bench_stats *account);

/* Of all ranks together. */
double bench_stats_per_token(const struct bench_stats *account, enum resource resource);
double limit_of_ranks(const struct readings *readings, enum resource resource);

/* Of the machines that have counters, or 0. */
double bench_stats_watts(const struct bench_stats *account);

/* {seconds, tokens, ranks: [times]} */
json_t *bench_stats_profile(const struct bench_stats *account);

/* The same as a table for each rank, on stderr. */
void bench_stats_print_profile(const struct bench_stats *account, const char *name, const yoke_group *group);
