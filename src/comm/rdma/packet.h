/* What crosses a cable. Numbers are in the hosts' own byte order, as the messages' contents are. */
#pragma once

#include "comm/rdma/port.h"

/* A message may start while the receiver's unread ones cost less than CREDIT. */
enum { CREDIT = 64 << 20, MOST_UNREAD = 1024 };

static inline uint64_t message_cost(size_t size)
{
    return size + CREDIT / MOST_UNREAD;
}

/* What an end has received. Every packet carries the latest, so a lost one costs nothing. */
struct receiver_report {
    struct ack {
        uint64_t next;   /* the first sequence number that is missing */
        uint64_t beyond; /* bit i: next + i has come */
        uint64_t serial; /* the latest seen. A lane keeps order, so what is missing before it is lost */
    } acks[LANES];
    uint64_t taken; /* the cost of all messages that the program has read */
};

enum packet_kind { PACKET_DATA, PACKET_NOTE, PACKET_GOODBYE };

/* `size` bytes follow it. */
struct packet {
    uint64_t checksum; /* of all the rest */
    struct receiver_report report;
    uint64_t serial;   /* counts the lane's sendings of data, repeats included, from 1 */
    uint64_t sequence; /* counts the lane's pieces of data */
    struct packet_position {
        uint64_t message;
        uint32_t message_size, offset;
    } place;
    uint32_t size, kind;
};

static inline size_t packet_room(enum rdma_lane lane)
{
    return lane_bytes(lane) - sizeof(struct packet);
}

/* Against accidents, not forgers. The data is summed once, and a repeat needs only its header summed anew. */
uint64_t packet_sum_data(const struct packet *packet, uint64_t seed);
uint64_t packet_sum(const struct packet *packet, uint64_t data_sum);
