/* Cuts messages into packets, and sends each until the peer reports that it has come. */
#pragma once

#include <sys/uio.h>

#include "comm/rdma/reassembly.h"

/* The packets of one lane that are on their way. Each keeps slot `sequence % size` until it has arrived. */
struct window {
    uint64_t first, next; /* sequence numbers */
    uint64_t serial;
    struct inflight_packet {
        uint64_t serial, data_sum;
        enum { FLIGHT_OVER, FLIGHT_UNDER_WAY, FLIGHT_LOST } state;
    } flights[MOST_WINDOW];
    int lost;          /* flights in that state */
    int silences;      /* timeouts since the peer last reported an arrival */
    double probe_time; /* 0 until the timer has seen this silence */
};

/* Set the first four, and zero the rest. */
struct retransmit {
    struct port *port;
    struct reassembly *reassembly; /* whose report each packet carries */
    uint64_t seed;                 /* of checksums, so that a stray packet of another link fails them */
    double timeout;

    struct window windows[LANES];
    uint64_t messages, cost; /* of all that were added */
    uint64_t taken;          /* as last reported */
    struct rdma_fragment *first, *last;
    size_t waiting; /* bytes in those pieces, for which there is no slot or no credit yet */
    bool spoke;     /* set by every packet */
};

/* Sends or queues the next packet of a message, from `*offset`, which it advances. */
bool retransmit_add(struct retransmit *retransmit, const struct iovec *parts, int count, size_t *offset);

void retransmit_hear(struct retransmit *retransmit, const struct receiver_report *report);

/* Sends what is lost or waiting, as far as it can. */
bool retransmit_flush(struct retransmit *retransmit);

/* A packet without data. It is left out if the device is still busy with earlier ones. */
bool retransmit_note(struct retransmit *retransmit, enum packet_kind kind);

/* No later packet shows the loss of a last one, so silence counts as loss. Lowers `*wake` to when this should
 * be called again. */
bool retransmit_check_time(struct retransmit *retransmit, double now, double *wake);

bool retransmit_empty(const struct retransmit *retransmit);
void retransmit_free(struct retransmit *retransmit);
