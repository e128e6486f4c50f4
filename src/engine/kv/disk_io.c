#include "engine/kv/disk_io.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"

static const double STOP_SECONDS = 2;

struct disk_queue {
    struct disk_item *first, *last;
    size_t bytes, count;
};

struct disk_search {
    struct page_digest *digests;
    size_t first, count;
    struct cache_spec cache_spec;
    struct disk_user user;
    uint64_t number;
};

struct disk_io {
    struct disk_store store;
    size_t buffer_bytes;
    pthread_t threads[2];

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    size_t running;
    bool stopping, abandoned;
    struct disk_queue outgoing, incoming;
    struct disk_search search; /* with digests until the reader takes it up */
    struct disk_progress progress;
};

void disk_item_free(struct disk_item *item)
{
    if (!item)
        return;
    buffer_free(&item->records);
    free(item->digests);
    free(item);
}

static size_t bytes_of(const struct disk_item *item)
{
    return sizeof *item + item->records.size + item->count * sizeof *item->digests;
}

static void push(struct disk_queue *queue, struct disk_item *item)
{
    *(queue->first ? &queue->last->next : &queue->first) = item;
    queue->last = item;
    queue->bytes += bytes_of(item);
    queue->count++;
}

static struct disk_item *pop(struct disk_queue *queue)
{
    struct disk_item *item = queue->first;
    if (item) {
        queue->first = item->next;
        queue->bytes -= bytes_of(item);
        queue->count--;
    }
    return item;
}

static void clear(struct disk_queue *queue)
{
    while (queue->first)
        disk_item_free(pop(queue));
}

static void release(struct disk_io *io)
{
    clear(&io->outgoing);
    clear(&io->incoming);
    pthread_cond_destroy(&io->changed);
    pthread_mutex_destroy(&io->lock);
    free(io->search.digests);
    free(io->store.folder);
    free(io);
}

static void unlock_changed(struct disk_io *io)
{
    pthread_cond_broadcast(&io->changed);
    pthread_mutex_unlock(&io->lock);
}

/* Needs the lock, and lets go of it. */
static void *end_thread(struct disk_io *io)
{
    bool last = --io->running == 0 && io->abandoned;
    unlock_changed(io);
    if (last)
        release(io);
    return NULL;
}

static void carry_out(struct disk_store *store, const struct disk_item *item)
{
    if (item->action == DISK_WRITE)
        disk_store_write(store, &item->key, &item->records);
    for (size_t index = 0; index < item->count; index++)
        for (size_t pool = 0; pool < POOLS; pool++)
            (item->action == DISK_TOUCH ? disk_store_touch : disk_store_remove)(
                store, &(struct disk_key){item->digests[index], pool, index, item->key.user});
}

/* An item stays in the queue until it is written, so that it counts against the buffer. */
static void *keep_writing(void *argument)
{
    struct disk_io *io = argument;
    system_lower_priority();
    pthread_mutex_lock(&io->lock);
    while (!io->abandoned && (io->outgoing.first || !io->stopping)) {
        const struct disk_item *item = io->outgoing.first;
        if (!item) {
            pthread_cond_wait(&io->changed, &io->lock);
            continue;
        }
        pthread_mutex_unlock(&io->lock);
        carry_out(&io->store, item);
        pthread_mutex_lock(&io->lock);
        disk_item_free(pop(&io->outgoing));
    }
    return end_thread(io);
}

/* The first page that a sequence needs from a pool, to go on from `end`. */
static size_t first_needed(const struct disk_search *search, size_t pool, size_t end)
{
    const struct cache_spec *spec = &search->cache_spec;
    if (pool == CACHE_GROUP_FULL)
        return spec->sees_all ? search->first : end;
    if (pool == CACHE_GROUP_WINDOW)
        return spec->window ? window_start(end * PAGE_TOKENS, spec->window) / PAGE_TOKENS : end;
    return end - spec->recurrent;
}

static bool has_page(const struct disk_io *io, const struct disk_search *search, size_t pool, size_t index)
{
    return disk_store_has(&io->store, &(struct disk_key){search->digests[index], pool, index, search->user});
}

static bool has_extras(const struct disk_io *io, const struct disk_search *search, size_t end)
{
    for (size_t pool = CACHE_GROUP_WINDOW; pool < POOLS; pool++)
        for (size_t index = end; index > first_needed(search, pool, end); index--)
            if (!has_page(io, search, pool, index - 1))
                return false;
    return true;
}

static size_t find_end(const struct disk_io *io, const struct disk_search *search)
{
    size_t end = search->first;
    while (end < search->count &&
           (!search->cache_spec.sees_all || has_page(io, search, CACHE_GROUP_FULL, end)))
        end++;
    while (end > search->first && !has_extras(io, search, end))
        end--;
    return end > search->first ? end : 0;
}

static bool is_wanted(const struct disk_io *io, const struct disk_search *search)
{
    return !io->stopping && io->search.number == search->number;
}

