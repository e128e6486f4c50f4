#include "launch/start.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "comm/job_env.h"
#include "comm/rdma/cables.h"

enum { MOST_LOGINS = 8 }; /* under way to one host: sshd begins to drop them at ten */

void rendezvous_make(struct rendezvous *rendezvous, const struct job *job, struct rank_handle *members,
                     const bool *chosen)
{
    *rendezvous =
        (struct rendezvous){.job = job, .partial = chosen, .rejoins = members->stage == STAGE_RUNNING};
    for (int place = 0; place < job->hosts->count; place++) {
        if (chosen && !chosen[place])
            continue;
        members[place].rank = rendezvous->count;
        rendezvous->members[rendezvous->count++] = &members[place];
    }
}

static int place_of(const struct rendezvous *rendezvous, int rank)
{
    return (int)(rendezvous->members[rank]->host - rendezvous->job->hosts->items);
}

/* After a loss, the cables that still work will do, and TCP stands in for the others. */
static bool take_cables(struct rendezvous *rendezvous)
{
    const struct hosts *hosts = rendezvous->job->hosts;
    rendezvous->backend = rendezvous->partial && hosts->cables ? "auto" : hosts->backend;
    rendezvous->cables = hosts->cables ? json_new_array() : NULL;
    bool ok = true;
    for (int rank = 0; ok && hosts->cables && rank < rendezvous->count; rank++) {
        json_t *row = json_array_get(hosts->cables, place_of(rendezvous, rank)), *kept = json_new_array();
        ok = json_array_append_new(rendezvous->cables, kept) == 0;
        for (int peer = 0; ok && peer < rendezvous->count; peer++) {
            json_t *devices = json_array_get(row, place_of(rendezvous, peer));
            ok = json_array_append(kept, devices ? devices : json_null()) == 0;
        }
    }
    return ok || failure("out of memory");
}

void rendezvous_free(struct rendezvous *rendezvous)
{
    link_survey_free(&rendezvous->survey);
    json_decref(rendezvous->cables);
    json_decref(rendezvous->join_info);
    *rendezvous = (struct rendezvous){0};
}

static bool all_at(const struct rendezvous *rendezvous, enum rank_state stage)
{
    for (int rank = rendezvous->rejoins; rank < rendezvous->count; rank++)
        if (rendezvous->members[rank]->stage != stage)
            return false;
    return true;
}

void start_calling(const struct job *job, struct rank_handle *members)
{
    for (int rank = 0; rank < job->hosts->count; rank++) {
        const struct host *host = members[rank].host;
        int logins = 0;
        for (int other = 0; other < rank && members[rank].stage == STAGE_NEW; other++)
            logins +=
                members[other].stage == STAGE_CALLED && strcmp(members[other].host->name, host->name) == 0;
        if (members[rank].stage == STAGE_NEW && !host->removed && logins < MOST_LOGINS)
            rank_handle_call(&members[rank], job->led && rank == 0 && host->local);
    }
}

/* The first address that a host lists, or else the one that its name spells, or else that at which it was
 * reached. */
static bool first_address(const struct rank_handle *member, struct address *address)
{
    const struct host *host = member->host;
    const char *user_end = strrchr(host->name, '@');
    if (host->ip_count)
        return address_make(address, host->ips[0], 0);
    if (!strchr(host->name, '%') && address_make(address, user_end ? user_end + 1 : host->name, 0))
        return true;
    return address_make(address, host->local ? "127.0.0.1" : member->ip, 0) ||
           failure("its IP address is unknown; give it under \"ips\" in a hostfile");
}

/* Other hosts cannot reach our loopback, so with any of them we listen on the address that faces it. */
static bool choose_address(const struct rendezvous *rendezvous, const struct rank_handle *member,
                           struct address *address)
{
    if (!first_address(member, address))
        return false;
    if (!member->host->local || !address_is_loopback(address))
        return true;
    for (int rank = 0; rank < rendezvous->count; rank++) {
        const struct rank_handle *other = rendezvous->members[rank];
        struct address far;
        if (!other->host->local && first_address(other, &far) && !address_is_loopback(&far))
            return address_facing(&far, address) || failure_within("host %s", other->host->name);
    }
    return true;
}

/* They come first, since they may choose the verbs library. Another job's links are not inherited. */
static void order_variables(const struct hosts *hosts, struct channel *channel)
{
    channel_print(channel, ORDER_VARIABLE, CABLES_VARIABLE);
    channel_print(channel, ORDER_VARIABLE, "MLX_JACCL_RING");
    channel_print(channel, ORDER_VARIABLE, ADDRESSES_VARIABLE);
    channel_print(channel, ORDER_VARIABLE, SIDE_VARIABLE);
    channel_print(channel, ORDER_VARIABLE, PLACE_VARIABLE);
    channel_print(channel, ORDER_VARIABLE, LINE_VARIABLE);
    for (size_t i = 0; i < hosts->variable_count; i++)
        channel_print(channel, ORDER_VARIABLE, "%s", hosts->variables[i]);
}

