#include "comm/rdma/reassembly.h"

#include <string.h>

#include "comm/link.h"

static bool assemble(struct inbox *inbox, const struct packet *packet)
{
    const struct packet_position *place = &packet->place;
    struct reassembled_message *message = &inbox->messages[place->message % MOST_UNREAD];
    if (place->message - inbox->first >= MOST_UNREAD || place->message_size > LINK_LARGEST_MESSAGE)
        return failure("it sent more than it had credit for");
    if (!message->begun) {
        *message = (struct reassembled_message){inbox->spare, place->message_size, true};
        inbox->spare = (struct buffer){0};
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

bool inbox_add(struct inbox *inbox, enum rdma_lane lane, const struct packet *packet)
{
    struct receipt *receipt = &inbox->report.receipts[lane];
    uint64_t ahead = packet->sequence - receipt->next; /* huge for an old one */
    inbox->disorder = inbox->disorder || ahead != 0 || packet->serial != receipt->serial + 1;
    inbox->packets[lane]++;
    receipt->serial = packet->serial;
    if (ahead >= MOST_WINDOW || (receipt->beyond >> ahead & 1))
        return true;
    for (receipt->beyond |= (uint64_t)1 << ahead; receipt->beyond & 1; receipt->beyond >>= 1)
        receipt->next++;
    return assemble(inbox, packet);
}

bool inbox_ready(const struct inbox *inbox)
{
    const struct reassembled_message *next = &inbox->messages[inbox->first % MOST_UNREAD];
    return next->begun && next->missing == 0;
}

void inbox_take(struct inbox *inbox, struct buffer *message)
{
    struct reassembled_message *next = &inbox->messages[inbox->first++ % MOST_UNREAD];
    buffer_free(&inbox->spare);
    link_hand_over(&next->bytes, message);
    inbox->spare = next->bytes;
    *next = (struct reassembled_message){0};
    inbox->report.taken += message_cost(message->size);
}

bool inbox_owes(const struct inbox *inbox, const struct port *port, bool idle)
{
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        if (inbox->packets[lane] && (idle || inbox->packets[lane] * 4 >= port_window(port, lane)))
            return true;
    return inbox->disorder || inbox->report.taken - inbox->taken_before >= CREDIT / 4;
}

struct receiver_report inbox_report(struct inbox *inbox)
{
    memset(inbox->packets, 0, sizeof inbox->packets);
    inbox->disorder = false;
    inbox->taken_before = inbox->report.taken;
    return inbox->report;
}

void inbox_free(struct inbox *inbox)
{
    for (int i = 0; i < MOST_UNREAD; i++)
        buffer_free(&inbox->messages[i].bytes);
    buffer_free(&inbox->spare);
}
