/* Puts messages together from pieces that come over any path, in any order, or twice. The receiving thread
 * reads the one path on which the next piece is due, and the health monitor looks after the others. */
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

/* From here to assemble, calls need the multipath's lock. */
static bool file_piece(struct multipath *multipath, const struct trailer *trailer, struct buffer *data)
{
    struct incoming *incoming = &multipath->incoming;
    struct reassembly_slot *slot = slot_of(incoming, trailer->number);
    if (trailer->number < incoming->arrived)
        return true;
    if (trailer->number - incoming->first >= MOST_UNREAD_PIECES || trailer->next_path >= multipath->count ||
        trailer->message_size > LINK_LARGEST_MESSAGE)
        return failure("it sent a piece that belongs to no message");
    if (slot->full)
        return true;
    *slot = (struct reassembly_slot){*data, trailer->message_size, trailer->next_path, true};
    *data = incoming->spare_count ? incoming->free_list[--incoming->spare_count] : (struct buffer){0};
    multipath->untold += piece_cost(slot->data.size);
    while (incoming->arrived - incoming->first < MOST_UNREAD_PIECES &&
           slot_of(incoming, incoming->arrived)->full)
        incoming->arrived++;
    return true;
}

/* The paths may overtake each other, so only the latest news counts. A note where the next message is due
 * says whether it still is. */
static void file_note(struct multipath *multipath, int path, const struct trailer *trailer)
{
    struct incoming *incoming = &multipath->incoming;
    if (path == incoming->next_path && incoming->message.size == 0 && trailer->next_path < multipath->count)
        incoming->next_path = trailer->next_path;
    if (trailer->number <= multipath->peer.note)
        return;
    multipath->peer.note = trailer->number;
    if (atomic_exchange(&multipath->peer.hearing, trailer->hearing) != trailer->hearing)
        health_monitor_wake(multipath);
}

static bool file(struct multipath *multipath, int path, struct buffer *stripe_buffer)
{
    struct trailer trailer;
    if (stripe_buffer->size < sizeof trailer)
        return failure("it sent a piece without a number");
    memcpy(&trailer, stripe_buffer->data + stripe_buffer->size - sizeof trailer, sizeof trailer);
    buffer_truncate(stripe_buffer, stripe_buffer->size - sizeof trailer);
    if (trailer.arrived > multipath->peer.arrived)
        multipath->peer.arrived = trailer.arrived;
    if (trailer.taken > multipath->peer.taken)
        multipath->peer.taken = trailer.taken;
    if (trailer.stripe_buffer == STRIPE_BUFFER_PIECE)
        return file_piece(multipath, &trailer, stripe_buffer);
    if (trailer.stripe_buffer == STRIPE_BUFFER_TALK)
        talk_hear(multipath, &trailer, stripe_buffer);
    else
        file_note(multipath, path, &trailer);
    return true;
}

static void release_first(struct multipath *multipath, size_t size)
{
    struct incoming *incoming = &multipath->incoming;
    struct reassembly_slot *slot = slot_of(incoming, incoming->first++);
    incoming->next_path = slot->next_path;
    incoming->taken += piece_cost(size);
    multipath->untold += piece_cost(size);
    if (incoming->spare_count < SPARE_BUFFERS && slot->data.capacity <= MULTIPATH_CREDIT)
        incoming->free_list[incoming->spare_count++] = slot->data;
    else
        buffer_free(&slot->data);
    *slot = (struct reassembly_slot){0};
}

/* Takes one piece, and says whether that made `message` whole. A message of one piece is not copied. */
static enum arrival assemble(struct multipath *multipath, struct buffer *message)
{
    struct incoming *incoming = &multipath->incoming;
    struct reassembly_slot *slot = slot_of(incoming, incoming->first);
    size_t size = slot->data.size, total = incoming->message.size + size;
    bool alone = incoming->message.size == 0 && size == slot->message_size;
    bool whole = total == slot->message_size;
    bool ok = alone || ((total <= slot->message_size || failure("it sent a piece that is too long")) &&
                        reserve(&incoming->message.data, &incoming->message.capacity,
                                (size_t)slot->message_size + 1, 1) &&
                        buffer_append(&incoming->message, slot->data.data, size));
    if (!ok) {
        health_monitor_lose(multipath);
        return LOST;
    }
    if (whole)
        link_hand_over(alone ? &slot->data : &incoming->message, message);
    release_first(multipath, size);
    return whole ? ARRIVED : LATE;
}

