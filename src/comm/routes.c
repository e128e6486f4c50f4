#include "comm/routes.h"

#include <string.h>

enum { UNREACHED = UINT8_MAX };

/* Replaces `table` with the one that `peer` sends. */
static bool hear(const struct link_setup *link_setup, int peer, struct buffer *table, double deadline)
{
    size_t size = table->size;
    struct link *link = link_setup->links[peer];
    return (link_receive(link, table, deadline) &&
            (table->size == size || failure("it sent an unexpected message"))) ||
           failure_within("cannot join rank %d on %s", peer, link_setup->job_env.ranks[peer].host);
}

static bool tell(const struct link_setup *link_setup, int peer, const struct buffer *table)
{
    return link_send(link_setup->links[peer], table->data, table->size) ||
           failure_within("cannot join rank %d on %s", peer, link_setup->job_env.ranks[peer].host);
}

static void note_links(const struct link_setup *link_setup, char *row)
{
    for (int peer = 0; peer < link_setup->job_env.size; peer++)
        row[peer] = (char)(link_setup->links[peer] != NULL);
}

/* The table goes up the ranks, each filling in its row, and comes back down whole. */
static bool share_links(const struct link_setup *link_setup, struct buffer *linked,
                        double deadline) /* [size, size] */
{
    int rank = link_setup->job_env.rank, size = link_setup->job_env.size;
    if (!buffer_extend(linked, size * size))
        return false;
    memset(linked->data, 0, linked->size);
    if (rank > 0 && !hear(link_setup, rank - 1, linked, deadline))
        return false;
    note_links(link_setup, linked->data + rank * size);
    if (rank < size - 1 &&
        !(tell(link_setup, rank + 1, linked) && hear(link_setup, rank + 1, linked, deadline)))
        return false;
    return rank == 0 || tell(link_setup, rank - 1, linked);
}

/* Searches breadth first. Odd and even ranks look around in opposite orders, so that the pairs that face each
 * other across a ring load both its directions. */
static void find_paths_to(struct routes *routes, const char *linked, int to)
{
    int size = routes->size, queue[GROUP_MOST_RANKS] = {to}, queued = 1;
    routes->next[to][to] = (uint8_t)to;
    for (int i = 0; i < queued; i++) {
        for (int turn = 1; turn < size; turn++) {
            int at = (queue[i] + (to % 2 ? turn : size - turn)) % size;
            if (linked[at * size + queue[i]] && routes->next[at][to] == UNREACHED) {
                routes->next[at][to] = (uint8_t)queue[i];
                queue[queued++] = at;
            }
        }
    }
}

bool routes_learn(struct routes *routes, const struct link_setup *link_setup, double deadline)
{
    struct buffer linked = {0};
    bool ok = share_links(link_setup, &linked, deadline);
    routes->size = link_setup->job_env.size;
    memset(routes->next, UNREACHED, sizeof routes->next);
    for (int to = 0; ok && to < routes->size; to++)
        find_paths_to(routes, linked.data, to);
    buffer_free(&linked);
    return ok;
}

int routes_before(const struct routes *routes, int from, int to, int at)
{
    for (int here = from; here != to; here = routes->next[here][to])
        if (routes->next[here][to] == at)
            return here;
    return -1;
}

bool routes_pass(const struct routes *routes, int rank)
{
    for (int from = 0; from < routes->size; from++)
        for (int to = 0; to < routes->size; to++)
            if (to != rank && routes->next[from][to] == rank)
                return true;
    return false;
}
