/* Inside a bond. Messages travel in numbered pieces. The sender keeps each until the peer says that it has
 * arrived, and sends it another way if its own goes down. The receiver puts them in order and drops those
 * that come twice, so moving is safe at any time.
 *
 * Locks are taken in this order: a way's `reading`, `outgoing.lock`, the bond's `lock`. */
#pragma once

#include "comm/multipath.h"

/* A piece may leave while those that the peer has not read cost less than BOND_CREDIT. */
enum { BOND_CREDIT = 64 << 20, MOST_UNREAD_PIECES = 4096 };

static inline uint64_t piece_cost(size_t size)
{
    return size + BOND_CREDIT / MOST_UNREAD_PIECES;
}

static inline bool has_way(uint32_t ways, int way)
{
    return ways >> way & 1;
}

enum stripe_buffer { PARCEL_PIECE, PARCEL_NOTE, PARCEL_TALK };

/* It ends all that a bond sends. Each kind of parcel is numbered by itself. */
struct trailer {
    uint64_t number;
    uint64_t arrived, taken; /* the count of pieces that came without a gap, and the cost of those read */
    union {
        uint32_t message_size; /* of a piece */
        uint32_t hearing;      /* in a note: the ways on which its sender hears */
        uint32_t call;         /* that a talk began with */
    };
    uint16_t parcel;
    uint16_t next_way; /* where the next piece will probably come, so that the reader can sleep on one link */
};

struct link_path {
    /* Only the keeper changes the link, with all three locks. The trouble is under the bond's lock. */
    struct way_facts facts;
    pthread_mutex_t reading;
    struct buffer parcel; /* under `reading` */
    atomic_bool broken;   /* the link was LOST */
    struct link *fresh;   /* from a mender; under the bond's lock */
    bool opened;          /* ever; the same */

    struct link *retired; /* this paragraph is the keeper's */
    bool untried;         /* the link is a mender's, and has not been heard */
    uint64_t heard;
    double silence, downtime;
};

enum { WHOLE_SHARE = 1 << 12 };

/* The ways in use. The first is the quickest. */
struct split {
    int count, ways[BOND_MOST_WAYS];
    size_t cuts[BOND_MOST_WAYS + 1]; /* from 0 to WHOLE_SHARE */
    size_t smallest_striped;
};

struct outgoing {
    pthread_mutex_t lock; /* guards the rest, but for reading the atomics */
    struct split split;
    struct kept *first, *unsent, *last, *spares;
    uint64_t count, cost; /* of all pieces so far */
    uint64_t spare_cost;
    _Atomic size_t held; /* bytes */
    atomic_bool waiting; /* for credit */
};

enum { SPARE_BUFFERS = 4, TALK_DEPTH = 4 };

/* The bond's lock guards it, but for reading the atomics. */
struct incoming {
    struct reassembly_slot {
        struct buffer data;
        uint32_t message_size;
        uint16_t next_way;
        bool full;
    } slots[MOST_UNREAD_PIECES]; /* by number, in a circle */
    _Atomic uint64_t first, arrived, taken;
    struct buffer message; /* its pieces so far */
    int next_way;
    struct buffer spares[SPARE_BUFFERS];
    int spare_count;
};

/* The bond's lock guards it. */
struct path_control {
    struct link link;
    struct multipath *bond;
    uint32_t call, latest_call;
    uint64_t said, heard, read;
    struct buffer words[TALK_DEPTH];
};

struct multipath {
    struct link link;
    int count;
    double timeout, patience,
        tick; /* a way is down after `patience` without a word, which come each `tick` */
    pthread_t keeper;
    bool has_keeper;
    struct mender *menders[WAY_KINDS];
    int mender_count;

    atomic_bool ended;                 /* lost, or closing */
    _Atomic uint32_t hearing, working; /* a way works if both ends hear on it */
    _Atomic uint32_t ailing;
    _Atomic uint32_t used; /* the split's ways */
    _Atomic int quickest;
    _Atomic uint64_t notes;  /* sent so far */
    _Atomic uint64_t untold; /* the cost of what has arrived or was read since the last trailer */
    struct {
        _Atomic uint64_t arrived, taken;
        _Atomic uint32_t hearing;
        uint64_t note;
    } peer; /* as it last said; changed under the lock */

    pthread_mutex_t lock;
    pthread_cond_t changed, needed; /* the second wakes the keeper */
    bool urgent;
    uint32_t shown; /* `used`, but changed together with `working` */
    char loss[ERROR_CAPACITY];

    struct outgoing outgoing;
    struct incoming incoming;
    struct path_control talk;
    struct link_path ways[];
};

/* multipath.c. The caller holds a lock that keeps the way's link, or is the keeper. A failure is left for the
 * link's reader to find. `count` is less than LINK_MOST_PARTS. */
void bond_transmit(struct multipath *bond, int way, const struct iovec *parts, int count, struct trailer trailer);
void bond_note(struct multipath *bond, int way);

/* outgoing.c. Calls but the first need its lock. */
bool outgoing_send(struct link *link, const struct iovec *parts, int count);
void outgoing_advance(struct multipath *bond);
void outgoing_move(struct multipath *bond, uint32_t working, uint32_t spoiled); /* the ways that may lose pieces */
void outgoing_free(struct outgoing *outgoing);

/* striping.c: the best kind of ways among those that work, of which there is at least one. */
struct split split_among(const struct multipath *bond, uint32_t working);
size_t split_start(const struct split *split, size_t size, size_t piece); /* piece i takes way i % count */

/* incoming.c */
enum arrival incoming_receive(struct link *link, struct buffer *message, double deadline);
void incoming_sweep(struct multipath *bond, uint32_t ways); /* takes what has come, unless another thread does */
void incoming_discard(struct multipath *bond);
void incoming_free(struct incoming *incoming);

/* control.c. Hearing needs the bond's lock. */
void talk_start(struct multipath *bond);
void talk_hear(struct multipath *bond, const struct trailer *trailer, struct buffer *words);

/* health_monitor.c. The last two need the bond's lock. Losing makes the thread's error the bond's for good.
 */
void *keeper_run(void *argument);
void keeper_wake(struct multipath *bond);
void keeper_lose(struct multipath *bond);