static bool is_readable(const struct link_path *path)
{
    return path->info.link && !path->broken;
}

/* The caller holds the path's `reading`. Returns whether anything came. */
static bool read_path(struct multipath *multipath, int index, double deadline)
{
    struct link_path *path = &multipath->paths[index];
    struct link *link = path->info.link;
    enum arrival arrival = is_readable(path) ? link->receive(link, &path->stripe_buffer, deadline) : LATE;
    if (arrival == LATE)
        return false;
    pthread_mutex_lock(&multipath->lock);
    bool ok = arrival == ARRIVED && file(multipath, index, &path->stripe_buffer);
    if (!ok) {
        snprintf(path->info.trouble, sizeof path->info.trouble, "%.*s", (int)sizeof path->info.trouble - 1,
                 error_message());
        path->broken = true;
        health_monitor_wake(multipath);
    }
    pthread_mutex_unlock(&multipath->lock);
    if (ok && multipath->untold >= NEWSWORTHY_COST)
        multipath_note(multipath, index);
    return ok;
}

void incoming_sweep(struct multipath *multipath, uint32_t paths)
{
    for (int path = 0; path < multipath->count; path++) {
        if (!has_path(paths, path) || pthread_mutex_trylock(&multipath->paths[path].reading) != 0)
            continue;
        for (int turn = 0; turn < MOST_UNREAD_PIECES && read_path(multipath, path, 0);)
            turn++;
        pthread_mutex_unlock(&multipath->paths[path].reading);
    }
}

/* Waits for a tick at most, since the piece may come over another path. The caller holds the multipath's
 * lock. */
static bool await_piece(struct multipath *multipath, double deadline)
{
    struct incoming *incoming = &multipath->incoming;
    int index = has_path(multipath->working, incoming->next_path) ? incoming->next_path : multipath->quickest;
    struct link_path *path = &multipath->paths[index];
    deadline = deadline > 0 ? fmin(deadline, clock_now() + multipath->tick) : 0;
    if (!is_readable(path) || path->fresh) {
        if (deadline > 0)
            clock_await(&multipath->changed, &multipath->lock, deadline);
        return false;
    }
    pthread_mutex_unlock(&multipath->lock);
    pthread_mutex_lock(&path->reading);
    bool came = incoming->first < incoming->arrived || read_path(multipath, index, deadline);
    pthread_mutex_unlock(&path->reading);
    pthread_mutex_lock(&multipath->lock);
    return came;
}

enum arrival incoming_receive(struct link *link, struct buffer *message, double deadline)
{
    struct multipath *multipath = (struct multipath *)link;
    struct incoming *incoming = &multipath->incoming;
    enum arrival arrival = LATE;
    pthread_mutex_lock(&multipath->lock);
    while (arrival == LATE) {
        if (incoming->first < incoming->arrived)
            arrival = assemble(multipath, message);
        else if (multipath->ended)
            arrival = LOST;
        else if (!await_piece(multipath, deadline) && (deadline <= 0 || clock_now() >= deadline))
            break;
    }
    if (arrival == LOST)
        error_set("%s", multipath->loss);
    else if (multipath->untold >= MULTIPATH_CREDIT / 4)
        health_monitor_wake(multipath);
    pthread_mutex_unlock(&multipath->lock);
    return arrival;
}

void incoming_discard(struct multipath *multipath)
{
    struct incoming *incoming = &multipath->incoming;
    pthread_mutex_lock(&multipath->lock);
    while (incoming->first < incoming->arrived)
        release_first(multipath, slot_of(incoming, incoming->first)->data.size);
    pthread_mutex_unlock(&multipath->lock);
}

void incoming_free(struct incoming *incoming)
{
    for (int i = 0; i < MOST_UNREAD_PIECES; i++)
        buffer_free(&incoming->slots[i].data);
    while (incoming->spare_count)
        buffer_free(&incoming->free_list[--incoming->spare_count]);
    buffer_free(&incoming->message);
}
