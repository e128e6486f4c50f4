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

static bool transmit(struct retransmit *retransmit, enum rdma_lane lane, int slot, uint64_t data_sum)
{
    struct packet *packet = port_slot(retransmit->port, lane, slot);
    packet->report = reassembly_report(retransmit->reassembly);
    packet->checksum = packet_sum(packet, data_sum);
    retransmit->spoke = true;
    return port_send(retransmit->port, lane, slot, sizeof *packet + packet->size);
}

static bool fly(struct retransmit *retransmit, enum rdma_lane lane, int slot)
{
    struct window *window = &retransmit->windows[lane];
    struct inflight_packet *flight = &window->flights[slot];
    struct packet *packet = port_slot(retransmit->port, lane, slot);
    flight->state = FLIGHT_UNDER_WAY;
    packet->serial = flight->serial = ++window->serial;
    return transmit(retransmit, lane, slot, flight->data_sum);
}

static int slot_of(const struct retransmit *retransmit, enum rdma_lane lane, uint64_t sequence)
{
    return (int)(sequence % port_window(retransmit->port, lane));
}

/* The packet that a piece may go in now, or NULL. */
static struct packet *vacancy(const struct retransmit *retransmit, const struct rdma_fragment *piece)
{
    const struct window *window = &retransmit->windows[piece->lane];
    if (window->next - window->first == (uint64_t)port_window(retransmit->port, piece->lane) ||
        piece->cost_before - retransmit->taken >= CREDIT)
        return NULL;
    return port_slot(retransmit->port, piece->lane, slot_of(retransmit, piece->lane, window->next));
}

/* The piece's data is in the packet already. */
static bool launch(struct retransmit *retransmit, const struct rdma_fragment *piece, struct packet *packet)
{
    struct window *window = &retransmit->windows[piece->lane];
    *packet = (struct packet){
        .sequence = window->next++, .place = piece->place, .size = piece->size, .kind = PACKET_DATA};
    int slot = slot_of(retransmit, piece->lane, packet->sequence);
    window->flights[slot].data_sum = packet_sum_data(packet, retransmit->seed);
    return fly(retransmit, piece->lane, slot);
}

static void gather(char *out, const struct iovec *parts, int count, const struct rdma_fragment *piece)
{
    struct iovec slice[LINK_MOST_PARTS];
    parts_copy(out, slice, parts_slice(parts, count, piece->place.offset, piece->size, slice));
}

bool retransmit_add(struct retransmit *retransmit, const struct iovec *parts, int count, size_t *offset)
{
    size_t total = parts_size(parts, count), left = total - *offset;
    /* A bulk packet takes its whole time on the wire, so it is at least half full. */
    enum rdma_lane lane = left >= packet_room(LANE_BULK) / 2 ? LANE_BULK : LANE_SMALL;
    struct rdma_fragment piece = {.place = {retransmit->messages, total, *offset},
                                  .cost_before = retransmit->cost,
                                  .lane = lane,
                                  .size = smaller(left, packet_room(lane))};
    *offset += piece.size;
    if (*offset == total) {
        retransmit->messages++;
        retransmit->cost += message_cost(total);
    }
    struct packet *packet = retransmit->first ? NULL : vacancy(retransmit, &piece);
    if (packet) {
        gather((char *)(packet + 1), parts, count, &piece);
        return launch(retransmit, &piece, packet);
    }
    struct rdma_fragment *copy = malloc(sizeof *copy + piece.size);
    if (!copy)
        return failure("out of memory");
    *copy = piece;
    gather(copy->data, parts, count, &piece);
    *(retransmit->first ? &retransmit->last->next : &retransmit->first) = copy;
    retransmit->last = copy;
    retransmit->waiting += piece.size;
    return true;
}

static void mark(struct window *window, struct inflight_packet *flight, int state)
{
    window->lost += (state == FLIGHT_LOST) - (flight->state == FLIGHT_LOST);
    flight->state = state;
}

