#include "comm/multipath.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/multipath/internal.h"

/* Longer than TCP takes to resend a packet twice, so that a little loss moves nothing. */
static const double MOST_PATIENCE = 0.7;
enum { PATIENCES_A_TIMEOUT = 5, TICKS_A_PATIENCE = 4 };

void bond_transmit(struct multipath *bond, int way, const struct iovec *parts, int count, struct trailer trailer)
{
    struct link *link = bond->ways[way].facts.link;
    if (!link)
        return;
    atomic_store_explicit(&bond->untold, 0, memory_order_relaxed);
    trailer.arrived = bond->incoming.arrived;
    trailer.taken = bond->incoming.taken;
    struct iovec all[LINK_MOST_PARTS];
    for (int i = 0; i < count; i++)
        all[i] = parts[i];
    all[count] = (struct iovec){&trailer, sizeof trailer};
    link->send(link, all, count + 1);
}

void bond_note(struct multipath *bond, int way)
{
    bond_transmit(bond, way, NULL, 0,
                  (struct trailer){.number = ++bond->notes,
                                   .hearing = bond->hearing,
                                   .parcel = PARCEL_NOTE,
                                   .next_way = (uint16_t)bond->quickest});
}

static bool settle(struct link *link)
{
    struct multipath *bond = (struct multipath *)link;
    incoming_sweep(bond, UINT32_MAX);
    incoming_discard(bond);
    pthread_mutex_lock(&bond->outgoing.lock);
    outgoing_advance(bond);
    if (bond->untold)
        bond_note(bond, bond->quickest);
    bool done = bond->ended || !bond->outgoing.first;
    pthread_mutex_unlock(&bond->outgoing.lock);
    return done;
}

static void stop_threads(struct multipath *bond)
{
    pthread_mutex_lock(&bond->lock);
    bond->ended = true;
    keeper_wake(bond);
    pthread_cond_broadcast(&bond->changed);
    pthread_mutex_unlock(&bond->lock);
    for (int i = 0; i < bond->mender_count; i++) {
        struct mender *mender = bond->menders[i];
        if (mender->interrupt)
            mender->interrupt(mender);
        pthread_join(mender->thread, NULL);
        mender->free(mender);
    }
    if (bond->has_keeper)
        pthread_join(bond->keeper, NULL);
}

static void close_bond(struct link *link)
{
    struct multipath *bond = (struct multipath *)link;
    stop_threads(bond);
    for (struct link_path *way = bond->ways; way < bond->ways + bond->count; way++) {
        links_close((struct link *[]){way->facts.link, way->fresh, way->retired}, 3);
        buffer_free(&way->parcel);
        pthread_mutex_destroy(&way->reading);
    }
    for (int i = 0; i < TALK_DEPTH; i++)
        buffer_free(&bond->talk.words[i]);
    outgoing_free(&bond->outgoing);
    incoming_free(&bond->incoming);
    pthread_cond_destroy(&bond->changed);
    pthread_cond_destroy(&bond->needed);
    pthread_mutex_destroy(&bond->outgoing.lock);
    pthread_mutex_destroy(&bond->lock);
    free(bond);
}

