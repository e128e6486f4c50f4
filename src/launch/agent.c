#include "launch/agent.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/address.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/system.h"
#include "comm/rdma/verbs.h"
#include "launch/agent_line.h"
#include "launch/agent_socket.h"
#include "launch/process.h"

enum {
    TERM_SECONDS = 2,      /* from SIGTERM to SIGKILL */
    FAREWELL_SECONDS = 2,  /* after that, for the last reports to leave */
    HEARTBEAT_SECONDS = 5, /* writing is how sshd finds out that the launcher's host is gone */
    FIRST_LEASE_SECONDS = 60,
    ORPHAN_SECONDS = 30, /* without an order, after which a launcher counts as gone */
    OUTPUT_WINDOW = 4 * CHANNEL_PIECE,
    FULLEST_PIPE = 16, /* in pieces */
    MOST_FILES = 2,
};

struct agent {
    struct channel channel;
    int orders, reports, signals;
    struct agent_socket socket;
    char ip[ADDRESS_TEXT];
    uint64_t network; /* as last reported, or 0 */

    struct arena arena;
    const char **command;
    size_t words, word_capacity;
    int *held; /* sockets that keep the rank's ports */
    size_t held_count, held_capacity;
    bool attached;
    int standard[3];
    char *files[MOST_FILES]; /* to remove at the end */
    int file_count;
    bool wants_line, started, renewing;

    struct process rank, former; /* the second was killed, and may take long to give its memory back */
    struct agent_line line;
    struct backlog input;
    bool input_ended, failed;
    int shared_interrupts; /* reached an attached rank without our help */
    double kill_time, heartbeat_time, order_time, lease_time, lease_seconds;
};

/* All that is left is to send the last reports. */
static bool is_finished(const struct agent *agent)
{
    return agent->failed || (agent->kill_time < INFINITY && !agent->rank.id);
}

static bool add_word(struct agent *agent, const char *text)
{
    const char *word = text ? arena_copy(&agent->arena, text, strlen(text)) : NULL;
    if (!word || !reserve(&agent->command, &agent->word_capacity, agent->words + 2, sizeof *agent->command))
        return false;
    agent->command[agent->words++] = word;
    agent->command[agent->words] = NULL;
    return true;
}

static bool add_self(struct agent *agent)
{
    char *path = system_program_path();
    bool ok = add_word(agent, path);
    free(path);
    return ok;
}

static bool reserve_port(struct agent *agent, const char *text, bool needed)
{
    struct address address;
    if (!address_parse(&address, text) ||
        !reserve(&agent->held, &agent->held_capacity, agent->held_count + 1, sizeof *agent->held))
        return false;
    int socket = address_bind(&address);
    if (socket < 0 && needed)
        return false;
    if (socket >= 0)
        agent->held[agent->held_count++] = socket;
    channel_print(&agent->channel, REPORT_RESERVED, "%s", socket >= 0 ? address.text : "");
    return true;
}

static void release_ports(struct agent *agent)
{
    while (agent->held_count)
        close(agent->held[--agent->held_count]);
}

static bool check_device(const struct frame *order)
{
    const char *name = order->body.data, *entry = name + smaller(strlen(name) + 1, order->body.size);
    enum device_search result = verbs_find(name);
    return result == DEVICE_FOUND || (result == DEVICES_ABSENT && order->kind == ORDER_WANT_DEVICE) ||
           failure_within("%s", entry);
}

/* Cuts NAME=VALUE in two, and returns the value, or NULL if there is none. */
static char *cut_value(char *assignment)
{
    char *sign = strchr(assignment, '=');
    if (sign)
        *sign++ = '\0';
    return sign;
}

static bool set_variable(const char *name, const char *value)
{
    return (value ? setenv(name, value, 1) : unsetenv(name)) == 0 ||
           system_failure("cannot set the variable '%s'", name);
}

static void attach(struct agent *agent, char *numbers)
{
    agent->attached = true;
    for (int i = 0; i < 3; i++) {
        agent->standard[i] = (int)strtol(numbers, &numbers, 10);
        fcntl(agent->standard[i], F_SETFD, FD_CLOEXEC);
    }
}

