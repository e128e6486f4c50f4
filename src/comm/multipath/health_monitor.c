/* A thread that watches a bond's ways, whatever the program does. Each tick it sends a note on every TCP way,
 * and RDMA links have a beat of their own, so silence means that a way is down. Only a way's link knows
 * whether the peer's host still answers, so a peer that is merely frozen is not given up here. */
#include <math.h>
#include <stdio.h>

#include "base/system.h"
#include "comm/multipath/internal.h"

/* When the peer closes one way, it has ended unless it goes on speaking on another. This is the least silence
 * that shows it. */
static const double LEAST_GRACE = 0.5;

/* A new link has this many patiences to be heard, or mending would swamp a host that is merely slow. */
enum { PROBATION = 4 };

/* While pieces wait for credit, they are late by this share of the wait so far. */
static const double NAP_SHARE = 1.0 / 8, SHORTEST_NAP = 200e-6;

/* Times are sums of ticks, so that they do not grow while this rank itself is suspended. */
struct health_monitor {
    struct multipath *bond;
    uint32_t spoiled;             /* ways whose link has changed since pieces last moved */
    double silence, since_closed; /* of all ways; since the peer closed one */
    bool has_news;                /* which goes over every way */
    double note_time, credit_time;
    uint64_t credit;
};

void keeper_wake(struct multipath *bond)
{
    bond->urgent = true;
    pthread_cond_signal(&bond->needed);
}

void keeper_lose(struct multipath *bond)
{
    if (!bond->ended)
        error_copy(bond->loss);
    bond->ended = true;
    pthread_cond_broadcast(&bond->changed);
}

/* The caller holds all locks, and closes the result. The peer may have given its call up just as we took it,
 * so the end of such a link says nothing of the peer, which still has the one before. */
static struct link *take_back(struct link_path *way)
{
    struct link *abandoned = way->facts.link;
    way->facts.link = way->retired;
    way->retired = NULL;
    way->untried = false;
    if (link_was_closed(way->facts.trouble))
        snprintf(way->facts.trouble, sizeof way->facts.trouble, "a new connection was given up");
    return abandoned;
}

/* A link that was replaced stays open until the new one is heard, or the peer might take that for our end. */
static void renew(struct health_monitor *keeper, int index)
{
    struct multipath *bond = keeper->bond;
    struct link_path *way = &bond->ways[index];
    pthread_mutex_lock(&bond->lock);
    bool due = way->broken || way->fresh;
    pthread_mutex_unlock(&bond->lock);
    if (!due)
        return;
    pthread_mutex_lock(&way->reading);
    pthread_mutex_lock(&bond->outgoing.lock);
    pthread_mutex_lock(&bond->lock);
    struct link *link = way->facts.link, *unwanted[2] = {NULL};
    if (way->broken && way->untried && link->heard(link) == way->heard) {
        unwanted[0] = take_back(way);
    } else {
        unwanted[0] = way->retired;
        unwanted[1] = way->broken ? link : NULL;
        way->retired = way->broken ? NULL : link;
        if (way->broken && link_was_closed(way->facts.trouble))
            keeper->since_closed = 0;
        way->facts.link = way->fresh;
        way->untried = way->fresh;
        way->opened = true;
        way->fresh = NULL;
    }
    way->broken = false;
    pthread_mutex_unlock(&bond->lock);
    pthread_mutex_unlock(&bond->outgoing.lock);
    pthread_mutex_unlock(&way->reading);
    way->heard = way->facts.link ? way->facts.link->heard(way->facts.link) : 0;
    way->silence = INFINITY;
    if (way->facts.link)
        way->downtime = -PROBATION * bond->patience;
    keeper->spoiled |= (uint32_t)1 << index;
    keeper->has_news = true;
    links_close(unwanted, 2);
}

static bool is_heard(struct health_monitor *keeper, struct link_path *way, double seconds)
{
    struct link *link = way->facts.link;
    if (!link)
        return false;
    uint64_t heard = link->heard(link);
    way->silence += seconds;
    if (heard != way->heard) {
        way->silence = keeper->silence = 0;
        links_close(&way->retired, 1);
        way->retired = NULL;
        way->untried = false;
    }
    way->heard = heard;
    return way->silence < keeper->bond->patience;
}

