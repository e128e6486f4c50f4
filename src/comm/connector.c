#include "comm/connector.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/handshake.h"
#include "comm/tcp.h"

enum { SPARE_CALLS = 64 };

/* How long exploring waits for a host to accept a call, and then for a busy rank to speak. */
static const double ACCEPT_SECONDS = 2, SPEAK_SECONDS = 20;

enum purpose { UNUSED, ANSWERING, SEEKING, EXPLORING };

struct pending_connection {
    enum purpose purpose;
    int socket;          /* -1 between tries */
    int peer;            /* of a dialled call */
    int index;           /* of the listener's address */
    double began, retry; /* when the first try was, and when the next will be */
    int cause;           /* the errno of the last try */
    char banner[HANDSHAKE_BANNER_BYTES];
    size_t banner_size;
    struct handshake handshake;
};

struct connector {
    const struct job_env *job_env;
    struct connections *connections;
    int listeners[JOB_ENV_MOST_ADDRESSES], listener_count;
    size_t most_answered;
    bool canvassing;
    struct pending_connection *calls;
    struct pollfd *watches;
    size_t call_count, call_capacity, watch_capacity;
};

void connections_close(struct connections *connections)
{
    for (int i = 0; i < JOB_ENV_MOST_ADDRESSES; i++)
        links_close(&connections->at[i].link, 1);
    *connections = (struct connections){0};
}

static void hang_up(struct pending_connection *call, int cause)
{
    handshake_free(&call->handshake);
    descriptor_close(&call->socket);
    call->cause = cause;
    /* A reset may be a listener that had too many calls at once. */
    if (call->purpose == ANSWERING || (call->purpose == EXPLORING && cause != ECONNRESET))
        call->purpose = UNUSED;
}

static bool has_banner(const struct pending_connection *call)
{
    return call->banner_size == sizeof call->banner;
}

/* Returns whether it has come whole. */
static bool receive_banner(struct pending_connection *call)
{
    ssize_t count =
        recv(call->socket, call->banner + call->banner_size, sizeof call->banner - call->banner_size, 0);
    if (count == 0 || (count < 0 && !descriptor_busy()))
        hang_up(call, count == 0 ? ECONNRESET : errno);
    call->banner_size += count > 0 ? count : 0;
    return has_banner(call);
}

static bool establish(struct connector *connector, struct pending_connection *call, int peer)
{
    struct connections *connections = &connector->connections[peer];
    struct connection *connection = &connections->at[call->index];
    bool dialled = call->purpose != ANSWERING;
    struct tls *tls;
    if (!handshake_conclude(&call->handshake, connector->job_env, peer, &tls))
        return false;
    *connection = (struct connection){
        tcp_link(call->socket, tls, connector->job_env->timeout), call->socket,
        &connector->job_env->ranks[dialled ? peer : connector->job_env->rank].addresses[call->index], dialled,
        tls != NULL};
    if (connection->link && !connections->first)
        connections->first = connection;
    *call = (struct pending_connection){.socket = -1};
    return connection->link;
}

static void drop(struct pending_connection *call)
{
    handshake_free(&call->handshake);
    descriptor_close(&call->socket);
    call->purpose = UNUSED;
}

static struct pending_connection *add_call(struct connector *connector)
{
    for (size_t i = 0; i < connector->call_count; i++)
        if (connector->calls[i].purpose == UNUSED)
            return &connector->calls[i];
    if (!reserve(&connector->calls, &connector->call_capacity, connector->call_count + 1,
                 sizeof *connector->calls))
        return NULL;
    return &connector->calls[connector->call_count++];
}

static bool add_one_dialled(struct connector *connector, int peer, int index, enum purpose purpose)
{
    struct pending_connection *call = add_call(connector);
    if (call)
        *call = (struct pending_connection){
            .purpose = purpose, .socket = -1, .peer = peer, .index = index, .began = clock_now()};
    return call;
}

static bool add_dialled(struct connector *connector, int peer, enum purpose purpose)
{
    for (int index = 0; index < connector->job_env->ranks[peer].address_count; index++)
        if (!connector->connections[peer].at[index].link && !add_one_dialled(connector, peer, index, purpose))
            return false;
    return true;
}

bool connector_seek(struct connector *connector, int peer)
{
    return add_dialled(connector, peer, SEEKING);
}

bool connector_explore(struct connector *connector, int peer)
{
    return add_dialled(connector, peer, EXPLORING);
}

bool connector_canvass(struct connector *connector, int peer)
{
    connector->canvassing = true;
    return connector_explore(connector, peer);
}

bool connector_dial(struct connector *connector, int peer, int index)
{
    connector->canvassing = true;
    return add_one_dialled(connector, peer, index, EXPLORING);
}

