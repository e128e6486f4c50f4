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
    if (!link_swap(pair->connections[0].link, &ours, &theirs, 1, pair->deadline))
        return NULL;
    if (theirs != ours) {
        error_set("it asks for the backend %s, and this rank for %s", NAMES[theirs % BACKENDS], NAMES[ours]);
        return NULL;
    }
    pair->shared_memory = backend == AUTO ? OPTIONAL : backend == SHM ? REQUIRED : UNWANTED;
    pair->rdma = backend == AUTO ? OPTIONAL : backend >= JACCL ? REQUIRED : UNWANTED;
    return pair_link(pair);
}

static bool wire_pair(struct link_setup *link_setup, enum backend backend, int peer,
                      struct connections *connections, double deadline)
{
    struct pair pair = {.job_env = &link_setup->job_env, .peer = peer, .deadline = deadline};
    for (int i = 0; i < JOB_ENV_MOST_ADDRESSES; i++)
        if (connections->at[i].link)
            pair.connections[pair.connection_count++] = connections->at[i];
    *connections = (struct connections){0};
    bool ok = true;
    if (pair.connection_count > 0)
        ok = (link_setup->links[peer] = open_link(&pair, backend)) && !pair.description.failed;
    else if (backend != AUTO && backend != RING)
        ok = failure("there is no TCP route to it, which %s needs for setting up", NAMES[backend]);
    link_setup->multipaths[peer] = pair.multipath;
    link_setup->descriptions[peer] = pair.description.data;
    for (int i = 0; i < pair.connection_count; i++)
        links_close(&pair.connections[i].link, 1);
    return ok || failure_within("cannot join rank %d on %s", peer, link_setup->job_env.ranks[peer].host);
}

/* Without YOKE_BACKEND, this is what MLX would do with mlx.launch's variables. */
static enum backend implied_backend(const struct job_env *job_env)
{
    bool ring = getenv("MLX_JACCL_RING") || getenv("JACCL_RING");
    for (int rank = 0; rank < job_env->size; rank++)
        for (int peer = 0; peer < rank; peer++)
            ring = ring || cables_count(job_env->cables, rank, peer) == 0;
    return !job_env->cables ? RING : ring ? JACCL_RING : JACCL;
}

/* Refuses, on every rank alike and before any waiting, what the job environment shows to be impossible. */
static bool check_backend(const struct job_env *job_env, enum backend backend)
{
    const char *hosts[GROUP_MOST_RANKS];
    for (int rank = 0; rank < job_env->size; rank++) {
        hosts[rank] = job_env->ranks[rank].host;
        if (backend == SHM && !job_env->coordinated && !job_env_is_local(job_env, rank))
            return failure(
                "the backend shm needs all ranks on one host, but rank %d is on %s and rank %d on %s", rank,
                hosts[rank], job_env->rank, job_env->ranks[job_env->rank].host);
    }
    if (job_env->size == 1 || backend < JACCL)
        return true;
    if (backend == MPI)
        return failure("the backend mpi needs ranks that mpirun or srun started");
    if (!job_env->cables)
        return failure("the backend %s needs " CABLES_VARIABLE ", which comes from \"rdma\" in a hostfile",
                       NAMES[backend]);
    return cables_require(job_env->cables, job_env->size, hosts, backend == JACCL_RING) ||
           failure_within(CABLES_VARIABLE);
}

static bool wire_all(struct link_setup *link_setup, enum backend backend, double seconds)
{
    const struct job_env *job_env = &link_setup->job_env;
    struct connections connections[GROUP_MOST_RANKS];
    bool ok = mesh_connect(&link_setup->job_env, backend == JACCL_RING, seconds, connections);
    /* Every rank takes its peers in rising order, so no circle of ranks can wait for each other. */
    for (int peer = 0; peer < job_env->size; peer++) {
        int distance = abs(peer - job_env->rank);
        if (ok && distance > 0 && (backend != JACCL_RING || distance == 1 || distance == job_env->size - 1))
            ok = wire_pair(link_setup, backend, peer, &connections[peer], clock_now() + seconds);
        connections_close(&connections[peer]);
    }
    return ok;
}

static bool wire_mpi(struct link_setup *link_setup, enum backend backend, double seconds)
{
    if (backend != AUTO && backend != MPI)
        return failure("ranks that mpirun or srun started use the backend mpi, not %s", NAMES[backend]);
    link_setup->over_mpi = true;
    bool ok = job_env_read_timeout(&link_setup->job_env.timeout) &&
              mpi_join(&link_setup->job_env, link_setup->links, clock_now() + seconds);
    for (int peer = 0; ok && peer < link_setup->job_env.size; peer++)
        ok = !link_setup->links[peer] || (link_setup->descriptions[peer] = format_text("MPI"));
    return ok;
}

bool link_setup_open(struct link_setup *link_setup, const char *name, const struct join_info *join_info,
                     double seconds)
{
    name = name ? name : getenv("YOKE_BACKEND");
    enum backend backend = AUTO;
    while (name && strcmp(name, NAMES[backend]) != 0)
        if (++backend == BACKENDS)
            return failure("there is no backend '%s', only auto, shm, ring, jaccl, jaccl-ring and mpi", name);
    if (!job_env_launched() && mpi_launched())
        return wire_mpi(link_setup, backend, seconds);
    if (!job_env_read(&link_setup->job_env, join_info))
        return false;
    backend = name ? backend : implied_backend(&link_setup->job_env);
    return check_backend(&link_setup->job_env, backend) && wire_all(link_setup, backend, seconds);
}

void link_setup_describe(const struct link_setup *link_setup, int peer, struct buffer *text)
{
    if (link_setup->multipaths[peer])
        multipath_describe(link_setup->multipaths[peer], text);
    if (link_setup->descriptions[peer])
        buffer_append_text(text, link_setup->descriptions[peer]);
}

/* The links take turns, since ranks that leave together may each be waiting for another to read. */
void link_setup_close(struct link_setup *link_setup, double deadline)
{
    if (link_setup->over_mpi && clock_now() >= deadline)
        mpi_forsake();
    for (;;) {
        bool waiting = false;
        for (int peer = 0; peer < link_setup->job_env.size; peer++) {
            struct link *link = link_setup->links[peer];
            if (link && (link->settle(link) || clock_now() >= deadline)) {
                link->close(link);
                link_setup->links[peer] = NULL;
            }
            waiting = waiting || link_setup->links[peer];
        }
        if (!waiting)
            break;
        descriptors_wait(NULL, 0, clock_now() + 0.001);
    }
    for (int peer = 0; peer < link_setup->job_env.size; peer++)
        free(link_setup->descriptions[peer]);
    job_env_free(&link_setup->job_env);
}