struct multipath *bond_open(const struct way_facts *ways, int count, double timeout)
{
    struct multipath *bond = allocate(1, sizeof *bond + count * sizeof *bond->ways);
    if (!bond) {
        for (int i = 0; i < count; i++)
            links_close(&ways[i].link, 1);
        return NULL;
    }
    bond->link = (struct link){
        .send = outgoing_send, .receive = incoming_receive, .settle = settle, .close = close_bond};
    bond->count = count;
    bond->timeout = timeout;
    bond->patience = fmin(timeout / PATIENCES_A_TIMEOUT, MOST_PATIENCE);
    bond->tick = bond->patience / TICKS_A_PATIENCE;
    pthread_mutex_init(&bond->lock, NULL);
    pthread_mutex_init(&bond->outgoing.lock, NULL);
    pthread_cond_init(&bond->changed, NULL);
    pthread_cond_init(&bond->needed, NULL);
    uint32_t open = 0;
    for (int i = 0; i < count; i++) {
        bond->ways[i].facts = ways[i];
        bond->ways[i].opened = ways[i].link;
        pthread_mutex_init(&bond->ways[i].reading, NULL);
        open |= (uint32_t)bond->ways[i].opened << i;
    }
    bond->hearing = open;
    bond->working = open;
    bond->peer.hearing = open;
    outgoing_move(bond, open, 0);
    bond->shown = bond->used;
    bond->incoming.next_way = bond->quickest;
    talk_start(bond);
    if ((bond->has_keeper = system_start_thread(&bond->keeper, keeper_run, bond)))
        return bond;
    close_bond(&bond->link);
    return NULL;
}

struct link *bond_link(struct multipath *bond)
{
    return &bond->link;
}

static void describe_used(const struct multipath *bond, uint32_t used, struct buffer *text)
{
    const struct way_facts *first = &bond->ways[__builtin_ctz(used)].facts;
    int count = __builtin_popcount(used);
    buffer_append_text(text, first->kind == WAY_RDMA ? "RDMA" : "TCP");
    if (count > 1)
        buffer_print(text, " over %d cables", count);
    bool measured = count > 1;
    for (int i = 0; i < bond->count; i++)
        measured = measured && (!has_way(used, i) || bond->ways[i].facts.gauge.speed > 0);
    for (int i = 0, told = 0; measured && i < bond->count; i++) {
        if (!has_way(used, i))
            continue;
        told++;
        buffer_print(text, "%s%.3g%s", told > 1 ? " + " : " (", bond->ways[i].facts.gauge.speed * 8e-9,
                     told < count ? "" : " Gbit/s)");
    }
    if (first->encrypted)
        buffer_append_text(text, ", encrypted");
}

void bond_describe(struct multipath *bond, struct buffer *text)
{
    pthread_mutex_lock(&bond->lock);
    describe_used(bond, bond->shown, text);
    for (int i = 0; i < bond->count; i++) {
        const struct link_path *way = &bond->ways[i];
        /* A peer that has left did not take the cables down. */
        if (!has_way(bond->working, i) && !(way->opened && link_was_closed(way->facts.trouble)))
            buffer_print(text, "; %s %s%s%s", way->facts.name, way->opened ? "is down" : "failed",
                         *way->facts.trouble ? ": " : "", way->facts.trouble);
    }
    pthread_mutex_unlock(&bond->lock);
}

static void *mend(void *argument)
{
    struct mender *mender = argument;
    mender->run(mender);
    return NULL;
}

bool bond_employ(struct multipath *bond, struct mender *mender)
{
    mender->bond = bond;
    if (!system_start_thread(&mender->thread, mend, mender)) {
        mender->free(mender);
        return false;
    }
    bond->menders[bond->mender_count++] = mender;
    return true;
}

const atomic_bool *bond_ended(const struct multipath *bond)
{
    return &bond->ended;
}

bool bond_pause(struct multipath *bond, double seconds)
{
    pthread_mutex_lock(&bond->lock);
    for (double end = clock_now() + seconds; !bond->ended && clock_now() < end;)
        clock_await(&bond->changed, &bond->lock, end);
    pthread_mutex_unlock(&bond->lock);
    return !bond->ended;
}

uint32_t bond_working(const struct multipath *bond)
{
    return bond->working;
}

uint32_t bond_ailing(const struct multipath *bond)
{
    return bond->ailing;
}

void bond_replace(struct multipath *bond, int way, struct link *link)
{
    pthread_mutex_lock(&bond->lock);
    struct link *unused = bond->ways[way].fresh;
    bond->ways[way].fresh = link;
    bond->ailing &= ~((uint32_t)1 << way);
    keeper_wake(bond);
    pthread_mutex_unlock(&bond->lock);
    links_close(&unused, 1);
}
