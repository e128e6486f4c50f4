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
    struct roster *roster;
    struct connections *lines;
    struct switchboard *board;
    double seconds, deadline;
    struct buffer message;
};

static const struct pollfd NOTHING = {.fd = -1};

static bool advance(struct mesh *mesh, struct pollfd other)
{
    const atomic_bool *called_off = mesh->roster->called_off;
    if (called_off && *called_off)
        return failure("a rank ended while the job was joining");
    return switchboard_advance(mesh->board, other, mesh->deadline);
}

static bool await_line(struct mesh *mesh, int peer, bool sought)
{
    const struct roster *roster = mesh->roster;
    while (!mesh->lines[peer].first && clock_now() < mesh->deadline)
        if (!advance(mesh, NOTHING))
            return false;
    if (mesh->lines[peer].first)
        return true;
    if (!sought)
        return failure("rank %d on %s did not connect to %s within %g s", peer, roster->ranks[peer].host,
                       roster->ranks[roster->rank].addresses[0].text, mesh->seconds);
    switchboard_explain(mesh->board, peer, mesh->seconds);
    return false;
}

static bool seek(struct mesh *mesh, int peer)
{
    return mesh->lines[peer].first || (switchboard_seek(mesh->board, peer) && await_line(mesh, peer, true));
}

static bool lost(const struct mesh *mesh, int peer)
{
    return failure_within("lost rank %d on %s while the job was joining", peer,
                          mesh->roster->ranks[peer].host);
}

static bool say(struct mesh *mesh, int peer, const void *data, size_t size)
{
    return link_send(mesh->lines[peer].first->link, data, size) || lost(mesh, peer);
}

/* Calls are answered meanwhile. */
static bool hear(struct mesh *mesh, int peer, void *data, size_t size)
{
    const struct connection *line = mesh->lines[peer].first;
    enum arrival arrival;
    while ((arrival = line->link->receive(line->link, &mesh->message, 0)) == LATE) {
        if (clock_now() >= mesh->deadline)
            return failure("rank %d on %s had not found the other ranks within %g s", peer,
                           mesh->roster->ranks[peer].host, mesh->seconds);
        if (!advance(mesh, (struct pollfd){.fd = line->socket, .events = POLLIN}))
            return false;
    }
    bool ok = arrival == ARRIVED && (mesh->message.size == size || failure("it spoke out of turn"));
    if (!ok)
        return lost(mesh, peer);
    memcpy(data, mesh->message.data, size);
    return true;
}

/* Returns once every rank has come here: a byte goes up the chain and back. */
static bool await_everyone(struct mesh *mesh)
{
    int rank = mesh->roster->rank;
    bool first = rank == 0, last = rank == mesh->roster->size - 1;
    char word = 0;
    return (first || hear(mesh, rank - 1, &word, 1)) &&
           (last || (say(mesh, rank + 1, &word, 1) && hear(mesh, rank + 1, &word, 1))) &&
           (first || say(mesh, rank - 1, &word, 1));
}

/* Only rank 0's address is known. The others tell it where they listen, and it tells them all. */
static bool learn_addresses(struct mesh *mesh)
{
    struct roster *roster = mesh->roster;
    char texts[GROUP_MOST_RANKS][sizeof roster->ranks[0].addresses[0].text] = {{0}};
    size_t size = roster->size * sizeof *texts;
    snprintf(texts[roster->rank], sizeof *texts, "%s", roster->ranks[roster->rank].addresses[0].text);
    bool ok = roster->rank == 0 || (seek(mesh, 0) && say(mesh, 0, texts[roster->rank], sizeof *texts) &&
                                    hear(mesh, 0, texts, size));
    for (int peer = 1; ok && roster->rank == 0 && peer < roster->size; peer++)
        ok = await_line(mesh, peer, false) && hear(mesh, peer, texts[peer], sizeof *texts);
    for (int peer = 1; ok && roster->rank == 0 && peer < roster->size; peer++)
        ok = say(mesh, peer, texts, size);
    for (int peer = 1; ok && peer < roster->size; peer++)
        ok = roster_add_address(roster, peer, texts[peer]);
    return ok;
}

static bool dials(const struct roster *roster, int peer, bool ring)
{
    int rank = roster->rank, last = roster->size - 1;
    if (last > 1 && rank + peer == last && (rank == 0 || peer == 0))
        return rank == last;
    return ring ? peer == rank + 1 : peer > rank;
}

static bool explore(struct mesh *mesh, bool ring)
{
    const struct roster *roster = mesh->roster;
    bool ok = true;
    /* Ranks on one host have no cables to add up. */
    for (int peer = 0; ok && peer < roster->size; peer++)
        if (dials(roster, peer, ring) && (!mesh->lines[peer].first || !roster_is_local(roster, peer)))
            ok = switchboard_explore(mesh->board, peer);
    while (ok && switchboard_dialling(mesh->board))
        ok = clock_now() < mesh->deadline
                 ? advance(mesh, NOTHING)
                 : failure("the ranks had not all answered within %g s", mesh->seconds);
    return ok;
}

bool mesh_connect(struct roster *roster, bool ring, double seconds, struct connections *lines)
{
    int rank = roster->rank, size = roster->size;
    memset(lines, 0, size * sizeof *lines);
    if (size == 1)
        return true;
    struct mesh mesh = {roster, lines, switchboard_open(roster, lines), seconds, clock_now() + seconds, {0}};
    bool ok = mesh.board && (!roster->coordinated || learn_addresses(&mesh)) &&
              (rank == size - 1 || seek(&mesh, rank + 1)) &&
              (rank == 0 || await_line(&mesh, rank - 1, false)) && await_everyone(&mesh) &&
              explore(&mesh, ring) && await_everyone(&mesh);
    switchboard_close(mesh.board);
    buffer_free(&mesh.message);
    for (int peer = 0; !ok && peer < size; peer++)
        lines_close(&lines[peer]);
    return ok;
}
