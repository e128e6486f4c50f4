/* A thread that watches a multipath's paths, whatever the program does. Each tick it sends a note on every
 * TCP path, and RDMA links have a beat of their own, so silence means that a path is down. Only a path's link
 * knows whether the peer's host still answers, so a peer that is merely frozen is not given up here. */
#include <math.h>
#include <stdio.h>

#include "base/system.h"
#include "comm/multipath/internal.h"

/* When the peer closes one path, it has ended unless it goes on speaking on another. This is the least
 * silence that shows it. */
static const double LEAST_GRACE = 0.5;

/* A new link has this many patiences to be heard, or mending would swamp a host that is merely slow. */
enum { PROBATION = 4 };

/* While pieces wait for credit, they are late by this share of the wait so far. */
static const double NAP_SHARE = 1.0 / 8, SHORTEST_NAP = 200e-6;

/* Times are sums of ticks, so that they do not grow while this rank itself is suspended. */
struct health_monitor {
    struct multipath *multipath;
    uint32_t spoiled;             /* paths whose link has changed since pieces last moved */
    double silence, since_closed; /* of all paths; since the peer closed one */
    bool has_news;                /* which goes over every path */
    double note_time, credit_time;
    uint64_t credit;
};

void health_monitor_wake(struct multipath *multipath)
{
    multipath->urgent = true;
    pthread_cond_signal(&multipath->needed);
}

void health_monitor_lose(struct multipath *multipath)
{
    if (!multipath->ended)
        error_copy(multipath->loss);
    multipath->ended = true;
    pthread_cond_broadcast(&multipath->changed);
}

/* The caller holds all locks, and closes the result. The peer may have given its call up just as we took it,
 * so the end of such a link says nothing of the peer, which still has the one before. */
static struct link *take_back(struct link_path *path)
{
    struct link *abandoned = path->info.link;
    path->info.link = path->retired;
    path->retired = NULL;
    path->untried = false;
    if (link_was_closed(path->info.trouble))
        snprintf(path->info.trouble, sizeof path->info.trouble, "a new connection was given up");
    return abandoned;
}

/* A link that was replaced stays open until the new one is heard, or the peer might take that for our end. */
static void renew(struct health_monitor *health_monitor, int index)
{
    struct multipath *multipath = health_monitor->multipath;
    struct link_path *path = &multipath->paths[index];
    pthread_mutex_lock(&multipath->lock);
    bool due = path->broken || path->fresh;
    pthread_mutex_unlock(&multipath->lock);
    if (!due)
        return;
    pthread_mutex_lock(&path->reading);
    pthread_mutex_lock(&multipath->outgoing.lock);
    pthread_mutex_lock(&multipath->lock);
    struct link *link = path->info.link, *unwanted[2] = {NULL};
    if (path->broken && path->untried && link->heard(link) == path->heard) {
        unwanted[0] = take_back(path);
    } else {
        unwanted[0] = path->retired;
        unwanted[1] = path->broken ? link : NULL;
        path->retired = path->broken ? NULL : link;
        if (path->broken && link_was_closed(path->info.trouble))
            health_monitor->since_closed = 0;
        path->info.link = path->fresh;
        path->untried = path->fresh;
        path->opened = true;
        path->fresh = NULL;
    }
    path->broken = false;
    pthread_mutex_unlock(&multipath->lock);
    pthread_mutex_unlock(&multipath->outgoing.lock);
    pthread_mutex_unlock(&path->reading);
    path->heard = path->info.link ? path->info.link->heard(path->info.link) : 0;
    path->silence = INFINITY;
    if (path->info.link)
        path->downtime = -PROBATION * multipath->patience;
    health_monitor->spoiled |= (uint32_t)1 << index;
    health_monitor->has_news = true;
    links_close(unwanted, 2);
}

static bool is_heard(struct health_monitor *health_monitor, struct link_path *path, double seconds)
{
    struct link *link = path->info.link;
    if (!link)
        return false;
    uint64_t heard = link->heard(link);
    path->silence += seconds;
    if (heard != path->heard) {
        path->silence = health_monitor->silence = 0;
        links_close(&path->retired, 1);
        path->retired = NULL;
        path->untried = false;
    }
    path->heard = heard;
    return path->silence < health_monitor->multipath->patience;
}

