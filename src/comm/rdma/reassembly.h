/* Puts messages together from packets that come in any order, or twice. */
#pragma once

#include "base/buffer.h"
#include "comm/rdma/packet.h"

/* A zeroed reassembly buffer is empty. */
struct reassembly {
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

bool reassembly_add(struct reassembly *reassembly, enum rdma_lane lane, const struct packet *packet);

bool reassembly_ready(const struct reassembly *reassembly);
void reassembly_take(struct reassembly *reassembly, struct buffer *message); /* if it is ready */

/* Whether the peer should be sent a report. Unless `idle`, small news can wait for data to carry it. */
bool reassembly_owes(const struct reassembly *reassembly, const struct port *port, bool idle);
struct receiver_report reassembly_report(struct reassembly *reassembly);

void reassembly_free(struct reassembly *reassembly);
