/* Counts the heap that one piece of work holds, such as a request, and limits it alone and among its kind.
 *
 * A thread's allocations through memory.h are charged to the tracker that it has entered, and
 * `deallocate` refunds them. What is freed in another way stays charged until the tracker closes. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

/* What several trackers share. A zeroed pool has no room. */
struct memory_pool {
    atomic_size_t limit, reserved;
    atomic_size_t untrimmed; /* freed, but perhaps still resident */
};

enum memory_refusal {
    MEMORY_GRANTED,
    MEMORY_TOO_MUCH, /* for one tracker, so trying again is useless */
    MEMORY_IN_USE,   /* by the others */
};

/* Set the pool, and zero the rest. Several threads may enter one tracker. */
struct memory_tracker {
    struct memory_pool *pool;
    atomic_size_t used;
    atomic_size_t reserved; /* of the pool: the most that was used, since freed memory may stay resident */
    _Atomic enum memory_refusal refusal; /* the latest */
};

/* The most that one tracker gets. */
size_t memory_tracker_limit(const struct memory_pool *pool);

/* Either may be NULL: the argument, and the result, which is the tracker that the thread had before. */
struct memory_tracker *memory_tracker_enter(struct memory_tracker *tracker);

/* Makes sure of room for so many more bytes. */
bool memory_tracker_reserve(struct memory_tracker *tracker, size_t bytes);

/* After a failure: if the tracker has refused memory, makes the error say so, with YOKE_TOO_LARGE or
 * YOKE_BUSY. Returns whether it has. */
bool memory_tracker_explain(const struct memory_tracker *tracker);

/* These return to the pool what is not in use now, and everything. No other thread may be in the tracker. */
void memory_tracker_shrink(struct memory_tracker *tracker);
void memory_tracker_close(struct memory_tracker *tracker);

/* For what a library allocates by itself. The first makes sure that the system and the thread's tracker have
 * so many bytes, and charges them. */
bool memory_claim(size_t bytes);
void memory_unclaim(size_t bytes);

/* For allocators. Before allocating, they ask whether the thread's tracker has room. Then they charge the
 * block, and refund it before it is freed. The last two take NULL too. */
bool memory_may_allocate(size_t bytes);
void *memory_charge(void *block);
void memory_refund(void *block);