static void listen_to_paths(struct health_monitor *health_monitor, double seconds)
{
    struct multipath *multipath = health_monitor->multipath;
    health_monitor->silence += seconds;
    health_monitor->since_closed += seconds;
    incoming_sweep(multipath, UINT32_MAX);
    uint32_t hearing = 0, ailing = 0;
    for (int path = 0; path < multipath->count; path++) {
        renew(health_monitor, path);
        hearing |= (uint32_t)is_heard(health_monitor, &multipath->paths[path], seconds) << path;
        double *downtime = &multipath->paths[path].downtime;
        *downtime = has_path(multipath->working & hearing, path) ? 0 : *downtime + seconds;
        ailing |= (uint32_t)(*downtime > multipath->patience) << path;
    }
    multipath->ailing = ailing;
    if (atomic_exchange(&multipath->hearing, hearing) != hearing)
        health_monitor->has_news = true;
}

/* While no path works, pieces stay where they are, since any may be the first to come back. */
static void steer(struct health_monitor *health_monitor)
{
    struct multipath *multipath = health_monitor->multipath;
    uint32_t working = multipath->hearing & multipath->peer.hearing;
    if (working == multipath->working && !(working && health_monitor->spoiled))
        return;
    pthread_mutex_lock(&multipath->outgoing.lock);
    if (working)
        outgoing_move(multipath, working, health_monitor->spoiled | ~working);
    health_monitor->has_news = true;
    health_monitor->spoiled = working ? 0 : health_monitor->spoiled;
    pthread_mutex_lock(&multipath->lock);
    multipath->working = working;
    multipath->shown = multipath->used;
    for (int path = 0; path < multipath->count; path++)
        if (has_path(working, path) && !multipath->paths[path].broken)
            *multipath->paths[path].info.trouble = '\0';
    pthread_cond_broadcast(&multipath->changed);
    pthread_mutex_unlock(&multipath->lock);
    pthread_mutex_unlock(&multipath->outgoing.lock);
}

/* The caller holds the multipath's lock. */
static bool peer_remains(const struct health_monitor *health_monitor)
{
    const struct multipath *multipath = health_monitor->multipath;
    bool open = false;
    for (int path = 0; path < multipath->count; path++)
        open = open || multipath->paths[path].info.link || multipath->paths[path].fresh;
    double grace = fmax(multipath->patience, LEAST_GRACE);
    if (health_monitor->since_closed < 2 * grace && (!open || health_monitor->silence >= grace))
        return failure(LINK_CLOSED);
    if (open || health_monitor->silence < multipath->timeout)
        return true;
    struct buffer causes = {0};
    for (const struct link_path *path = multipath->paths; path < multipath->paths + multipath->count; path++)
        buffer_print(&causes, "%s%s: %s", causes.size ? "; " : "", path->info.name, path->info.trouble);
    error_set("no cable has led to it for %g s (%s)", multipath->timeout, causes.data ? causes.data : "");
    buffer_free(&causes);
    return false;
}

/* Returns when it should next be called. A thread that is sending moves the pieces on itself. */
static double speak(struct health_monitor *health_monitor, double now)
{
    struct multipath *multipath = health_monitor->multipath;
    uint64_t untold = multipath->untold;
    if (health_monitor->has_news || now >= health_monitor->note_time || untold >= MULTIPATH_CREDIT / 4) {
        for (int path = 0; path < multipath->count; path++)
            if (health_monitor->has_news || multipath->paths[path].info.kind == PATH_TCP ||
                (untold && path == multipath->quickest))
                multipath_note(multipath, path);
        health_monitor->note_time = now + multipath->tick;
        health_monitor->has_news = false;
    }
    if (pthread_mutex_trylock(&multipath->outgoing.lock) == 0) {
        outgoing_advance(multipath);
        pthread_mutex_unlock(&multipath->outgoing.lock);
    }
    if (!multipath->outgoing.waiting || health_monitor->credit != multipath->peer.taken)
        health_monitor->credit_time = now;
    health_monitor->credit = multipath->peer.taken;
    double nap = fmax((now - health_monitor->credit_time) * NAP_SHARE, SHORTEST_NAP);
    return multipath->outgoing.waiting ? fmin(health_monitor->note_time, now + nap)
                                       : health_monitor->note_time;
}

void *health_monitor_run(void *argument)
{
    struct multipath *multipath = argument;
    struct health_monitor health_monitor = {.multipath = multipath, .since_closed = INFINITY};
    for (double last = clock_now(); !multipath->ended;) {
        double now = clock_now();
        listen_to_paths(&health_monitor, fmin(now - last, 1.5 * multipath->tick));
        last = now;
        steer(&health_monitor);
        double wake = speak(&health_monitor, now);
        pthread_mutex_lock(&multipath->lock);
        if (!peer_remains(&health_monitor))
            health_monitor_lose(multipath);
        else if (!multipath->urgent)
            clock_await(&multipath->needed, &multipath->lock, wake);
        multipath->urgent = false;
        pthread_mutex_unlock(&multipath->lock);
    }
    return NULL;
}
