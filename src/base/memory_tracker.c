#include "base/memory_tracker.h"

#include "base/memory.h"
#include "base/system.h"

enum {
    BLOCK_HEADER = 16,     /* what malloc adds */
    SMALL_BYTES = 1 << 20, /* a quarter of a pool is left to trackers below this */
    UNTRIMMED_PARTS = 16,  /* one of so many parts of a pool is for memory that was freed */
};

static _Thread_local struct memory_tracker *current;

size_t memory_tracker_limit(const struct memory_pool *pool)
{
    return pool->limit / 2;
}

struct memory_tracker *memory_tracker_enter(struct memory_tracker *tracker)
{
    struct memory_tracker *before = current;
    current = tracker;
    return before;
}

static size_t ceiling_for(const struct memory_pool *pool, size_t bytes)
{
    size_t limit = pool->limit;
    return bytes > SMALL_BYTES ? limit / 4 * 3 : limit - limit / UNTRIMMED_PARTS;
}

/* Reserves `bytes` in all, unless the pool would then be above `ceiling`. */
static bool raise_reservation(struct memory_tracker *tracker, size_t bytes, size_t ceiling)
{
    for (size_t reserved = tracker->reserved; reserved < bytes;) {
        size_t more = bytes - reserved;
        bool fits = atomic_fetch_add(&tracker->pool->reserved, more) + more <= ceiling;
        if (fits && atomic_compare_exchange_strong(&tracker->reserved, &reserved, bytes))
            break;
        tracker->pool->reserved -= more;
        if (!fits)
            return false;
    }
    return true;
}

bool memory_tracker_reserve(struct memory_tracker *tracker, size_t bytes)
{
    size_t used = tracker->used, limit = memory_tracker_limit(tracker->pool);
    if (used > limit || bytes > limit - used)
        tracker->refusal = MEMORY_TOO_MUCH;
    else if (!raise_reservation(tracker, used + bytes, ceiling_for(tracker->pool, used + bytes)))
        tracker->refusal = MEMORY_IN_USE;
    else
        return true;
    return failure("out of memory: %zu more bytes are beyond the limit", bytes);
}

bool memory_tracker_explain(const struct memory_tracker *tracker)
{
    enum memory_refusal refusal = tracker ? tracker->refusal : MEMORY_GRANTED;
    if (refusal == MEMORY_GRANTED)
        return false;
    if (refusal == MEMORY_TOO_MUCH)
        error_set(
            "the request needs more than the %.3g MB of memory that one may hold; send less, or lower n, "
            "max_tokens or top_logprobs",
            (double)memory_tracker_limit(tracker->pool) / 1e6);
    else
        error_set("other requests hold the memory that this one needs; try again");
    error_set_code(refusal == MEMORY_TOO_MUCH ? YOKE_TOO_LARGE : YOKE_BUSY);
    return true;
}

void memory_tracker_shrink(struct memory_tracker *tracker)
{
    struct memory_pool *pool = tracker->pool;
    size_t spare = tracker->reserved - smaller(tracker->used, tracker->reserved);
    if (atomic_fetch_add(&pool->untrimmed, spare) + spare > pool->limit / UNTRIMMED_PARTS) {
        pool->untrimmed = 0;
        system_trim_heap();
    }
    tracker->reserved -= spare;
    pool->reserved -= spare;
}

void memory_tracker_close(struct memory_tracker *tracker)
{
    tracker->used = 0;
    memory_tracker_shrink(tracker);
}

bool memory_may_allocate(size_t bytes)
{
    return !current || memory_tracker_reserve(current, bytes);
}

static void charge(size_t bytes)
{
    if (current)
        raise_reservation(current, atomic_fetch_add(&current->used, bytes) + bytes, SIZE_MAX);
}

bool memory_claim(size_t bytes)
{
    void *trial = allocate(bytes, 1);
    if (!trial)
        return false;
    deallocate(trial);
    charge(bytes);
    return true;
}

/* The memory may be older than the tracker. */
void memory_unclaim(size_t bytes)
{
    size_t used = current ? current->used : 0;
    while (used && !atomic_compare_exchange_weak(&current->used, &used, used - smaller(bytes, used)))
        ;
}

void *memory_charge(void *block)
{
    if (current && block)
        charge(system_block_size(block) + BLOCK_HEADER);
    return block;
}

void memory_refund(void *block)
{
    if (current && block)
        memory_unclaim(system_block_size(block) + BLOCK_HEADER);
}