static bool write_file(struct agent *agent, const char *variable, const char *text)
{
    if (!text || agent->file_count == MOST_FILES)
        return failure("the launcher's orders make no sense");
    const char *folder = getenv("TMPDIR");
    folder = folder && folder_exists(folder) ? folder : "/tmp";
    char *path = format_text("%s/yoke-ranks-XXXXXX", folder);
    int descriptor = path ? mkstemp(path) : -1;
    if (descriptor < 0) {
        error_set_system("cannot create a file in %s", folder);
        free(path);
        return false;
    }
    agent->files[agent->file_count++] = path;
    bool ok = file_write_all(descriptor, path, text, strlen(text));
    close(descriptor);
    return ok && set_variable(variable, path);
}

static bool start_rank(struct agent *agent)
{
    if (!agent->words || agent->renewing)
        return failure("the launcher's orders make no sense");
    agent->started = true;
    release_ports(agent);
    if (agent->rank.id) {
        agent->line.standby_since = 0;
        channel_send(&agent->line.channel, ORDER_START, NULL, 0);
        return true;
    }
    process_free(&agent->former);
    struct process_options options = {
        .standard = agent->attached ? agent->standard : NULL, .detached = !agent->attached, .mortal = true};
    agent_line_close(&agent->line);
    bool ok = (!agent->wants_line || agent_line_open(&agent->line)) &&
              process_start(&agent->rank, agent->command, options);
    descriptor_close(&agent->line.ends[1]);
    return ok;
}

static void note_address(struct agent *agent, const char *ip)
{
    struct address address;
    if (address_make(&address, ip, 0))
        snprintf(agent->ip, sizeof agent->ip, "%s", address_make_shareable(&address) ? address.ip : "");
}

static void report_network(struct agent *agent)
{
    uint64_t network = address_hash_ours();
    if (network != agent->network)
        channel_print(&agent->channel, REPORT_NETWORK, "%" PRIu64, agent->network = network);
}

static void forget_orders(struct agent *agent)
{
    while (agent->file_count) {
        unlink(agent->files[--agent->file_count]);
        free(agent->files[agent->file_count]);
    }
    release_ports(agent);
    arena_free(&agent->arena);
    backlog_free(&agent->input);
    agent->words = 0;
    agent->started = agent->input_ended = false;
}

static void kill_rank(struct agent *agent)
{
    agent_line_close(&agent->line);
    if (!agent->rank.id)
        return;
    process_signal(&agent->rank, SIGKILL);
    agent->former = agent->rank;
    agent->rank = NO_PROCESS;
}

static void begin_renewal(struct agent *agent, const char *ip)
{
    note_address(agent, ip);
    forget_orders(agent);
    channel_send(&agent->line.channel, ORDER_RENEW, NULL, 0);
    agent->renewing = true;
}

/* A follower may first have a step to finish. */
static void advance_renewal(struct agent *agent)
{
    if (clock_now() >= agent->line.alive_until)
        kill_rank(agent);
    if (agent->rank.id && !agent->line.standby_since)
        return;
    agent->renewing = false;
    agent->network = 0;
    report_network(agent);
    channel_print(&agent->channel, REPORT_ADDRESS, "%s", agent->ip);
}

static void stop(struct agent *agent)
{
    if (agent->kill_time < INFINITY)
        return;
    agent->kill_time = clock_now() + TERM_SECONDS;
    agent_socket_close(&agent->socket);
    process_signal(&agent->rank, SIGTERM);
}

/* An attached rank shares a process group with us and the launcher. Ctrl-C reaches all three, and then
 * the launcher's order must not deliver it again. A signal sent to the launcher alone needs the order. */
static void pass_signal(struct agent *agent, int number)
{
    if (number == SIGINT && agent->shared_interrupts > 0)
        agent->shared_interrupts--;
    else
        process_signal(&agent->rank, number);
}

