/* Cuts messages into pieces, and keeps each until it has arrived. */
#include <stdlib.h>

#include "base/memory.h"
#include "comm/multipath/internal.h"

/* Beyond this, a thread that only sends reads the ACKs itself, so that it reuses warm memory. */
enum { COMFORTABLE_BYTES = 4 << 20 };

struct kept {
    struct kept *next;
    struct trailer trailer;
    uint64_t cost_before;
    int path;
    struct buffer data;
};

static void transmit(struct multipath *multipath, const struct kept *piece)
{
    multipath_transmit(multipath, piece->path, &(struct iovec){piece->data.data, piece->data.size}, 1,
                       piece->trailer);
}

static bool has_credit(const struct multipath *multipath, const struct kept *piece)
{
    return piece->cost_before - multipath->peer.taken < MULTIPATH_CREDIT;
}

static void free_pieces(struct kept *piece)
{
    for (struct kept *next; piece; piece = next) {
        next = piece->next;
        buffer_free(&piece->data);
        free(piece);
    }
}

static void recycle(struct outgoing *outgoing, struct kept *piece)
{
    bool wanted = outgoing->spare_cost + piece_cost(piece->data.capacity) <= MULTIPATH_CREDIT;
    piece->next = wanted ? outgoing->free_list : NULL;
    if (!wanted) {
        free_pieces(piece);
        return;
    }
    outgoing->free_list = piece;
    outgoing->spare_cost += piece_cost(piece->data.capacity);
}

static struct kept *make_piece(struct outgoing *outgoing, size_t size)
{
    struct kept *piece = outgoing->free_list;
    if (piece) {
        outgoing->free_list = piece->next;
        outgoing->spare_cost -= piece_cost(piece->data.capacity);
    } else if (!(piece = allocate(1, sizeof *piece))) {
        return NULL;
    }
    piece->next = NULL;
    buffer_truncate(&piece->data, 0);
    if (buffer_extend(&piece->data, size))
        return piece;
    free_pieces(piece);
    return NULL;
}

void outgoing_advance(struct multipath *multipath)
{
    struct outgoing *outgoing = &multipath->outgoing;
    for (struct kept *piece = outgoing->first;
         piece && piece != outgoing->unsent && piece->trailer.number < multipath->peer.arrived;
         piece = outgoing->first) {
        outgoing->first = piece->next;
        outgoing->held -= piece->data.size;
        recycle(outgoing, piece);
    }
    for (; outgoing->unsent && has_credit(multipath, outgoing->unsent);
         outgoing->unsent = outgoing->unsent->next)
        transmit(multipath, outgoing->unsent);
    atomic_store_explicit(&outgoing->waiting, outgoing->unsent != NULL, memory_order_relaxed);
}

/* The copy is made while the piece is already on its way, so it delays nothing. */
static bool add_piece(struct multipath *multipath, const struct iovec *parts, int count, int path,
                      struct trailer trailer)
{
    struct outgoing *outgoing = &multipath->outgoing;
    struct kept *piece = make_piece(outgoing, parts_size(parts, count));
    if (!piece)
        return false;
    trailer.number = outgoing->count++;
    *piece = (struct kept){NULL, trailer, outgoing->cost, path, piece->data};
    outgoing->cost += piece_cost(piece->data.size);
    outgoing->held += piece->data.size;
    *(outgoing->first ? &outgoing->last->next : &outgoing->first) = piece;
    outgoing->last = piece;
    if (!outgoing->unsent && count < LINK_MOST_PARTS && has_credit(multipath, piece))
        multipath_transmit(multipath, path, parts, count, trailer);
    else if (!outgoing->unsent)
        outgoing->unsent = piece;
    parts_copy(piece->data.data, parts, count);
    outgoing_advance(multipath);
    return true;
}

static bool add_message(struct multipath *multipath, const struct iovec *parts, int count, size_t size)
{
    const struct split *split = &multipath->outgoing.split;
    for (size_t piece = 0, start = 0, end; piece == 0 || start < size; piece++, start = end) {
        end = split_start(split, size, piece + 1);
        struct iovec slice[LINK_MOST_PARTS];
        struct trailer trailer = {.message_size = (uint32_t)size,
                                  .stripe_buffer = STRIPE_BUFFER_PIECE,
                                  .next_path = split->paths[end < size ? (piece + 1) % split->count : 0]};
        if (!add_piece(multipath, slice, parts_slice(parts, count, start, end - start, slice),
                       split->paths[piece % split->count], trailer))
            return false;
    }
    return true;
}

bool outgoing_send(struct link *link, const struct iovec *parts, int count)
{
    struct multipath *multipath = (struct multipath *)link;
    struct outgoing *outgoing = &multipath->outgoing;
    size_t size = parts_size(parts, count);
    if (outgoing->held > COMFORTABLE_BYTES)
        incoming_sweep(multipath, multipath->used);
    pthread_mutex_lock(&outgoing->lock);
    outgoing_advance(multipath);
    bool room = !multipath->ended && link_has_room(outgoing->held, size);
    bool ok = room && add_message(multipath, parts, count, size);
    if (!ok || outgoing->unsent) {
        pthread_mutex_lock(&multipath->lock);
        /* After a part of a message, no other can follow. */
        if (room && !ok)
            health_monitor_lose(multipath);
        if (!ok && multipath->ended)
            error_set("%s", multipath->loss);
        health_monitor_wake(multipath);
        pthread_mutex_unlock(&multipath->lock);
    }
    pthread_mutex_unlock(&outgoing->lock);
    return ok;
}

void outgoing_move(struct multipath *multipath, uint32_t working, uint32_t spoiled)
{
    struct outgoing *outgoing = &multipath->outgoing;
    outgoing->split = split_among(multipath, working);
    int quickest = outgoing->split.paths[0];
    multipath->quickest = quickest;
    uint32_t used = 0;
    for (int i = 0; i < outgoing->split.count; i++)
        used |= (uint32_t)1 << outgoing->split.paths[i];
    multipath->used = used;
    bool sent = true;
    for (struct kept *piece = outgoing->first; piece; piece = piece->next) {
        sent = sent && piece != outgoing->unsent;
        if (!has_path(used, piece->trailer.next_path))
            piece->trailer.next_path = (uint16_t)quickest;
        if (has_path(sent ? ~spoiled : used, piece->path))
            continue;
        piece->path = quickest;
        if (sent && piece->trailer.number >= multipath->peer.arrived)
            transmit(multipath, piece);
    }
}

void outgoing_free(struct outgoing *outgoing)
{
    free_pieces(outgoing->first);
    free_pieces(outgoing->free_list);
}
