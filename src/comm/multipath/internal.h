/* Inside a multipath. Messages travel in numbered pieces. The sender keeps each until the peer says that it
 * has arrived, and sends it over another path if its own goes down. The receiver puts them in order and drops
 * those that come twice, so moving is safe at any time.
 *
 * Locks are taken in this order: a path's `reading`, `outgoing.lock`, the multipath's `lock`. */
#pragma once

#include "comm/multipath.h"

/* A piece may leave while those that the peer has not read cost less than MULTIPATH_CREDIT. */
enum { MULTIPATH_CREDIT = 64 << 20, MOST_UNREAD_PIECES = 4096 };

static inline uint64_t piece_cost(size_t size)
{
    return size + MULTIPATH_CREDIT / MOST_UNREAD_PIECES;
}

static inline bool has_path(uint32_t paths, int path)
{
    return paths >> path & 1;
}

enum stripe_buffer { STRIPE_BUFFER_PIECE, STRIPE_BUFFER_NOTE, STRIPE_BUFFER_TALK };

/* It ends all that a multipath sends. Each kind of stripe buffer is numbered by itself. */
struct trailer {
    uint64_t number;
    uint64_t arrived, taken; /* the count of pieces that came without a gap, and the cost of those read */
    union {
        uint32_t message_size; /* of a piece */
        uint32_t hearing;      /* in a note: the paths on which its sender hears */
        uint32_t call;         /* that a talk began with */
    };
    uint16_t stripe_buffer;
    uint16_t
        next_path; /* where the next piece will probably come, so that the reader can sleep on one link */
};

struct link_path {
    /* Only the health monitor changes the link, with all three locks. The trouble is under the multipath's
     * lock. */
    struct path_info info;
    pthread_mutex_t reading;
    struct buffer stripe_buffer; /* under `reading` */
    atomic_bool broken;          /* the link was LOST */
    struct link *fresh;          /* from a reconnector; under the multipath's lock */
    bool opened;                 /* ever; the same */

    struct link *retired; /* this paragraph is the health monitor's */
    bool untried;         /* the link is a reconnector's, and has not been heard */
    uint64_t heard;
    double silence, downtime;
};

enum { WHOLE_SHARE = 1 << 12 };

/* The paths in use. The first is the quickest. */
struct split {
    int count, paths[MULTIPATH_MOST_PATHS];
    size_t cuts[MULTIPATH_MOST_PATHS + 1]; /* from 0 to WHOLE_SHARE */
    size_t smallest_striped;
};

struct outgoing {
    pthread_mutex_t lock; /* guards the rest, but for reading the atomics */
    struct split split;
    struct kept *first, *unsent, *last, *free_list;
    uint64_t count, cost; /* of all pieces so far */
    uint64_t spare_cost;
    _Atomic size_t held; /* bytes */
    atomic_bool waiting; /* for credit */
};

enum { SPARE_BUFFERS = 4, TALK_DEPTH = 4 };

/* The multipath's lock guards it, but for reading the atomics. */
struct incoming {
    struct reassembly_slot {
        struct buffer data;
        uint32_t message_size;
        uint16_t next_path;
        bool full;
    } slots[MOST_UNREAD_PIECES]; /* by number, in a circle */
    _Atomic uint64_t first, arrived, taken;
    struct buffer message; /* its pieces so far */
    int next_path;
    struct buffer free_list[SPARE_BUFFERS];
    int spare_count;
};

/* The multipath's lock guards it. */
struct path_control {
    struct link link;
    struct multipath *multipath;
    uint32_t call, latest_call;
    uint64_t said, heard, read;
    struct buffer words[TALK_DEPTH];
};

struct multipath {
    struct link link;
    int count;
    double timeout, patience,
        tick; /* a path is down after `patience` without a word, which come each `tick` */
    pthread_t health_monitor;
    bool has_health_monitor;
    struct reconnector *reconnectors[PATH_KINDS];
    int reconnector_count;

    atomic_bool ended;                 /* lost, or closing */
    _Atomic uint32_t hearing, working; /* a path works if both ends hear on it */
    _Atomic uint32_t ailing;
    _Atomic uint32_t used; /* the split's paths */
    _Atomic int quickest;
    _Atomic uint64_t notes;  /* sent so far */
    _Atomic uint64_t untold; /* the cost of what has arrived or was read since the last trailer */
    struct {
        _Atomic uint64_t arrived, taken;
        _Atomic uint32_t hearing;
        uint64_t note;
    } peer; /* as it last said; changed under the lock */

    pthread_mutex_t lock;
    pthread_cond_t changed, needed; /* the second wakes the health monitor */
    bool urgent;
    uint32_t shown; /* `used`, but changed together with `working` */
    char loss[ERROR_CAPACITY];

    struct outgoing outgoing;
    struct incoming incoming;
    struct path_control talk;
    struct link_path paths[];
};

/* multipath.c. The caller holds a lock that keeps the path's link, or is the health monitor. A failure is
 * left for the link's reader to find. `count` is less than LINK_MOST_PARTS. */
void multipath_transmit(struct multipath *multipath, int path, const struct iovec *parts, int count,
                        struct trailer trailer);
void multipath_note(struct multipath *multipath, int path);

/* outgoing.c. Calls but the first need its lock. */
bool outgoing_send(struct link *link, const struct iovec *parts, int count);
void outgoing_advance(struct multipath *multipath);
void outgoing_move(struct multipath *multipath, uint32_t working,
                   uint32_t spoiled); /* the paths that may lose pieces */
void outgoing_free(struct outgoing *outgoing);

/* striping.c: the best kind of paths among those that work, of which there is at least one. */
struct split split_among(const struct multipath *multipath, uint32_t working);
size_t split_start(const struct split *split, size_t size, size_t piece); /* piece i takes path i % count */

/* incoming.c */
enum arrival incoming_receive(struct link *link, struct buffer *message, double deadline);
void incoming_sweep(struct multipath *multipath,
                    uint32_t paths); /* takes what has come, unless another thread does */
void incoming_discard(struct multipath *multipath);
void incoming_free(struct incoming *incoming);

/* control.c. Hearing needs the multipath's lock. */
void talk_start(struct multipath *multipath);
void talk_hear(struct multipath *multipath, const struct trailer *trailer, struct buffer *words);

/* health_monitor.c. The last two need the multipath's lock. Losing makes the thread's error the multipath's
 * for good.
 */
void *health_monitor_run(void *argument);
void health_monitor_wake(struct multipath *multipath);
void health_monitor_lose(struct multipath *multipath);
