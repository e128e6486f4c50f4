#include "comm/rdma/reassembly.h"

#include <string.h>

#include "comm/link.h"

static bool assemble(struct reassembly *reassembly, const struct packet *packet)
{
    const struct packet_position *place = &packet->place;
    struct reassembled_message *message = &reassembly->messages[place->message % MOST_UNREAD];
    if (place->message - reassembly->first >= MOST_UNREAD || place->message_size > LINK_LARGEST_MESSAGE)
        return failure("it sent more than it had credit for");
    if (!message->begun) {
        *message = (struct reassembled_message){reassembly->spare, place->message_size, true};
        reassembly->spare = (struct buffer){0};
        if (!buffer_extend(&message->bytes, place->message_size)) {
            message->begun = false;
            return false;
        }
    }
    if (packet->size > message->missing || (size_t)place->offset + packet->size > message->bytes.size)
        return failure("it sent a packet that does not fit its message");
    memcpy(message->bytes.data + place->offset, packet + 1, packet->size);
    message->missing -= packet->size;
    return true;
}

bool reassembly_add(struct reassembly *reassembly, enum rdma_lane lane, const struct packet *packet)
{
    struct ack *ack = &reassembly->report.acks[lane];
    uint64_t ahead = packet->sequence - ack->next; /* huge for an old one */
    reassembly->disorder = reassembly->disorder || ahead != 0 || packet->serial != ack->serial + 1;
    reassembly->packets[lane]++;
    ack->serial = packet->serial;
    if (ahead >= MOST_WINDOW || (ack->beyond >> ahead & 1))
        return true;
    for (ack->beyond |= (uint64_t)1 << ahead; ack->beyond & 1; ack->beyond >>= 1)
        ack->next++;
    return assemble(reassembly, packet);
}

bool reassembly_ready(const struct reassembly *reassembly)
{
    const struct reassembled_message *next = &reassembly->messages[reassembly->first % MOST_UNREAD];
    return next->begun && next->missing == 0;
}

void reassembly_take(struct reassembly *reassembly, struct buffer *message)
{
    struct reassembled_message *next = &reassembly->messages[reassembly->first++ % MOST_UNREAD];
    buffer_free(&reassembly->spare);
    link_hand_over(&next->bytes, message);
    reassembly->spare = next->bytes;
    *next = (struct reassembled_message){0};
    reassembly->report.taken += message_cost(message->size);
}

bool reassembly_owes(const struct reassembly *reassembly, const struct port *port, bool idle)
{
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        if (reassembly->packets[lane] && (idle || reassembly->packets[lane] * 4 >= port_window(port, lane)))
            return true;
    return reassembly->disorder || reassembly->report.taken - reassembly->taken_before >= CREDIT / 4;
}

struct receiver_report reassembly_report(struct reassembly *reassembly)
{
    memset(reassembly->packets, 0, sizeof reassembly->packets);
    reassembly->disorder = false;
    reassembly->taken_before = reassembly->report.taken;
    return reassembly->report;
}

void reassembly_free(struct reassembly *reassembly)
{
    for (int i = 0; i < MOST_UNREAD; i++)
        buffer_free(&reassembly->messages[i].bytes);
    buffer_free(&reassembly->spare);
}
