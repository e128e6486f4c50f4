/* The pairs meet in rounds, as in a tournament. So a host measures one link at a time, and the time grows
 * with the number of hosts and not of pairs. */
#include "doctor/pair_tests.h"

#include <string.h>

#include "comm/job_env.h"
#include "comm/rdma/cables.h"

/* Why two devices might have a cable between them, best reason first. */
enum clue { CLUE_WIRE, CLUE_HOSTFILE, CLUE_NETWORK, CLUE_NAME, CLUE_NONE, CLUES };

struct pair_test {
    struct topology *topology;
    struct host_pair *pair;
    int hosts[2];
    bool together;

    /* Of the host that listens: its addresses, and where the call to each came from. */
    int line_count;
    const char *ips[JOB_ENV_MOST_ADDRESSES], *sources[JOB_ENV_MOST_ADDRESSES];

    int next_line, side; /* `side` is the line beside which cables are set up, or -1 */
    size_t next_devices; /* counts through [CLUES, interfaces of host 0, interfaces of host 1] */
    bool trying, drafting;
    struct path trial;
};

static const struct topology_host *site_of(const struct pair_test *pair_test, int end)
{
    return &pair_test->topology->sites[pair_test->hosts[end]];
}

static bool is_listed(const struct host *host, const char *ip)
{
    for (int i = 0; i < host->ip_count; i++)
        if (strcmp(host->ips[i], ip) == 0)
            return true;
    return false;
}

/* An address that the caller has too, such as Docker's, would lead it to itself. IPv6 addresses are many and
 * short-lived, so only those that the user chose are called. The chosen come first, for the list is limited.
 */
static void choose_addresses(struct pair_test *pair_test, int end)
{
    const struct topology_host *site = site_of(pair_test, end);
    const struct host *host = &pair_test->topology->hosts->items[pair_test->hosts[end]];
    pair_test->line_count = 0;
    if (pair_test->together)
        pair_test->ips[pair_test->line_count++] = "127.0.0.1";
    for (int pass = 0; pass < 2 && !pair_test->together; pass++) {
        for (struct nic *nic = site->nics; nic != site->end; nic++) {
            for (int i = 0; i < nic->address_count && nic_is(nic, "carrier"); i++) {
                const char *ip = nic->addresses[i].ip;
                bool chosen = strcmp(ip, site->ip) == 0 || strcmp(ip, site->name) == 0 || is_listed(host, ip);
                if ((pass == 0 ? chosen : !chosen && nic->addresses[i].four) &&
                    site_address(site, ip) == nic && !site_address(site_of(pair_test, !end), ip) &&
                    pair_test->line_count < JOB_ENV_MOST_ADDRESSES)
                    pair_test->ips[pair_test->line_count++] = ip;
            }
        }
    }
}

static json_t *listen_request(const struct pair_test *pair_test, const char *key)
{
    json_t *addresses = json_new_array();
    for (int i = 0; i < pair_test->line_count; i++)
        json_array_append_new(
            addresses, json_sprintf(strchr(pair_test->ips[i], ':') ? "[%s]:0" : "%s:0", pair_test->ips[i]));
    return json_pack("{s:s, s:s, s:o}", "do", "listen", "key", key, "addresses", addresses);
}

static const json_t *answer_of(struct pair_test *pair_test, const struct probe_pool *probe_pool, int end)
{
    const json_t *answer = probe_pool_answer(probe_pool, pair_test->hosts[end]);
    if (!answer && !pair_test->pair->failure)
        pair_test->pair->failure =
            topology_text(pair_test->topology, "on %s, %s", site_of(pair_test, end)->name, error_message());
    return answer;
}

/* In every pair test, the host at `end` listens and the other dials. */
static void call(struct pair_test *pair_tests, int count, struct probe_pool *probe_pool, const char *key,
                 int end)
{
    for (struct pair_test *pair_test = pair_tests; pair_test < pair_tests + count; pair_test++)
        probe_pool_ask(probe_pool, pair_test->hosts[end], listen_request(pair_test, key));
    probe_pool_await(probe_pool);
    for (struct pair_test *pair_test = pair_tests; pair_test < pair_tests + count; pair_test++)
        probe_pool_ask(probe_pool, pair_test->hosts[!end],
                       json_pack("{s:s, s:s, s:O*}", "do", "dial", "key", key, "addresses",
                                 json_member(answer_of(pair_test, probe_pool, end), "addresses")));
    probe_pool_await(probe_pool);
    for (struct pair_test *pair_test = pair_tests; pair_test < pair_tests + count; pair_test++) {
        const json_t *sources = json_member(answer_of(pair_test, probe_pool, !end), "from");
        for (int i = 0; i < pair_test->line_count; i++) {
            const char *source = json_string_value(json_array_get(sources, i));
            pair_test->sources[i] = source ? topology_text(pair_test->topology, "%s", source) : NULL;
            pair_test->pair->reached[end] |= source != NULL;
        }
    }
}

