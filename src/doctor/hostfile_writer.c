#include "doctor/hostfile_writer.h"

#include <stdlib.h>
#include <string.h>

#include "comm/rdma/cables.h"

/* Finding a ring can take exponential time, though not on cabling that anyone would lay. */
enum { MOST_STEPS = 1 << 20, MOST_RING_CABLES = 4 /* MLX's limit */ };

struct hostfile_writer {
    const struct topology *topology;
    int order[GROUP_MOST_RANKS], count; /* the host of each rank */
    int steps;
};

typedef bool joining(const struct topology *topology, int a, int b);

static bool by_rdma(const struct topology *topology, int a, int b)
{
    return pair_working(topology_pair(topology, a, b), LINK_RDMA);
}

static bool by_tcp(const struct topology *topology, int a, int b)
{
    return topology_together(topology, a, b) || pair_working(topology_pair(topology, a, b), LINK_TCP);
}

/* Counts the pairs of ranks that are not joined, and gives the hosts of the first. */
static int count_gaps(const struct hostfile_writer *layout, joining *joined, int first[2])
{
    int gaps = 0;
    for (int a = 0; a < layout->count; a++) {
        for (int b = a + 1; b < layout->count; b++) {
            if (!joined(layout->topology, layout->order[a], layout->order[b]) && gaps++ == 0 && first) {
                first[0] = layout->order[a];
                first[1] = layout->order[b];
            }
        }
    }
    return gaps;
}

static void swap(int *a, int *b)
{
    int kept = *a;
    *a = *b;
    *b = kept;
}

/* Orders the ranks from `placed` on so that each is joined to the one before. A failure leaves them as they
 * were. */
static bool extend(struct hostfile_writer *layout, joining *joined, int placed, bool closed)
{
    int *order = layout->order;
    if (placed >= layout->count)
        return !closed || layout->count < 3 || joined(layout->topology, order[placed - 1], order[0]);
    for (int next = placed; next < layout->count && layout->steps++ < MOST_STEPS; next++) {
        if (placed > 0 && !joined(layout->topology, order[placed - 1], order[next]))
            continue;
        swap(&order[placed], &order[next]);
        if (extend(layout, joined, placed + 1, closed))
            return true;
        swap(&order[placed], &order[next]);
    }
    return false;
}

/* A ring keeps the first host as rank 0. A chain must start at one of its ends. */
static bool arrange(struct hostfile_writer *layout, joining *joined, bool closed)
{
    layout->steps = 0;
    return extend(layout, joined, closed ? 1 : 0, closed);
}

/* Lists up to `most` working paths of a kind, and returns how many. */
static int list_paths(const struct topology *topology, int a, int b, enum link_kind kind,
                      const struct path **paths, int most)
{
    const struct host_pair *pair = topology_pair(topology, a, b);
    int count = 0;
    for (size_t i = 0; i < pair->count && count < most; i++)
        if (pair->paths[i].kind == kind && !pair->paths[i].failure)
            paths[count++] = &pair->paths[i];
    return count;
}

static int count_uses(const json_t *row, const char *device)
{
    int uses = 0;
    for (size_t peer = 0; peer < json_array_size(row); peer++)
        for (size_t i = 0; i < json_array_size(json_array_get(row, peer)); i++)
            uses += strcmp(json_string_value(json_array_get(json_array_get(row, peer), i)), device) == 0;
    return uses;
}

/* Adds up to `most` cables between two ranks, as far as their devices have queue pairs left. */
static void add_cables(const struct hostfile_writer *layout, json_t *rows, int rank, int peer, int most)
{
    int ranks[2] = {rank, peer}, flip = layout->order[rank] > layout->order[peer];
    const struct path *paths[MOST_CABLES];
    int count =
        list_paths(layout->topology, layout->order[rank], layout->order[peer], LINK_RDMA, paths, most);
    for (int i = 0; i < count; i++) {
        bool room = true;
        for (int end = 0; end < 2; end++)
            room = room && count_uses(json_array_get(rows, ranks[end]), paths[i]->ends[end ^ flip]->device) <
                               MOST_DEVICE_CABLES;
        for (int end = 0; room && end < 2; end++)
            json_array_append_new(json_array_get(json_array_get(rows, ranks[end]), ranks[!end]),
                                  json_of_text(paths[i]->ends[end ^ flip]->device));
    }
}

/* MLX wants as many links between any neighbours of a ring as between any others. */
static int ring_width(const struct hostfile_writer *layout, enum link_kind kind, int most)
{
    for (int rank = 0; rank < layout->count; rank++) {
        int a = layout->order[rank], b = layout->order[(rank + 1) % layout->count];
        if (kind == LINK_RDMA || !topology_together(layout->topology, a, b))
            most = (int)smaller(most, pair_working(topology_pair(layout->topology, a, b), kind));
    }
    return most;
}