static void hear_lane(struct retransmit *retransmit, enum rdma_lane lane, const struct ack *ack)
{
    struct window *window = &retransmit->windows[lane];
    for (uint64_t sequence = window->first; sequence < window->next; sequence++) {
        struct inflight_packet *flight = &window->flights[slot_of(retransmit, lane, sequence)];
        uint64_t ahead = sequence - ack->next;
        bool arrived = sequence < ack->next || (ahead < MOST_WINDOW && (ack->beyond >> ahead & 1));
        if (flight->state != FLIGHT_OVER && arrived) {
            mark(window, flight, FLIGHT_OVER);
            window->silences = 0;
            window->probe_time = 0;
        } else if (flight->state != FLIGHT_OVER && flight->serial < ack->serial) {
            mark(window, flight, FLIGHT_LOST);
        }
        window->first += sequence == window->first && flight->state == FLIGHT_OVER;
    }
}

/* The lanes may overtake each other, but an old report says nothing that is untrue. */
void retransmit_hear(struct retransmit *retransmit, const struct receiver_report *report)
{
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        hear_lane(retransmit, lane, &report->acks[lane]);
    retransmit->taken = report->taken > retransmit->taken ? report->taken : retransmit->taken;
}

static bool repeat_lost(struct retransmit *retransmit, enum rdma_lane lane)
{
    struct window *window = &retransmit->windows[lane];
    for (uint64_t sequence = window->first; window->lost && sequence < window->next; sequence++) {
        int slot = slot_of(retransmit, lane, sequence);
        if (window->flights[slot].state != FLIGHT_LOST || !port_slot(retransmit->port, lane, slot))
            continue;
        window->lost--;
        if (!fly(retransmit, lane, slot))
            return false;
    }
    return true;
}

static void drop_piece(struct retransmit *retransmit)
{
    struct rdma_fragment *piece = retransmit->first;
    retransmit->first = piece->next;
    retransmit->waiting -= piece->size;
    free(piece);
}

bool retransmit_flush(struct retransmit *retransmit)
{
    bool ok = repeat_lost(retransmit, LANE_SMALL) && repeat_lost(retransmit, LANE_BULK);
    for (struct packet *packet;
         ok && retransmit->first && (packet = vacancy(retransmit, retransmit->first));) {
        memcpy(packet + 1, retransmit->first->data, retransmit->first->size);
        ok = launch(retransmit, retransmit->first, packet);
        drop_piece(retransmit);
    }
    return ok;
}

bool retransmit_note(struct retransmit *retransmit, enum packet_kind kind)
{
    int first = port_window(retransmit->port, LANE_SMALL);
    for (int slot = first; slot < first + NOTE_SLOTS; slot++) {
        struct packet *packet = port_slot(retransmit->port, LANE_SMALL, slot);
        if (packet) {
            *packet = (struct packet){.kind = kind};
            return transmit(retransmit, LANE_SMALL, slot, packet_sum_data(packet, retransmit->seed));
        }
    }
    return true;
}

/* Only the oldest packet is repeated, in case the peer is merely slow. The answer shows what else is lost. */
bool retransmit_check_time(struct retransmit *retransmit, double now, double *wake)
{
    for (enum rdma_lane lane = 0; lane < LANES; lane++) {
        struct window *window = &retransmit->windows[lane];
        if (window->first == window->next)
            continue;
        if (window->probe_time && now >= window->probe_time) {
            if ((++window->silences - SHORT_SILENCES) * LONGEST_PATIENCE >
                TIMEOUTS_OF_REPEATS * retransmit->timeout)
                return failure("packets sent through %s keep getting lost; check the cable",
                               port_device(retransmit->port));
            mark(window, &window->flights[slot_of(retransmit, lane, window->first)], FLIGHT_LOST);
        }
        if (now >= window->probe_time)
            window->probe_time = now + fmin(ldexp(FIRST_PATIENCE, window->silences), LONGEST_PATIENCE);
        *wake = fmin(*wake, window->probe_time);
    }
    return retransmit_flush(retransmit);
}

bool retransmit_empty(const struct retransmit *retransmit)
{
    bool empty = !retransmit->first;
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        empty = empty && retransmit->windows[lane].first == retransmit->windows[lane].next;
    return empty;
}

void retransmit_free(struct retransmit *retransmit)
{
    while (retransmit->first)
        drop_piece(retransmit);
}
