#include "node/dial.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"
#include "node/dns_sd.h"

/* Each connection costs the other side a process, so an address gets a head start before the next. */
static const double DIAL_SECONDS = 5, SEARCH_SECONDS = 3, STAGGER_SECONDS = 0.1;

enum { MOST_ATTEMPTS = 3 * MOST_NODE_ADDRESSES };

struct dial_attempt {
    struct address address;
    struct node_link link; /* only a socket until that has connected */
};

struct dialler {
    const struct roster *roster;
    struct destination destination;
    struct dial_attempt attempts[MOST_ATTEMPTS];
    size_t count, begun;
    double next_time;
    bool searched;
    int findings;               /* the pipe from the search, or -1 */
    char cause[ERROR_CAPACITY]; /* the first failure, or a wrong key */
};

/* The thread owns it, since the system's library may hold that up for long. */
struct search_job {
    char name[LONGEST_NODE_NAME + 1];
    int pipe;
};

struct destination destination_of(const struct roster *roster, const char *key)
{
    return (struct destination){key, roster_name(roster, key),
                                json_member(json_member(roster->members, key), "addresses")};
}

static bool pass_finding(void *context, const char *ip, int port)
{
    struct address address;
    return !address_make(&address, ip, port) ||
           write(((struct search_job *)context)->pipe, &address, sizeof address) == sizeof address;
}

static void *search(void *argument)
{
    struct search_job *job = argument;
    dns_sd_find(
        &(struct dns_sd_search){job->name, clock_now() + SEARCH_SECONDS, pass_finding, .context = job});
    close(job->pipe);
    free(job);
    return NULL;
}

static void begin_search(struct dialler *self)
{
    struct search_job *job = self->roster->discovers ? allocate(1, sizeof *job) : NULL;
    int ends[2] = {-1, -1};
    pthread_t thread;
    self->searched = true;
    if (job && descriptor_pipe(ends)) {
        snprintf(job->name, sizeof job->name, "%s", self->destination.name);
        job->pipe = ends[1];
        if (system_start_thread(&thread, search, job)) {
            pthread_detach(thread);
            self->findings = ends[0];
            return;
        }
    }
    descriptor_close(&ends[0]);
    descriptor_close(&ends[1]);
    free(job);
}

static void add_address(struct dialler *self, const struct address *address)
{
    for (size_t i = 0; i < self->count; i++)
        if (strcmp(self->attempts[i].address.text, address->text) == 0)
            return;
    if (self->count < MOST_ATTEMPTS)
        self->attempts[self->count++] = (struct dial_attempt){*address, NO_NODE_LINK};
}

static void take_finding(struct dialler *self)
{
    struct address address;
    if (read(self->findings, &address, sizeof address) == sizeof address)
        add_address(self, &address);
    else
        descriptor_close(&self->findings);
}

static void give_up(struct dialler *self, struct dial_attempt *attempt)
{
    if (!*self->cause || attempt->link.wrong_peer)
        error_copy(self->cause);
    node_link_close(&attempt->link);
    self->next_time = 0;
}

static void begin_next(struct dialler *self)
{
    if (self->begun == self->count) {
        if (!self->searched)
            begin_search(self);
        return;
    }
    struct dial_attempt *attempt = &self->attempts[self->begun++];
    self->next_time = clock_now() + STAGGER_SECONDS;
    attempt->link.events = POLLOUT;
    if ((attempt->link.socket = address_dial(&attempt->address)) < 0)
        give_up(self, attempt);
}

static bool advance(struct dialler *self, struct dial_attempt *attempt)
{
    struct node_link *link = &attempt->link;
    enum link_progress progress = PROGRESS_FAILED;
    int cause = 0;
    if (!link->ssl && !address_connected(link->socket)) {
        getsockopt(link->socket, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
        error_set("%s", strerror(cause ? cause : ECONNRESET));
        if (cause == EHOSTUNREACH)
            error_set("%s" SYSTEM_UNREACHABLE_ADVICE, error_message());
    } else if (link->ssl ||
               node_link_open(link, link->socket, self->roster->private_key, self->destination.key)) {
        progress = node_link_handshake(link);
    }
    if (progress == PROGRESS_CLOSED || progress == PROGRESS_FAILED) {
        error_add_context("%s", attempt->address.text);
        give_up(self, attempt);
    }
    return progress == PROGRESS_DONE;
}

static bool has_hope(const struct dialler *self)
{
    bool hope = !self->searched || self->findings >= 0 || self->begun < self->count;
    for (size_t i = 0; i < self->begun; i++)
        hope |= self->attempts[i].link.socket >= 0;
    return hope;
}

static struct dial_attempt *take_turn(struct dialler *self, double deadline)
{
    struct pollfd watches[1 + MOST_ATTEMPTS] = {{.fd = self->findings, .events = POLLIN}};
    for (size_t i = 0; i < self->begun; i++)
        watches[1 + i] =
            (struct pollfd){.fd = self->attempts[i].link.socket, .events = self->attempts[i].link.events};
    bool more = self->begun < self->count || !self->searched;
    descriptors_wait(watches, 1 + self->begun, more ? fmin(self->next_time, deadline) : deadline);
    if (watches[0].revents)
        take_finding(self);
    for (size_t i = 0; i < self->begun; i++)
        if (watches[1 + i].revents && advance(self, &self->attempts[i]))
            return &self->attempts[i];
    if (clock_now() >= self->next_time)
        begin_next(self);
    return NULL;
}

bool node_dial(struct node_link *link, const struct roster *roster, struct destination destination,
               struct address *reached)
{
    struct dialler *self = allocate(1, sizeof *self);
    *link = NO_NODE_LINK;
    if (!self)
        return false;
    self->roster = roster;
    self->destination = destination;
    self->findings = -1;
    struct address address;
    for (size_t i = 0; i < json_array_size(destination.addresses); i++)
        if (address_parse(&address, json_string_value(json_array_get(destination.addresses, i))))
            add_address(self, &address);
    struct dial_attempt *winner = NULL;
    for (double deadline = clock_now() + DIAL_SECONDS; !winner && has_hope(self) && clock_now() < deadline;)
        winner = take_turn(self, deadline);
    if (winner) {
        *link = winner->link;
        winner->link = NO_NODE_LINK;
    } else {
        error_set("its node cannot be reached: %s", *self->cause  ? self->cause
                                                    : self->count ? "nothing answers at its addresses"
                                                                  : "no address of it is known");
    }
    if (winner && reached)
        *reached = winner->address;
    for (size_t i = 0; i < self->begun; i++)
        node_link_close(&self->attempts[i].link);
    descriptor_close(&self->findings);
    free(self);
    return winner;
}
