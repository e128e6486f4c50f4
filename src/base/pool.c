#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/affinity.h"
#include "base/memory.h"
#include "base/system.h"

/* Each thread is dealt neighbouring ranges, which it reads as one long stream of memory. Then it helps a few
 * others, so that a slow core holds nobody up.
 *
 * A job starts with one store, whatever the number of threads: each works out its own ranges. It ends in a
 * counter for each team of neighbours, so that no cache line has many writers. */
enum { RANGES_PER_THREAD = 32, TEAM = 8, SPINS_PER_YIELD = 256, CACHE_LINE = 128 };

/* A claim has to wait for the thread's stores, so it takes this part of an owner's remaining ranges at once.
 */
enum { CLAIMED_PART = 3 };

/* What a waiting thread fetches in one turn, and in all: a fraction of any second-level cache. */
enum { FETCH_BYTES = 1 << 10, MOST_FETCHED = 128 << 10 };

/* A ticket is a job's serial number times this, plus a number of ranges. */
enum { TICKET = 1 << 16 };
_Static_assert(POOL_MOST_THREADS *RANGES_PER_THREAD < TICKET, "a ticket holds any number of ranges");

/* Longer than the gaps within a step and between two steps, so that workers sleep only when idle. */
static const double SPIN_SECONDS = 500e-6;

/* A system that keeps moving the caller has its reasons, and is not fought more often than this. */
static const double RETURN_SECONDS = 0.25;

/* How much of its part of the foreseen memory a waiting thread has asked for. */
struct foresight {
    const char *memory;
    size_t done;
};

struct pool_thread {
    alignas(CACHE_LINE) _Atomic uint64_t claimed; /* a ticket: how many of its ranges, in the latest job */
    alignas(CACHE_LINE) atomic_size_t finished;   /* in a team's first: its workers' ranges, of all jobs */
    struct pool *pool;
    pthread_t thread;
};

/* A thread reads the job only after claiming a range of it, and the job stays until that range is reported.
 * So the caller waits for work, never for a thread that happens to be asleep. */
struct pool {
    _Atomic uint64_t ticket; /* the latest job's, with all its ranges */
    pool_work *work;
    void *context;
    size_t count;
    atomic_bool closing;
    _Atomic(const char *) foreseen;
    atomic_size_t foreseen_size;
    alignas(CACHE_LINE) uint64_t jobs;
    struct foresight sight; /* the caller's */
    double returned;        /* when the caller last went to its core */
    size_t owed;            /* what the teams' counters come to once the job is done */
    alignas(CACHE_LINE) atomic_size_t sleepers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    size_t threads, started;
    const struct affinity *affinity;
    struct pool_thread workers[];
};

/* Does what is left of the owner's ranges. A thread that is late for a job finds them all claimed. */
static void take_ranges(struct pool *pool, uint64_t ticket, size_t owner, size_t thread)
{
    size_t ranges = ticket % TICKET, owners = smaller(pool->threads, ranges), done = 0;
    if (owner >= owners)
        return;
    size_t first = ranges * owner / owners, end = ranges * (owner + 1) / owners;
    _Atomic uint64_t *claimed = &pool->workers[owner].claimed;
    for (uint64_t none = ticket - ranges, seen = atomic_load(claimed); seen < none + end - first;) {
        uint64_t before = seen > none ? seen : none;
        size_t range = first + before - none, count = larger((end - range) / CLAIMED_PART, 1);
        if (!atomic_compare_exchange_weak(claimed, &seen, before + count))
            continue;
        pool->work(pool->context, pool->count * range / ranges, pool->count * (range + count) / ranges,
                   thread);
        seen = before + count;
        done += count;
    }
    if (thread == 0)
        pool->owed -= done;
    else if (done)
        atomic_fetch_add(&pool->workers[thread / TEAM * TEAM].finished, done);
}

/* Its own ranges, then its team's, and then those of one thread at each doubling of the distance. The near
 * ones share its caches and memory, and the far ones may have slower cores. */
static void take_part(struct pool *pool, uint64_t ticket, size_t thread)
{
    for (size_t apart = 0; apart < 2 * pool->threads; apart += apart < TEAM ? 1 : apart)
        take_ranges(pool, ticket, thread ^ apart, thread);
}

static bool all_finished(const struct pool *pool)
{
    size_t finished = 0;
    for (size_t first = 0; first < pool->threads; first += TEAM)
        finished += atomic_load(&pool->workers[first].finished);
    return finished == pool->owed;
}

/* A little at a time, so that news is not kept waiting. */
static void look_ahead(const struct pool *pool, size_t thread, struct foresight *sight)
{
    const char *memory = atomic_load_explicit(&pool->foreseen, memory_order_relaxed);
    size_t part = atomic_load_explicit(&pool->foreseen_size, memory_order_relaxed) / pool->threads;
    if (memory != sight->memory)
        *sight = (struct foresight){memory, 0};
    for (size_t end = smaller(sight->done + FETCH_BYTES, smaller(part, MOST_FETCHED)); sight->done < end;
         sight->done += 64)
        __builtin_prefetch(memory + thread * part + sight->done, 0, 2);
}

/* Yielding lets a thread that holds a range run when there are more threads than cores. */
static bool spin(size_t turn)
{
    system_relax();
    return turn % SPINS_PER_YIELD == 0 && sched_yield() == 0;
}

