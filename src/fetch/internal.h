/* What the parts of fetch.h share.
 *
 * It is a series of rounds. Each rank hears all results, and so works out by itself who does what. */
#pragma once

#include "fetch/fetch.h"
#include "fetch/phase.h"
#include "hub/remote.h"

/* The first round's result, which the patches that the rank lacks follow. */
struct standing {
    struct haul haul;
    uint64_t disk, room; /* the device that holds the store, and its free bytes */
    uint64_t doubtful;   /* it needs packs that were never checked */
    uint64_t offline;
};

struct supply {
    const struct supply_settings *settings;
    struct store *store;
    struct fetch_phase round;
    struct upstream upstream;
    size_t rank, ranks;
    bool pulling;
    struct byte_regions needs, missing; /* this rank's */
    struct standing standings[GROUP_MOST_RANKS];
    struct byte_regions all;         /* what the ranks lack, or later hold, with their numbers as tags */
    struct byte_ranges stretches; /* this rank's work */
    struct byte_regions sample;      /* of the model's identity, if rank 0 is to get it */
    struct keepsake {           /* [stretches]: that of each file that this rank checked */
        struct byte_regions parts;
        struct buffer bytes;
    } * keepsakes;
    /* For each thread of a crew. They last, since an allocator keeps much of what threads take and free. */
    struct desk {
        struct buffer bytes, message, answer;
    } desks[CREW_THREADS];
    uint64_t from_peers; /* bytes that this rank took from other ranks' disks */
    uint64_t loads[GROUP_MOST_RANKS];
    uint64_t totals[GROUP_MOST_RANKS], shown[GROUP_MOST_RANKS]; /* of progress */
};

/* Replaces `all` with the patches that follow `skipped` bytes in each rank's last result. */
bool supply_gather(struct supply *supply, size_t skipped);

/* Room for so many bytes on a thread's desk. What was there is lost. */
char *supply_scratch(struct supply *supply, size_t thread, size_t size);

bool supply_leader_has(const struct supply *supply, size_t shard);

/* The rank that is to read a stretch of `all`. Every rank must ask about the same ones in the same order. */
size_t supply_assign(struct supply *supply, const struct byte_range *stretch);

/* Tells the person at rank 0, if the figure has changed. */
void supply_show(struct supply *supply, size_t slot, const char *what, uint64_t done);

/* Has a rank, which may be this one, send some parts of one file. They lie on the thread's desk. */
const char *supply_ask(struct supply *supply, size_t thread, size_t rank, const struct byte_regions *parts);

/* Fails if this rank's disk cannot take what it lacks. */
bool supply_check_room(const struct supply *supply);

/* The rounds that take what is lacking from other ranks' slices, that fetch the rest, and that check the
 * files that slices came from. */
bool peer_fetch_run(struct supply *supply);
bool delivery_run(struct supply *supply);
bool audit_run(struct supply *supply);