/* The agent obeys in order, so by the time it has reserved its ports, it has found these. */
static void check_devices(const struct hosts *hosts, struct rank_handle *member)
{
    enum frame_kind kind = hosts_use(hosts, "auto") ? ORDER_WANT_DEVICE : ORDER_NEED_DEVICE;
    for (int peer = 0; peer < hosts->count; peer++)
        for (int cable = 0; cable < cables_count(hosts->cables, member->rank, peer); cable++)
            channel_print(&member->channel, kind, "%s%crdma[%d] of the hostfile",
                          cables_device(hosts->cables, member->rank, peer, cable), 0, peer);
}

static bool reserve_ports(const struct rendezvous *rendezvous, struct rank_handle *member, int *port)
{
    const struct job *job = rendezvous->job;
    struct address first, address;
    if (rendezvous->partial && rendezvous->count == 1 ? !address_make(&first, "127.0.0.1", 0)
                                                      : !choose_address(rendezvous, member, &first))
        return false;
    buffer_truncate(&member->addresses, 0);
    if (member->stage != STAGE_RUNNING) {
        member->stage = STAGE_RESERVING;
        member->called = clock_now();
        order_variables(job->hosts, &member->channel);
    }
    if (!rendezvous->partial)
        check_devices(job->hosts, member);
    for (int i = 0; i == 0 || i < member->host->ip_count; i++) {
        for (int k = 0; k < job->ports_per_ip; k++) {
            if (!address_make(&address, i == 0 ? first.ip : member->host->ips[i], *port ? (*port)++ : 0))
                return false;
            channel_print(&member->channel, rendezvous->partial ? ORDER_RESERVE_IF_ANY : ORDER_RESERVE, "%s",
                          address.text);
            member->awaited++;
        }
    }
    return true;
}

static void order_command(const struct job *job, struct channel *channel)
{
    char *ours = getcwd(NULL, 0);
    if (ours)
        channel_print(channel, ORDER_FOLDER_IF_ANY, "%s", ours);
    free(ours);
    if (job->folder)
        channel_print(channel, ORDER_FOLDER, "%s", job->folder);
    if (job->led || job->inner)
        channel_send(channel, ORDER_SELF, NULL, 0);
    if (job->runner)
        channel_print(channel, ORDER_WORD, "%s", job->runner);
    for (char *const *word = job->words; *word; word++)
        channel_print(channel, ORDER_WORD, "%s", *word);
}

/* MLX's coordinator takes rank 0's first port, which is free for it, since a program has one back end. */
static void order_backend(const struct rendezvous *rendezvous, const char *cables, struct channel *channel)
{
    channel_print(channel, ORDER_VARIABLE, "YOKE_BACKEND=%s", rendezvous->backend);
    if (!cables)
        return;
    const char *address = rendezvous->members[0]->addresses.data + 1; /* inside its quotes */
    channel_print(channel, ORDER_VARIABLE, "MLX_JACCL_COORDINATOR=%.*s", (int)strcspn(address, "\""),
                  address);
    channel_print(channel, ORDER_FILE, CABLES_VARIABLE "=%s\n", cables);
    if (strcmp(rendezvous->backend, "jaccl-ring") == 0)
        channel_print(channel, ORDER_VARIABLE, "MLX_JACCL_RING=1");
}

/* What all ranks are told alike. */
struct start_options {
    char secret[2 * KEY_BYTES + 1];
    struct buffer names, addresses;
    char *cables;
};

static bool draw_up(const struct rendezvous *rendezvous, struct start_options *terms)
{
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    uint8_t random[KEY_BYTES];
    randombytes_buf(random, sizeof random);
    sodium_bin2hex(terms->secret, sizeof terms->secret, random, sizeof random);
    bool ok = !rendezvous->cables || (terms->cables = json_dumps(rendezvous->cables, JSON_COMPACT)) ||
              failure("out of memory");
    for (int rank = 0; ok && rank < rendezvous->count; rank++) {
        const struct rank_handle *member = rendezvous->members[rank];
        ok = !member->addresses.failed &&
             buffer_print(&terms->names, "%s%s", rank ? "," : "", member->host->name) &&
             buffer_print(&terms->addresses, "%s[%s]%s", rank ? ", " : "[", member->addresses.data,
                          rank == rendezvous->count - 1 ? "]" : "");
    }
    return ok;
}

/* A follower in standby has its environment from an earlier job. */
static void order_join_info(const struct rendezvous *rendezvous, struct rank_handle *member)
{
    json_t *news = json_pack("{s:o}", "join_info", json_copy(rendezvous->join_info));
    struct buffer text = {0};
    if (json_object_set_new(json_member(news, "join_info"), "rank", json_integer(member->rank)) == 0 &&
        json_append(&text, news))
        channel_send(&member->channel, ORDER_NEWS, text.data, text.size);
    else
        member->channel.failed = true;
    buffer_free(&text);
    json_decref(news);
}

