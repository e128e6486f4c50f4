/* Threads that share a numbered list of tasks. The caller works too, as thread 0. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { POOL_MOST_THREADS = 1024 };

struct region;
struct affinity;

/* The second puts the workers where an affinity for as many threads says, which must outlive the pool. The
 * caller is moved to the first core when it starts a job, but not left bound. */
struct pool *pool_create(size_t threads);
struct pool *pool_create_pinned(size_t threads, const struct affinity *affinity); /* or NULL */
void pool_free(struct pool *pool);                                                /* takes NULL too */
size_t pool_threads(const struct pool *pool);

/* A dense region for the pool's threads to read, in the memory that is near them. */
bool pool_map(const struct pool *pool, struct region *region, size_t size);

/* Does the items from `first` up to `end`. */
typedef void pool_work(void *context, size_t first, size_t end, size_t thread);

/* Returns when all `count` items are done. They go out in ranges of at least `least`, neighbours to
 * the same thread unless another is free sooner. One thread at a time may call it. */
void pool_run(struct pool *pool, size_t count, size_t least, pool_work *work, void *context);

/* Names the memory that a later job will read from start to end. Threads that have to wait meanwhile fetch
 * the starts of their parts, which keeps the memory busy between jobs. */
void pool_foresee(struct pool *pool, const void *memory, size_t size);

/* pool_run for items that can fail. Stops early, and gives the caller the message of a failure. */
typedef bool pool_attempt(void *context, size_t item, size_t thread);
bool pool_try(struct pool *pool, size_t count, pool_attempt *attempt, void *context);
