/* Every message starts on the quickest cable, which so fixes their order. A small one goes there whole. For a
 * large one only its size does, and its bytes follow in stripes, each cut among the cables by their speed.
 * Both ends work out the same cuts, so the pieces need no labels, and the receiver always knows which cable
 * to wait on. Stripes are small enough for the other cables' buffers to fill meanwhile. */
#include "comm/bond.h"

#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "comm/gauge.h"

enum { STRIPE = 512 << 10, SMALLEST_STRIPED = 8 << 10, WHOLE_SHARE = 1 << 12 };

struct bond {
    struct link link;
    struct link *cables[BOND_MOST_CABLES], *quickest;
    int count;
    size_t cuts[BOND_MOST_CABLES + 1]; /* from 0 to WHOLE_SHARE */
    size_t smallest_striped;

    pthread_mutex_t lock; /* held while sending */
    bool torn;            /* a message went out in part, so no other can follow */

    struct buffer incoming, piece; /* this paragraph belongs to the receiving thread */
    size_t expected;               /* the size of the striped message under way, or 0 */
    size_t next_piece;
};

/* Piece i of a message goes over cable i % count. It may be empty, and is then not sent. */
static size_t piece_start(const struct bond *bond, size_t size, size_t piece)
{
    size_t stripe = smaller(piece / bond->count * STRIPE, size);
    return stripe + smaller(STRIPE, size - stripe) * bond->cuts[piece % bond->count] / WHOLE_SHARE;
}

static bool send_stripes(struct bond *bond, const struct iovec *parts, int count, size_t size)
{
    for (size_t piece = 0, start = 0, end; start < size; piece++, start = end) {
        end = piece_start(bond, size, piece + 1);
        struct link *cable = bond->cables[piece % bond->count];
        struct iovec slice[LINK_MOST_PARTS];
        if (end > start && !cable->send(cable, slice, parts_slice(parts, count, start, end - start, slice)))
            return false;
    }
    return true;
}

static bool bond_send(struct link *link, const struct iovec *parts, int count)
{
    struct bond *bond = (struct bond *)link;
    size_t size = parts_size(parts, count);
    uint32_t striped = size >= bond->smallest_striped || count == LINK_MOST_PARTS ? (uint32_t)size : 0;
    struct iovec first[LINK_MOST_PARTS];
    int used = parts_slice(parts, count, 0, size - striped, first);
    first[used++] = (struct iovec){&striped, sizeof striped};

    pthread_mutex_lock(&bond->lock);
    bool ok = (!bond->torn || failure("one of its cables has failed")) &&
              bond->quickest->send(bond->quickest, first, used);
    if (ok && !(ok = send_stripes(bond, parts, count, striped)))
        bond->torn = true;
    pthread_mutex_unlock(&bond->lock);
    return ok;
}

static enum arrival garbled(void)
{
    error_set("its cables disagree about a message");
    return LOST;
}

static enum arrival receive_first(struct bond *bond, double deadline)
{
    enum arrival arrival = bond->quickest->receive(bond->quickest, &bond->incoming, deadline);
    if (arrival != ARRIVED)
        return arrival;
    uint32_t striped;
    if (bond->incoming.size < sizeof striped)
        return garbled();
    size_t size = bond->incoming.size - sizeof striped;
    memcpy(&striped, bond->incoming.data + size, sizeof striped);
    buffer_truncate(&bond->incoming, size);
    bond->expected = striped;
    bond->next_piece = 0;
    if (striped > LINK_LARGEST_MESSAGE || (striped && size))
        return garbled();
    return buffer_extend(&bond->incoming, striped) ? ARRIVED : LOST;
}

static enum arrival receive_stripes(struct bond *bond, double deadline)
{
    for (size_t start; (start = piece_start(bond, bond->expected, bond->next_piece)) < bond->expected;
         bond->next_piece++) {
        size_t size = piece_start(bond, bond->expected, bond->next_piece + 1) - start;
        if (size == 0)
            continue;
        struct link *cable = bond->cables[bond->next_piece % bond->count];
        enum arrival arrival = cable->receive(cable, &bond->piece, deadline);
        if (arrival != ARRIVED)
            return arrival;
        if (bond->piece.size != size)
            return garbled();
        memcpy(bond->incoming.data + start, bond->piece.data, size);
    }
    bond->expected = 0;
    return ARRIVED;
}

static enum arrival bond_receive(struct link *link, struct buffer *message, double deadline)
{
    struct bond *bond = (struct bond *)link;
    enum arrival arrival = bond->expected ? ARRIVED : receive_first(bond, deadline);
    if (arrival == ARRIVED)
        arrival = receive_stripes(bond, deadline);
    if (arrival == ARRIVED)
        link_hand_over(&bond->incoming, message);
    return arrival;
}

static bool bond_settle(struct link *link)
{
    struct bond *bond = (struct bond *)link;
    bool settled = true;
    for (int i = 0; i < bond->count; i++)
        settled = bond->cables[i]->settle(bond->cables[i]) && settled;
    return settled;
}

static void bond_close(struct link *link)
{
    struct bond *bond = (struct bond *)link;
    links_close(bond->cables, bond->count);
    pthread_mutex_destroy(&bond->lock);
    buffer_free(&bond->incoming);
    buffer_free(&bond->piece);
    free(bond);
}

static void share_out(struct bond *bond, const struct gauge *gauges)
{
    double speeds[BOND_MOST_CABLES + 1] = {0}, slowest_trip = 0; /* of the cables before each */
    int quickest = 0;
    for (int i = 0; i < bond->count; i++) {
        speeds[i + 1] = speeds[i] + gauges[i].speed;
        quickest = gauges[i].round_trip < gauges[quickest].round_trip ? i : quickest;
        slowest_trip = fmax(slowest_trip, gauges[i].round_trip);
    }
    for (int i = 1; i <= bond->count; i++)
        bond->cuts[i] = (size_t)(speeds[i] / speeds[bond->count] * WHOLE_SHARE);
    bond->quickest = bond->cables[quickest];
    /* Striping pays once a message keeps one cable busy for longer than any takes to answer. */
    bond->smallest_striped =
        (size_t)fmin(fmax(gauges[quickest].speed * slowest_trip, SMALLEST_STRIPED), STRIPE / 4.0);
}

struct link *bond_link(struct link *const *cables, int count, bool leader, struct buffer *description,
                       double deadline)
{
    struct gauge gauges[BOND_MOST_CABLES] = {{0}};
    bool ok = true;
    for (int i = 0; ok && i < count; i++)
        ok = (gauge_link(cables[i], leader, &gauges[i], deadline) ||
              failure_within("cable %d of %d", i + 1, count)) &&
             buffer_print(description, "%s%.3g%s", i ? " + " : " (", gauges[i].speed * 8e-9,
                          i + 1 < count ? "" : " Gbit/s)");
    struct bond *bond = ok ? allocate(1, sizeof *bond) : NULL;
    if (!bond) {
        links_close(cables, count);
        return NULL;
    }
    bond->link = (struct link){bond_send, bond_receive, bond_settle, bond_close, NULL};
    memcpy(bond->cables, cables, count * sizeof *cables);
    bond->count = count;
    share_out(bond, gauges);
    pthread_mutex_init(&bond->lock, NULL);
    return &bond->link;
}

struct link *bond_quickest(const struct link *bond)
{
    return ((const struct bond *)bond)->quickest;
}
