#include "node/tunnel.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/system.h"
#include "launch/agent_socket.h"
#include "launch/process.h"
#include "node/home.h"
#include "node/order_policy.h"
#include "node/requests.h"

/* In seconds. A follower's connection outlasts a lost cable, since its job may go on over another. */
enum { KEEPALIVE_SECONDS = 5, SILENT_SECONDS = 15, FOLLOWER_SILENT_SECONDS = 600, FAREWELL_SECONDS = 5 };

enum { WINDOW = 4 * CHANNEL_PIECE };

struct tunnel {
    struct node_link *link;
    int input, output, signals;
    struct backlog to_link;
    struct channel channel;     /* from the link, and on to `output` */
    bool link_closed, finished; /* the peer has said that it sends no more; we have */
    uint64_t roster_stamp;
    double check_time;
};

static void set_patience(const struct node_link *link, const char *session)
{
    system_tcp_set_patience(link->socket, KEEPALIVE_SECONDS,
                            *session ? FOLLOWER_SILENT_SECONDS : SILENT_SECONDS);
}

static bool is_still_paired(struct tunnel *self)
{
    if (clock_now() < self->check_time)
        return true;
    uint64_t stamp = home_stamp(ROSTER_FILE);
    self->check_time = clock_now() + 0.5;
    if (stamp == self->roster_stamp)
        return true;
    struct roster roster;
    bool paired = roster_read(&roster) &&
                  (members_include(roster.members, self->link->peer) || failure("it is no longer paired"));
    roster_free(&roster);
    self->roster_stamp = stamp;
    return paired;
}

static bool send_input(struct tunnel *self)
{
    struct buffer piece = {0};
    bool ok = self->to_link.size >= WINDOW || !channel_read(&self->input, &piece) ||
              backlog_add(&self->to_link, NULL, 0, piece.data, piece.size);
    buffer_free(&piece);
    enum link_progress progress = ok ? node_link_write(self->link, &self->to_link) : PROGRESS_FAILED;
    if (progress == PROGRESS_DONE && self->input < 0 && !self->finished)
        self->finished = (progress = node_link_finish(self->link)) == PROGRESS_DONE;
    return progress != PROGRESS_FAILED;
}

/* Waits, and moves bytes as far as `channel.incoming`. Fails once the link has. */
static bool take_turn(struct tunnel *self)
{
    struct channel *channel = &self->channel;
    bool reads = !self->link_closed && channel->outgoing.size < WINDOW;
    bool writes = self->to_link.size || (self->input < 0 && !self->finished);
    struct pollfd watches[] = {
        {.fd = reads || writes ? self->link->socket : -1,
         .events = (short)((reads ? POLLIN : 0) | (writes ? POLLOUT : 0))},
        {.fd = self->to_link.size < WINDOW ? self->input : -1, .events = POLLIN},
        {.fd = channel->outgoing.size ? self->output : -1, .events = POLLOUT},
        {.fd = self->signals, .events = POLLIN},
    };
    descriptors_wait(watches, COUNT_OF(watches), INFINITY);
    /* A whole record is taken each time, so none is left in OpenSSL where poll would not see it. */
    enum link_progress progress =
        reads ? node_link_read(self->link, &channel->incoming, SIZE_MAX) : PROGRESS_WAITS;
    self->link_closed |= progress == PROGRESS_CLOSED;
    if (!backlog_write(&channel->outgoing, self->output))
        backlog_free(&channel->outgoing);
    return progress != PROGRESS_FAILED && send_input(self);
}

static void flush_output(struct tunnel *self)
{
    struct backlog *outgoing = &self->channel.outgoing;
    for (double deadline = clock_now() + FAREWELL_SECONDS;
         backlog_write(outgoing, self->output) && outgoing->size && clock_now() < deadline;)
        descriptors_wait(&(struct pollfd){.fd = self->output, .events = POLLOUT}, 1, deadline);
}

static void close_tunnel(struct tunnel *self)
{
    struct saved_error saved = error_save();
    flush_output(self);
    descriptor_close(&self->input);
    descriptor_close(&self->output);
    backlog_free(&self->to_link);
    channel_free(&self->channel);
    error_restore(&saved);
}

static bool carry_reports(struct node_link *link)
{
    struct tunnel self = {link, STDIN_FILENO, STDOUT_FILENO, .signals = -1};
    struct buffer *incoming = &self.channel.incoming;
    fcntl(self.input, F_SETFL, O_NONBLOCK);
    fcntl(self.output, F_SETFL, O_NONBLOCK);
    bool ok = true;
    while (ok && !self.link_closed) {
        ok = take_turn(&self) && is_still_paired(&self);
        if (incoming->size)
            ok = backlog_add(&self.channel.outgoing, NULL, 0, incoming->data, incoming->size) && ok;
        buffer_truncate(incoming, 0);
    }
    close_tunnel(&self);
    return ok || self.link_closed;
}

