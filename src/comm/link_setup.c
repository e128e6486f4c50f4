#include "comm/link_setup.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/link_negotiation.h"
#include "comm/mesh.h"
#include "comm/mpi.h"
#include "comm/rdma/cables.h"
#include "comm/stream.h"

enum backend { AUTO, SHM, RING, JACCL, JACCL_RING, MPI, BACKENDS };

static const char *const NAMES[BACKENDS] = {"auto", "shm", "ring", "jaccl", "jaccl-ring", "mpi"};

static struct link *open_link(struct pair *pair, enum backend backend)
{
    uint8_t ours = backend, theirs;
    if (!link_swap(pair->lines[0].link, &ours, &theirs, 1, pair->deadline))
        return NULL;
    if (theirs != ours) {
        error_set("it asks for the backend %s, and this rank for %s", NAMES[theirs % BACKENDS], NAMES[ours]);
        return NULL;
    }
    pair->shared_memory = backend == AUTO ? OPTIONAL : backend == SHM ? REQUIRED : UNWANTED;
    pair->rdma = backend == AUTO ? OPTIONAL : backend >= JACCL ? REQUIRED : UNWANTED;
    return pair_link(pair);
}

static bool wire_pair(struct wiring *wiring, enum backend backend, int peer, struct connections *lines,
                      double deadline)
{
    struct pair pair = {.roster = &wiring->roster, .peer = peer, .deadline = deadline};
    for (int i = 0; i < ROSTER_MOST_ADDRESSES; i++)
        if (lines->at[i].link)
            pair.lines[pair.line_count++] = lines->at[i];
    *lines = (struct connections){0};
    bool ok = true;
    if (pair.line_count > 0)
        ok = (wiring->links[peer] = open_link(&pair, backend)) && !pair.description.failed;
    else if (backend != AUTO && backend != RING)
        ok = failure("there is no TCP route to it, which %s needs for setting up", NAMES[backend]);
    wiring->bonds[peer] = pair.bond;
    wiring->descriptions[peer] = pair.description.data;
    for (int i = 0; i < pair.line_count; i++)
        links_close(&pair.lines[i].link, 1);
    return ok || failure_within("cannot join rank %d on %s", peer, wiring->roster.ranks[peer].host);
}

/* Without YOKE_BACKEND, this is what MLX would do with mlx.launch's variables. */
static enum backend implied_backend(const struct roster *roster)
{
    bool ring = getenv("MLX_JACCL_RING") || getenv("JACCL_RING");
    for (int rank = 0; rank < roster->size; rank++)
        for (int peer = 0; peer < rank; peer++)
            ring = ring || cables_count(roster->cables, rank, peer) == 0;
    return !roster->cables ? RING : ring ? JACCL_RING : JACCL;
}

/* Refuses, on every rank alike and before any waiting, what the roster shows to be impossible. */
static bool check_backend(const struct roster *roster, enum backend backend)
{
    const char *hosts[GROUP_MOST_RANKS];
    for (int rank = 0; rank < roster->size; rank++) {
        hosts[rank] = roster->ranks[rank].host;
        if (backend == SHM && !roster->coordinated && !roster_is_local(roster, rank))
            return failure(
                "the backend shm needs all ranks on one host, but rank %d is on %s and rank %d on %s", rank,
                hosts[rank], roster->rank, roster->ranks[roster->rank].host);
    }
    if (roster->size == 1 || backend < JACCL)
        return true;
    if (backend == MPI)
        return failure("the backend mpi needs ranks that mpirun or srun started");
    if (!roster->cables)
        return failure("the backend %s needs " CABLES_VARIABLE ", which comes from \"rdma\" in a hostfile",
                       NAMES[backend]);
    return cables_require(roster->cables, roster->size, hosts, backend == JACCL_RING) ||
           failure_within(CABLES_VARIABLE);
}

static bool wire_all(struct wiring *wiring, enum backend backend, double seconds)
{
    const struct roster *roster = &wiring->roster;
    struct connections lines[GROUP_MOST_RANKS];
    bool ok = mesh_connect(&wiring->roster, backend == JACCL_RING, seconds, lines);
    /* Every rank takes its peers in rising order, so no circle of ranks can wait for each other. */
    for (int peer = 0; peer < roster->size; peer++) {
        int distance = abs(peer - roster->rank);
        if (ok && distance > 0 && (backend != JACCL_RING || distance == 1 || distance == roster->size - 1))
            ok = wire_pair(wiring, backend, peer, &lines[peer], clock_now() + seconds);
        lines_close(&lines[peer]);
    }
    return ok;
}

static bool wire_mpi(struct wiring *wiring, enum backend backend, double seconds)
{
    if (backend != AUTO && backend != MPI)
        return failure("ranks that mpirun or srun started use the backend mpi, not %s", NAMES[backend]);
    wiring->over_mpi = true;
    bool ok = roster_read_timeout(&wiring->roster.timeout) &&
              mpi_join(&wiring->roster, wiring->links, clock_now() + seconds);
    for (int peer = 0; ok && peer < wiring->roster.size; peer++)
        ok = !wiring->links[peer] || (wiring->descriptions[peer] = format_text("MPI"));
    return ok;
}

bool wiring_open(struct wiring *wiring, const char *name, const struct invitation *invitation, double seconds)
{
    name = name ? name : getenv("YOKE_BACKEND");
    enum backend backend = AUTO;
    while (name && strcmp(name, NAMES[backend]) != 0)
        if (++backend == BACKENDS)
            return failure("there is no backend '%s', only auto, shm, ring, jaccl, jaccl-ring and mpi", name);
    if (!roster_launched() && mpi_launched())
        return wire_mpi(wiring, backend, seconds);
    if (!roster_read(&wiring->roster, invitation))
        return false;
    backend = name ? backend : implied_backend(&wiring->roster);
    return check_backend(&wiring->roster, backend) && wire_all(wiring, backend, seconds);
}

void wiring_describe(const struct wiring *wiring, int peer, struct buffer *text)
{
    if (wiring->bonds[peer])
        bond_describe(wiring->bonds[peer], text);
    if (wiring->descriptions[peer])
        buffer_append_text(text, wiring->descriptions[peer]);
}

/* The links take turns, since ranks that leave together may each be waiting for another to read. */
void wiring_close(struct wiring *wiring, double deadline)
{
    if (wiring->over_mpi && clock_now() >= deadline)
        mpi_forsake();
    for (;;) {
        bool waiting = false;
        for (int peer = 0; peer < wiring->roster.size; peer++) {
            struct link *link = wiring->links[peer];
            if (link && (link->settle(link) || clock_now() >= deadline)) {
                link->close(link);
                wiring->links[peer] = NULL;
            }
            waiting = waiting || wiring->links[peer];
        }
        if (!waiting)
            break;
        stream_wait(NULL, 0, clock_now() + 0.001);
    }
    for (int peer = 0; peer < wiring->roster.size; peer++)
        free(wiring->descriptions[peer]);
    roster_free(&wiring->roster);
}
