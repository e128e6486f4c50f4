/* An old connection would come back by itself, but TCP tries ever more rarely, and gives up at the timeout.
 * So the rank that answered listens on, and the other dials again. The two are a job of their own, with free
 * ports and a new key, so that nothing here can be mistaken for a later job of the same ranks. */
#include "comm/multipath/reconnect_tcp.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/stream.h"

enum { DIALLER, LISTENER };

static const double ROUND_SECONDS = 1, LONGEST_PAUSE = 0.5;

struct tcp_reconnector {
    struct reconnector reconnector;
    int count, first_path;
    int wakeup[2];
    struct address ours[JOB_ENV_MOST_ADDRESSES];
    struct connector *connector;
    struct connections connections[2];
    struct job_env job_env;
};

/* Waits until something happens, and hands the multipath what connections that made. */
static bool advance(struct tcp_reconnector *self, double deadline)
{
    bool ok = connector_advance(self->connector, (struct pollfd){.fd = self->wakeup[0], .events = POLLIN},
                                deadline);
    struct connections *connections = &self->connections[!self->job_env.rank];
    for (int i = 0; i < self->count; i++)
        if (connections->at[i].link)
            multipath_replace(self->reconnector.multipath, self->first_path + i, connections->at[i].link);
    *connections = (struct connections){0};
    return ok;
}

static void answer(struct reconnector *reconnector)
{
    while (!*multipath_ended(reconnector->multipath))
        if (!advance((struct tcp_reconnector *)reconnector, INFINITY))
            multipath_pause(reconnector->multipath, LONGEST_PAUSE);
}

/* Without its own interface, a call might get through over another cable, and stay there. */
static bool has_route(const struct tcp_reconnector *self, int index)
{
    struct address facing;
    return address_facing(&self->job_env.ranks[LISTENER].addresses[index], &facing) &&
           strcmp(facing.ip, self->ours[index].ip) == 0;
}

static void dial_round(struct tcp_reconnector *self, uint32_t down)
{
    bool ok = (self->connector = connector_open(&self->job_env, self->connections));
    for (int i = 0; ok && i < self->count; i++)
        if (down >> i & 1 && has_route(self, i))
            ok = connector_dial(self->connector, LISTENER, i);
    double end = clock_now() + ROUND_SECONDS;
    while (ok && connector_dialling(self->connector) && clock_now() < end &&
           !*multipath_ended(self->reconnector.multipath))
        ok = advance(self, end);
    connector_close(self->connector);
    self->connector = NULL;
}

static void dial(struct reconnector *reconnector)
{
    struct tcp_reconnector *self = (struct tcp_reconnector *)reconnector;
    uint32_t all = ((uint32_t)1 << self->count) - 1;
    while (multipath_pause(reconnector->multipath, fmin(self->job_env.timeout / 8, LONGEST_PAUSE))) {
        uint32_t down = multipath_ailing(reconnector->multipath) >> self->first_path & all;
        if (down)
            dial_round(self, down);
    }
}

static void interrupt(struct reconnector *reconnector)
{
    while (write(((struct tcp_reconnector *)reconnector)->wakeup[1], "", 1) < 0 && errno == EINTR)
        continue;
}

static void free_tcp_reconnector(struct reconnector *reconnector)
{
    struct tcp_reconnector *self = (struct tcp_reconnector *)reconnector;
    connector_close(self->connector);
    descriptor_close(&self->wakeup[0]);
    descriptor_close(&self->wakeup[1]);
    job_env_free(&self->job_env);
    free(self);
}

static bool prepare(struct tcp_reconnector *self, const struct job_env *job,
                    const struct connection *connections)
{
    struct job_env *job_env = &self->job_env;
    job_env->size = 2;
    job_env->rank = connections->dialled ? DIALLER : LISTENER;
    job_env->timeout = job->timeout;
    job_env->plain = !connections->encrypted;
    job_env->ranks[LISTENER].address_count = self->count;
    if (!descriptor_pipe(self->wakeup))
        return false;
    for (int i = 0; i < self->count; i++)
        if (!address_of_socket(connections[i].socket, &self->ours[i]) ||
            !address_make(&job_env->ranks[LISTENER].addresses[i], connections[i].listener->ip, 0))
            return false;
    return connections->dialled || (self->connector = connector_open(job_env, self->connections));
}

static bool trade_ports(struct tcp_reconnector *self, const struct job_env *job, struct link *link,
                        double deadline)
{
    struct job_env *job_env = &self->job_env;
    struct address *addresses = job_env->ranks[LISTENER].addresses;
    struct {
        uint8_t nonce[KEY_BYTES];
        uint16_t ports[JOB_ENV_MOST_ADDRESSES];
    } offers[2] = {0}, *ours = &offers[job_env->rank];
    randombytes_buf(ours->nonce, sizeof ours->nonce);
    for (int i = 0; i < self->count; i++)
        ours->ports[i] = (uint16_t)address_port(&addresses[i]);
    bool ok = link_swap(link, ours, &offers[!job_env->rank], sizeof *ours, deadline);
    for (int i = 0; ok && i < self->count; i++)
        ok = address_make(&addresses[i], addresses[i].ip, offers[LISTENER].ports[i]);
    crypto_generichash(job_env->key, sizeof job_env->key, (uint8_t *)offers, sizeof offers, job->key,
                       sizeof job->key);
    return ok;
}

struct reconnector *tcp_reconnector_create(const struct job_env *job_env,
                                           const struct connection *connections, int count, int first_path,
                                           double deadline)
{
    struct tcp_reconnector *self = allocate(1, sizeof *self);
    if (self) {
        self->reconnector = (struct reconnector){.run = connections->dialled ? dial : answer,
                                                 .interrupt = interrupt,
                                                 .free = free_tcp_reconnector};
        self->count = count;
        self->first_path = first_path;
        self->wakeup[0] = self->wakeup[1] = -1;
    }
    bool ok = link_agree(connections->link, self && prepare(self, job_env, connections), deadline) && self &&
              trade_ports(self, job_env, connections->link, deadline);
    if (self && !ok)
        free_tcp_reconnector(&self->reconnector);
    return ok ? &self->reconnector : NULL;
}
