/* Puts messages together from packets that come in any order, or twice. */
#pragma once

#include "base/buffer.h"
#include "comm/rdma/packet.h"

/* A zeroed inbox is empty. */
struct inbox {
    struct receiver_report report;
    uint64_t first; /* the number of the next message to read */
    struct reassembled_message {
        struct buffer bytes;
        size_t missing;
        bool begun;
    } messages[MOST_UNREAD]; /* by number, in a circle */
    struct buffer spare;     /* the reader's last buffer, so that a steady exchange allocates nothing */

    /* Since the peer was last sent a report. */
    int packets[LANES];
    bool disorder;
    uint64_t taken_before;
};

bool inbox_add(struct inbox *inbox, enum rdma_lane lane, const struct packet *packet);

bool inbox_ready(const struct inbox *inbox);
void inbox_take(struct inbox *inbox, struct buffer *message); /* if it is ready */

/* Whether the peer should be sent a report. Unless `idle`, small news can wait for data to carry it. */
bool inbox_owes(const struct inbox *inbox, const struct port *port, bool idle);
struct receiver_report inbox_report(struct inbox *inbox);

void inbox_free(struct inbox *inbox);
