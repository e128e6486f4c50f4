/* A dial that gets no answer may mean a late rank or no route. So first each rank connects to the next, and
 * waits as long as that takes. Word along this chain then tells everyone that all ranks listen, and from
 * there on silence means no route. Ranks dial upwards, and the last dials the first, because a host in an MLX
 * ring's hostfile lists only the addresses that face the host before it. */
#include "comm/mesh.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/system.h"

struct mesh {
    struct job_env *job_env;
    struct connections *connections;
    struct connector *connector;
    double seconds, deadline;
    struct buffer message;
};

static const struct pollfd NOTHING = {.fd = -1};

static bool advance(struct mesh *mesh, struct pollfd other)
{
    const atomic_bool *called_off = mesh->job_env->called_off;
    if (called_off && *called_off)
        return failure("a rank ended while the job was joining");
    return connector_advance(mesh->connector, other, mesh->deadline);
}

static bool await_line(struct mesh *mesh, int peer, bool sought)
{
    const struct job_env *job_env = mesh->job_env;
    while (!mesh->connections[peer].first && clock_now() < mesh->deadline)
        if (!advance(mesh, NOTHING))
            return false;
    if (mesh->connections[peer].first)
        return true;
    if (!sought)
        return failure("rank %d on %s did not connect to %s within %g s", peer, job_env->ranks[peer].host,
                       job_env->ranks[job_env->rank].addresses[0].text, mesh->seconds);
    connector_explain(mesh->connector, peer, mesh->seconds);
    return false;
}

static bool seek(struct mesh *mesh, int peer)
{
    return mesh->connections[peer].first ||
           (connector_seek(mesh->connector, peer) && await_line(mesh, peer, true));
}

static bool lost(const struct mesh *mesh, int peer)
{
    return failure_within("lost rank %d on %s while the job was joining", peer,
                          mesh->job_env->ranks[peer].host);
}

static bool say(struct mesh *mesh, int peer, const void *data, size_t size)
{
    return link_send(mesh->connections[peer].first->link, data, size) || lost(mesh, peer);
}

/* Calls are answered meanwhile. */
static bool hear(struct mesh *mesh, int peer, void *data, size_t size)
{
    const struct connection *connection = mesh->connections[peer].first;
    enum arrival arrival;
    while ((arrival = connection->link->receive(connection->link, &mesh->message, 0)) == LATE) {
        if (clock_now() >= mesh->deadline)
            return failure("rank %d on %s had not found the other ranks within %g s", peer,
                           mesh->job_env->ranks[peer].host, mesh->seconds);
        if (!advance(mesh, (struct pollfd){.fd = connection->socket, .events = POLLIN}))
            return false;
    }
    bool ok = arrival == ARRIVED && (mesh->message.size == size || failure("it sent an unexpected message"));
    if (!ok)
        return lost(mesh, peer);
    memcpy(data, mesh->message.data, size);
    return true;
}

/* Returns once every rank has come here: a byte goes up the chain and back. */
static bool await_everyone(struct mesh *mesh)
{
    int rank = mesh->job_env->rank;
    bool first = rank == 0, last = rank == mesh->job_env->size - 1;
    char word = 0;
    return (first || hear(mesh, rank - 1, &word, 1)) &&
           (last || (say(mesh, rank + 1, &word, 1) && hear(mesh, rank + 1, &word, 1))) &&
           (first || say(mesh, rank - 1, &word, 1));
}

/* Only rank 0's address is known. The others tell it where they listen, and it tells them all. */
static bool learn_addresses(struct mesh *mesh)
{
    struct job_env *job_env = mesh->job_env;
    char texts[GROUP_MOST_RANKS][sizeof job_env->ranks[0].addresses[0].text] = {{0}};
    size_t size = job_env->size * sizeof *texts;
    snprintf(texts[job_env->rank], sizeof *texts, "%s", job_env->ranks[job_env->rank].addresses[0].text);
    bool ok = job_env->rank == 0 || (seek(mesh, 0) && say(mesh, 0, texts[job_env->rank], sizeof *texts) &&
                                     hear(mesh, 0, texts, size));
    for (int peer = 1; ok && job_env->rank == 0 && peer < job_env->size; peer++)
        ok = await_line(mesh, peer, false) && hear(mesh, peer, texts[peer], sizeof *texts);
    for (int peer = 1; ok && job_env->rank == 0 && peer < job_env->size; peer++)
        ok = say(mesh, peer, texts, size);
    for (int peer = 1; ok && peer < job_env->size; peer++)
        ok = job_env_add_address(job_env, peer, texts[peer]);
    return ok;
}

static bool dials(const struct job_env *job_env, int peer, bool ring)
{
    int rank = job_env->rank, last = job_env->size - 1;
    if (last > 1 && rank + peer == last && (rank == 0 || peer == 0))
        return rank == last;
    return ring ? peer == rank + 1 : peer > rank;
}

static bool explore(struct mesh *mesh, bool ring)
{
    const struct job_env *job_env = mesh->job_env;
    bool ok = true;
    /* Ranks on one host have no cables to add up. */
    for (int peer = 0; ok && peer < job_env->size; peer++)
        if (dials(job_env, peer, ring) &&
            (!mesh->connections[peer].first || !job_env_is_local(job_env, peer)))
            ok = connector_explore(mesh->connector, peer);
    while (ok && connector_dialling(mesh->connector))
        ok = clock_now() < mesh->deadline
                 ? advance(mesh, NOTHING)
                 : failure("the ranks had not all answered within %g s", mesh->seconds);
    return ok;
}

bool mesh_connect(struct job_env *job_env, bool ring, double seconds, struct connections *connections)
{
    int rank = job_env->rank, size = job_env->size;
    memset(connections, 0, size * sizeof *connections);
    if (size == 1)
        return true;
    struct mesh mesh = {job_env, connections,           connector_open(job_env, connections),
                        seconds, clock_now() + seconds, {0}};
    bool ok = mesh.connector && (!job_env->coordinated || learn_addresses(&mesh)) &&
              (rank == size - 1 || seek(&mesh, rank + 1)) &&
              (rank == 0 || await_line(&mesh, rank - 1, false)) && await_everyone(&mesh) &&
              explore(&mesh, ring) && await_everyone(&mesh);
    connector_close(mesh.connector);
    buffer_free(&mesh.message);
    for (int peer = 0; !ok && peer < size; peer++)
        connections_close(&connections[peer]);
    return ok;
}
