/* Where a store's missing bytes come from: a whole file on this machine, or range requests to the hub. */
#pragma once

#include <stdatomic.h>

#include "hub/io_pool.h"
#include "hub/repository.h"
#include "hub/store.h"

/* Set the first two members, and zero the rest. */
struct upstream {
    struct store *store;
    const atomic_bool *cancelled; /* or NULL */
    _Atomic uint64_t downloaded;
    struct repository repositories[CREW_THREADS]; /* a connection for each thread, made when it is needed */
    json_t *addresses;                            /* by file: where the hub has redirected to */
};

bool upstream_read(struct upstream *upstream, size_t thread, const struct shard *shard, struct extent extent,
                   char *data);
void upstream_close(struct upstream *upstream);

/* A store_supplier that asks the hub, and needs no context. */
bool upstream_supply(void *context, struct store *store, const struct byte_regions *missing);

/* What one request brings. */
struct byte_range {
    size_t shard;
    struct extent extent;
    size_t first, end; /* only these of the wanted patches may lie in it */
};

/* The most that a request asks for, and the most unwanted bytes that are worth taking to save one. */
uint64_t stretch_longest(const struct store *store);
uint64_t stretch_slack(const struct store *store);

struct byte_ranges {
    struct byte_range *items;
    size_t count, capacity;
};

/* Reorders `wanted`, and covers it with few stretches. Neighbouring patches share one only if their tags
 * are the same when divided by `team`. The caller frees the items. */
bool stretches_plan(struct byte_ranges *stretches, const struct store *store, struct byte_regions *wanted,
                    size_t team);

/* Replaces `parts` with what is wanted of a stretch under one tag. */
bool stretch_parts(const struct byte_range *stretch, const struct byte_regions *wanted, uint64_t tag,
                   struct byte_regions *parts);

/* Appends those parts' bytes, from the stretch's. */
bool stretch_cut(const struct byte_range *stretch, const char *data, const struct byte_regions *parts,
                 struct buffer *out);