static bool has_news(const struct pool *pool, uint64_t ticket)
{
    return atomic_load(&pool->ticket) != ticket || atomic_load(&pool->closing);
}

static void await_news(struct pool *pool, uint64_t ticket, size_t thread, struct foresight *sight)
{
    double since = 0;
    for (size_t turn = 1; !has_news(pool, ticket); turn++) {
        look_ahead(pool, thread, sight);
        if (!spin(turn))
            continue;
        since = since ? since : clock_now();
        if (clock_now() - since < SPIN_SECONDS)
            continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!has_news(pool, ticket))
            pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
        since = 0;
    }
}

static void wake_workers(struct pool *pool)
{
    if (atomic_load(&pool->sleepers) == 0)
        return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *serve(void *argument)
{
    struct pool_thread *worker = argument;
    struct pool *pool = worker->pool;
    size_t thread = worker - pool->workers;
    if (pool->affinity)
        affinity_apply(pool->affinity, thread);
    struct foresight sight = {0};
    for (uint64_t ticket = 0; !atomic_load(&pool->closing);) {
        await_news(pool, ticket, thread, &sight);
        ticket = atomic_load(&pool->ticket);
        if (thread < ticket % TICKET)
            take_part(pool, ticket, thread);
    }
    return NULL;
}

struct pool *pool_create(size_t threads)
{
    return pool_create_pinned(threads, NULL);
}

struct pool *pool_create_pinned(size_t threads, const struct affinity *affinity)
{
    if (threads < 1 || threads > POOL_MOST_THREADS) {
        error_set("the number of threads must be from 1 to %d, not %zu", POOL_MOST_THREADS, threads);
        return NULL;
    }
    size_t size = round_up(sizeof(struct pool) + threads * sizeof(struct pool_thread), CACHE_LINE);
    struct pool *pool = aligned_alloc(CACHE_LINE, size);
    if (!pool) {
        error_set("out of memory for %zu threads", threads);
        return NULL;
    }
    memset(pool, 0, size);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);

    pool->threads = threads;
    pool->affinity = affinity;
    for (pool->started = 1; pool->started < threads; pool->started++) {
        struct pool_thread *worker = &pool->workers[pool->started];
        worker->pool = pool;
        if (!system_start_thread(&worker->thread, serve, worker))
            break;
    }
    if (pool->started >= threads)
        return pool;
    error_add_context("%zu threads are too many", threads);
    pool_free(pool);
    return NULL;
}

void pool_free(struct pool *pool)
{
    if (!pool)
        return;
    atomic_store(&pool->closing, true);
    wake_workers(pool);
    for (size_t i = 1; i < pool->started; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

size_t pool_threads(const struct pool *pool)
{
    return pool->threads;
}

bool pool_map(const struct pool *pool, struct region *region, size_t size)
{
    if (!region_map(region, size, true))
        return false;
    if (pool->affinity)
        affinity_place(pool->affinity, region->data, region->size);
    return true;
}

/* Elsewhere, the caller is far from its memory and takes a core from workers that are bound there. */
static void pin_caller(struct pool *pool)
{
    if (!pool->affinity || !affinity_strayed(pool->affinity) || clock_now() < pool->returned + RETURN_SECONDS)
        return;
    affinity_return(pool->affinity);
    pool->returned = clock_now();
}

void pool_run(struct pool *pool, size_t count, size_t least, pool_work *work, void *context)
{
    size_t ranges = smaller(count / larger(least, 1), pool->threads * RANGES_PER_THREAD);
    if (ranges < 2 || pool->threads == 1) {
        work(context, 0, count, 0);
        return;
    }
    pin_caller(pool);
    uint64_t ticket = ++pool->jobs * TICKET + ranges;
    pool->owed += ranges;
    pool->work = work;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->ticket, ticket); /* a worker sees it, or we see that it sleeps */
    wake_workers(pool);
    take_part(pool, ticket, 0);
    for (size_t turn = 1; !all_finished(pool); turn++) {
        look_ahead(pool, 0, &pool->sight);
        if (spin(turn) && turn == SPINS_PER_YIELD) /* a whole team may be asleep */
            for (size_t owner = 0; owner < pool->threads; owner++)
                take_ranges(pool, ticket, owner, 0);
    }
}

void pool_foresee(struct pool *pool, const void *memory, size_t size)
{
    atomic_store_explicit(&pool->foreseen, memory, memory_order_relaxed);
    atomic_store_explicit(&pool->foreseen_size, size, memory_order_relaxed);
}

struct trial {
    pool_attempt *attempt;
    void *context;
    atomic_bool failed;
    char message[ERROR_CAPACITY];
};

static void attempt_range(void *context, size_t first, size_t end, size_t thread)
{
    struct trial *trial = context;
    for (size_t item = first; item < end && !atomic_load(&trial->failed); item++)
        if (!trial->attempt(trial->context, item, thread) && !atomic_exchange(&trial->failed, true))
            error_copy(trial->message);
}

bool pool_try(struct pool *pool, size_t count, pool_attempt *attempt, void *context)
{
    struct trial trial = {.attempt = attempt, .context = context};
    pool_run(pool, count, 1, attempt_range, &trial);
    return !atomic_load(&trial.failed) || failure("%s", trial.message);
}