/* These two need the lock, and let go of it meanwhile. */
static bool read_page(struct disk_io *io, const struct disk_search *search, size_t pool, size_t index)
{
    while (is_wanted(io, search) && io->incoming.bytes >= io->buffer_bytes)
        pthread_cond_wait(&io->changed, &io->lock);
    if (!is_wanted(io, search))
        return false;
    pthread_mutex_unlock(&io->lock);
    struct disk_item *item = allocate(1, sizeof *item);
    if (item)
        item->key = (struct disk_key){search->digests[index], pool, index, search->user};
    bool ok = item && disk_store_read(&io->store, &item->key, &item->records);
    pthread_mutex_lock(&io->lock);
    if ((ok = ok && is_wanted(io, search)))
        push(&io->incoming, item);
    else
        disk_item_free(item);
    pthread_cond_broadcast(&io->changed);
    return ok;
}

static void serve_search(struct disk_io *io, const struct disk_search *search)
{
    pthread_mutex_unlock(&io->lock);
    size_t end = find_end(io, search);
    pthread_mutex_lock(&io->lock);
    if (is_wanted(io, search))
        io->progress.end = end;
    bool ok = true;
    for (size_t pool = 0; end && pool < POOLS; pool++)
        for (size_t index = first_needed(search, pool, end); ok && index < end; index++)
            ok = read_page(io, search, pool, index);
    if (is_wanted(io, search))
        io->progress = (struct disk_progress){end, .over = true, .failed = !ok};
    pthread_cond_broadcast(&io->changed);
}

static void *keep_reading(void *argument)
{
    struct disk_io *io = argument;
    pthread_mutex_lock(&io->lock);
    while (!io->stopping) {
        struct disk_search search = io->search;
        io->search.digests = NULL;
        if (search.digests)
            serve_search(io, &search);
        else
            pthread_cond_wait(&io->changed, &io->lock);
        free(search.digests);
    }
    return end_thread(io);
}

struct disk_io *disk_io_start(struct disk_store store, size_t buffer_bytes)
{
    struct disk_io *io = allocate(1, sizeof *io);
    if (!io) {
        free(store.folder);
        return NULL;
    }
    *io = (struct disk_io){store, buffer_bytes, .lock = PTHREAD_MUTEX_INITIALIZER,
                           .changed = PTHREAD_COND_INITIALIZER};
    void *(*const bodies[])(void *) = {keep_writing, keep_reading};
    pthread_mutex_lock(&io->lock);
    while (io->running < COUNT_OF(bodies) &&
           system_start_thread(&io->threads[io->running], bodies[io->running], io))
        io->running++;
    bool ok = io->running == COUNT_OF(bodies);
    pthread_mutex_unlock(&io->lock);
    if (ok)
        return io;
    disk_io_stop(io);
    return NULL;
}

void disk_io_stop(struct disk_io *io)
{
    if (!io)
        return;
    pthread_mutex_lock(&io->lock);
    const pthread_t threads[] = {io->threads[0], io->threads[1]};
    size_t count = smaller(io->running, COUNT_OF(threads));
    io->stopping = true;
    pthread_cond_broadcast(&io->changed);
    for (double deadline = clock_now() + STOP_SECONDS; io->running && clock_now() < deadline;)
        clock_await(&io->changed, &io->lock, deadline);
    bool abandoned = io->abandoned = io->running > 0;
    pthread_mutex_unlock(&io->lock);
    for (size_t i = 0; i < count; i++) {
        if (abandoned)
            pthread_detach(threads[i]);
        else
            pthread_join(threads[i], NULL);
    }
    if (!abandoned)
        release(io);
}

bool disk_io_can_write(struct disk_io *io)
{
    pthread_mutex_lock(&io->lock);
    bool has_room = io->outgoing.bytes < io->buffer_bytes;
    pthread_mutex_unlock(&io->lock);
    return has_room;
}

void disk_io_write(struct disk_io *io, struct disk_item *item)
{
    pthread_mutex_lock(&io->lock);
    push(&io->outgoing, item);
    unlock_changed(io);
}

void disk_io_search(struct disk_io *io, struct page_digest *digests, size_t first, size_t count,
                    struct cache_spec cache_spec, struct disk_user user)
{
    pthread_mutex_lock(&io->lock);
    free(io->search.digests);
    io->search = (struct disk_search){digests, first, count, cache_spec, user, io->search.number + 1};
    io->progress = (struct disk_progress){0};
    clear(&io->incoming);
    unlock_changed(io);
}

void disk_io_cancel(struct disk_io *io)
{
    disk_io_search(io, NULL, 0, 0, (struct cache_spec){0}, (struct disk_user){0});
}

struct disk_progress disk_io_await(struct disk_io *io, double deadline)
{
    pthread_mutex_lock(&io->lock);
    while (!io->progress.over && io->incoming.bytes < io->buffer_bytes && clock_now() < deadline)
        clock_await(&io->changed, &io->lock, deadline);
    struct disk_progress progress = io->progress;
    progress.ready = io->incoming.bytes >= io->buffer_bytes;
    progress.items = io->incoming.count;
    pthread_mutex_unlock(&io->lock);
    return progress;
}

struct disk_item *disk_io_take(struct disk_io *io)
{
    pthread_mutex_lock(&io->lock);
    struct disk_item *item = pop(&io->incoming);
    unlock_changed(io);
    return item;
}