/* The matrix of cables.h, for all pairs or for a ring's neighbours. */
static json_t *make_rows(const struct hostfile_writer *layout, bool ring)
{
    int count = layout->count, most = ring ? ring_width(layout, LINK_RDMA, MOST_RING_CABLES) : MOST_CABLES;
    json_t *rows = json_new_array();
    for (int rank = 0; rank < count; rank++) {
        json_array_append_new(rows, json_new_array());
        for (int peer = 0; peer < count; peer++)
            json_array_append_new(json_array_get(rows, rank), json_new_array());
    }
    for (int distance = 1; distance < count; distance++)
        for (int rank = 0; rank + distance < count && (!ring || distance == 1 || distance == count - 1);
             rank++)
            add_cables(layout, rows, rank, rank + distance, most);
    for (int i = 0; i < count * count; i++) {
        json_t *row = json_array_get(rows, i / count), *names = json_array_get(row, i % count);
        if (json_array_size(names) < 2)
            json_array_set_new(row, i % count,
                               json_array_size(names) ? json_incref(json_array_get(names, 0)) : json_null());
    }
    return rows;
}

static bool is_mesh(const struct hostfile_writer *layout, const json_t *rows)
{
    for (int rank = 0; rank < layout->count; rank++)
        for (int peer = 0; peer < rank; peer++)
            if (cables_count(rows, rank, peer) == 0)
                return false;
    return layout->count > 1;
}

/* One of a host's addresses, with how many hosts reach it and how quickly. */
struct address_choice {
    const char *ip;
    int peers;
    double speed;
};

struct choices {
    struct address_choice items[HOST_MOST_IPS];
    int count;
};

/* A job keeps one line through each of the caller's interfaces, whichever answers first, so only the quickest
 * is offered. */
static bool is_outdone(const struct path *const *paths, int count, int index)
{
    for (int i = 0; i < count; i++)
        if (paths[i]->ends[0] == paths[index]->ends[0] &&
            paths[i]->link_benchmark.speed > paths[index]->link_benchmark.speed)
            return true;
    return false;
}

static void add_choices(const struct topology *topology, int host, int peer, struct choices *choices)
{
    const struct path *paths[HOST_MOST_IPS];
    int count = list_paths(topology, host, peer, LINK_TCP, paths, HOST_MOST_IPS);
    for (int i = 0; i < count; i++) {
        const char *ip = paths[i]->ips[host > peer];
        int k = 0;
        while (k < choices->count && strcmp(choices->items[k].ip, ip) != 0)
            k++;
        if (k == HOST_MOST_IPS || is_outdone(paths, count, i))
            continue;
        if (k == choices->count)
            choices->items[choices->count++] = (struct address_choice){ip, 0, paths[i]->link_benchmark.speed};
        choices->items[k].peers++;
    }
}

static int compare_choices(const void *first, const void *second)
{
    const struct address_choice *a = first, *b = second;
    return a->peers != b->peers ? b->peers - a->peers : (a->speed < b->speed) - (a->speed > b->speed);
}

enum addresses {
    EVERY_ADDRESS,
    ONE_FOR_ALL /* if there is one: RDMA needs TCP only to set up */,
    FACING_BACK /* as MLX's ring has them */
};

static json_t *make_ips(const struct hostfile_writer *layout, int rank, enum addresses which)
{
    const struct topology *topology = layout->topology;
    int host = layout->order[rank], before = layout->order[(rank + layout->count - 1) % layout->count],
        peers = 0;
    bool facing = which == FACING_BACK && !topology_together(topology, host, before);
    struct choices choices = {0};
    for (int other = 0; other < layout->count; other++) {
        int peer = layout->order[other];
        if (peer != host && (!facing || peer == before))
            add_choices(topology, host, peer, &choices);
        peers += pair_working(topology_pair(topology, host, peer), LINK_TCP) > 0;
    }
    qsort(choices.items, choices.count, sizeof *choices.items, compare_choices);
    int most = facing ? ring_width(layout, LINK_TCP, HOST_MOST_IPS)
               : which == ONE_FOR_ALL && choices.items[0].peers >= peers ? 1
                                                                         : HOST_MOST_IPS;
    json_t *ips = json_new_array();
    for (int i = 0; i < choices.count && i < most; i++)
        json_array_append_new(ips, json_of_text(choices.items[i].ip));
    if (choices.count == 0)
        json_array_append_new(ips, json_of_text("127.0.0.1"));
    return ips;
}

