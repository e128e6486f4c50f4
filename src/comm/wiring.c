#include "comm/wiring.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/bond.h"
#include "comm/mesh.h"
#include "comm/mpi.h"
#include "comm/rdma.h"
#include "comm/rdma/cables.h"
#include "comm/shm.h"
#include "comm/stream.h"

enum backend { AUTO, SHM, RING, JACCL, JACCL_RING, MPI, BACKENDS };

static const char *const NAMES[BACKENDS] = {"auto", "shm", "ring", "jaccl", "jaccl-ring", "mpi"};

/* Both ranks of a pair take the same steps, and talk over their first TCP link. */
struct pair {
    const struct roster *roster;
    enum backend backend;
    int peer;
    bool leader; /* the lower rank */
    double deadline;
    struct link *tcp[ROSTER_MOST_ADDRESSES]; /* NULL once another link has taken it over */
    int tcp_count;
    bool encrypted;
    struct buffer description, remarks; /* of the link, and on those that failed */
};

/* Takes over the cables. */
static struct link *join_cables(struct pair *pair, const char *kind, struct link **cables, int count)
{
    buffer_append_text(&pair->description, kind);
    struct link *link = cables[0];
    if (count > 1) {
        buffer_print(&pair->description, " over %d cables", count);
        link = bond_link(cables, count, pair->leader, &pair->description, pair->deadline);
    }
    if (cables == pair->tcp && pair->encrypted)
        buffer_append_text(&pair->description, ", encrypted");
    memset(cables, 0, count * sizeof *cables);
    return link;
}

static struct link *open_shm(struct pair *pair)
{
    int peers = roster_count_local(pair->roster, pair->roster->size) - 1;
    struct link *link = shm_link(pair->tcp[0], pair->leader, peers, pair->deadline);
    if (link) {
        pair->tcp[0] = NULL;
        buffer_append_text(&pair->description, "shared memory");
    }
    return link;
}

/* With `auto`, the cables that work will do. */
static struct link *open_rdma(struct pair *pair)
{
    const struct roster *roster = pair->roster;
    struct link *cables[MOST_CABLES];
    int count = 0;
    for (int cable = 0; cable < cables_count(roster->cables, roster->rank, pair->peer); cable++) {
        const char *device = cables_device(roster->cables, roster->rank, pair->peer, cable);
        if ((cables[count] = rdma_link(device, pair->tcp[0], pair->deadline))) {
            count++;
        } else if (pair->backend == AUTO) {
            buffer_print(&pair->remarks, "; RDMA through %s failed: %s", device, error_message());
        } else {
            links_close(cables, count);
            error_add_context("RDMA through %s failed", device);
            return NULL;
        }
    }
    struct link *link = count ? join_cables(pair, "RDMA", cables, count) : NULL;
    if (link) {
        rdma_watch(count > 1 ? bond_quickest(link) : link, pair->tcp[0]);
        pair->tcp[0] = NULL;
    }
    return link;
}

static struct link *open_best(struct pair *pair)
{
    struct link *link = NULL;
    if (roster_is_local(pair->roster, pair->peer) && !(link = open_shm(pair)))
        buffer_print(&pair->remarks, "; shared memory failed: %s", error_message());
    if (link || (link = open_rdma(pair)))
        return link;
    /* A description without a link is of cables that opened and then broke, maybe at this end alone. */
    return pair->description.size ? NULL : join_cables(pair, "TCP", pair->tcp, pair->tcp_count);
}

static struct link *open_link(struct pair *pair)
{
    uint8_t ours = pair->backend, theirs;
    if (!link_swap(pair->tcp[0], &ours, &theirs, 1, pair->deadline))
        return NULL;
    if (theirs != ours) {
        error_set("it asks for the backend %s, and this rank for %s", NAMES[theirs % BACKENDS], NAMES[ours]);
        return NULL;
    }
    return pair->backend == AUTO   ? open_best(pair)
           : pair->backend == SHM  ? open_shm(pair)
           : pair->backend == RING ? join_cables(pair, "TCP", pair->tcp, pair->tcp_count)
                                   : open_rdma(pair);
}

static bool wire_pair(struct wiring *wiring, struct pair *pair, struct lines *lines)
{
    bool ok = true;
    for (int i = 0; i < ROSTER_MOST_ADDRESSES; i++) {
        if (lines->at[i].link)
            pair->tcp[pair->tcp_count++] = lines->at[i].link;
        pair->encrypted = pair->encrypted || lines->at[i].encrypted;
        lines->at[i].link = NULL;
    }
    if (ok && pair->tcp_count > 0)
        ok = (wiring->links[pair->peer] = open_link(pair)) &&
             buffer_append(&pair->description, pair->remarks.data, pair->remarks.size);
    else if (ok && pair->backend != AUTO && pair->backend != RING)
        ok = failure("there is no TCP route to it, which %s needs for setting up", NAMES[pair->backend]);
    wiring->descriptions[pair->peer] = pair->description.data;
    buffer_free(&pair->remarks);
    links_close(pair->tcp, pair->tcp_count);
    return ok ||
           failure_within("cannot join rank %d on %s", pair->peer, pair->roster->ranks[pair->peer].host);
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
    struct lines lines[GROUP_MOST_RANKS];
    bool ok = mesh_connect(&wiring->roster, backend == JACCL_RING, seconds, lines);
    /* Every rank takes its peers in rising order, so no circle of ranks can wait for each other. */
    for (int peer = 0; peer < roster->size; peer++) {
        int distance = abs(peer - roster->rank);
        struct pair pair = {.roster = roster,
                            .backend = backend,
                            .peer = peer,
                            .leader = roster->rank < peer,
                            .deadline = clock_now() + seconds};
        if (ok && distance > 0 && (backend != JACCL_RING || distance == 1 || distance == roster->size - 1))
            ok = wire_pair(wiring, &pair, &lines[peer]);
        lines_close(&lines[peer]);
    }
    return ok;
}

static bool wire_mpi(struct wiring *wiring, enum backend backend, double seconds)
{
    if (backend != AUTO && backend != MPI)
        return failure("ranks that mpirun or srun started use the backend mpi, not %s", NAMES[backend]);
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

/* The links take turns, since ranks that leave together may each be waiting for another to read. */
void wiring_close(struct wiring *wiring, double deadline)
{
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
