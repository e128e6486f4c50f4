#include "comm/multipath.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/multipath/internal.h"

/* Longer than TCP takes to resend a packet twice, so that a little loss moves nothing. */
static const double MOST_PATIENCE = 0.7;
enum { PATIENCES_A_TIMEOUT = 5, TICKS_A_PATIENCE = 4 };

void multipath_transmit(struct multipath *multipath, int path, const struct iovec *parts, int count,
                        struct trailer trailer)
{
    struct link *link = multipath->paths[path].info.link;
    if (!link)
        return;
    atomic_store_explicit(&multipath->untold, 0, memory_order_relaxed);
    trailer.arrived = multipath->incoming.arrived;
    trailer.taken = multipath->incoming.taken;
    struct iovec all[LINK_MOST_PARTS];
    for (int i = 0; i < count; i++)
        all[i] = parts[i];
    all[count] = (struct iovec){&trailer, sizeof trailer};
    link->send(link, all, count + 1);
}

void multipath_note(struct multipath *multipath, int path)
{
    multipath_transmit(multipath, path, NULL, 0,
                       (struct trailer){.number = ++multipath->notes,
                                        .hearing = multipath->hearing,
                                        .stripe_buffer = STRIPE_BUFFER_NOTE,
                                        .next_path = (uint16_t)multipath->quickest});
}

static bool settle(struct link *link)
{
    struct multipath *multipath = (struct multipath *)link;
    incoming_sweep(multipath, UINT32_MAX);
    incoming_discard(multipath);
    pthread_mutex_lock(&multipath->outgoing.lock);
    outgoing_advance(multipath);
    if (multipath->untold)
        multipath_note(multipath, multipath->quickest);
    bool done = multipath->ended || !multipath->outgoing.first;
    pthread_mutex_unlock(&multipath->outgoing.lock);
    return done;
}

static void stop_threads(struct multipath *multipath)
{
    pthread_mutex_lock(&multipath->lock);
    multipath->ended = true;
    health_monitor_wake(multipath);
    pthread_cond_broadcast(&multipath->changed);
    pthread_mutex_unlock(&multipath->lock);
    for (int i = 0; i < multipath->reconnector_count; i++) {
        struct reconnector *reconnector = multipath->reconnectors[i];
        if (reconnector->interrupt)
            reconnector->interrupt(reconnector);
        pthread_join(reconnector->thread, NULL);
        reconnector->free(reconnector);
    }
    if (multipath->has_health_monitor)
        pthread_join(multipath->health_monitor, NULL);
}

static void close_multipath(struct link *link)
{
    struct multipath *multipath = (struct multipath *)link;
    stop_threads(multipath);
    for (struct link_path *path = multipath->paths; path < multipath->paths + multipath->count; path++) {
        links_close((struct link *[]){path->info.link, path->fresh, path->retired}, 3);
        buffer_free(&path->stripe_buffer);
        pthread_mutex_destroy(&path->reading);
    }
    for (int i = 0; i < TALK_DEPTH; i++)
        buffer_free(&multipath->talk.words[i]);
    outgoing_free(&multipath->outgoing);
    incoming_free(&multipath->incoming);
    pthread_cond_destroy(&multipath->changed);
    pthread_cond_destroy(&multipath->needed);
    pthread_mutex_destroy(&multipath->outgoing.lock);
    pthread_mutex_destroy(&multipath->lock);
    free(multipath);
}

