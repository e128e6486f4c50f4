#include "launch/agent.h"

#include <fcntl.h>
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
#include "launch/channel.h"
#include "launch/process.h"

enum {
    TERM_SECONDS = 2,      /* from SIGTERM to SIGKILL */
    FAREWELL_SECONDS = 2,  /* after that, for the last reports to leave */
    HEARTBEAT_SECONDS = 5, /* writing is how sshd finds out that the launcher's host is gone */
    OUTPUT_WINDOW = 4 * CHANNEL_PIECE,
    FULLEST_PIPE = 16, /* in pieces */
    MOST_FILES = 2,
};

struct agent {
    struct channel channel;
    int orders, reports, signals;

    struct arena arena;
    const char **command;
    size_t words, word_capacity;
    int *held; /* sockets that keep the rank's ports */
    size_t held_count, held_capacity;
    bool attached;
    int standard[3];
    char *files[MOST_FILES]; /* to remove at the end */
    int file_count;
    bool started;

    struct process rank, former; /* the second was killed, and may take long to give its memory back */
    struct channel line;
    int line_ends[2]; /* ours, and until it has started, the rank's */
    struct backlog input;
    bool input_ended, finished;
    int shared_interrupts; /* reached an attached rank without our help */
    double kill_time, heartbeat_time;
};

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