bool connector_dialling(const struct connector *connector)
{
    for (size_t i = 0; i < connector->call_count; i++)
        if (connector->calls[i].purpose >= SEEKING)
            return true;
    return false;
}

static const struct address *target_of(const struct connector *connector,
                                       const struct pending_connection *call)
{
    return &connector->job_env->ranks[call->peer].addresses[call->index];
}

void connector_explain(const struct connector *connector, int peer, double seconds)
{
    bool has_no_route = false;
    struct buffer tries = {0};
    for (const struct pending_connection *call = connector->calls;
         call < connector->calls + connector->call_count; call++)
        if (call->purpose == SEEKING && call->peer == peer) {
            buffer_print(&tries, "%s at %s within %g s: %s", tries.size ? "; nor" : "",
                         target_of(connector, call)->text, seconds,
                         call->socket < 0 ? strerror(call->cause) : "no answer");
            has_no_route = has_no_route || (call->socket < 0 && call->cause == EHOSTUNREACH);
        }
    if (has_no_route)
        buffer_append_text(&tries, SYSTEM_UNREACHABLE_ADVICE);
    error_set("cannot reach rank %d on %s%s", peer, connector->job_env->ranks[peer].host,
              tries.size ? tries.data : "");
    buffer_free(&tries);
}

/* Dials, or gives up, if it is time to. Returns when it will next be. */
static double tend_dialled(const struct connector *connector, struct pending_connection *call, double now)
{
    double limit = INFINITY;
    if (call->purpose == EXPLORING && !call->handshake.tls)
        limit = call->began +
                (call->socket >= 0 && address_connected(call->socket) ? SPEAK_SECONDS : ACCEPT_SECONDS);
    /* Every address gets its try, however slow this host is. */
    if ((now >= limit && call->retry > 0) ||
        (call->purpose == SEEKING && connector->connections[call->peer].first)) {
        drop(call);
        return now;
    }
    if (call->socket < 0 && now >= call->retry) {
        /* Ranks that start together meet within milliseconds; a late one is not pestered. */
        call->retry = now + fmin(0.002 + (now - call->began) / 8, 0.25);
        call->banner_size = 0;
        if ((call->socket = address_dial(target_of(connector, call))) < 0)
            hang_up(call, errno);
    }
    return call->purpose == UNUSED ? now : call->socket < 0 ? call->retry : limit;
}

/* Seeking makes one connection, so that both ends know which was first. Exploring makes one for each cable.
 */
static bool is_redundant(const struct connector *connector, const struct pending_connection *call)
{
    bool one_only = call->purpose == SEEKING || job_env_is_local(connector->job_env, call->peer);
    int rivals[2 * JOB_ENV_MOST_ADDRESSES], count = 0;
    for (int index = 0; index < JOB_ENV_MOST_ADDRESSES; index++)
        if (connector->connections[call->peer].at[index].link)
            rivals[count++] = connector->connections[call->peer].at[index].socket;
    for (const struct pending_connection *other = connector->calls;
         other < connector->calls + connector->call_count; other++)
        if (other->purpose == call->purpose && other->peer == call->peer && other->socket >= 0 &&
            other->handshake.tls)
            rivals[count++] = other->socket;
    for (int i = 0; i < count; i++)
        if (one_only || address_interface(rivals[i]) == address_interface(call->socket))
            return true;
    return false;
}

/* Names alone do not show it, since two hosts may have the same. */
static bool stays_on_host(const struct connector *connector, const struct pending_connection *call)
{
    const struct address *target = target_of(connector, call);
    return job_env_is_local(connector->job_env, call->peer) &&
           (address_is_loopback(target) || address_is_ours(target));
}

static bool continue_dialled(struct connector *connector, struct pending_connection *call)
{
    const struct job_env *job_env = connector->job_env;
    int peer = call->peer;
    const char *host = job_env->ranks[peer].host, *address = target_of(connector, call)->text;
    if (!has_banner(call)) {
        if (!receive_banner(call))
            return true;
        if (memcmp(call->banner, HANDSHAKE_BANNER, sizeof call->banner) != 0)
            return failure("rank %d on %s should be at %s, but another program or another version of yoke "
                           "answers there",
                           peer, host, address);
        if (!connector->canvassing && is_redundant(connector, call)) {
            hang_up(call, EALREADY);
            return true;
        }
        if (!handshake_begin(&call->handshake, job_env, call->socket, peer))
            return false;
    }
    int status = handshake_dial(&call->handshake, job_env, stays_on_host(connector, call));
    if (status == -EBADMSG)
        return failure("rank %d on %s (%s) belongs to another job: its " SECRET_VARIABLE
                       " or its list of ranks differs",
                       peer, host, address);
    if (status < 0)
        hang_up(call, status == -EPIPE || status == -EPROTO ? ECONNRESET : -status);
    return status <= 0 || establish(connector, call, peer);
}

