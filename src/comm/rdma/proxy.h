/* A proxy makes the verbs calls for one port at a time. It takes commands from a ring in shared memory, and
 * answers through another. Packets lie in that memory too, so none is copied.
 *
 * Apple's library crashes when a cable is pulled, so on a Mac the proxy is a process. Elsewhere the port's
 * own thread runs its steps. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "base/error.h"
#include "comm/rdma/queue_pairs.h"

/* A ring has room for an entry about every slot, so nobody ever waits for room. */
enum { RING_ENTRIES = 512, PROXY_HEADER_BYTES = 64 << 10, PROXY_MEMORY_DESCRIPTOR = 3 };

struct proxy_entry {
    enum proxy_kind {
        /* Commands. The first three get PROXY_DONE or PROXY_REFUSED. */
        PROXY_OPEN, /* `value` is the form */
        PROXY_CONNECT,
        PROXY_PING,
        PROXY_CLOSE, /* `value` says whether the link was lost */
        PROXY_SEND,  /* `value` is the size */
        PROXY_RECEIVE,
        /* Events */
        PROXY_DONE,
        PROXY_REFUSED,
        PROXY_SENT,
        PROXY_RECEIVED,
        PROXY_FAILED, /* nothing more happens until the next PROXY_OPEN */
    } kind;
    uint32_t lane, slot, value;
};

struct proxy_ring {
    alignas(128) _Atomic uint32_t written;
    alignas(128) uint32_t read;
    alignas(128) atomic_bool sleeping; /* the reader wants a byte on the socket */
    struct proxy_entry entries[RING_ENTRIES];
};

/* The slots follow at PROXY_HEADER_BYTES. */
struct proxy_channel {
    struct proxy_ring commands, events;
    struct port_address ours, theirs;
    int windows[LANES];
    char error[ERROR_CAPACITY];
};

/* `socket` may be -1. */
void proxy_ring_push(struct proxy_ring *ring, struct proxy_entry entry, int socket);
bool proxy_ring_pop(struct proxy_ring *ring, struct proxy_entry *entry);

/* Reads what has come on the socket, and returns whether its other end is still open. */
bool proxy_socket_drain(int socket);

/* Maps a channel with its slots: from a descriptor, or for -1 in this process alone. */
size_t proxy_channel_bytes(void);
struct proxy_channel *proxy_channel_map(int descriptor);

struct proxy {
    struct proxy_channel *channel;
    struct queue_pairs *queue_pairs;
    int socket;
    bool connected, is_sound; /* the second: its latest link was closed without a loss */
    size_t sending;
};

bool proxy_start(struct proxy *proxy, const char *device, struct proxy_channel *channel, int socket);
bool proxy_step(struct proxy *proxy); /* returns whether there was anything to do */
void proxy_stop(struct proxy *proxy);