static bool obey(struct agent *agent, const struct frame *order)
{
    char *text = order->body.data;
    switch (order->kind) {
    case ORDER_RESERVE:
    case ORDER_RESERVE_IF_ANY:
        return reserve_port(agent, text, order->kind == ORDER_RESERVE);
    case ORDER_NEED_DEVICE:
    case ORDER_WANT_DEVICE:
        return check_device(order);
    case ORDER_VARIABLE:
        return set_variable(text, cut_value(text));
    case ORDER_FILE:
        return write_file(agent, text, cut_value(text));
    case ORDER_FOLDER:
    case ORDER_FOLDER_IF_ANY:
        return chdir(text) == 0 || order->kind == ORDER_FOLDER_IF_ANY ||
               system_failure("cannot enter the folder %s", text);
    case ORDER_SELF:
        return add_self(agent);
    case ORDER_WORD:
        return add_word(agent, text);
    case ORDER_ATTACH:
        attach(agent, text);
        return true;
    case ORDER_LINE:
        agent->wants_line = true;
        return true;
    case ORDER_NEWS:
        channel_send(&agent->line.channel, ORDER_NEWS, text, order->body.size);
        return true;
    case ORDER_RENEW:
        begin_renewal(agent, text);
        return true;
    case ORDER_LEASE:
        agent->lease_time = clock_now();
        agent->lease_seconds = strtod(text, NULL);
        return true;
    case ORDER_STOP:
        stop(agent);
        return true;
    case ORDER_START:
        return start_rank(agent);
    case ORDER_INPUT:
        agent->input_ended = order->body.size == 0;
        return agent->input_ended || backlog_add(&agent->input, NULL, 0, text, order->body.size);
    case ORDER_SIGNAL:
        pass_signal(agent, (int)strtol(text, NULL, 10));
        return true;
    default:
        return failure("the launcher's orders make no sense");
    }
}

static void greet(struct agent *agent)
{
    static const char greeting[] = AGENT_GREETING AGENT_VERSION "\n";
    agent->channel.failed = !backlog_add(&agent->channel.outgoing, greeting, strlen(greeting), NULL, 0);
}

/* A new connection replaces the old one, whose loss this host may not have seen. */
static void take_connection(struct agent *agent)
{
    int connection = agent_socket_accept(&agent->socket);
    if (connection < 0)
        return;
    descriptor_close(&agent->orders);
    channel_free(&agent->channel);
    agent->channel = (struct channel){0};
    agent->orders = agent->reports = connection;
    agent->renewing = false;
    greet(agent);
}

static bool outlives_connection(const struct agent *agent)
{
    return agent->socket.listener >= 0 && agent->line.alive_until;
}

/* Signals are looked at after the read, so that a shared interrupt is counted before its order is obeyed. */
static void take_orders(struct agent *agent)
{
    take_connection(agent);
    if (channel_read(&agent->orders, &agent->channel.incoming))
        agent->order_time = clock_now();
    if (agent->orders < 0 && agent->reports != STDOUT_FILENO)
        agent->reports = -1; /* it was the same socket */
    for (int number; (number = signals_next());) {
        if (number == SIGINT && agent->attached)
            agent->shared_interrupts += agent->rank.id != 0;
        else
            stop(agent);
    }
    for (const struct frame *order; (order = channel_next(&agent->channel));) {
        if (!is_finished(agent) && !obey(agent, order)) {
            channel_print(&agent->channel, REPORT_FAILED, "%s", error_message());
            agent->failed = true;
        }
    }
    if (agent->channel.failed || ((agent->orders < 0 || agent->reports < 0) && !outlives_connection(agent)))
        stop(agent);
}

static void feed_rank(struct agent *agent)
{
    int *pipe = &agent->rank.pipes[STDIN_FILENO];
    size_t before = agent->input.size;
    if (*pipe >= 0 && (!backlog_write(&agent->input, *pipe) || (agent->input_ended && !agent->input.size)))
        descriptor_close(pipe);
    if (*pipe < 0)
        backlog_free(&agent->input);
    if (agent->input.size < before || clock_now() >= agent->heartbeat_time) {
        channel_print(&agent->channel, REPORT_TAKEN, "%zu", before - agent->input.size);
    }
    if (clock_now() >= agent->heartbeat_time) {
        report_network(agent);
        agent->heartbeat_time = clock_now() + HEARTBEAT_SECONDS;
    }
}

static void carry_output(struct agent *agent, int pieces)
{
    struct buffer piece = {0};
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        for (int i = 0; i < pieces && channel_read(&agent->rank.pipes[stream], &piece); i++) {
            enum frame_kind kind = stream == STDOUT_FILENO ? REPORT_STDOUT : REPORT_STDERR;
            channel_send(&agent->channel, kind, piece.data, piece.size);
            buffer_truncate(&piece, 0);
        }
    }
    buffer_free(&piece);
}

static bool can_take_output(const struct agent *agent)
{
    return !is_finished(agent) && agent->channel.outgoing.size < OUTPUT_WINDOW;
}