/* When there are too many calls, the oldest gives way. If that was a rank, it dials again. */
static bool answer(struct connector *connector, int index)
{
    int socket = address_accept(connector->listeners[index]);
    if (socket < 0)
        return true;
    struct pending_connection *oldest = NULL;
    size_t answered = 0;
    for (struct pending_connection *call = connector->calls; call < connector->calls + connector->call_count;
         call++) {
        answered += call->purpose == ANSWERING;
        if (call->purpose == ANSWERING && (!oldest || call->began < oldest->began))
            oldest = call;
    }
    if (oldest && answered >= connector->most_answered)
        drop(oldest);
    struct pending_connection *call = add_call(connector);
    if (!call) {
        descriptor_close(&socket);
        return false;
    }
    *call = (struct pending_connection){
        .purpose = ANSWERING, .socket = socket, .index = index, .began = clock_now()};
    if (send(socket, HANDSHAKE_BANNER, HANDSHAKE_BANNER_BYTES, MSG_NOSIGNAL) != HANDSHAKE_BANNER_BYTES)
        drop(call);
    return true;
}

static bool continue_answered(struct connector *connector, struct pending_connection *call)
{
    const struct job_env *job_env = connector->job_env;
    if (!call->handshake.tls && !handshake_begin(&call->handshake, job_env, call->socket, job_env->rank))
        return false;
    int peer = 0, status = handshake_listen(&call->handshake, job_env, &peer);
    if (status == 0)
        return true;
    bool ok = true;
    if (status > 0) {
        bool welcome = !connector->connections[peer].at[call->index].link;
        if (handshake_answer(&call->handshake, job_env, welcome) && welcome)
            ok = establish(connector, call, peer);
    }
    drop(call);
    return ok;
}

bool connector_advance(struct connector *connector, struct pollfd other, double deadline)
{
    size_t count = connector->call_count, watched = count + connector->listener_count + 1;
    if (!reserve(&connector->watches, &connector->watch_capacity, watched, sizeof *connector->watches))
        return false;
    struct pollfd *watches = connector->watches; /* calls, listeners, other */
    for (size_t i = 0; i < count; i++) {
        if (connector->calls[i].purpose >= SEEKING)
            deadline = fmin(deadline, tend_dialled(connector, &connector->calls[i], clock_now()));
        watches[i] = (struct pollfd){.fd = connector->calls[i].socket, .events = POLLIN};
    }
    for (int index = 0; index < connector->listener_count; index++)
        watches[count + index] = (struct pollfd){.fd = connector->listeners[index], .events = POLLIN};
    watches[watched - 1] = other;
    descriptors_wait(watches, watched, deadline);
    for (size_t i = 0; i < count; i++) {
        struct pending_connection *call = &connector->calls[i];
        if (watches[i].revents && call->purpose == ANSWERING) {
            if (!continue_answered(connector, call))
                return false;
        } else if (watches[i].revents && !continue_dialled(connector, call)) {
            if (call->purpose == SEEKING)
                return false;
            drop(call); /* from here, the address of a cable elsewhere may be anyone's */
        }
    }
    for (int index = 0; index < connector->listener_count; index++)
        if (watches[count + index].revents && !answer(connector, index))
            return false;
    return true;
}

struct connector *connector_open(struct job_env *job_env, struct connections *connections)
{
    struct connector *connector = allocate(1, sizeof *connector);
    if (!connector)
        return NULL;
    int count = job_env->ranks[job_env->rank].address_count;
    *connector = (struct connector){
        .job_env = job_env, .connections = connections, .most_answered = job_env->size * count + SPARE_CALLS};
    bool ok = reserve(&connector->calls, &connector->call_capacity, 1, sizeof *connector->calls);
    while (ok && connector->listener_count < count) {
        struct address *address = &job_env->ranks[job_env->rank].addresses[connector->listener_count];
        int listener = connector->listeners[connector->listener_count++] = address_bind(address);
        ok = listener >= 0 &&
             (listen(listener, SOMAXCONN) == 0 || system_failure("cannot listen on %s", address->text));
    }
    if (ok)
        return connector;
    connector_close(connector);
    return NULL;
}

void connector_close(struct connector *connector)
{
    if (!connector)
        return;
    for (int index = 0; index < connector->listener_count; index++)
        descriptor_close(&connector->listeners[index]);
    for (size_t i = 0; i < connector->call_count; i++)
        drop(&connector->calls[i]);
    free(connector->calls);
    free(connector->watches);
    free(connector);
}
