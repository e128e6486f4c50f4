#include "node/daemon.h"

#include <ctype.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/address.h"
#include "base/descriptor.h"
#include "base/memory.h"
#include "base/system.h"
#include "node/advertiser.h"
#include "node/answer.h"
#include "node/description.h"
#include "node/home.h"
#include "node/installed_server.h"
#include "node/roster.h"

/* A connection gets a process with its first byte. When there are too many of either kind that has not shown
 * a member's key, the oldest makes room, so idle ones keep nobody out. */
enum { MOST_SILENT = 64, MOST_UNPROVEN = 32, MOST_CALLERS = 512 };

enum { SILENT_SECONDS = 10, SYNC_SECONDS = 60, STOP_SECONDS = 60 };

struct caller {
    int socket;   /* until it has a process */
    int unproven; /* a pipe that the process closes once the caller is known; or -1 */
    struct process process;
    double since;
};

struct node_daemon {
    const struct node_settings *settings;
    char *program;
    int listener, signals;
    struct address address;
    struct caller callers[MOST_CALLERS]; /* the oldest first */
    size_t caller_count;

    char name[LONGEST_NODE_NAME + 1];
    struct advertiser *advertiser;
    uint64_t network, roster_stamp;
    struct process sync;
    double check_time, sync_time;
    struct installed_server server;
};

