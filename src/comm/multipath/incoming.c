/* Puts messages together from pieces that come over any way, in any order, or twice. The receiving thread
 * reads the one way on which the next piece is due, and the keeper looks after the others. */
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/multipath/internal.h"

enum { NEWSWORTHY_COST = 2 << 20 }; /* less can wait for a piece to carry it, or for the next tick */

static struct reassembly_slot *slot_of(struct incoming *incoming, uint64_t number)
{
    return &incoming->slots[number % MOST_UNREAD_PIECES];
}

/* From here to assemble, calls need the bond's lock. */
static bool file_piece(struct multipath *bond, const struct trailer *trailer, struct buffer *data)
{
    struct incoming *incoming = &bond->incoming;
    struct reassembly_slot *slot = slot_of(incoming, trailer->number);
    if (trailer->number < incoming->arrived)
        return true;
    if (trailer->number - incoming->first >= MOST_UNREAD_PIECES || trailer->next_way >= bond->count ||
        trailer->message_size > LINK_LARGEST_MESSAGE)
        return failure("it sent a piece that belongs to no message");
    if (slot->full)
        return true;
    *slot = (struct reassembly_slot){*data, trailer->message_size, trailer->next_way, true};
    *data = incoming->spare_count ? incoming->spares[--incoming->spare_count] : (struct buffer){0};
    bond->untold += piece_cost(slot->data.size);
    while (incoming->arrived - incoming->first < MOST_UNREAD_PIECES &&
           slot_of(incoming, incoming->arrived)->full)
        incoming->arrived++;
    return true;
}

/* The ways may overtake each other, so only the latest news counts. A note where the next message is due
 * says whether it still is. */
static void file_note(struct multipath *bond, int way, const struct trailer *trailer)
{
    struct incoming *incoming = &bond->incoming;
    if (way == incoming->next_way && incoming->message.size == 0 && trailer->next_way < bond->count)
        incoming->next_way = trailer->next_way;
    if (trailer->number <= bond->peer.note)
        return;
    bond->peer.note = trailer->number;
    if (atomic_exchange(&bond->peer.hearing, trailer->hearing) != trailer->hearing)
        keeper_wake(bond);
}

static bool file(struct multipath *bond, int way, struct buffer *parcel)
{
    struct trailer trailer;
    if (parcel->size < sizeof trailer)
        return failure("it sent a piece without a number");
    memcpy(&trailer, parcel->data + parcel->size - sizeof trailer, sizeof trailer);
    buffer_truncate(parcel, parcel->size - sizeof trailer);
    if (trailer.arrived > bond->peer.arrived)
        bond->peer.arrived = trailer.arrived;
    if (trailer.taken > bond->peer.taken)
        bond->peer.taken = trailer.taken;
    if (trailer.parcel == PARCEL_PIECE)
        return file_piece(bond, &trailer, parcel);
    if (trailer.parcel == PARCEL_TALK)
        talk_hear(bond, &trailer, parcel);
    else
        file_note(bond, way, &trailer);
    return true;
}

static void release_first(struct multipath *bond, size_t size)
{
    struct incoming *incoming = &bond->incoming;
    struct reassembly_slot *slot = slot_of(incoming, incoming->first++);
    incoming->next_way = slot->next_way;
    incoming->taken += piece_cost(size);
    bond->untold += piece_cost(size);
    if (incoming->spare_count < SPARE_BUFFERS && slot->data.capacity <= BOND_CREDIT)
        incoming->spares[incoming->spare_count++] = slot->data;
    else
        buffer_free(&slot->data);
    *slot = (struct reassembly_slot){0};
}

/* Takes one piece, and says whether that made `message` whole. A message of one piece is not copied. */
static enum arrival assemble(struct multipath *bond, struct buffer *message)
{
    struct incoming *incoming = &bond->incoming;
    struct reassembly_slot *slot = slot_of(incoming, incoming->first);
    size_t size = slot->data.size, total = incoming->message.size + size;
    bool alone = incoming->message.size == 0 && size == slot->message_size;
    bool whole = total == slot->message_size;
    bool ok = alone || ((total <= slot->message_size || failure("it sent a piece that is too long")) &&
                        reserve(&incoming->message.data, &incoming->message.capacity,
                                (size_t)slot->message_size + 1, 1) &&
                        buffer_append(&incoming->message, slot->data.data, size));
    if (!ok) {
        keeper_lose(bond);
        return LOST;
    }
    if (whole)
        link_hand_over(alone ? &slot->data : &incoming->message, message);
    release_first(bond, size);
    return whole ? ARRIVED : LATE;
}

