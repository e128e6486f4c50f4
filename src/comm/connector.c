#include "comm/connector.h"

#include <math.h>
#include <sodium.h>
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
    bool responded;
    size_t heard; /* bytes of the awaited turn */
    struct handshake said;
};

struct switchboard {
    const struct roster *roster;
    struct connections *lines;
    int listeners[ROSTER_MOST_ADDRESSES], listener_count;
    size_t most_answered;
    bool canvassing;
    struct pending_connection *calls;
    struct pollfd *watches;
    size_t call_count, call_capacity, watch_capacity;
};

void lines_close(struct connections *lines)
{
    for (int i = 0; i < ROSTER_MOST_ADDRESSES; i++)
        links_close(&lines->at[i].link, 1);
    *lines = (struct connections){0};
}

static void hang_up(struct pending_connection *call, int cause)
{
    stream_close(&call->socket);
    call->cause = cause;
    /* A reset may be a listener that had too many calls at once. */
    if (call->purpose == ANSWERING || (call->purpose == EXPLORING && cause != ECONNRESET))
        call->purpose = UNUSED;
}

/* A turn is far smaller than a new socket's buffer, so it goes whole or not at all. */
static bool say(struct pending_connection *call, const void *turn, size_t size)
{
    if (send(call->socket, turn, size, MSG_NOSIGNAL) == (ssize_t)size)
        return true;
    hang_up(call, errno);
    return false;
}

/* Returns whether the whole turn has come. */
static bool hear(struct pending_connection *call, void *turn, size_t size)
{
    ssize_t count = recv(call->socket, (char *)turn + call->heard, size - call->heard, 0);
    if (count == 0 || (count < 0 && !stream_busy()))
        hang_up(call, count == 0 ? ECONNRESET : errno);
    if (count <= 0)
        return false;
    call->heard = (call->heard + count) % size;
    return call->heard == 0;
}

static bool establish(struct switchboard *board, struct pending_connection *call, int peer)
{
    struct connections *lines = &board->lines[peer];
    struct connection *line = &lines->at[call->index];
    bool dialled = call->purpose != ANSWERING;
    struct ciphers ciphers;
    if (!handshake_conclude(&call->said, board->roster, peer, dialled, &ciphers))
        return false;
    *line = (struct connection){tcp_link(call->socket, &ciphers, board->roster->timeout), call->socket,
                          &board->roster->ranks[dialled ? peer : board->roster->rank].addresses[call->index],
                          dialled, ciphers.out.kind != CIPHER_NONE};
    sodium_memzero(&ciphers, sizeof ciphers);
    if (line->link && !lines->first)
        lines->first = line;
    *call = (struct pending_connection){.socket = -1};
    return line->link;
}

static void drop(struct pending_connection *call)
{
    stream_close(&call->socket);
    call->purpose = UNUSED;
}

static struct pending_connection *add_call(struct switchboard *board)
{
    for (size_t i = 0; i < board->call_count; i++)
        if (board->calls[i].purpose == UNUSED)
            return &board->calls[i];
    if (!reserve(&board->calls, &board->call_capacity, board->call_count + 1, sizeof *board->calls))
        return NULL;
    return &board->calls[board->call_count++];
}

static bool add_one_dialled(struct switchboard *board, int peer, int index, enum purpose purpose)
{
    struct pending_connection *call = add_call(board);
    if (call)
        *call = (struct pending_connection){
            .purpose = purpose, .socket = -1, .peer = peer, .index = index, .began = clock_now()};
    return call;
}

static bool add_dialled(struct switchboard *board, int peer, enum purpose purpose)
{
    for (int index = 0; index < board->roster->ranks[peer].address_count; index++)
        if (!board->lines[peer].at[index].link && !add_one_dialled(board, peer, index, purpose))
            return false;
    return true;
}

bool switchboard_seek(struct switchboard *board, int peer)
{
    return add_dialled(board, peer, SEEKING);
}

bool switchboard_explore(struct switchboard *board, int peer)
{
    return add_dialled(board, peer, EXPLORING);
}

bool switchboard_canvass(struct switchboard *board, int peer)
{
    board->canvassing = true;
    return switchboard_explore(board, peer);
}

bool switchboard_dial(struct switchboard *board, int peer, int index)
{
    board->canvassing = true;
    return add_one_dialled(board, peer, index, EXPLORING);
}