/* Connections inherit the option, so that the next node can have a port that this one found free. */
static bool listen_at(struct node_daemon *self, const char *text)
{
    return address_parse(&self->address, text) && (self->listener = address_bind(&self->address)) >= 0 &&
           setsockopt(self->listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
           (listen(self->listener, SOMAXCONN) == 0 || system_failure("cannot listen on %s", text));
}

/* An IPv6 socket takes IPv4 too, but a system may have none. */
static bool open_listener(struct node_daemon *self)
{
    char any[ADDRESS_TEXT];
    int probe = socket(AF_INET6, SOCK_STREAM, 0);
    snprintf(any, sizeof any, "%s:%d", probe < 0 ? "0.0.0.0" : "[::]", USUAL_NODE_PORT);
    descriptor_close(&probe);
    return listen_at(self, self->settings->listen ? self->settings->listen : any);
}

static json_t *list_addresses(const struct address *listening)
{
    struct address addresses[MOST_NODE_ADDRESSES] = {*listening};
    bool only_four = strcmp(listening->ip, "0.0.0.0") == 0;
    size_t count = only_four || strcmp(listening->ip, "::") == 0
                       ? address_list_ours(addresses, COUNT_OF(addresses), address_port(listening))
                       : 1;
    if (count == 0) /* only this machine can reach it */
        count = address_make(addresses, "127.0.0.1", address_port(listening));
    json_t *texts = json_new_array();
    for (size_t i = 0; i < count; i++)
        if (!only_four || addresses[i].any.sa_family == AF_INET)
            json_array_append_new(texts, json_of_text(addresses[i].text));
    return texts;
}

static void name_after_host(char name[static LONGEST_NODE_NAME + 1])
{
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    snprintf(name, LONGEST_NODE_NAME + 1, "%.*s", (int)smaller(strcspn(host, "."), LONGEST_NODE_NAME), host);
    for (char *c = name; *c; c++)
        *c = (char)(isalnum((unsigned char)*c) || *c == '_' ? *c : '-');
    if (!members_check_name(name))
        snprintf(name, LONGEST_NODE_NAME + 1, "node");
}

/* Loopback is no network to be found on. */
static bool discovers(const struct node_daemon *self)
{
    return self->settings->discovers && !address_is_loopback(&self->address);
}

static bool choose_name(const struct node_daemon *self, struct roster *roster,
                        char name[static LONGEST_NODE_NAME + 1])
{
    const char *given = self->settings->name, *last = roster_name(roster, roster->own);
    const char *holder = given ? members_find(roster->members, given) : NULL;
    if (given || last)
        snprintf(name, LONGEST_NODE_NAME + 1, "%s", given ? given : last);
    else
        name_after_host(name);
    roster->named |= given != NULL;
    return !holder || strcmp(holder, roster->own) == 0 ||
           failure("another paired machine is called %s", given);
}

static bool update_record(struct node_daemon *self)
{
    struct roster roster;
    char name[LONGEST_NODE_NAME + 1];
    json_t *addresses = list_addresses(&self->address);
    bool ok = roster_lock(&roster) && (*roster.own || roster_start_anew(&roster)) &&
              choose_name(self, &roster, name);
    if (ok) {
        roster.discovers = discovers(self);
        members_describe(roster.members, roster.own, name, addresses);
    }
    ok = ok && roster_save(&roster);
    self->roster_stamp = home_stamp(ROSTER_FILE);
    roster_free(&roster);
    json_decref(addresses);
    if (ok && strcmp(name, self->name) != 0) {
        memcpy(self->name, name, sizeof name);
        advertiser_stop(self->advertiser);
        self->advertiser = discovers(self)
                               ? advertiser_start(name, address_port(&self->address), self->settings->log)
                               : NULL;
    }
    return ok;
}

static void keep_in_touch(struct node_daemon *self)
{
    process_reap(&self->sync);
    if (clock_now() < self->check_time)
        return;
    self->check_time = clock_now() + 0.5;
    uint64_t network = address_hash_ours();
    if ((network != self->network || home_stamp(ROSTER_FILE) != self->roster_stamp) && !update_record(self))
        self->settings->log(error_message());
    self->sync_time = network != self->network ? 0 : self->sync_time;
    self->network = network;
    if (self->sync.id || clock_now() < self->sync_time)
        return;
    self->sync_time = clock_now() + SYNC_SECONDS;
    process_start(
        &self->sync, (const char *[]){self->program, "node", SYNC_FLAG, NULL},
        (struct process_options){(int[]){STDIN_FILENO, STDERR_FILENO, STDERR_FILENO}, .mortal = true});
}

static void drop_caller(struct node_daemon *self, struct caller *caller)
{
    descriptor_close(&caller->socket);
    descriptor_close(&caller->unproven);
    process_free(&caller->process);
    self->caller_count--;
    memmove(caller, caller + 1, (size_t)(self->callers + self->caller_count - caller) * sizeof *caller);
}

static void drop_excess(struct node_daemon *self)
{
    size_t silent = 0, unproven = 0;
    for (size_t i = self->caller_count; i-- > 0;) {
        struct caller *caller = &self->callers[i];
        silent += caller->socket >= 0;
        unproven += caller->unproven >= 0;
        process_reap(&caller->process);
        if (caller->socket >= 0 ? silent > MOST_SILENT || clock_now() > caller->since + SILENT_SECONDS
                                : !caller->process.id || (caller->unproven >= 0 && unproven > MOST_UNPROVEN))
            drop_caller(self, caller);
    }
}

/* What does not start as TLS does is not worth a process. */
static void answer(const struct node_daemon *self, struct caller *caller)
{
    enum { TLS_HANDSHAKE = 22 };
    char first = 0;
    int ends[2] = {-1, -1};
    if (recv(caller->socket, &first, 1, MSG_PEEK) == 1 && first == TLS_HANDSHAKE && descriptor_pipe(ends) &&
        !process_start(&caller->process, (const char *[]){self->program, "node", ANSWER_FLAG, NULL},
                       (struct process_options){.standard = (int[]){caller->socket, ends[1], STDERR_FILENO}}))
        self->settings->log(error_message());
    caller->unproven = ends[0];
    descriptor_close(&ends[1]);
    descriptor_close(&caller->socket);
}

static void take_turn(struct node_daemon *self, double deadline)
{
    struct pollfd watches[2 + MOST_CALLERS] = {
        {.fd = self->signals, .events = POLLIN},
        {.fd = self->caller_count < MOST_CALLERS ? self->listener : -1, .events = POLLIN}};
    size_t count = 2;
    for (const struct caller *caller = self->callers; caller < self->callers + self->caller_count; caller++)
        if (caller->socket >= 0 || caller->unproven >= 0)
            watches[count++] = (struct pollfd){.fd = caller->socket >= 0 ? caller->socket : caller->unproven,
                                               .events = POLLIN};
    descriptors_wait(watches, count, deadline);
    const struct pollfd *watch = watches + 2;
    for (struct caller *caller = self->callers; caller < self->callers + self->caller_count; caller++) {
        if ((caller->socket < 0 && caller->unproven < 0) || !watch++->revents)
            continue;
        if (caller->socket >= 0)
            answer(self, caller);
        else
            descriptor_close(&caller->unproven);
    }
    int socket = watches[1].revents ? address_accept(self->listener) : -1;
    if (socket >= 0)
        self->callers[self->caller_count++] = (struct caller){socket, -1, NO_PROCESS, clock_now()};
    drop_excess(self);
}

/* The server finishes its requests first, and may need this machine's other ranks for that. */
static void shut_down(struct node_daemon *self)
{
    descriptor_close(&self->listener);
    double deadline = clock_now() + STOP_SECONDS;
    for (installed_server_tend(&self->server, false);
         self->server.process.id && clock_now() < deadline && !signals_next();
         installed_server_tend(&self->server, false))
        take_turn(self, deadline);
    for (size_t i = self->caller_count; i-- > 0;) {
        process_signal(&self->callers[i].process, SIGTERM);
        descriptor_close(&self->callers[i].socket);
    }
    for (deadline = clock_now() + 1; self->caller_count && clock_now() < deadline && !signals_next();)
        take_turn(self, clock_now() + 0.01);
    while (self->caller_count)
        drop_caller(self, self->callers);
    process_free(&self->server.process);
    process_free(&self->sync);
    advertiser_stop(self->advertiser);
}

/* Its processes run in other folders. */
static bool fix_home(void)
{
    char *named = home_path(""), *full = named ? realpath(named, NULL) : NULL;
    bool ok = (full && setenv(HOME_VARIABLE, full, 1) == 0) || system_failure("cannot find " HOME_VARIABLE);
    free(named);
    free(full);
    return ok;
}

static void announce(const struct node_daemon *self)
{
    char line[ERROR_CAPACITY];
    snprintf(line, sizeof line, "the node %s listens on %s", self->name, self->address.text);
    self->settings->log(line);
}

bool node_run(const struct node_settings *settings)
{
    struct node_daemon *self = allocate(1, sizeof *self);
    if (!self)
        return false;
    self->settings = settings;
    self->listener = -1;
    self->sync = NO_PROCESS;
    self->server = (struct installed_server){self->program = system_program_path(), .process = NO_PROCESS};
    int claim = self->program ? home_claim() : -1;
    bool ok = claim >= 0 && fix_home() && open_listener(self) && (self->signals = signals_catch()) >= 0 &&
              update_record(self) && home_announce(claim);
    if (ok) {
        home_remove(DEVICE_FILE);
        announce(self);
        while (!signals_next()) {
            keep_in_touch(self);
            take_turn(self, installed_server_tend(&self->server, true));
        }
        shut_down(self);
    }
    descriptor_close(&self->listener);
    descriptor_close(&claim);
    free(self->program);
    free(self);
    return ok;
}
