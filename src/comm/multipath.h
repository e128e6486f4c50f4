/* Several ways to one peer, as one link that outlives any of them. Traffic takes the best kind of way that
 * works, and is cut among those of that kind. The peer is lost when it has closed its end, or when no way has
 * been left for the timeout. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "comm/link_benchmark.h"

enum { BOND_MOST_WAYS = 32 };

enum way_kind { WAY_RDMA, WAY_TCP, WAY_KINDS }; /* the best first */

struct way_facts {
    enum way_kind kind;
    char name[100];                   /* such as "RDMA through rdma_en2" */
    struct link *link;                /* NULL if it could not be opened */
    char trouble[ERROR_CAPACITY / 2]; /* why not */
    bool encrypted;
    struct link_benchmark gauge; /* zero unless it was measured */
};

struct bond;

/* Both ranks call this, with their ways in the same order. It takes over the links, also when it fails. */
struct bond *bond_open(const struct way_facts *ways, int count, double timeout);
struct link *bond_link(struct bond *bond); /* closing it ends the bond */

/* Adds the present state, for people. Any thread may call it. */
void bond_describe(struct bond *bond, struct buffer *text);

/* Finds new links for ways that are down, in a thread of its own. Each kind starts its struct with this. */
struct mender {
    void (*run)(struct mender *mender);       /* returns once the bond has ended */
    void (*interrupt)(struct mender *mender); /* tells it so, if bond_pause is not where it waits; or NULL */
    void (*free)(struct mender *mender);
    struct bond *bond; /* bond_employ sets the rest */
    pthread_t thread;
};

/* Takes over the mender, also when it fails. There is one at most for each kind of way. */
bool bond_employ(struct bond *bond, struct mender *mender);

/* The rest is for menders. */
const atomic_bool *bond_ended(const struct bond *bond);
bool bond_pause(struct bond *bond, double seconds); /* false if it has ended */
uint32_t bond_working(const struct bond *bond);     /* a bit for each way */
uint32_t bond_ailing(const struct bond *bond); /* those that have been down for long enough to be mended */

/* Takes over a new link for a way. The other rank should do the same, but no harm comes if it does not. */
void bond_replace(struct bond *bond, int way, struct link *link);

/* A talk between the two menders, over whichever ways work. One rank calls, and the other waits to answer,
 * which gives NULL once the bond has ended. A call ends the talk before it. They are not closed. */
struct link *bond_call(struct bond *bond);
struct link *bond_answer(struct bond *bond);