bool switchboard_dialling(const struct switchboard *board)
{
    for (size_t i = 0; i < board->call_count; i++)
        if (board->calls[i].purpose >= SEEKING)
            return true;
    return false;
}

static const struct address *target_of(const struct switchboard *board, const struct pending_connection *call)
{
    return &board->roster->ranks[call->peer].addresses[call->index];
}

void switchboard_explain(const struct switchboard *board, int peer, double seconds)
{
    struct buffer tries = {0};
    for (const struct pending_connection *call = board->calls; call < board->calls + board->call_count; call++)
        if (call->purpose == SEEKING && call->peer == peer)
            buffer_print(&tries, "%s at %s within %g s: %s", tries.size ? "; nor" : "",
                         target_of(board, call)->text, seconds,
                         call->socket < 0 ? strerror(call->cause) : "no answer");
    error_set("cannot reach rank %d on %s%s", peer, board->roster->ranks[peer].host,
              tries.size ? tries.data : "");
    buffer_free(&tries);
}

/* Dials, or gives up, if it is time to. Returns when it will next be. */
static double tend_dialled(const struct switchboard *board, struct pending_connection *call, double now)
{
    double limit = INFINITY;
    if (call->purpose == EXPLORING && !call->responded)
        limit = call->began +
                (call->socket >= 0 && address_connected(call->socket) ? SPEAK_SECONDS : ACCEPT_SECONDS);
    /* Every address gets its try, however slow this host is. */
    if ((now >= limit && call->retry > 0) || (call->purpose == SEEKING && board->lines[call->peer].first)) {
        drop(call);
        return now;
    }
    if (call->socket < 0 && now >= call->retry) {
        /* Ranks that start together meet within milliseconds; a late one is not pestered. */
        call->retry = now + fmin(0.002 + (now - call->began) / 8, 0.25);
        call->responded = false;
        call->heard = 0;
        if ((call->socket = address_dial(target_of(board, call))) < 0)
            hang_up(call, errno);
    }
    return call->purpose == UNUSED ? now : call->socket < 0 ? call->retry : limit;
}

/* Seeking makes one line, so that both ends know which was first. Exploring makes one for each cable. */
static bool is_redundant(const struct switchboard *board, const struct pending_connection *call)
{
    bool one_only = call->purpose == SEEKING || roster_is_local(board->roster, call->peer);
    int rivals[2 * ROSTER_MOST_ADDRESSES], count = 0;
    for (int index = 0; index < ROSTER_MOST_ADDRESSES; index++)
        if (board->lines[call->peer].at[index].link)
            rivals[count++] = board->lines[call->peer].at[index].socket;
    for (const struct pending_connection *other = board->calls; other < board->calls + board->call_count; other++)
        if (other->purpose == call->purpose && other->peer == call->peer && other->socket >= 0 &&
            other->responded)
            rivals[count++] = other->socket;
    for (int i = 0; i < count; i++)
        if (one_only || address_interface(rivals[i]) == address_interface(call->socket))
            return true;
    return false;
}

/* Names alone do not show it, since two hosts may have the same. */
static bool stays_on_host(const struct switchboard *board, const struct pending_connection *call)
{
    const struct address *target = target_of(board, call);
    return roster_is_local(board->roster, call->peer) &&
           (address_is_loopback(target) || address_is_ours(target));
}

static bool continue_dialled(struct switchboard *board, struct pending_connection *call)
{
    const struct roster *roster = board->roster;
    struct handshake *said = &call->said;
    int peer = call->peer;
    const char *host = roster->ranks[peer].host, *address = target_of(board, call)->text;
    if (!call->responded && hear(call, &said->challenge, sizeof said->challenge)) {
        if (!handshake_is_ours(said))
            return failure("rank %d on %s should be at %s, but another program or another version of yoke "
                           "answers there",
                           peer, host, address);
        if (!board->canvassing && is_redundant(board, call)) {
            hang_up(call, EALREADY);
            return true;
        }
        handshake_respond(said, roster, peer, stays_on_host(board, call));
        call->responded = say(call, &said->response, sizeof said->response);
    } else if (call->responded && hear(call, &said->verdict, sizeof said->verdict)) {
        if (!handshake_accept(said, roster, peer))
            return failure("rank %d on %s (%s) belongs to another job: its " SECRET_VARIABLE
                           " or its list of ranks differs",
                           peer, host, address);
        return establish(board, call, peer);
    }
    return true;
}