bool tunnel_connect(const char *name, const char *session, bool installed)
{
    struct roster roster;
    struct node_link link = NO_NODE_LINK;
    bool ok = roster_read(&roster);
    const char *key = ok ? members_find(roster.members, name) : NULL;
    ok = ok && (key || failure("it is not paired with this machine")) &&
         node_dial(&link, &roster, destination_of(&roster, key), NULL);
    roster_free(&roster);
    json_t *request =
        request_make("agent", json_pack("{s:s, s:b}", "session", session, "installed", installed));
    json_t *answer = ok ? request_exchange(&link, request) : NULL;
    if ((ok = request_was_granted(answer)))
        set_patience(&link, session);
    ok = ok && carry_reports(&link);
    json_decref(request);
    json_decref(answer);
    node_link_close(&link);
    return ok;
}

/* No machine can name another's agent, and an agent of another version is not taken up. */
static void name_agent(const char *peer, const char *session, char name[static AGENT_SOCKET_NAME])
{
    enum { JOB_BYTES = 16 };
    uint8_t job[JOB_BYTES];
    char text[2 * JOB_BYTES + 1];
    size_t length = strcspn(session, ".");
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, sizeof job);
    crypto_generichash_update(&state, (const uint8_t *)AGENT_VERSION, sizeof AGENT_VERSION);
    crypto_generichash_update(&state, (const uint8_t *)peer, KEY_TEXT);
    crypto_generichash_update(&state, (const uint8_t *)session, length);
    crypto_generichash_final(&state, job, sizeof job);
    if (!*session)
        randombytes_buf(job, sizeof job);
    snprintf(name, AGENT_SOCKET_NAME, "%s.%" PRIx64, sodium_bin2hex(text, sizeof text, job, sizeof job),
             hash_bytes(0, session + length, strlen(session + length)));
}

/* A job brings its own token and may name the hub, so it must not get the node's secrets. */
static bool confine_ranks(void)
{
    return (setenv(CONFINED_VARIABLE, "1", 1) == 0 && setenv("HF_TOKEN_PATH", "/dev/null", 1) == 0 &&
            unsetenv("HF_TOKEN") == 0 && unsetenv("HUGGING_FACE_HUB_TOKEN") == 0 &&
            unsetenv("YOKE_API_KEY") == 0) ||
           system_failure("cannot set a variable");
}

static int find_agent(const char *peer, const char *session)
{
    char *folder = home_path("agents"), name[AGENT_SOCKET_NAME];
    bool ok = folder && folder_create(folder) &&
              (chdir(folder) == 0 || system_failure("cannot enter %s", folder)) && confine_ranks();
    free(folder);
    name_agent(peer, session, name);
    if (ok && *session)
        agent_socket_evict(name);
    return ok ? agent_socket_connect(name) : -1;
}

/* An IPv4 caller of an IPv6 socket has its address written as IPv6. */
static void order_renewal(struct tunnel *self)
{
    struct address ours = {0};
    address_of_socket(self->link->socket, &ours);
    channel_print(&self->channel, ORDER_RENEW, "%s",
                  ours.ip + (text_starts_with(ours.ip, "::ffff:") ? strlen("::ffff:") : 0));
}

static bool pass_orders(struct tunnel *self, struct order_policy *policy)
{
    for (const struct frame *order; (order = channel_next(&self->channel));) {
        if (!order_policy_allows(policy, order))
            return false;
        channel_send(&self->channel, order->kind, order->body.data, order->body.size);
    }
    return !self->channel.failed || failure("the launcher's orders make no sense");
}

static void report_refusal(struct tunnel *self)
{
    struct channel report = {.outgoing = self->to_link};
    channel_print(&report, REPORT_FAILED, "%s", error_message());
    node_link_write(self->link, &report.outgoing);
    self->to_link = report.outgoing;
}

/* A launcher that closes the connection in good order has ended. Only if it is installed will another come.
 */
static bool carry_orders(struct tunnel *self, bool installed)
{
    struct order_policy policy = {0};
    order_renewal(self);
    for (bool told = false; !self->finished;) {
        bool connected = take_turn(self);
        bool allowed = is_still_paired(self) && pass_orders(self, &policy), ended = signals_next();
        if (!allowed || ended || (self->link_closed && !installed && !told))
            channel_send(&self->channel, ORDER_STOP, NULL, 0);
        if (!allowed && connected)
            report_refusal(self);
        if (!allowed || ended || !connected)
            return allowed;
        told = self->link_closed;
        if (self->link_closed && installed && !self->channel.outgoing.size)
            shutdown(self->output, SHUT_WR);
    }
    return true;
}

bool tunnel_serve(struct node_link *link, const json_t *request)
{
    const char *session = json_text(request, "session") ? json_text(request, "session") : "";
    struct tunnel self = {link, find_agent(link->peer, session), .signals = signals_catch()};
    self.output = self.input < 0 ? -1 : fcntl(self.input, F_DUPFD_CLOEXEC, 3);
    bool ok = self.output >= 0 && self.signals >= 0;
    json_t *answer = ok ? json_new_object() : json_pack("{s:o}", "error", json_of_text(error_message()));
    set_patience(link, session);
    ok = node_link_send(link, answer, clock_now() + FAREWELL_SECONDS) && ok &&
         carry_orders(&self, json_is_true(json_member(request, "installed")));
    json_decref(answer);
    close_tunnel(&self);
    return ok;
}
