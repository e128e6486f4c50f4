#include "comm/link_negotiation.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "comm/multipath/reconnect_rdma.h"
#include "comm/multipath/reconnect_tcp.h"
#include "comm/rdma/cables.h"
#include "comm/shm.h"

_Static_assert(MOST_CABLES + ROSTER_MOST_ADDRESSES <= BOND_MOST_WAYS, "a bond must hold every way");

struct ways {
    struct way_facts facts[BOND_MOST_WAYS]; /* RDMA cables, then TCP lines */
    struct rdma_cable cables[MOST_CABLES];
    int cable_count, count;
};

static bool leads(const struct pair *pair)
{
    return pair->roster->rank < pair->peer;
}

static struct link *take_line(struct pair *pair, int index)
{
    struct link *link = pair->lines[index].link;
    pair->lines[index].link = NULL;
    return link;
}

static struct link *open_shm(struct pair *pair)
{
    int peers = roster_count_local(pair->roster, pair->roster->size) - 1;
    struct link *link = shm_link(pair->lines[0].link, leads(pair), peers, pair->deadline);
    if (link) {
        take_line(pair, 0);
        buffer_append_text(&pair->description, "shared memory");
    }
    return link;
}

/* An optional cable that fails is a way all the same, since it may be plugged in later. */
static bool open_cables(struct pair *pair, struct ways *ways)
{
    const struct roster *roster = pair->roster;
    for (int i = 0; i < ways->cable_count; i++) {
        const char *device = cables_device(roster->cables, roster->rank, pair->peer, i);
        struct way_facts *way = &ways->facts[ways->count++];
        ways->cables[i] = rdma_cable(device, roster->timeout);
        way->kind = WAY_RDMA;
        snprintf(way->name, sizeof way->name, "RDMA through %s", device);
        if ((way->link = rdma_open(&ways->cables[i], pair->lines[0].link, pair->deadline)))
            continue;
        if (pair->rdma == REQUIRED)
            return failure_within("RDMA through %s failed", device);
        snprintf(way->trouble, sizeof way->trouble, "%.*s", (int)sizeof way->trouble - 1, error_message());
    }
    return true;
}

static void add_lines(const struct pair *pair, struct ways *ways)
{
    for (const struct connection *line = pair->lines; line < pair->lines + pair->line_count; line++) {
        struct way_facts *way = &ways->facts[ways->count++];
        *way = (struct way_facts){.kind = WAY_TCP, .link = line->link, .encrypted = line->encrypted};
        snprintf(way->name, sizeof way->name, "TCP %s %s", line->dialled ? "to" : "at", line->listener->ip);
    }
}

/* Only the ways that will share the traffic at first are worth the time. */
static bool measure(const struct pair *pair, struct ways *ways)
{
    int open[WAY_KINDS] = {0};
    for (int i = 0; i < ways->count; i++)
        open[ways->facts[i].kind] += ways->facts[i].link != NULL;
    enum way_kind kind = open[WAY_RDMA] ? WAY_RDMA : WAY_TCP;
    for (struct way_facts *way = ways->facts; open[kind] > 1 && way < ways->facts + ways->count; way++)
        if (way->link && way->kind == kind &&
            !gauge_link(way->link, leads(pair), &way->gauge, pair->deadline))
            return failure_within("%s", way->name);
    return true;
}

static bool employ_menders(const struct pair *pair, const struct ways *ways, struct mender *redialler)
{
    if (!bond_employ(pair->bond, redialler))
        return false;
    if (ways->cable_count == 0)
        return true;
    struct mender *reopener = reopen_mender(ways->cables, ways->cable_count, leads(pair));
    return reopener && bond_employ(pair->bond, reopener);
}

static struct link *open_bond(struct pair *pair, struct ways *ways)
{
    bool ok = open_cables(pair, ways);
    add_lines(pair, ways);
    struct mender *redialler =
        ok && measure(pair, ways)
            ? redial_mender(pair->roster, pair->lines, pair->line_count, ways->cable_count, pair->deadline)
            : NULL;
    if (!redialler) {
        for (int i = 0; i < ways->count; i++)
            if (ways->facts[i].kind == WAY_RDMA)
                links_close(&ways->facts[i].link, 1);
        return NULL;
    }
    for (int i = 0; i < pair->line_count; i++)
        take_line(pair, i);
    if (!(pair->bond = bond_open(ways->facts, ways->count, pair->roster->timeout))) {
        redialler->free(redialler);
        return NULL;
    }
    struct link *link = bond_link(pair->bond);
    if (employ_menders(pair, ways, redialler))
        return link;
    link->close(link);
    pair->bond = NULL;
    return NULL;
}

struct link *pair_link(struct pair *pair)
{
    const struct roster *roster = pair->roster;
    bool shares = pair->shared_memory != UNWANTED && roster_is_local(roster, pair->peer);
    struct link *link = shares || pair->shared_memory == REQUIRED ? open_shm(pair) : NULL;
    if (link || pair->shared_memory == REQUIRED)
        return link;
    int cable_count = pair->rdma == UNWANTED ? 0 : cables_count(roster->cables, roster->rank, pair->peer);
    bool single = cable_count + pair->line_count == 1;
    if (single)
        buffer_append_text(&pair->description, pair->lines[0].encrypted ? "TCP, encrypted" : "TCP");
    if (shares)
        buffer_print(&pair->description, "; shared memory failed: %s", error_message());
    if (single)
        return take_line(pair, 0);
    struct ways *ways = allocate(1, sizeof *ways);
    if (ways) {
        ways->cable_count = cable_count;
        link = open_bond(pair, ways);
    }
    free(ways);
    return link;
}
