/* The pairs meet in rounds, as in a tournament. So a host measures one link at a time, and the time grows
 * with the number of hosts and not of pairs. */
#include "doctor/pair_tests.h"

#include <string.h>

#include "comm/job_env.h"
#include "comm/rdma/cables.h"

/* Why two devices might have a cable between them, best reason first. */
enum clue { CLUE_WIRE, CLUE_HOSTFILE, CLUE_NETWORK, CLUE_NAME, CLUE_NONE, CLUES };

struct pair_test {
    struct topology *survey;
    struct host_pair *pair;
    int hosts[2];
    bool together;

    /* Of the host that listens: its addresses, and where the call to each came from. */
    int line_count;
    const char *ips[ROSTER_MOST_ADDRESSES], *sources[ROSTER_MOST_ADDRESSES];

    int next_line, side; /* `side` is the line beside which cables are set up, or -1 */
    size_t next_devices; /* counts through [CLUES, outlets of host 0, outlets of host 1] */
    bool trying, guessing;
    struct path trial;
};

static const struct topology_host *site_of(const struct pair_test *meeting, int end)
{
    return &meeting->survey->sites[meeting->hosts[end]];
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
static void choose_addresses(struct pair_test *meeting, int end)
{
    const struct topology_host *site = site_of(meeting, end);
    const struct host *host = &meeting->survey->hosts->items[meeting->hosts[end]];
    meeting->line_count = 0;
    if (meeting->together)
        meeting->ips[meeting->line_count++] = "127.0.0.1";
    for (int pass = 0; pass < 2 && !meeting->together; pass++) {
        for (struct outlet *outlet = site->outlets; outlet != site->end; outlet++) {
            for (int i = 0; i < outlet->address_count && outlet_is(outlet, "carrier"); i++) {
                const char *ip = outlet->addresses[i].ip;
                bool chosen = strcmp(ip, site->ip) == 0 || strcmp(ip, site->name) == 0 || is_listed(host, ip);
                if ((pass == 0 ? chosen : !chosen && outlet->addresses[i].four) &&
                    site_address(site, ip) == outlet && !site_address(site_of(meeting, !end), ip) &&
                    meeting->line_count < ROSTER_MOST_ADDRESSES)
                    meeting->ips[meeting->line_count++] = ip;
            }
        }
    }
}

static json_t *listen_request(const struct pair_test *meeting, const char *key)
{
    json_t *addresses = json_new_array();
    for (int i = 0; i < meeting->line_count; i++)
        json_array_append_new(
            addresses, json_sprintf(strchr(meeting->ips[i], ':') ? "[%s]:0" : "%s:0", meeting->ips[i]));
    return json_pack("{s:s, s:s, s:o}", "do", "listen", "key", key, "addresses", addresses);
}

static const json_t *answer_of(struct pair_test *meeting, const struct probe_pool *panel, int end)
{
    const json_t *answer = panel_answer(panel, meeting->hosts[end]);
    if (!answer && !meeting->pair->failure)
        meeting->pair->failure =
            survey_text(meeting->survey, "on %s, %s", site_of(meeting, end)->name, error_message());
    return answer;
}

/* In every meeting, the host at `end` listens and the other dials. */
static void call(struct pair_test *meetings, int count, struct probe_pool *panel, const char *key, int end)
{
    for (struct pair_test *meeting = meetings; meeting < meetings + count; meeting++)
        panel_ask(panel, meeting->hosts[end], listen_request(meeting, key));
    panel_await(panel);
    for (struct pair_test *meeting = meetings; meeting < meetings + count; meeting++)
        panel_ask(panel, meeting->hosts[!end],
                  json_pack("{s:s, s:s, s:O*}", "do", "dial", "key", key, "addresses",
                            json_member(answer_of(meeting, panel, end), "addresses")));
    panel_await(panel);
    for (struct pair_test *meeting = meetings; meeting < meetings + count; meeting++) {
        const json_t *sources = json_member(answer_of(meeting, panel, !end), "from");
        for (int i = 0; i < meeting->line_count; i++) {
            const char *source = json_string_value(json_array_get(sources, i));
            meeting->sources[i] = source ? survey_text(meeting->survey, "%s", source) : NULL;
            meeting->pair->reached[end] |= source != NULL;
        }
    }
}

/* An address that a call came from spares the call back a wait for those that lead nowhere. */
static void choose_way_back(struct pair_test *meeting)
{
    for (int i = 0; i < meeting->line_count; i++) {
        if (meeting->sources[i]) {
            meeting->ips[0] = meeting->sources[i];
            meeting->line_count = 1;
            return;
        }
    }
    choose_addresses(meeting, 0);
}

static bool is_claimed(const struct pair_test *meeting, const struct outlet *a, const struct outlet *b)
{
    const json_t *cables = meeting->survey->hosts->cables;
    for (int i = 0; i < cables_count(cables, a->host, b->host); i++)
        if (strcmp(cables_device(cables, a->host, b->host, i), a->device) == 0 &&
            strcmp(cables_device(cables, b->host, a->host, i), b->device) == 0)
            return true;
    return false;
}

static bool carry_tcp(const struct host_pair *pair, const struct outlet *a, const struct outlet *b)
{
    for (size_t i = 0; i < pair->count; i++)
        if (pair->paths[i].kind == LINK_TCP && pair->paths[i].ends[0] == a && pair->paths[i].ends[1] == b)
            return true;
    return false;
}

/* A Thunderbolt cable has one other end, whereas RoCE may be routed beyond its wire. */
static bool is_spoken_for(const struct pair_test *meeting, const struct outlet *outlet)
{
    return meeting->survey->sites[outlet->host].mac && (outlet->wire || outlet->cables);
}

/* Gives CLUES if they are not worth trying. Over Thunderbolt a packet sent on a guess may reach another
 * program's queue pair, so guesses are kept to devices of which nothing is known. */
static enum clue clue_for(const struct pair_test *meeting, const struct outlet *a, const struct outlet *b)
{
    if (!a->active || !b->active || outlet_is(a, "infiniband") != outlet_is(b, "infiniband") ||
        (meeting->together && strcmp(a->device, b->device) == 0))
        return CLUES;
    if (a->wire && a->wire == b->wire)
        return outlets_network(a, b) ? CLUE_WIRE : CLUE_NETWORK;
    if (is_spoken_for(meeting, a) || is_spoken_for(meeting, b))
        return CLUES;
    if (is_claimed(meeting, a, b))
        return CLUE_HOSTFILE;
    if (carry_tcp(meeting->pair, a, b))
        return CLUE_NETWORK;
    if (a->wire || b->wire)
        return CLUES;
    return outlets_network(a, b) ? CLUE_NETWORK : strcmp(a->device, b->device) == 0 ? CLUE_NAME : CLUE_NONE;
}

/* A device serves a pair once, even if a switch leads it to several of the other host's. */
static bool is_taken(const struct pair_test *meeting, const struct outlet *outlet)
{
    const struct host_pair *pair = meeting->pair;
    for (size_t i = 0; i < pair->count; i++) {
        const struct path *path = &pair->paths[i];
        for (int end = 0; end < 2 && path->kind == LINK_RDMA && !path->failure; end++)
            if (path->ends[end] == outlet ||
                (meeting->together && strcmp(path->ends[end]->device, outlet->device) == 0))
                return true;
    }
    return false;
}

static bool choose_devices(struct pair_test *meeting)
{
    const struct topology_host *first = site_of(meeting, 0), *second = site_of(meeting, 1);
    size_t ours = first->end - first->outlets, theirs = second->end - second->outlets;
    while (meeting->next_devices < CLUES * ours * theirs &&
           pair_working(meeting->pair, LINK_RDMA) < MOST_CABLES) {
        size_t next = meeting->next_devices++;
        enum clue clue = next / theirs / ours;
        struct outlet *a = &first->outlets[next / theirs % ours], *b = &second->outlets[next % theirs];
        if (clue_for(meeting, a, b) == clue && !is_taken(meeting, a) && !is_taken(meeting, b)) {
            meeting->trial = (struct path){.kind = LINK_RDMA, .ends = {a, b}};
            meeting->guessing = clue != CLUE_HOSTFILE && !outlets_network(a, b);
            return true;
        }
    }
    return false;
}

/* First each line, and then the cables. Gives the line to use, or -1 when all is done. */
static int choose_trial(struct pair_test *meeting)
{
    meeting->guessing = false;
    while (meeting->next_line < meeting->line_count) {
        int line = meeting->next_line++;
        const char *source = meeting->sources[line], *ip = meeting->ips[line];
        if (!source)
            continue;
        meeting->trial = meeting->together ? (struct path){.kind = LINK_SHARED_MEMORY}
                                           : (struct path){.kind = LINK_TCP,
                                                           .ends = {site_address(site_of(meeting, 0), source),
                                                                    site_address(site_of(meeting, 1), ip)},
                                                           .ips = {source, ip}};
        return line;
    }
    return meeting->side >= 0 && choose_devices(meeting) ? meeting->side : -1;
}

static void begin_trial(struct pair_test *meeting, struct probe_pool *panel)
{
    bool present = panel_has(panel, meeting->hosts[0]) && panel_has(panel, meeting->hosts[1]);
    int line = present ? choose_trial(meeting) : -1;
    const struct path *trial = &meeting->trial;
    meeting->trying = line >= 0;
    for (int end = 0; end < 2 && meeting->trying; end++)
        panel_ask(panel, meeting->hosts[end],
                  json_pack("{s:s, s:i, s:i, s:s*, s:b}", "do", "measure", "line", line, "kind", trial->kind,
                            "device", trial->kind == LINK_RDMA ? trial->ends[end]->device : NULL, "guess",
                            meeting->guessing));
}

/* A wrong guess is no news, and nor is a failure that came of a host's leaving. */
static void end_trial(struct pair_test *meeting, const struct probe_pool *panel)
{
    struct path *trial = &meeting->trial;
    struct host_pair *pair = meeting->pair;
    const json_t *figures = panel_answer(panel, meeting->hosts[0]);
    bool works = figures && panel_answer(panel, meeting->hosts[1]);
    bool present = panel_has(panel, meeting->hosts[0]) && panel_has(panel, meeting->hosts[1]);
    bool expected =
        !meeting->guessing || (trial->ends[0]->wire && trial->ends[0]->wire == trial->ends[1]->wire);
    if (!works && !(present && expected))
        return;
    trial->failure = works ? NULL : survey_text(meeting->survey, "%s", error_message());
    trial->gauge = (struct link_benchmark){json_number_value(json_member(figures, "round_trip")),
                                  json_number_value(json_member(figures, "speed"))};
    for (int end = 0; end < 2 && works; end++) {
        if (trial->ends[end]) {
            trial->ends[end]->carries = true;
            trial->ends[end]->cables += trial->kind == LINK_RDMA;
        }
    }
    if (meeting->side < 0 && (works || meeting->together))
        meeting->side = meeting->next_line - 1;
    if (reserve(&pair->paths, &pair->capacity, pair->count + 1, sizeof *pair->paths))
        pair->paths[pair->count++] = *trial;
    else
        meeting->survey->failed = true;
}

static void hold_round(struct pair_test *meetings, int count, struct probe_pool *panel, const char *key)
{
    for (int i = 0; i < count; i++)
        choose_addresses(&meetings[i], 1);
    call(meetings, count, panel, key, 1);
    for (bool busy = true; busy;) {
        busy = false;
        for (int i = 0; i < count; i++) {
            begin_trial(&meetings[i], panel);
            busy = busy || meetings[i].trying;
        }
        panel_await(panel);
        for (int i = 0; i < count; i++)
            if (meetings[i].trying)
                end_trial(&meetings[i], panel);
    }
    for (int i = 0; i < count; i++)
        choose_way_back(&meetings[i]);
    call(meetings, count, panel, key, 0);
}

void meet_in_pairs(struct topology *survey, struct probe_pool *panel, const char *key)
{
    for (int round = 0; round < survey->count; round++) {
        struct pair_test meetings[GROUP_MOST_RANKS / 2];
        int count = 0;
        for (int a = 0; a < survey->count; a++) {
            int b = (round + survey->count - a) % survey->count;
            if (a < b && panel_has(panel, a) && panel_has(panel, b))
                meetings[count++] = (struct pair_test){.survey = survey,
                                                     .pair = survey_pair(survey, a, b),
                                                     .hosts = {a, b},
                                                     .together = survey_together(survey, a, b),
                                                     .side = -1};
        }
        hold_round(meetings, count, panel, key);
    }
}