static bool is_readable(const struct link_path *way)
{
    return way->facts.link && !way->broken;
}

/* The caller holds the way's `reading`. Returns whether anything came. */
static bool read_way(struct multipath *bond, int index, double deadline)
{
    struct link_path *way = &bond->ways[index];
    struct link *link = way->facts.link;
    enum arrival arrival = is_readable(way) ? link->receive(link, &way->parcel, deadline) : LATE;
    if (arrival == LATE)
        return false;
    pthread_mutex_lock(&bond->lock);
    bool ok = arrival == ARRIVED && file(bond, index, &way->parcel);
    if (!ok) {
        snprintf(way->facts.trouble, sizeof way->facts.trouble, "%.*s", (int)sizeof way->facts.trouble - 1,
                 error_message());
        way->broken = true;
        keeper_wake(bond);
    }
    pthread_mutex_unlock(&bond->lock);
    if (ok && bond->untold >= NEWSWORTHY_COST)
        bond_note(bond, index);
    return ok;
}

void incoming_sweep(struct multipath *bond, uint32_t ways)
{
    for (int way = 0; way < bond->count; way++) {
        if (!has_way(ways, way) || pthread_mutex_trylock(&bond->ways[way].reading) != 0)
            continue;
        for (int turn = 0; turn < MOST_UNREAD_PIECES && read_way(bond, way, 0);)
            turn++;
        pthread_mutex_unlock(&bond->ways[way].reading);
    }
}

/* Waits for a tick at most, since the piece may come another way. The caller holds the bond's lock. */
static bool await_piece(struct multipath *bond, double deadline)
{
    struct incoming *incoming = &bond->incoming;
    int index = has_way(bond->working, incoming->next_way) ? incoming->next_way : bond->quickest;
    struct link_path *way = &bond->ways[index];
    deadline = deadline > 0 ? fmin(deadline, clock_now() + bond->tick) : 0;
    if (!is_readable(way) || way->fresh) {
        if (deadline > 0)
            clock_await(&bond->changed, &bond->lock, deadline);
        return false;
    }
    pthread_mutex_unlock(&bond->lock);
    pthread_mutex_lock(&way->reading);
    bool came = incoming->first < incoming->arrived || read_way(bond, index, deadline);
    pthread_mutex_unlock(&way->reading);
    pthread_mutex_lock(&bond->lock);
    return came;
}

enum arrival incoming_receive(struct link *link, struct buffer *message, double deadline)
{
    struct multipath *bond = (struct multipath *)link;
    struct incoming *incoming = &bond->incoming;
    enum arrival arrival = LATE;
    pthread_mutex_lock(&bond->lock);
    while (arrival == LATE) {
        if (incoming->first < incoming->arrived)
            arrival = assemble(bond, message);
        else if (bond->ended)
            arrival = LOST;
        else if (!await_piece(bond, deadline) && (deadline <= 0 || clock_now() >= deadline))
            break;
    }
    if (arrival == LOST)
        error_set("%s", bond->loss);
    else if (bond->untold >= BOND_CREDIT / 4)
        keeper_wake(bond);
    pthread_mutex_unlock(&bond->lock);
    return arrival;
}

void incoming_discard(struct multipath *bond)
{
    struct incoming *incoming = &bond->incoming;
    pthread_mutex_lock(&bond->lock);
    while (incoming->first < incoming->arrived)
        release_first(bond, slot_of(incoming, incoming->first)->data.size);
    pthread_mutex_unlock(&bond->lock);
}

void incoming_free(struct incoming *incoming)
{
    for (int i = 0; i < MOST_UNREAD_PIECES; i++)
        buffer_free(&incoming->slots[i].data);
    while (incoming->spare_count)
        buffer_free(&incoming->spares[--incoming->spare_count]);
    buffer_free(&incoming->message);
}
