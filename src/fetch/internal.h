/* What the parts of fetch.h share.
 *
 * It is a series of rounds. Each rank hears all results, and so works out by itself who does what. */
#pragma once

#include "fetch/fetch.h"
#include "fetch/phase.h"
#include "hub/remote.h"

/* The first round's result, which the regions that the rank lacks follow. */
struct standing {
    struct fetch_stats fetch_stats;
    uint64_t disk, room; /* the device that holds the store, and its free bytes */
    uint64_t doubtful;   /* it needs packs that were never checked */
    uint64_t offline;
};

struct fetch {
    const struct fetch_settings *settings;
    struct store *store;
    struct fetch_phase round;
    struct remote remote;
    size_t rank, ranks;
    bool pulling;
    struct byte_regions needs, missing; /* this rank's */
    struct standing standings[GROUP_MOST_RANKS];
    struct byte_regions all;    /* what the ranks lack, or later hold, with their numbers as tags */
    struct byte_ranges ranges;  /* this rank's work */
    struct byte_regions sample; /* of the model's identity, if rank 0 is to get it */
    struct retained_part {      /* [ranges]: that of each file that this rank checked */
        struct byte_regions parts;
        struct buffer bytes;
    } * retained_parts;
    /* For each thread of an I/O pool. They last, since an allocator keeps much of what threads take and free.
     */
    struct desk {
        struct buffer bytes, message, answer;
    } desks[IO_POOL_THREADS];
    uint64_t from_peers; /* bytes that this rank took from other ranks' disks */
    uint64_t loads[GROUP_MOST_RANKS];
    uint64_t totals[GROUP_MOST_RANKS], shown[GROUP_MOST_RANKS]; /* of progress */
};

/* Replaces `all` with the regions that follow `skipped` bytes in each rank's last result. */
bool fetch_gather(struct fetch *fetch, size_t skipped);

/* Room for so many bytes on a thread's desk. What was there is lost. */
char *fetch_scratch(struct fetch *fetch, size_t thread, size_t size);

bool fetch_leader_has(const struct fetch *fetch, size_t shard);

/* The rank that is to read a range of `all`. Every rank must ask about the same ones in the same order. */
size_t fetch_assign(struct fetch *fetch, const struct byte_range *range);

/* Tells the person at rank 0, if the figure has changed. */
void fetch_show(struct fetch *fetch, size_t slot, const char *what, uint64_t done);

/* Has a rank, which may be this one, send some parts of one file. They lie on the thread's desk. */
const char *fetch_ask(struct fetch *fetch, size_t thread, size_t rank, const struct byte_regions *parts);

/* Fails if this rank's disk cannot take what it lacks. */
bool fetch_check_room(const struct fetch *fetch);

/* The rounds that take what is lacking from other ranks' slices, that fetch the rest, and that check the
 * files that slices came from. */
bool peer_fetch_run(struct fetch *fetch);
bool delivery_run(struct fetch *fetch);
bool audit_run(struct fetch *fetch);
