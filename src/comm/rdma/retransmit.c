#include "comm/rdma/retransmit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "comm/link.h"

/* The wait for a report doubles from the first to the longest. */
static const double FIRST_PATIENCE = 0.01, LONGEST_PATIENCE = 0.25;
enum { SHORT_SILENCES = 5, TIMEOUTS_OF_REPEATS = 2 };

struct rdma_fragment {
    struct rdma_fragment *next;
    struct packet_position place;
    uint64_t cost_before; /* of the messages before its own */
    enum rdma_lane lane;
    size_t size;
    char data[];
};

static bool transmit(struct outbox *outbox, enum rdma_lane lane, int slot, uint64_t data_sum)
{
    struct packet *packet = port_slot(outbox->port, lane, slot);
    packet->report = inbox_report(outbox->inbox);
    packet->checksum = packet_sum(packet, data_sum);
    outbox->spoke = true;
    return port_send(outbox->port, lane, slot, sizeof *packet + packet->size);
}

static bool fly(struct outbox *outbox, enum rdma_lane lane, int slot)
{
    struct window *window = &outbox->windows[lane];
    struct inflight_packet *flight = &window->flights[slot];
    struct packet *packet = port_slot(outbox->port, lane, slot);
    flight->state = FLIGHT_UNDER_WAY;
    packet->serial = flight->serial = ++window->serial;
    return transmit(outbox, lane, slot, flight->data_sum);
}

static int slot_of(const struct outbox *outbox, enum rdma_lane lane, uint64_t sequence)
{
    return (int)(sequence % port_window(outbox->port, lane));
}

/* The packet that a piece may go in now, or NULL. */
static struct packet *vacancy(const struct outbox *outbox, const struct rdma_fragment *piece)
{
    const struct window *window = &outbox->windows[piece->lane];
    if (window->next - window->first == (uint64_t)port_window(outbox->port, piece->lane) ||
        piece->cost_before - outbox->taken >= CREDIT)
        return NULL;
    return port_slot(outbox->port, piece->lane, slot_of(outbox, piece->lane, window->next));
}

/* The piece's data is in the packet already. */
static bool launch(struct outbox *outbox, const struct rdma_fragment *piece, struct packet *packet)
{
    struct window *window = &outbox->windows[piece->lane];
    *packet = (struct packet){
        .sequence = window->next++, .place = piece->place, .size = piece->size, .kind = PACKET_DATA};
    int slot = slot_of(outbox, piece->lane, packet->sequence);
    window->flights[slot].data_sum = packet_sum_data(packet, outbox->seed);
    return fly(outbox, piece->lane, slot);
}

static void gather(char *out, const struct iovec *parts, int count, const struct rdma_fragment *piece)
{
    struct iovec slice[LINK_MOST_PARTS];
    parts_copy(out, slice, parts_slice(parts, count, piece->place.offset, piece->size, slice));
}

bool outbox_add(struct outbox *outbox, const struct iovec *parts, int count, size_t *offset)
{
    size_t total = parts_size(parts, count), left = total - *offset;
    /* A bulk packet takes its whole time on the wire, so it is at least half full. */
    enum rdma_lane lane = left >= packet_room(LANE_BULK) / 2 ? LANE_BULK : LANE_SMALL;
    struct rdma_fragment piece = {.place = {outbox->messages, total, *offset},
                          .cost_before = outbox->cost,
                          .lane = lane,
                          .size = smaller(left, packet_room(lane))};
    *offset += piece.size;
    if (*offset == total) {
        outbox->messages++;
        outbox->cost += message_cost(total);
    }
    struct packet *packet = outbox->first ? NULL : vacancy(outbox, &piece);
    if (packet) {
        gather((char *)(packet + 1), parts, count, &piece);
        return launch(outbox, &piece, packet);
    }
    struct rdma_fragment *copy = malloc(sizeof *copy + piece.size);
    if (!copy)
        return failure("out of memory");
    *copy = piece;
    gather(copy->data, parts, count, &piece);
    *(outbox->first ? &outbox->last->next : &outbox->first) = copy;
    outbox->last = copy;
    outbox->waiting += piece.size;
    return true;
}

static void mark(struct window *window, struct inflight_packet *flight, int state)
{
    window->lost += (state == FLIGHT_LOST) - (flight->state == FLIGHT_LOST);
    flight->state = state;
}