static void listen_to_ways(struct health_monitor *keeper, double seconds)
{
    struct multipath *bond = keeper->bond;
    keeper->silence += seconds;
    keeper->since_closed += seconds;
    incoming_sweep(bond, UINT32_MAX);
    uint32_t hearing = 0, ailing = 0;
    for (int way = 0; way < bond->count; way++) {
        renew(keeper, way);
        hearing |= (uint32_t)is_heard(keeper, &bond->ways[way], seconds) << way;
        double *downtime = &bond->ways[way].downtime;
        *downtime = has_way(bond->working & hearing, way) ? 0 : *downtime + seconds;
        ailing |= (uint32_t)(*downtime > bond->patience) << way;
    }
    bond->ailing = ailing;
    if (atomic_exchange(&bond->hearing, hearing) != hearing)
        keeper->has_news = true;
}

/* While no way works, pieces stay where they are, since any may be the first to come back. */
static void steer(struct health_monitor *keeper)
{
    struct multipath *bond = keeper->bond;
    uint32_t working = bond->hearing & bond->peer.hearing;
    if (working == bond->working && !(working && keeper->spoiled))
        return;
    pthread_mutex_lock(&bond->outgoing.lock);
    if (working)
        outgoing_move(bond, working, keeper->spoiled | ~working);
    keeper->has_news = true;
    keeper->spoiled = working ? 0 : keeper->spoiled;
    pthread_mutex_lock(&bond->lock);
    bond->working = working;
    bond->shown = bond->used;
    for (int way = 0; way < bond->count; way++)
        if (has_way(working, way) && !bond->ways[way].broken)
            *bond->ways[way].facts.trouble = '\0';
    pthread_cond_broadcast(&bond->changed);
    pthread_mutex_unlock(&bond->lock);
    pthread_mutex_unlock(&bond->outgoing.lock);
}

/* The caller holds the bond's lock. */
static bool peer_remains(const struct health_monitor *keeper)
{
    const struct multipath *bond = keeper->bond;
    bool open = false;
    for (int way = 0; way < bond->count; way++)
        open = open || bond->ways[way].facts.link || bond->ways[way].fresh;
    double grace = fmax(bond->patience, LEAST_GRACE);
    if (keeper->since_closed < 2 * grace && (!open || keeper->silence >= grace))
        return failure(LINK_CLOSED);
    if (open || keeper->silence < bond->timeout)
        return true;
    struct buffer causes = {0};
    for (const struct link_path *way = bond->ways; way < bond->ways + bond->count; way++)
        buffer_print(&causes, "%s%s: %s", causes.size ? "; " : "", way->facts.name, way->facts.trouble);
    error_set("no cable has led to it for %g s (%s)", bond->timeout, causes.data ? causes.data : "");
    buffer_free(&causes);
    return false;
}

/* Returns when it should next be called. A thread that is sending moves the pieces on itself. */
static double speak(struct health_monitor *keeper, double now)
{
    struct multipath *bond = keeper->bond;
    uint64_t untold = bond->untold;
    if (keeper->has_news || now >= keeper->note_time || untold >= BOND_CREDIT / 4) {
        for (int way = 0; way < bond->count; way++)
            if (keeper->has_news || bond->ways[way].facts.kind == WAY_TCP ||
                (untold && way == bond->quickest))
                bond_note(bond, way);
        keeper->note_time = now + bond->tick;
        keeper->has_news = false;
    }
    if (pthread_mutex_trylock(&bond->outgoing.lock) == 0) {
        outgoing_advance(bond);
        pthread_mutex_unlock(&bond->outgoing.lock);
    }
    if (!bond->outgoing.waiting || keeper->credit != bond->peer.taken)
        keeper->credit_time = now;
    keeper->credit = bond->peer.taken;
    double nap = fmax((now - keeper->credit_time) * NAP_SHARE, SHORTEST_NAP);
    return bond->outgoing.waiting ? fmin(keeper->note_time, now + nap) : keeper->note_time;
}

void *keeper_run(void *argument)
{
    struct multipath *bond = argument;
    struct health_monitor keeper = {.bond = bond, .since_closed = INFINITY};
    for (double last = clock_now(); !bond->ended;) {
        double now = clock_now();
        listen_to_ways(&keeper, fmin(now - last, 1.5 * bond->tick));
        last = now;
        steer(&keeper);
        double wake = speak(&keeper, now);
        pthread_mutex_lock(&bond->lock);
        if (!peer_remains(&keeper))
            keeper_lose(bond);
        else if (!bond->urgent)
            clock_await(&bond->needed, &bond->lock, wake);
        bond->urgent = false;
        pthread_mutex_unlock(&bond->lock);
    }
    return NULL;
}
