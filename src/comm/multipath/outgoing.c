/* Cuts messages into pieces, and keeps each until it has arrived. */
#include <stdlib.h>

#include "base/memory.h"
#include "comm/multipath/internal.h"

/* Beyond this, a thread that only sends reads the receipts itself, so that it reuses warm memory. */
enum { COMFORTABLE_BYTES = 4 << 20 };

struct kept {
    struct kept *next;
    struct trailer trailer;
    uint64_t cost_before;
    int way;
    struct buffer data;
};

static void transmit(struct multipath *bond, const struct kept *piece)
{
    bond_transmit(bond, piece->way, &(struct iovec){piece->data.data, piece->data.size}, 1, piece->trailer);
}

static bool has_credit(const struct multipath *bond, const struct kept *piece)
{
    return piece->cost_before - bond->peer.taken < BOND_CREDIT;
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
    bool wanted = outgoing->spare_cost + piece_cost(piece->data.capacity) <= BOND_CREDIT;
    piece->next = wanted ? outgoing->spares : NULL;
    if (!wanted) {
        free_pieces(piece);
        return;
    }
    outgoing->spares = piece;
    outgoing->spare_cost += piece_cost(piece->data.capacity);
}

static struct kept *make_piece(struct outgoing *outgoing, size_t size)
{
    struct kept *piece = outgoing->spares;
    if (piece) {
        outgoing->spares = piece->next;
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

void outgoing_advance(struct multipath *bond)
{
    struct outgoing *outgoing = &bond->outgoing;
    for (struct kept *piece = outgoing->first;
         piece && piece != outgoing->unsent && piece->trailer.number < bond->peer.arrived;
         piece = outgoing->first) {
        outgoing->first = piece->next;
        outgoing->held -= piece->data.size;
        recycle(outgoing, piece);
    }
    for (; outgoing->unsent && has_credit(bond, outgoing->unsent); outgoing->unsent = outgoing->unsent->next)
        transmit(bond, outgoing->unsent);
    atomic_store_explicit(&outgoing->waiting, outgoing->unsent != NULL, memory_order_relaxed);
}

/* The copy is made while the piece is already on its way, so it delays nothing. */
static bool add_piece(struct multipath *bond, const struct iovec *parts, int count, int way,
                      struct trailer trailer)
{
    struct outgoing *outgoing = &bond->outgoing;
    struct kept *piece = make_piece(outgoing, parts_size(parts, count));
    if (!piece)
        return false;
    trailer.number = outgoing->count++;
    *piece = (struct kept){NULL, trailer, outgoing->cost, way, piece->data};
    outgoing->cost += piece_cost(piece->data.size);
    outgoing->held += piece->data.size;
    *(outgoing->first ? &outgoing->last->next : &outgoing->first) = piece;
    outgoing->last = piece;
    if (!outgoing->unsent && count < LINK_MOST_PARTS && has_credit(bond, piece))
        bond_transmit(bond, way, parts, count, trailer);
    else if (!outgoing->unsent)
        outgoing->unsent = piece;
    parts_copy(piece->data.data, parts, count);
    outgoing_advance(bond);
    return true;
}

static bool add_message(struct multipath *bond, const struct iovec *parts, int count, size_t size)
{
    const struct split *split = &bond->outgoing.split;
    for (size_t piece = 0, start = 0, end; piece == 0 || start < size; piece++, start = end) {
        end = split_start(split, size, piece + 1);
        struct iovec slice[LINK_MOST_PARTS];
        struct trailer trailer = {.message_size = (uint32_t)size,
                                  .parcel = PARCEL_PIECE,
                                  .next_way = split->ways[end < size ? (piece + 1) % split->count : 0]};
        if (!add_piece(bond, slice, parts_slice(parts, count, start, end - start, slice),
                       split->ways[piece % split->count], trailer))
            return false;
    }
    return true;
}

bool outgoing_send(struct link *link, const struct iovec *parts, int count)
{
    struct multipath *bond = (struct multipath *)link;
    struct outgoing *outgoing = &bond->outgoing;
    size_t size = parts_size(parts, count);
    if (outgoing->held > COMFORTABLE_BYTES)
        incoming_sweep(bond, bond->used);
    pthread_mutex_lock(&outgoing->lock);
    outgoing_advance(bond);
    bool room = !bond->ended && link_has_room(outgoing->held, size);
    bool ok = room && add_message(bond, parts, count, size);
    if (!ok || outgoing->unsent) {
        pthread_mutex_lock(&bond->lock);
        /* After a part of a message, no other can follow. */
        if (room && !ok)
            keeper_lose(bond);
        if (!ok && bond->ended)
            error_set("%s", bond->loss);
        keeper_wake(bond);
        pthread_mutex_unlock(&bond->lock);
    }
    pthread_mutex_unlock(&outgoing->lock);
    return ok;
}

void outgoing_move(struct multipath *bond, uint32_t working, uint32_t spoiled)
{
    struct outgoing *outgoing = &bond->outgoing;
    outgoing->split = split_among(bond, working);
    int quickest = outgoing->split.ways[0];
    bond->quickest = quickest;
    uint32_t used = 0;
    for (int i = 0; i < outgoing->split.count; i++)
        used |= (uint32_t)1 << outgoing->split.ways[i];
    bond->used = used;
    bool sent = true;
    for (struct kept *piece = outgoing->first; piece; piece = piece->next) {
        sent = sent && piece != outgoing->unsent;
        if (!has_way(used, piece->trailer.next_way))
            piece->trailer.next_way = (uint16_t)quickest;
        if (has_way(sent ? ~spoiled : used, piece->way))
            continue;
        piece->way = quickest;
        if (sent && piece->trailer.number >= bond->peer.arrived)
            transmit(bond, piece);
    }
}

void outgoing_free(struct outgoing *outgoing)
{
    free_pieces(outgoing->first);
    free_pieces(outgoing->spares);
}