/* An address that a call came from spares the call back a wait for those that lead nowhere. */
static void choose_way_back(struct pair_test *pair_test)
{
    for (int i = 0; i < pair_test->line_count; i++) {
        if (pair_test->sources[i]) {
            pair_test->ips[0] = pair_test->sources[i];
            pair_test->line_count = 1;
            return;
        }
    }
    choose_addresses(pair_test, 0);
}

static bool is_claimed(const struct pair_test *pair_test, const struct nic *a, const struct nic *b)
{
    const json_t *cables = pair_test->topology->hosts->cables;
    for (int i = 0; i < cables_count(cables, a->host, b->host); i++)
        if (strcmp(cables_device(cables, a->host, b->host, i), a->device) == 0 &&
            strcmp(cables_device(cables, b->host, a->host, i), b->device) == 0)
            return true;
    return false;
}

static bool carry_tcp(const struct host_pair *pair, const struct nic *a, const struct nic *b)
{
    for (size_t i = 0; i < pair->count; i++)
        if (pair->paths[i].kind == LINK_TCP && pair->paths[i].ends[0] == a && pair->paths[i].ends[1] == b)
            return true;
    return false;
}

/* A Thunderbolt cable has one other end, whereas RoCE may be routed beyond its wire. */
static bool is_spoken_for(const struct pair_test *pair_test, const struct nic *nic)
{
    return pair_test->topology->sites[nic->host].mac && (nic->wire || nic->cables);
}

/* Gives CLUES if they are not worth trying. Over Thunderbolt a packet sent on a guess may reach another
 * program's queue pair, so guesses are kept to devices of which nothing is known. */
static enum clue clue_for(const struct pair_test *pair_test, const struct nic *a, const struct nic *b)
{
    if (!a->active || !b->active || nic_is(a, "infiniband") != nic_is(b, "infiniband") ||
        (pair_test->together && strcmp(a->device, b->device) == 0))
        return CLUES;
    if (a->wire && a->wire == b->wire)
        return nics_network(a, b) ? CLUE_WIRE : CLUE_NETWORK;
    if (pair_test->topology->shares_cables && pair_test->topology->sites[a->host].mac)
        return CLUES;
    if (is_spoken_for(pair_test, a) || is_spoken_for(pair_test, b))
        return CLUES;
    if (is_claimed(pair_test, a, b))
        return CLUE_HOSTFILE;
    if (carry_tcp(pair_test->pair, a, b))
        return CLUE_NETWORK;
    if (a->wire || b->wire)
        return CLUES;
    return nics_network(a, b) ? CLUE_NETWORK : strcmp(a->device, b->device) == 0 ? CLUE_NAME : CLUE_NONE;
}

/* A device serves a pair once, even if a switch leads it to several of the other host's. */
static bool is_taken(const struct pair_test *pair_test, const struct nic *nic)
{
    const struct host_pair *pair = pair_test->pair;
    for (size_t i = 0; i < pair->count; i++) {
        const struct path *path = &pair->paths[i];
        for (int end = 0; end < 2 && path->kind == LINK_RDMA && !path->failure; end++)
            if (path->ends[end] == nic ||
                (pair_test->together && strcmp(path->ends[end]->device, nic->device) == 0))
                return true;
    }
    return false;
}

static bool choose_devices(struct pair_test *pair_test)
{
    const struct topology_host *first = site_of(pair_test, 0), *second = site_of(pair_test, 1);
    size_t ours = first->end - first->nics, theirs = second->end - second->nics;
    while (pair_test->next_devices < CLUES * ours * theirs &&
           pair_working(pair_test->pair, LINK_RDMA) < MOST_CABLES) {
        size_t next = pair_test->next_devices++;
        enum clue clue = next / theirs / ours;
        struct nic *a = &first->nics[next / theirs % ours], *b = &second->nics[next % theirs];
        if (clue_for(pair_test, a, b) == clue && !is_taken(pair_test, a) && !is_taken(pair_test, b)) {
            pair_test->trial = (struct path){.kind = LINK_RDMA, .ends = {a, b}};
            pair_test->drafting = clue != CLUE_HOSTFILE && !nics_network(a, b);
            return true;
        }
    }
    return false;
}

