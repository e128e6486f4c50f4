#include "hub/io_pool.h"

#include <stdatomic.h>

#include "base/memory.h"
#include "base/system.h"

struct io_pool {
    size_t count;
    pool_attempt *attempt;
    void *context;
    atomic_size_t hands, next;
    atomic_bool failed;
    char message[ERROR_CAPACITY];
};

static void *take_items(void *context)
{
    struct io_pool *io_pool = context;
    size_t thread = io_pool->hands++;
    for (size_t item; !io_pool->failed && (item = io_pool->next++) < io_pool->count;)
        if (!io_pool->attempt(io_pool->context, item, thread) && !atomic_exchange(&io_pool->failed, true))
            error_copy(io_pool->message);
    return NULL;
}

bool io_pool_try(size_t count, pool_attempt *attempt, void *context)
{
    struct io_pool io_pool = {.count = count, .attempt = attempt, .context = context};
    pthread_t threads[IO_POOL_THREADS];
    size_t started = 0;
    while (started + 1 < smaller(count, IO_POOL_THREADS) &&
           system_start_thread(&threads[started], take_items, &io_pool))
        started++;
    take_items(&io_pool);
    for (size_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    return !io_pool.failed || failure("%s", io_pool.message);
}