/* When there are too many calls, the oldest gives way. If that was a rank, it dials again. */
static bool answer(struct switchboard *board, int index)
{
    int socket = address_accept(board->listeners[index]);
    if (socket < 0)
        return true;
    struct pending_connection *oldest = NULL;
    size_t answered = 0;
    for (struct pending_connection *call = board->calls; call < board->calls + board->call_count; call++) {
        answered += call->purpose == ANSWERING;
        if (call->purpose == ANSWERING && (!oldest || call->began < oldest->began))
            oldest = call;
    }
    if (oldest && answered >= board->most_answered)
        drop(oldest);
    struct pending_connection *call = add_call(board);
    if (!call) {
        stream_close(&socket);
        return false;
    }
    *call = (struct pending_connection){.purpose = ANSWERING, .socket = socket, .index = index, .began = clock_now()};
    handshake_challenge(&call->said);
    say(call, &call->said.challenge, sizeof call->said.challenge);
    return true;
}

static bool continue_answered(struct switchboard *board, struct pending_connection *call)
{
    struct handshake *said = &call->said;
    if (!hear(call, &said->response, sizeof said->response))
        return true;
    int peer = handshake_judge(said, board->roster);
    bool welcome = peer >= 0 && !board->lines[peer].at[call->index].link;
    if (!welcome)
        memset(&said->verdict, 0, sizeof said->verdict);
    bool ok = !say(call, &said->verdict, sizeof said->verdict) || !welcome || establish(board, call, peer);
    drop(call);
    return ok;
}

bool switchboard_advance(struct switchboard *board, struct pollfd other, double deadline)
{
    size_t count = board->call_count, watched = count + board->listener_count + 1;
    if (!reserve(&board->watches, &board->watch_capacity, watched, sizeof *board->watches))
        return false;
    struct pollfd *watches = board->watches; /* calls, listeners, other */
    for (size_t i = 0; i < count; i++) {
        if (board->calls[i].purpose >= SEEKING)
            deadline = fmin(deadline, tend_dialled(board, &board->calls[i], clock_now()));
        watches[i] = (struct pollfd){.fd = board->calls[i].socket, .events = POLLIN};
    }
    for (int index = 0; index < board->listener_count; index++)
        watches[count + index] = (struct pollfd){.fd = board->listeners[index], .events = POLLIN};
    watches[watched - 1] = other;
    stream_wait(watches, watched, deadline);
    for (size_t i = 0; i < count; i++) {
        struct pending_connection *call = &board->calls[i];
        if (watches[i].revents && call->purpose == ANSWERING) {
            if (!continue_answered(board, call))
                return false;
        } else if (watches[i].revents && !continue_dialled(board, call)) {
            if (call->purpose == SEEKING)
                return false;
            drop(call); /* from here, the address of a cable elsewhere may be anyone's */
        }
    }
    for (int index = 0; index < board->listener_count; index++)
        if (watches[count + index].revents && !answer(board, index))
            return false;
    return true;
}

struct switchboard *switchboard_open(struct roster *roster, struct connections *lines)
{
    struct switchboard *board = allocate(1, sizeof *board);
    if (!board)
        return NULL;
    int count = roster->ranks[roster->rank].address_count;
    *board = (struct switchboard){
        .roster = roster, .lines = lines, .most_answered = roster->size * count + SPARE_CALLS};
    bool ok = reserve(&board->calls, &board->call_capacity, 1, sizeof *board->calls);
    while (ok && board->listener_count < count) {
        struct address *address = &roster->ranks[roster->rank].addresses[board->listener_count];
        int listener = board->listeners[board->listener_count++] = address_bind(address);
        ok = listener >= 0 &&
             (listen(listener, SOMAXCONN) == 0 || system_failure("cannot listen on %s", address->text));
    }
    if (ok)
        return board;
    switchboard_close(board);
    return NULL;
}

void switchboard_close(struct switchboard *board)
{
    if (!board)
        return;
    for (int index = 0; index < board->listener_count; index++)
        stream_close(&board->listeners[index]);
    for (size_t i = 0; i < board->call_count; i++)
        drop(&board->calls[i]);
    free(board->calls);
    free(board->watches);
    free(board);
}
