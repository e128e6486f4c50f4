#include "cluster/start.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "comm/rdma/cables.h"
#include "comm/roster.h"

enum { MOST_LOGINS = 8 }; /* under way to one host: sshd begins to drop them at ten */

static bool all_at(const struct job *job, const struct member *members, enum stage stage)
{
    for (int rank = 0; rank < job->hosts->count; rank++)
        if (members[rank].stage != stage)
            return false;
    return true;
}

static void call_agents(const struct job *job, struct member *members)
{
    for (int rank = 0; rank < job->hosts->count; rank++) {
        const struct host *host = members[rank].host;
        int logins = 0;
        for (int other = 0; other < rank && members[rank].stage == STAGE_NEW; other++)
            logins +=
                members[other].stage == STAGE_CALLED && strcmp(members[other].host->name, host->name) == 0;
        if (members[rank].stage == STAGE_NEW && logins < MOST_LOGINS)
            member_call(&members[rank], job->led && rank == 0 && host->local);
    }
}

/* The first address that a host lists, or else the one that its name spells, or else that which ssh used. */
static bool first_address(const struct member *member, struct address *address)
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
static bool choose_address(const struct job *job, const struct member *members, int rank,
                           struct address *address)
{
    if (!first_address(&members[rank], address))
        return false;
    if (!members[rank].host->local || !address_is_loopback(address))
        return true;
    for (int other = 0; other < job->hosts->count; other++) {
        struct address far;
        if (!members[other].host->local && first_address(&members[other], &far) && !address_is_loopback(&far))
            return address_facing(&far, address) || failure_within("host %s", members[other].host->name);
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
    for (size_t i = 0; i < hosts->variable_count; i++)
        channel_print(channel, ORDER_VARIABLE, "%s", hosts->variables[i]);
}

/* The agent obeys in order, so by the time it has reserved its ports, it has found these. */
static void check_devices(const struct hosts *hosts, struct member *member)
{
    enum frame_kind kind = hosts_use(hosts, "auto") ? ORDER_WANT_DEVICE : ORDER_NEED_DEVICE;
    for (int peer = 0; peer < hosts->count; peer++)
        for (int cable = 0; cable < cables_count(hosts->cables, member->rank, peer); cable++)
            channel_print(&member->channel, kind, "%s%crdma[%d] of the hostfile",
                          cables_device(hosts->cables, member->rank, peer, cable), 0, peer);
}

static bool reserve_ports(const struct job *job, struct member *members, int rank, int *port)
{
    struct member *member = &members[rank];
    struct address first, address;
    if (!choose_address(job, members, rank, &first))
        return false;
    member->stage = STAGE_RESERVING;
    order_variables(job->hosts, &member->channel);
    check_devices(job->hosts, member);
    for (int i = 0; i == 0 || i < member->host->ip_count; i++) {
        for (int k = 0; k < job->ports_per_ip; k++) {
            if (!address_make(&address, i == 0 ? first.ip : member->host->ips[i], *port ? (*port)++ : 0))
                return false;
            channel_print(&member->channel, ORDER_RESERVE, "%s", address.text);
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
static void order_backend(const struct hosts *hosts, const struct member *first, const char *cables,
                          struct channel *channel)
{
    channel_print(channel, ORDER_VARIABLE, "YOKE_BACKEND=%s", hosts->backend);
    if (!cables)
        return;
    const char *address = first->addresses.data + 1; /* inside its quotes */
    channel_print(channel, ORDER_VARIABLE, "MLX_JACCL_COORDINATOR=%.*s", (int)strcspn(address, "\""),
                  address);
    channel_print(channel, ORDER_FILE, CABLES_VARIABLE "=%s\n", cables);
    if (hosts_use(hosts, "jaccl-ring"))
        channel_print(channel, ORDER_VARIABLE, "MLX_JACCL_RING=1");
}

static bool order_start(const struct job *job, struct member *members)
{
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    uint8_t random[KEY_BYTES];
    char secret[2 * KEY_BYTES + 1];
    randombytes_buf(random, sizeof random);
    sodium_bin2hex(secret, sizeof secret, random, sizeof random);

    int count = job->hosts->count;
    struct buffer names = {0}, addresses = {0};
    char *cables = job->hosts->cables ? json_dumps(job->hosts->cables, 0) : NULL;
    bool ok = cables || !job->hosts->cables || failure("out of memory");
    for (int rank = 0; ok && rank < count; rank++)
        ok = !members[rank].addresses.failed &&
             buffer_print(&names, "%s%s", rank ? "," : "", members[rank].host->name) &&
             buffer_print(&addresses, "%s[%s]%s", rank ? ", " : "[", members[rank].addresses.data,
                          rank == count - 1 ? "]" : "");
    for (int rank = 0; ok && rank < count; rank++) {
        struct channel *channel = &members[rank].channel;
        order_command(job, channel);
        channel_print(channel, ORDER_VARIABLE, RANK_VARIABLE "=%d", rank);
        channel_print(channel, ORDER_VARIABLE, HOSTS_VARIABLE "=%s", names.data);
        channel_print(channel, ORDER_VARIABLE, SECRET_VARIABLE "=%s", secret);
        channel_print(channel, ORDER_FILE, "%s=%s\n",
                      hosts_need_rdma(job->hosts) ? SIDE_VARIABLE : ADDRESSES_VARIABLE,
                      count > 1 ? addresses.data : "");
        order_backend(job->hosts, &members[0], cables, channel);
        channel_send(channel, ORDER_START, NULL, 0);
        if (job->led && rank > 0)
            channel_send(channel, ORDER_INPUT, NULL, 0);
        members[rank].stage = STAGE_RUNNING;
        if (job->note) {
            char text[ERROR_CAPACITY];
            snprintf(text, sizeof text, "rank %d on %s starts, at %s", rank, members[rank].host->name,
                     members[rank].addresses.data);
            job->note(text);
        }
    }
    free(cables);
    buffer_free(&names);
    buffer_free(&addresses);
    return ok;
}

void start_apart(const struct job *job, struct member *members)
{
    call_agents(job, members);
    for (struct member *member = members; member < members + job->hosts->count; member++) {
        if (member->stage != STAGE_GREETED)
            continue;
        order_variables(job->hosts, &member->channel);
        order_command(job, &member->channel);
        channel_send(&member->channel, ORDER_START, NULL, 0);
        member->stage = STAGE_RUNNING;
    }
}

bool start_advance(const struct job *job, struct member *members)
{
    call_agents(job, members);
    if (all_at(job, members, STAGE_GREETED)) {
        /* A lone rank listens nowhere, so a port that is taken must not stop it. */
        int port = job->hosts->count > 1 ? job->first_port : 0;
        for (int rank = 0; rank < job->hosts->count; rank++) {
            if (!reserve_ports(job, members, rank, &port)) {
                member_fail(&members[rank], "%s", error_message());
                break;
            }
        }
    }
    if (!all_at(job, members, STAGE_RESERVED))
        return false;
    if (order_start(job, members))
        return true;
    member_fail(&members[0], "%s", error_message());
    return false;
}