static void tend_standby(struct agent *agent)
{
    double since = agent->line.standby_since, now = clock_now();
    agent_socket_mark(&agent->socket,
                      since && (agent->orders < 0 || now > agent->order_time + ORPHAN_SECONDS));
    if (since && now >= fmax(since, agent->lease_time) + agent->lease_seconds)
        agent_line_close(&agent->line);
}

static void tend_rank(struct agent *agent)
{
    feed_rank(agent);
    agent_line_tend(&agent->line, &agent->channel, agent->renewing);
    tend_standby(agent);
    process_reap(&agent->former);
    if (can_take_output(agent))
        carry_output(agent, 1);
    if (clock_now() >= agent->kill_time)
        process_signal(&agent->rank, SIGKILL);
    if (!process_reap(&agent->rank))
        return;
    carry_output(agent, FULLEST_PIPE);
    int ending = agent->rank.ending;
    if (agent->started && ending >= 0)
        channel_print(&agent->channel, REPORT_ENDED, "%d exited with status %d", ending, ending);
    else if (agent->started)
        channel_print(&agent->channel, REPORT_ENDED, "%d was killed by signal %d (%s)", ending, -ending,
                      strsignal(-ending));
    process_free(&agent->rank);
    agent_line_close(&agent->line);
}

static void wait_for_news(const struct agent *agent)
{
    const int *pipes = agent->rank.pipes;
    struct pollfd watches[] = {
        {.fd = agent->signals, .events = POLLIN},
        {.fd = agent->orders, .events = POLLIN},
        {.fd = agent->channel.outgoing.size ? agent->reports : -1, .events = POLLOUT},
        {.fd = agent->input.size && !is_finished(agent) ? pipes[STDIN_FILENO] : -1, .events = POLLOUT},
        {.fd = can_take_output(agent) ? pipes[STDOUT_FILENO] : -1, .events = POLLIN},
        {.fd = can_take_output(agent) ? pipes[STDERR_FILENO] : -1, .events = POLLIN},
        {.fd = is_finished(agent) ? -1 : agent->line.ends[0],
         .events = agent->line.channel.outgoing.size ? POLLIN | POLLOUT : POLLIN},
        {.fd = agent->socket.listener, .events = POLLIN},
    };
    double due = clock_now() < agent->kill_time ? agent->kill_time : INFINITY;
    descriptors_wait(watches, COUNT_OF(watches), agent->renewing ? fmin(due, agent->line.alive_until) : due);
}

static void use_standard_streams(struct agent *agent)
{
    const char *connection = getenv("SSH_CONNECTION"); /* client's address and port, then the server's */
    char ip[ADDRESS_TEXT] = "";
    if (connection)
        sscanf(connection, "%*s %*s %79s", ip);
    fcntl(agent->orders = STDIN_FILENO, F_SETFL, O_NONBLOCK);
    fcntl(agent->reports = STDOUT_FILENO, F_SETFL, O_NONBLOCK);
    greet(agent);
    begin_renewal(agent, ip);
}

bool agent_serve(bool listens)
{
    if (!listens && (isatty(STDIN_FILENO) || isatty(STDOUT_FILENO)))
        return failure(AGENT_FLAG " is for the launcher's own use");
    struct agent agent = {.orders = -1,
                          .reports = -1,
                          .signals = signals_catch(),
                          .socket.listener = -1,
                          .rank = NO_PROCESS,
                          .former = NO_PROCESS,
                          .line = NO_AGENT_LINE,
                          .kill_time = INFINITY,
                          .lease_seconds = FIRST_LEASE_SECONDS};
    if (agent.signals < 0 || (listens && !agent_socket_open(&agent.socket)))
        return false;
    if (!listens)
        use_standard_streams(&agent);
    struct backlog *outgoing = &agent.channel.outgoing;
    while (!is_finished(&agent) || (outgoing->size && clock_now() < agent.kill_time + FAREWELL_SECONDS)) {
        wait_for_news(&agent);
        take_orders(&agent);
        if (!is_finished(&agent))
            tend_rank(&agent);
        if (agent.renewing)
            advance_renewal(&agent);
        if (agent.reports < 0 || !backlog_write(outgoing, agent.reports)) {
            agent.reports = -1;
            backlog_free(outgoing);
        }
    }

    agent_socket_close(&agent.socket);
    kill_rank(&agent);
    forget_orders(&agent);
    process_free(&agent.former);
    free(agent.held);
    free(agent.command);
    channel_free(&agent.channel);
    signals_release();
    return !agent.channel.failed || failure("the launcher's orders make no sense");
}