/* Takes `rows`, which may be NULL. */
static json_t *make_hostfile(const struct hostfile_writer *layout, const char *backend, json_t *rows,
                             enum addresses which)
{
    const struct hosts *given = layout->topology->hosts;
    json_t *hosts = json_new_array(), *variables = json_new_array();
    for (size_t i = 0; i < given->variable_count; i++)
        json_array_append_new(variables, json_of_text(given->variables[i]));
    for (int rank = 0; rank < layout->count; rank++)
        json_array_append_new(
            hosts, json_pack("{s:o, s:o, s:o}", "ssh", json_of_text(given->items[layout->order[rank]].name),
                             "ips", make_ips(layout, rank, which), "rdma",
                             rows ? json_incref(json_array_get(rows, rank)) : json_new_array()));
    json_decref(rows);
    return json_pack("{s:s, s:o, s:o}", "backend", backend, "envs", variables, "hosts", hosts);
}

static bool wants(const char *backend, const char *name)
{
    return !backend || strcmp(backend, name) == 0;
}

/* The backend "" is what mlx.distributed_config writes for Ethernet. yoke then takes the best link for each
 * pair. */
static json_t *choose_hostfile(struct hostfile_writer *layout, const char *backend)
{
    int pairs = layout->count * (layout->count - 1) / 2;
    if (pairs == 0)
        return make_hostfile(layout, "", NULL, EVERY_ADDRESS);
    json_t *rows = make_rows(layout, false);
    if (wants(backend, "jaccl") && is_mesh(layout, rows))
        return make_hostfile(layout, "jaccl", rows, ONE_FOR_ALL);
    json_decref(rows);
    if (wants(backend, "jaccl-ring") && arrange(layout, by_rdma, true))
        return make_hostfile(layout, "jaccl-ring", make_rows(layout, true), ONE_FOR_ALL);
    bool cabled = count_gaps(layout, by_rdma, NULL) < pairs, routed = count_gaps(layout, by_tcp, NULL) == 0;
    if ((backend ? wants(backend, "ring") : !routed && !cabled) && arrange(layout, by_tcp, true))
        return make_hostfile(layout, "ring", NULL, FACING_BACK);
    if (!backend && (arrange(layout, by_tcp, true) || arrange(layout, by_tcp, false)))
        return make_hostfile(layout, "", cabled ? make_rows(layout, false) : NULL, EVERY_ADDRESS);
    return NULL;
}

static void explain(struct topology *topology, const struct hostfile_writer *layout, const char *backend)
{
    bool rdma = backend && strcmp(backend, "ring") != 0;
    int gap[2] = {0};
    const char *lack =
        count_gaps(layout, rdma ? by_rdma : by_tcp, gap)
            ? topology_text(topology, "no %s joins %s and %s", rdma ? "RDMA cable" : "TCP route",
                            topology->sites[gap[0]].name, topology->sites[gap[1]].name)
            : topology_text(topology, "a device can serve only %d other hosts", MOST_DEVICE_CABLES);
    if (!backend)
        topology_find(
            topology, FAULT, -1, topology_text(topology, "the hosts cannot form a job: %s", lack),
            "Put them in one network, or cable each to the next, and let TCP through their firewalls.");
    else
        topology_find(topology, FAULT, -1,
                      topology_text(topology, "the links do not suit the backend %s: %s", backend, lack),
                      strcmp(backend, "jaccl") == 0
                          ? "Cable every pair of hosts, or take what there is with `--backend auto`."
                          : "Cable the hosts in a ring, or take what there is with `--backend auto`.");
}

json_t *hostfile_write(struct topology *topology, const char *backend)
{
    struct hostfile_writer layout = {.topology = topology};
    for (int host = 0; host < topology->count; host++)
        if (!topology->sites[host].lost)
            layout.order[layout.count++] = host;
    json_t *hostfile = layout.count ? choose_hostfile(&layout, backend) : NULL;
    if (layout.count && !hostfile)
        explain(topology, &layout, backend);
    return hostfile;
}

json_t *hostfile_of_survey(const struct topology *topology)
{
    struct hostfile_writer layout = {.topology = topology, .count = topology->count};
    for (int host = 0; host < topology->count; host++) {
        layout.order[host] = host;
        if (topology->sites[host].lost || (host > 0 && !by_tcp(topology, host - 1, host))) {
            error_set("no TCP route to %s was found", topology->sites[host].name);
            return NULL;
        }
    }
    bool cabled = count_gaps(&layout, by_rdma, NULL) < layout.count * (layout.count - 1) / 2;
    return make_hostfile(&layout, "", cabled ? make_rows(&layout, false) : NULL, EVERY_ADDRESS);
}
