#include "hub/io_pool.h"

#include <stdatomic.h>

#include "base/memory.h"
#include "base/system.h"

struct crew {
    size_t count;
    pool_attempt *attempt;
    void *context;
    atomic_size_t hands, next;
    atomic_bool failed;
    char message[ERROR_CAPACITY];
};

static void *take_items(void *context)
{
    struct crew *crew = context;
    size_t thread = crew->hands++;
    for (size_t item; !crew->failed && (item = crew->next++) < crew->count;)
        if (!crew->attempt(crew->context, item, thread) && !atomic_exchange(&crew->failed, true))
            error_copy(crew->message);
    return NULL;
}

bool crew_try(size_t count, pool_attempt *attempt, void *context)
{
    struct crew crew = {.count = count, .attempt = attempt, .context = context};
    pthread_t threads[CREW_THREADS];
    size_t started = 0;
    while (started + 1 < smaller(count, CREW_THREADS) &&
           system_start_thread(&threads[started], take_items, &crew))
        started++;
    take_items(&crew);
    for (size_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    return !crew.failed || failure("%s", crew.message);
}