static void order_rank(const struct rendezvous *rendezvous, const struct start_options *terms,
                       struct rank_handle *member)
{
    const struct job *job = rendezvous->job;
    struct channel *channel = &member->channel;
    order_command(job, channel);
    channel_print(channel, ORDER_VARIABLE, RANK_VARIABLE "=%d", member->rank);
    channel_print(channel, ORDER_VARIABLE, HOSTS_VARIABLE "=%s", terms->names.data);
    channel_print(channel, ORDER_VARIABLE, SECRET_VARIABLE "=%s", terms->secret);
    channel_print(channel, ORDER_FILE, "%s=%s\n",
                  hosts_need_rdma(job->hosts) ? SIDE_VARIABLE : ADDRESSES_VARIABLE,
                  rendezvous->count > 1 ? terms->addresses.data : "");
    order_backend(rendezvous, terms->cables, channel);
    if (rendezvous->partial)
        channel_print(channel, ORDER_VARIABLE, PLACE_VARIABLE "=%d/%d", place_of(rendezvous, member->rank),
                      job->hosts->count);
    if (job->led)
        channel_send(channel, ORDER_LINE, NULL, 0);
    if (job->led && member->rank > 0)
        order_join_info(rendezvous, member);
    channel_send(channel, ORDER_START, NULL, 0);
    if (job->led && member->rank > 0)
        channel_send(channel, ORDER_INPUT, NULL, 0);
    member->stage = STAGE_RUNNING;
    if (job->note) {
        char text[ERROR_CAPACITY];
        snprintf(text, sizeof text, "rank %d on %s starts, at %s", member->rank, member->host->name,
                 member->addresses.data);
        job->note(text);
    }
}

static bool make_join_info(struct rendezvous *rendezvous, const struct start_options *terms)
{
    rendezvous->join_info =
        json_pack("{s:o, s:s, s:s, s:o, s:O*}", "hosts", json_of_text(terms->names.data), "secret",
                  terms->secret, "backend", rendezvous->backend, "addresses",
                  json_parse("the addresses", terms->addresses.data, terms->addresses.size), "cables",
                  rendezvous->cables);
    return rendezvous->join_info || failure("out of memory");
}

static bool order_start(struct rendezvous *rendezvous)
{
    struct start_options terms = {0};
    bool ok = draw_up(rendezvous, &terms) && (!rendezvous->job->led || make_join_info(rendezvous, &terms));
    if (rendezvous->rejoins)
        channel_send(&rendezvous->members[0]->channel, ORDER_START, NULL, 0);
    for (int rank = rendezvous->rejoins; ok && rank < rendezvous->count; rank++)
        order_rank(rendezvous, &terms, rendezvous->members[rank]);
    free(terms.cables);
    buffer_free(&terms.names);
    buffer_free(&terms.addresses);
    return ok;
}

void start_apart(const struct job *job, struct rank_handle *members)
{
    start_calling(job, members);
    for (struct rank_handle *member = members; member < members + job->hosts->count; member++) {
        if (member->stage != STAGE_GREETED)
            continue;
        order_variables(job->hosts, &member->channel);
        order_command(job, &member->channel);
        channel_send(&member->channel, ORDER_START, NULL, 0);
        member->stage = STAGE_RUNNING;
    }
}

/* A leader that runs is not ended for its addresses. It will find that nothing starts, and ask again. */
static void reserve_all(struct rendezvous *rendezvous)
{
    /* A lone rank listens nowhere, so a port that is taken must not stop it. */
    int port = rendezvous->count > 1 ? rendezvous->job->first_port : 0;
    rendezvous->reserving = true;
    if (!take_cables(rendezvous)) {
        rank_handle_fail(rendezvous->members[0], "%s", error_message());
        return;
    }
    for (int rank = 0; rank < rendezvous->count; rank++) {
        struct rank_handle *member = rendezvous->members[rank];
        if (reserve_ports(rendezvous, member, &port))
            continue;
        if (member->stage == STAGE_RUNNING)
            buffer_truncate(&member->addresses, 0);
        else
            rank_handle_fail(member, "%s", error_message());
        return;
    }
}

bool start_advance(struct rendezvous *rendezvous)
{
    const struct rank_handle *leader = rendezvous->members[0];
    if (!rendezvous->reserving && all_at(rendezvous, STAGE_GREETED) && !leader->awaited &&
        link_survey_advance(&rendezvous->survey, rendezvous->job->hosts, rendezvous->members,
                            rendezvous->count))
        reserve_all(rendezvous);
    if (!rendezvous->reserving || !all_at(rendezvous, STAGE_RESERVED) || leader->awaited ||
        !leader->addresses.size)
        return false;
    if (order_start(rendezvous))
        return true;
    rank_handle_fail(rendezvous->members[0], "%s", error_message());
    return false;
}
