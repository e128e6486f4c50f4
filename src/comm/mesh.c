/* A dial that gets no answer may mean a late rank or no route. So first each rank connects to the next, and
 * waits as long as that takes. Word along this chain then tells everyone that all ranks listen, and from
 * there on silence means no route. Ranks dial upwards, and the last dials the first, because a host in an MLX
 * ring's hostfile lists only the addresses that face the host before it. */
#include "comm/mesh.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/system.h"
#include "comm/stream.h"

struct mesh {
    struct roster *roster;
    struct lines *lines;
    struct switchboard *board;
    double seconds, deadline;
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
    while (mesh->lines[peer].first < 0 && clock_now() < mesh->deadline)
        if (!advance(mesh, NOTHING))
            return false;
    if (mesh->lines[peer].first >= 0)
        return true;
    if (!sought)
        return failure("rank %d on %s did not connect to %s within %g s", peer, roster->ranks[peer].host,
                       roster->ranks[roster->rank].addresses[0].text, mesh->seconds);
    switchboard_explain(mesh->board, peer, mesh->seconds);
    return false;
}

static bool seek(struct mesh *mesh, int peer)
{
    return mesh->lines[peer].first >= 0 ||
           (switchboard_seek(mesh->board, peer) && await_line(mesh, peer, true));
}

enum direction { HEAR = POLLIN, SAY = POLLOUT };

/* Calls are answered meanwhile. */
static bool talk(struct mesh *mesh, enum direction direction, int peer, void *data, size_t size)
{
    int socket = mesh->lines[peer].first;
    const char *host = mesh->roster->ranks[peer].host;
    for (size_t done = 0;;) {
        char *rest = (char *)data + done;
        ssize_t count = direction == SAY ? send(socket, rest, size - done, MSG_NOSIGNAL)
                                         : recv(socket, rest, size - done, 0);
        if (count == 0 || (count < 0 && !stream_busy()))
            return failure("lost rank %d on %s while the job was joining", peer, host);
        if (count > 0 && (done += count) == size)
            return true;
        if (clock_now() >= mesh->deadline)
            return failure("rank %d on %s had not found the other ranks within %g s", peer, host,
                           mesh->seconds);
        if (!advance(mesh, (struct pollfd){socket, (short)direction, 0}))
            return false;
    }
}

/* Returns once every rank has come here: a byte goes up the chain and back. */
static bool await_everyone(struct mesh *mesh)
{
    int rank = mesh->roster->rank;
    bool first = rank == 0, last = rank == mesh->roster->size - 1;
    char word = 0;
    return (first || talk(mesh, HEAR, rank - 1, &word, 1)) &&
           (last || (talk(mesh, SAY, rank + 1, &word, 1) && talk(mesh, HEAR, rank + 1, &word, 1))) &&
           (first || talk(mesh, SAY, rank - 1, &word, 1));
}

/* Only rank 0's address is known. The others tell it where they listen, and it tells them all. */
static bool learn_addresses(struct mesh *mesh)
{
    struct roster *roster = mesh->roster;
    char texts[GROUP_MOST_RANKS][sizeof roster->ranks[0].addresses[0].text] = {{0}};
    size_t size = roster->size * sizeof *texts;
    snprintf(texts[roster->rank], sizeof *texts, "%s", roster->ranks[roster->rank].addresses[0].text);
    bool ok = roster->rank == 0 || (seek(mesh, 0) && talk(mesh, SAY, 0, texts[roster->rank], sizeof *texts) &&
                                    talk(mesh, HEAR, 0, texts, size));
    for (int peer = 1; ok && roster->rank == 0 && peer < roster->size; peer++)
        ok = await_line(mesh, peer, false) && talk(mesh, HEAR, peer, texts[peer], sizeof *texts);
    for (int peer = 1; ok && roster->rank == 0 && peer < roster->size; peer++)
        ok = talk(mesh, SAY, peer, texts, size);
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
        if (dials(roster, peer, ring) && (mesh->lines[peer].first < 0 || !roster_is_local(roster, peer)))
            ok = switchboard_explore(mesh->board, peer);
    while (ok && switchboard_dialling(mesh->board))
        ok = clock_now() < mesh->deadline
                 ? advance(mesh, NOTHING)
                 : failure("the ranks had not all answered within %g s", mesh->seconds);
    return ok;
}

void lines_close(struct lines *lines)
{
    for (int i = 0; i < ROSTER_MOST_ADDRESSES; i++)
        stream_close(&lines->sockets[i]);
    lines->first = -1;
}

bool mesh_connect(struct roster *roster, bool ring, double seconds, struct lines *lines)
{
    int rank = roster->rank, size = roster->size;
    memset(lines, -1, size * sizeof *lines);
    if (size == 1)
        return true;
    struct mesh mesh = {roster, lines, switchboard_open(roster, lines), seconds, clock_now() + seconds};
    bool ok = mesh.board && (!roster->coordinated || learn_addresses(&mesh)) &&
              (rank == size - 1 || seek(&mesh, rank + 1)) &&
              (rank == 0 || await_line(&mesh, rank - 1, false)) && await_everyone(&mesh) &&
              explore(&mesh, ring) && await_everyone(&mesh);
    switchboard_close(mesh.board);
    for (int peer = 0; !ok && peer < size; peer++)
        lines_close(&lines[peer]);
    return ok;
}