static void hear_lane(struct outbox *outbox, enum rdma_lane lane, const struct receipt *receipt)
{
    struct window *window = &outbox->windows[lane];
    for (uint64_t sequence = window->first; sequence < window->next; sequence++) {
        struct inflight_packet *flight = &window->flights[slot_of(outbox, lane, sequence)];
        uint64_t ahead = sequence - receipt->next;
        bool arrived = sequence < receipt->next || (ahead < MOST_WINDOW && (receipt->beyond >> ahead & 1));
        if (flight->state != FLIGHT_OVER && arrived) {
            mark(window, flight, FLIGHT_OVER);
            window->silences = 0;
            window->probe_time = 0;
        } else if (flight->state != FLIGHT_OVER && flight->serial < receipt->serial) {
            mark(window, flight, FLIGHT_LOST);
        }
        window->first += sequence == window->first && flight->state == FLIGHT_OVER;
    }
}

/* The lanes may overtake each other, but an old report says nothing that is untrue. */
void outbox_hear(struct outbox *outbox, const struct receiver_report *report)
{
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        hear_lane(outbox, lane, &report->receipts[lane]);
    outbox->taken = report->taken > outbox->taken ? report->taken : outbox->taken;
}

static bool repeat_lost(struct outbox *outbox, enum rdma_lane lane)
{
    struct window *window = &outbox->windows[lane];
    for (uint64_t sequence = window->first; window->lost && sequence < window->next; sequence++) {
        int slot = slot_of(outbox, lane, sequence);
        if (window->flights[slot].state != FLIGHT_LOST || !port_slot(outbox->port, lane, slot))
            continue;
        window->lost--;
        if (!fly(outbox, lane, slot))
            return false;
    }
    return true;
}

static void drop_piece(struct outbox *outbox)
{
    struct rdma_fragment *piece = outbox->first;
    outbox->first = piece->next;
    outbox->waiting -= piece->size;
    free(piece);
}

bool outbox_flush(struct outbox *outbox)
{
    bool ok = repeat_lost(outbox, LANE_SMALL) && repeat_lost(outbox, LANE_BULK);
    for (struct packet *packet; ok && outbox->first && (packet = vacancy(outbox, outbox->first));) {
        memcpy(packet + 1, outbox->first->data, outbox->first->size);
        ok = launch(outbox, outbox->first, packet);
        drop_piece(outbox);
    }
    return ok;
}

bool outbox_note(struct outbox *outbox, enum packet_kind kind)
{
    int first = port_window(outbox->port, LANE_SMALL);
    for (int slot = first; slot < first + NOTE_SLOTS; slot++) {
        struct packet *packet = port_slot(outbox->port, LANE_SMALL, slot);
        if (packet) {
            *packet = (struct packet){.kind = kind};
            return transmit(outbox, LANE_SMALL, slot, packet_sum_data(packet, outbox->seed));
        }
    }
    return true;
}

/* Only the oldest packet is repeated, in case the peer is merely slow. The answer shows what else is lost. */
bool outbox_check_time(struct outbox *outbox, double now, double *wake)
{
    for (enum rdma_lane lane = 0; lane < LANES; lane++) {
        struct window *window = &outbox->windows[lane];
        if (window->first == window->next)
            continue;
        if (window->probe_time && now >= window->probe_time) {
            if ((++window->silences - SHORT_SILENCES) * LONGEST_PATIENCE >
                TIMEOUTS_OF_REPEATS * outbox->timeout)
                return failure("packets sent through %s keep getting lost; check the cable",
                               port_device(outbox->port));
            mark(window, &window->flights[slot_of(outbox, lane, window->first)], FLIGHT_LOST);
        }
        if (now >= window->probe_time)
            window->probe_time = now + fmin(ldexp(FIRST_PATIENCE, window->silences), LONGEST_PATIENCE);
        *wake = fmin(*wake, window->probe_time);
    }
    return outbox_flush(outbox);
}

bool outbox_empty(const struct outbox *outbox)
{
    bool empty = !outbox->first;
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        empty = empty && outbox->windows[lane].first == outbox->windows[lane].next;
    return empty;
}

void outbox_free(struct outbox *outbox)
{
    while (outbox->first)
        drop_piece(outbox);
}
