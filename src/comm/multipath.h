/* Several paths to one peer, as one link that outlives any of them. Traffic takes the best kind of path that
 * works, and is cut among those of that kind. The peer is lost when it has closed its end, or when no path
 * has been left for the timeout. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "comm/link_benchmark.h"

enum { MULTIPATH_MOST_PATHS = 32 };

enum path_kind { PATH_RDMA, PATH_TCP, PATH_KINDS }; /* the best first */

struct path_info {
    enum path_kind kind;
    char name[100];                   /* such as "RDMA through rdma_en2" */
    struct link *link;                /* NULL if it could not be opened */
    char trouble[ERROR_CAPACITY / 2]; /* why not */
    bool encrypted;
    struct link_benchmark link_benchmark; /* zero unless it was measured */
};

struct multipath;

/* Both ranks call this, with their paths in the same order. It takes over the links, also when it fails. */
struct multipath *multipath_open(const struct path_info *paths, int count, double timeout);
struct link *multipath_link(struct multipath *multipath); /* closing it ends the multipath */

/* Adds the present state, for people. Any thread may call it. */
void multipath_describe(struct multipath *multipath, struct buffer *text);

/* Finds new links for paths that are down, in a thread of its own. Each kind starts its struct with this. */
struct reconnector {
    void (*run)(struct reconnector *reconnector); /* returns once the multipath has ended */
    void (*interrupt)(
        struct reconnector *reconnector); /* tells it so, if multipath_pause is not where it waits; or NULL */
    void (*free)(struct reconnector *reconnector);
    struct multipath *multipath; /* multipath_employ sets the rest */
    pthread_t thread;
};

/* Takes over the reconnector, also when it fails. There is one at most for each kind of path. */
bool multipath_employ(struct multipath *multipath, struct reconnector *reconnector);

/* The rest is for reconnectors. */
const atomic_bool *multipath_ended(const struct multipath *multipath);
bool multipath_pause(struct multipath *multipath, double seconds); /* false if it has ended */
uint32_t multipath_working(const struct multipath *multipath);     /* a bit for each path */
uint32_t multipath_ailing(
    const struct multipath *multipath); /* those that have been down for long enough to be mended */

/* Takes over a new link for a path. The other rank should do the same, but no harm comes if it does not. */
void multipath_replace(struct multipath *multipath, int path, struct link *link);

/* A talk between the two reconnectors, over whichever paths work. One rank calls, and the other waits to
 * answer, which gives NULL once the multipath has ended. A call ends the talk before it. They are not closed.
 */
struct link *multipath_call(struct multipath *multipath);
struct link *multipath_answer(struct multipath *multipath);
