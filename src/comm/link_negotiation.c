#include "comm/link_negotiation.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "comm/multipath/reconnect_rdma.h"
#include "comm/multipath/reconnect_tcp.h"
#include "comm/rdma/cables.h"
#include "comm/shm.h"

_Static_assert(MOST_CABLES + JOB_ENV_MOST_ADDRESSES <= MULTIPATH_MOST_PATHS,
               "a multipath link must hold every path");

struct paths {
    struct path_info info[MULTIPATH_MOST_PATHS]; /* RDMA cables, then TCP connections */
    struct rdma_cable cables[MOST_CABLES];
    int cable_count, count;
};

static bool leads(const struct pair *pair)
{
    return pair->job_env->rank < pair->peer;
}

static struct link *take_connection(struct pair *pair, int index)
{
    struct link *link = pair->connections[index].link;
    pair->connections[index].link = NULL;
    return link;
}

static struct link *open_shm(struct pair *pair)
{
    int peers = job_env_count_local(pair->job_env, pair->job_env->size) - 1;
    struct link *link = shm_link(pair->connections[0].link, leads(pair), peers, pair->deadline);
    if (link) {
        take_connection(pair, 0);
        buffer_append_text(&pair->description, "shared memory");
    }
    return link;
}

/* An optional cable that fails is a path all the same, since it may be plugged in later. */
static bool open_cables(struct pair *pair, struct paths *paths)
{
    const struct job_env *job_env = pair->job_env;
    for (int i = 0; i < paths->cable_count; i++) {
        const char *device = cables_device(job_env->cables, job_env->rank, pair->peer, i);
        struct path_info *path = &paths->info[paths->count++];
        paths->cables[i] = rdma_cable(device, job_env->timeout);
        path->kind = PATH_RDMA;
        snprintf(path->name, sizeof path->name, "RDMA through %s", device);
        if ((path->link = rdma_open(&paths->cables[i], pair->connections[0].link, pair->deadline)))
            continue;
        if (pair->rdma == REQUIRED)
            return failure_within("RDMA through %s failed", device);
        snprintf(path->trouble, sizeof path->trouble, "%.*s", (int)sizeof path->trouble - 1, error_message());
    }
    return true;
}

static void add_connections(const struct pair *pair, struct paths *paths)
{
    for (const struct connection *connection = pair->connections;
         connection < pair->connections + pair->connection_count; connection++) {
        struct path_info *path = &paths->info[paths->count++];
        *path = (struct path_info){
            .kind = PATH_TCP, .link = connection->link, .encrypted = connection->encrypted};
        snprintf(path->name, sizeof path->name, "TCP %s %s", connection->dialled ? "to" : "at",
                 connection->listener->ip);
    }
}

/* Only the paths that will share the traffic at first are worth the time. */
static bool measure(const struct pair *pair, struct paths *paths)
{
    int open[PATH_KINDS] = {0};
    for (int i = 0; i < paths->count; i++)
        open[paths->info[i].kind] += paths->info[i].link != NULL;
    enum path_kind kind = open[PATH_RDMA] ? PATH_RDMA : PATH_TCP;
    for (struct path_info *path = paths->info; open[kind] > 1 && path < paths->info + paths->count; path++)
        if (path->link && path->kind == kind &&
            !link_benchmark_run(path->link, leads(pair), &path->link_benchmark, pair->deadline))
            return failure_within("%s", path->name);
    return true;
}

static bool employ_reconnectors(const struct pair *pair, const struct paths *paths,
                                struct reconnector *tcp_reconnector)
{
    if (!multipath_employ(pair->multipath, tcp_reconnector))
        return false;
    if (paths->cable_count == 0)
        return true;
    struct reconnector *rdma_reconnector =
        rdma_reconnector_create(paths->cables, paths->cable_count, leads(pair));
    return rdma_reconnector && multipath_employ(pair->multipath, rdma_reconnector);
}

static struct link *open_multipath(struct pair *pair, struct paths *paths)
{
    bool ok = open_cables(pair, paths);
    add_connections(pair, paths);
    struct reconnector *tcp_reconnector =
        ok && measure(pair, paths)
            ? tcp_reconnector_create(pair->job_env, pair->connections, pair->connection_count,
                                     paths->cable_count, pair->deadline)
            : NULL;
    if (!tcp_reconnector) {
        for (int i = 0; i < paths->count; i++)
            if (paths->info[i].kind == PATH_RDMA)
                links_close(&paths->info[i].link, 1);
        return NULL;
    }
    for (int i = 0; i < pair->connection_count; i++)
        take_connection(pair, i);
    if (!(pair->multipath = multipath_open(paths->info, paths->count, pair->job_env->timeout))) {
        tcp_reconnector->free(tcp_reconnector);
        return NULL;
    }
    struct link *link = multipath_link(pair->multipath);
    if (employ_reconnectors(pair, paths, tcp_reconnector))
        return link;
    link->close(link);
    pair->multipath = NULL;
    return NULL;
}

struct link *pair_link(struct pair *pair)
{
    const struct job_env *job_env = pair->job_env;
    bool shares = pair->shared_memory != UNWANTED && job_env_is_local(job_env, pair->peer);
    struct link *link = shares || pair->shared_memory == REQUIRED ? open_shm(pair) : NULL;
    if (link || pair->shared_memory == REQUIRED)
        return link;
    int cable_count = pair->rdma == UNWANTED ? 0 : cables_count(job_env->cables, job_env->rank, pair->peer);
    bool single = cable_count + pair->connection_count == 1;
    if (single)
        buffer_append_text(&pair->description, pair->connections[0].encrypted ? "TCP, encrypted" : "TCP");
    if (shares)
        buffer_print(&pair->description, "; shared memory failed: %s", error_message());
    if (single)
        return take_connection(pair, 0);
    struct paths *paths = allocate(1, sizeof *paths);
    if (paths) {
        paths->cable_count = cable_count;
        link = open_multipath(pair, paths);
    }
    free(paths);
    return link;
}