static bool reserve_port(struct agent *agent, const char *text)
{
    struct address address;
    if (!address_parse(&address, text) ||
        !reserve(&agent->held, &agent->held_capacity, agent->held_count + 1, sizeof *agent->held))
        return false;
    int socket = address_bind(&address);
    if (socket < 0)
        return false;
    agent->held[agent->held_count++] = socket;
    channel_print(&agent->channel, REPORT_RESERVED, "%s", address.text);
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

static bool open_line(struct agent *agent)
{
    int *ends = agent->line_ends;
    char number[16];
    if (ends[0] >= 0 || socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0)
        return system_failure("cannot open a channel to the rank");
    fcntl(ends[0], F_SETFD, FD_CLOEXEC);
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    snprintf(number, sizeof number, "%d", ends[1]);
    return set_variable(LINE_VARIABLE, number);
}

static void tend_line(struct agent *agent)
{
    int *end = &agent->line_ends[0];
    if (*end < 0)
        return;
    if (!backlog_write(&agent->line.outgoing, *end))
        backlog_free(&agent->line.outgoing);
    channel_read(end, &agent->line.incoming);
    for (const struct frame *wish; (wish = channel_next(&agent->line));)
        channel_send(&agent->channel, REPORT_WISH, wish->body.data, wish->body.size);
    if (*end < 0)
        channel_send(&agent->channel, REPORT_WISH, NULL, 0);
}

static bool start_rank(struct agent *agent)
{
    if (!agent->words || agent->started)
        return failure("the launcher's orders make no sense");
    agent->started = true;
    release_ports(agent);
    process_free(&agent->former);
    struct process_options options = {
        .standard = agent->attached ? agent->standard : NULL, .detached = !agent->attached, .mortal = true};
    bool ok = process_start(&agent->rank, agent->command, options);
    descriptor_close(&agent->line_ends[1]);
    return ok;
}

static void report_address(struct agent *agent)
{
    const char *connection = getenv("SSH_CONNECTION"); /* client's address and port, then the server's */
    char ip[ADDRESS_TEXT];
    struct address address;
    bool known = connection && sscanf(connection, "%*s %*s %79s", ip) == 1 && address_make(&address, ip, 0) &&
                 address_make_shareable(&address);
    channel_print(&agent->channel, REPORT_ADDRESS, "%s", known ? address.ip : "");
}

static void forget_rank(struct agent *agent)
{
    if (agent->rank.id) {
        process_signal(&agent->rank, SIGKILL);
        agent->former = agent->rank;
        agent->rank = NO_PROCESS;
    }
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
        return reserve_port(agent, text);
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
        return open_line(agent);
    case ORDER_NEWS:
        channel_send(&agent->line, ORDER_NEWS, text, order->body.size);
        return true;
    case ORDER_RENEW:
        forget_rank(agent);
        report_address(agent);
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

static void stop(struct agent *agent)
{
    if (agent->kill_time < INFINITY)
        return;
    agent->kill_time = clock_now() + TERM_SECONDS;
    process_signal(&agent->rank, SIGTERM);
    agent->finished = agent->finished || !agent->rank.id;
}

/* Signals are looked at after the read, so that a shared interrupt is counted before its order is obeyed. */
static void take_orders(struct agent *agent)
{
    channel_read(&agent->orders, &agent->channel.incoming);
    for (int number; (number = signals_next());) {
        if (number == SIGINT && agent->attached)
            agent->shared_interrupts += agent->rank.id != 0;
        else
            stop(agent);
    }
    for (const struct frame *order; (order = channel_next(&agent->channel));) {
        if (!agent->finished && !obey(agent, order)) {
            channel_print(&agent->channel, REPORT_FAILED, "%s", error_message());
            agent->finished = true;
        }
    }
    if (agent->orders < 0 || agent->reports < 0 || agent->channel.failed)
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
    return !agent->finished && agent->channel.outgoing.size < OUTPUT_WINDOW;
}

static void tend_rank(struct agent *agent)
{
    feed_rank(agent);
    tend_line(agent);
    process_reap(&agent->former);
    if (can_take_output(agent))
        carry_output(agent, 1);
    if (clock_now() >= agent->kill_time)
        process_signal(&agent->rank, SIGKILL);
    if (!process_reap(&agent->rank))
        return;
    carry_output(agent, FULLEST_PIPE);
    int ending = agent->rank.ending;
    if (ending >= 0)
        channel_print(&agent->channel, REPORT_ENDED, "%d exited with status %d", ending, ending);
    else
        channel_print(&agent->channel, REPORT_ENDED, "%d was killed by signal %d (%s)", ending, -ending,
                      strsignal(-ending));
    process_free(&agent->rank);
    agent->finished = agent->kill_time < INFINITY;
}

static void wait_for_news(const struct agent *agent)
{
    const int *pipes = agent->rank.pipes;
    struct pollfd watches[] = {
        {.fd = agent->signals, .events = POLLIN},
        {.fd = agent->orders, .events = POLLIN},
        {.fd = agent->channel.outgoing.size ? agent->reports : -1, .events = POLLOUT},
        {.fd = agent->input.size && !agent->finished ? pipes[STDIN_FILENO] : -1, .events = POLLOUT},
        {.fd = can_take_output(agent) ? pipes[STDOUT_FILENO] : -1, .events = POLLIN},
        {.fd = can_take_output(agent) ? pipes[STDERR_FILENO] : -1, .events = POLLIN},
        {.fd = agent->finished ? -1 : agent->line_ends[0],
         .events = agent->line.outgoing.size ? POLLIN | POLLOUT : POLLIN},
    };
    descriptors_wait(watches, COUNT_OF(watches),
                     clock_now() < agent->kill_time ? agent->kill_time : INFINITY);
}

static void greet(struct agent *agent)
{
    static const char greeting[] = AGENT_GREETING YOKE_VERSION "\n";
    agent->channel.failed = !backlog_add(&agent->channel.outgoing, greeting, strlen(greeting), NULL, 0);
    report_address(agent);
}

bool agent_serve(void)
{
    if (isatty(STDIN_FILENO) || isatty(STDOUT_FILENO))
        return failure(AGENT_FLAG " is for the launcher's own use");
    struct agent agent = {.orders = STDIN_FILENO,
                          .reports = STDOUT_FILENO,
                          .signals = signals_catch(),
                          .rank = NO_PROCESS,
                          .former = NO_PROCESS,
                          .line_ends = {-1, -1},
                          .kill_time = INFINITY};
    if (agent.signals < 0)
        return false;
    fcntl(agent.orders, F_SETFL, O_NONBLOCK);
    fcntl(agent.reports, F_SETFL, O_NONBLOCK);
    greet(&agent);
    struct backlog *outgoing = &agent.channel.outgoing;
    while (!agent.finished || (outgoing->size && clock_now() < agent.kill_time + FAREWELL_SECONDS)) {
        wait_for_news(&agent);
        take_orders(&agent);
        if (!agent.finished)
            tend_rank(&agent);
        if (agent.reports < 0 || !backlog_write(outgoing, agent.reports)) {
            agent.reports = -1;
            backlog_free(outgoing);
        }
    }

    forget_rank(&agent);
    process_free(&agent.former);
    free(agent.held);
    free(agent.command);
    descriptor_close(&agent.line_ends[0]);
    channel_free(&agent.line);
    channel_free(&agent.channel);
    signals_release();
    return !agent.channel.failed || failure("the launcher's orders make no sense");
}