/* First each line, and then the cables. Gives the line to use, or -1 when all is done. */
static int choose_trial(struct pair_test *pair_test)
{
    pair_test->drafting = false;
    while (pair_test->next_line < pair_test->line_count) {
        int line = pair_test->next_line++;
        const char *source = pair_test->sources[line], *ip = pair_test->ips[line];
        if (!source)
            continue;
        pair_test->trial = pair_test->together
                               ? (struct path){.kind = LINK_SHARED_MEMORY}
                               : (struct path){.kind = LINK_TCP,
                                               .ends = {site_address(site_of(pair_test, 0), source),
                                                        site_address(site_of(pair_test, 1), ip)},
                                               .ips = {source, ip}};
        return line;
    }
    return pair_test->side >= 0 && choose_devices(pair_test) ? pair_test->side : -1;
}

static void begin_trial(struct pair_test *pair_test, struct probe_pool *probe_pool)
{
    bool present =
        probe_pool_has(probe_pool, pair_test->hosts[0]) && probe_pool_has(probe_pool, pair_test->hosts[1]);
    int line = present ? choose_trial(pair_test) : -1;
    const struct path *trial = &pair_test->trial;
    pair_test->trying = line >= 0;
    for (int end = 0; end < 2 && pair_test->trying; end++)
        probe_pool_ask(probe_pool, pair_test->hosts[end],
                       json_pack("{s:s, s:i, s:i, s:s*, s:b}", "do", "measure", "line", line, "kind",
                                 trial->kind, "device",
                                 trial->kind == LINK_RDMA ? trial->ends[end]->device : NULL, "guess",
                                 pair_test->drafting));
}

/* A wrong guess is no news, and nor is a failure that came of a host's leaving. */
static void end_trial(struct pair_test *pair_test, const struct probe_pool *probe_pool)
{
    struct path *trial = &pair_test->trial;
    struct host_pair *pair = pair_test->pair;
    const json_t *figures = probe_pool_answer(probe_pool, pair_test->hosts[0]);
    bool works = figures && probe_pool_answer(probe_pool, pair_test->hosts[1]);
    bool present =
        probe_pool_has(probe_pool, pair_test->hosts[0]) && probe_pool_has(probe_pool, pair_test->hosts[1]);
    bool expected =
        !pair_test->drafting || (trial->ends[0]->wire && trial->ends[0]->wire == trial->ends[1]->wire);
    if (!works && !(present && expected))
        return;
    trial->failure = works ? NULL : topology_text(pair_test->topology, "%s", error_message());
    trial->link_benchmark = (struct link_benchmark){json_number_value(json_member(figures, "round_trip")),
                                                    json_number_value(json_member(figures, "speed"))};
    for (int end = 0; end < 2 && works; end++) {
        if (trial->ends[end]) {
            trial->ends[end]->carries = true;
            trial->ends[end]->cables += trial->kind == LINK_RDMA;
        }
    }
    if (pair_test->side < 0 && (works || pair_test->together))
        pair_test->side = pair_test->next_line - 1;
    if (reserve(&pair->paths, &pair->capacity, pair->count + 1, sizeof *pair->paths))
        pair->paths[pair->count++] = *trial;
    else
        pair_test->topology->failed = true;
}

static void hold_round(struct pair_test *pair_tests, int count, struct probe_pool *probe_pool,
                       const char *key)
{
    for (int i = 0; i < count; i++)
        choose_addresses(&pair_tests[i], 1);
    call(pair_tests, count, probe_pool, key, 1);
    for (bool busy = true; busy;) {
        busy = false;
        for (int i = 0; i < count; i++) {
            begin_trial(&pair_tests[i], probe_pool);
            busy = busy || pair_tests[i].trying;
        }
        probe_pool_await(probe_pool);
        for (int i = 0; i < count; i++)
            if (pair_tests[i].trying)
                end_trial(&pair_tests[i], probe_pool);
    }
    for (int i = 0; i < count; i++)
        choose_way_back(&pair_tests[i]);
    call(pair_tests, count, probe_pool, key, 0);
}

void pair_tests_run(struct topology *topology, struct probe_pool *probe_pool, const char *key)
{
    for (int round = 0; round < topology->count; round++) {
        struct pair_test pair_tests[GROUP_MOST_RANKS / 2];
        int count = 0;
        for (int a = 0; a < topology->count; a++) {
            int b = (round + topology->count - a) % topology->count;
            if (a < b && probe_pool_has(probe_pool, a) && probe_pool_has(probe_pool, b))
                pair_tests[count++] = (struct pair_test){.topology = topology,
                                                         .pair = topology_pair(topology, a, b),
                                                         .hosts = {a, b},
                                                         .together = topology_together(topology, a, b),
                                                         .side = -1};
        }
        hold_round(pair_tests, count, probe_pool, key);
    }
}