struct multipath *multipath_open(const struct path_info *paths, int count, double timeout)
{
    struct multipath *multipath = allocate(1, sizeof *multipath + count * sizeof *multipath->paths);
    if (!multipath) {
        for (int i = 0; i < count; i++)
            links_close(&paths[i].link, 1);
        return NULL;
    }
    multipath->link = (struct link){
        .send = outgoing_send, .receive = incoming_receive, .settle = settle, .close = close_multipath};
    multipath->count = count;
    multipath->timeout = timeout;
    multipath->patience = fmin(timeout / PATIENCES_A_TIMEOUT, MOST_PATIENCE);
    multipath->tick = multipath->patience / TICKS_A_PATIENCE;
    pthread_mutex_init(&multipath->lock, NULL);
    pthread_mutex_init(&multipath->outgoing.lock, NULL);
    pthread_cond_init(&multipath->changed, NULL);
    pthread_cond_init(&multipath->needed, NULL);
    uint32_t open = 0;
    for (int i = 0; i < count; i++) {
        multipath->paths[i].info = paths[i];
        multipath->paths[i].opened = paths[i].link;
        pthread_mutex_init(&multipath->paths[i].reading, NULL);
        open |= (uint32_t)multipath->paths[i].opened << i;
    }
    multipath->hearing = open;
    multipath->working = open;
    multipath->peer.hearing = open;
    outgoing_move(multipath, open, 0);
    multipath->shown = multipath->used;
    multipath->incoming.next_path = multipath->quickest;
    talk_start(multipath);
    if ((multipath->has_health_monitor =
             system_start_thread(&multipath->health_monitor, health_monitor_run, multipath)))
        return multipath;
    close_multipath(&multipath->link);
    return NULL;
}

struct link *multipath_link(struct multipath *multipath)
{
    return &multipath->link;
}

static void describe_used(const struct multipath *multipath, uint32_t used, struct buffer *text)
{
    const struct path_info *first = &multipath->paths[__builtin_ctz(used)].info;
    int count = __builtin_popcount(used);
    buffer_append_text(text, first->kind == PATH_RDMA ? "RDMA" : "TCP");
    if (count > 1)
        buffer_print(text, " over %d cables", count);
    bool measured = count > 1;
    for (int i = 0; i < multipath->count; i++)
        measured = measured && (!has_path(used, i) || multipath->paths[i].info.link_benchmark.speed > 0);
    for (int i = 0, told = 0; measured && i < multipath->count; i++) {
        if (!has_path(used, i))
            continue;
        told++;
        buffer_print(text, "%s%.3g%s", told > 1 ? " + " : " (",
                     multipath->paths[i].info.link_benchmark.speed * 8e-9, told < count ? "" : " Gbit/s)");
    }
    if (first->encrypted)
        buffer_append_text(text, ", encrypted");
}

void multipath_describe(struct multipath *multipath, struct buffer *text)
{
    pthread_mutex_lock(&multipath->lock);
    describe_used(multipath, multipath->shown, text);
    for (int i = 0; i < multipath->count; i++) {
        const struct link_path *path = &multipath->paths[i];
        /* A peer that has left did not take the cables down. */
        if (!has_path(multipath->working, i) && !(path->opened && link_was_closed(path->info.trouble)))
            buffer_print(text, "; %s %s%s%s", path->info.name, path->opened ? "is down" : "failed",
                         *path->info.trouble ? ": " : "", path->info.trouble);
    }
    pthread_mutex_unlock(&multipath->lock);
}

static void *mend(void *argument)
{
    struct reconnector *reconnector = argument;
    reconnector->run(reconnector);
    return NULL;
}

bool multipath_employ(struct multipath *multipath, struct reconnector *reconnector)
{
    reconnector->multipath = multipath;
    if (!system_start_thread(&reconnector->thread, mend, reconnector)) {
        reconnector->free(reconnector);
        return false;
    }
    multipath->reconnectors[multipath->reconnector_count++] = reconnector;
    return true;
}

const atomic_bool *multipath_ended(const struct multipath *multipath)
{
    return &multipath->ended;
}

bool multipath_pause(struct multipath *multipath, double seconds)
{
    pthread_mutex_lock(&multipath->lock);
    for (double end = clock_now() + seconds; !multipath->ended && clock_now() < end;)
        clock_await(&multipath->changed, &multipath->lock, end);
    pthread_mutex_unlock(&multipath->lock);
    return !multipath->ended;
}

uint32_t multipath_working(const struct multipath *multipath)
{
    return multipath->working;
}

uint32_t multipath_ailing(const struct multipath *multipath)
{
    return multipath->ailing;
}

void multipath_replace(struct multipath *multipath, int path, struct link *link)
{
    pthread_mutex_lock(&multipath->lock);
    struct link *unused = multipath->paths[path].fresh;
    multipath->paths[path].fresh = link;
    multipath->ailing &= ~((uint32_t)1 << path);
    health_monitor_wake(multipath);
    pthread_mutex_unlock(&multipath->lock);
    links_close(&unused, 1);
}
