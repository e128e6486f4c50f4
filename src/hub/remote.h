/* Where a store's missing bytes come from: a whole file on this machine, or range requests to the hub. */
#pragma once

#include <stdatomic.h>

#include "hub/io_pool.h"
#include "hub/repository.h"
#include "hub/store.h"

/* Set the first two members, and zero the rest. */
struct remote {
    struct store *store;
    const atomic_bool *cancelled; /* or NULL */
    _Atomic uint64_t downloaded;
    struct repository
        repositories[IO_POOL_THREADS]; /* a connection for each thread, made when it is needed */
    json_t *addresses;                 /* by file: where the hub has redirected to */
};

bool remote_read(struct remote *remote, size_t thread, const struct shard *shard, struct extent extent,
                 char *data);
void remote_close(struct remote *remote);

/* A store_supplier that asks the hub, and needs no context. */
bool remote_provide(void *context, struct store *store, const struct byte_regions *missing);

/* What one request brings. */
struct byte_range {
    size_t shard;
    struct extent extent;
    size_t first, end; /* only these of the wanted regions may lie in it */
};

/* The most that a request asks for, and the most unwanted bytes that are worth taking to save one. */
uint64_t range_longest(const struct store *store);
uint64_t range_slack(const struct store *store);

struct byte_ranges {
    struct byte_range *items;
    size_t count, capacity;
};

/* Reorders `wanted`, and covers it with few ranges. Neighbouring regions share one only if their tags
 * are the same when divided by `team`. The caller frees the items. */
bool ranges_plan(struct byte_ranges *ranges, const struct store *store, struct byte_regions *wanted,
                 size_t team);

/* Replaces `parts` with what is wanted of a range under one tag. */
bool range_parts(const struct byte_range *range, const struct byte_regions *wanted, uint64_t tag,
                 struct byte_regions *parts);

/* Appends those parts' bytes, from the range's. */
bool range_cut(const struct byte_range *range, const char *data, const struct byte_regions *parts,
               struct buffer *out);
