#include "launch/rank_handle.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "launch/shell.h"

enum { NOISE_KEPT = 1000, NOT_FOUND = 127 };

/* Runs the program at the launcher's own path, given as $0, or else the one in the remote PATH. */
static const char REMOTE_SCRIPT[] =
    "test -x \"$0\" && exec \"$0\" launch " AGENT_FLAG "; exec yoke launch " AGENT_FLAG;

/* The program's path is the only text that a remote shell sees. All else goes through the channel. */
static bool start_remote(struct rank_handle *member, const char *program)
{
    struct buffer line = {0};
    shell_append(&line, (const char *[]){"exec", "sh", "-c", REMOTE_SCRIPT, program, NULL});
    const char *command[] = {"ssh",     "-T",
                             "-o",      "BatchMode=yes",
                             "-o",      "ConnectTimeout=10",
                             "-o",      "ServerAliveInterval=5",
                             "-o",      member->watched ? "ServerAliveCountMax=120" : "ServerAliveCountMax=3",
                             "--",      member->host->name,
                             line.data, NULL};
    bool ok =
        !line.failed && process_start(&member->agent, command, (struct process_options){.detached = true});
    buffer_free(&line);
    return ok;
}

static bool start_paired(struct rank_handle *member, const char *program)
{
    const char *command[] = {program,
                             "node",
                             CONNECT_FLAG,
                             member->host->name,
                             SESSION_FLAG,
                             member->session,
                             member->installed ? INSTALLED_FLAG : NULL,
                             NULL};
    return process_start(&member->agent, command, (struct process_options){.detached = true});
}

static bool start_local(struct rank_handle *member, const char *program, bool attached)
{
    int copies[3] = {-1, -1, -1};
    for (int i = 0; attached && i < 3; i++)
        copies[i] = fcntl(i, F_DUPFD, 3);
    if (attached)
        channel_print(&member->channel, ORDER_ATTACH, "%d %d %d", copies[0], copies[1], copies[2]);
    const char *command[] = {program, "launch", AGENT_FLAG, NULL};
    bool ok = process_start(&member->agent, command, (struct process_options){.detached = !attached});
    for (int i = 0; i < 3; i++)
        descriptor_close(&copies[i]);
    return ok;
}

void rank_handle_call(struct rank_handle *member, bool attached)
{
    member->stage = STAGE_CALLED;
    member->called = clock_now();
    char *program = system_program_path();
    bool ok = program && (member->host->local    ? start_local(member, program, attached)
                          : member->host->paired ? start_paired(member, program)
                                                 : start_remote(member, program));
    if (!ok)
        rank_handle_fail(member, "%s", error_message());
    free(program);
}

void rank_handle_renew(struct rank_handle *member)
{
    struct rank_handle next = {.rank = member->rank,
                               .host = member->host,
                               .agent = NO_PROCESS,
                               .watched = member->watched,
                               .lasting = member->lasting,
                               .installed = member->installed};
    memcpy(next.session, member->session, sizeof next.session);
    if (member->framed && member->agent.pipes[STDIN_FILENO] >= 0) {
        channel_send(&member->channel, ORDER_RENEW, NULL, 0);
        next.stage = STAGE_CALLED;
        next.agent = member->agent;
        next.channel = member->channel;
        next.framed = next.renewing = true;
        next.called = clock_now();
        member->agent = NO_PROCESS;
        member->channel = (struct channel){0};
    }
    rank_handle_free(member);
    *member = next;
}

void rank_handle_watch(const struct rank_handle *member, struct pollfd watches[MEMBER_WATCHES])
{
    const int *pipes = member->agent.pipes;
    watches[0] = (struct pollfd){.fd = member->channel.outgoing.size ? pipes[0] : -1, .events = POLLOUT};
    watches[1] = (struct pollfd){.fd = pipes[1], .events = POLLIN};
    watches[2] = (struct pollfd){.fd = pipes[2], .events = POLLIN};
}

/* Closing the agent's stdin stops the rank. Before the greeting there is no rank, and maybe no agent. */
static void hang_up(struct rank_handle *member)
{
    int *pipe = &member->agent.pipes[STDIN_FILENO];
    if (member->installed && member->framed && *pipe >= 0) {
        channel_send(&member->channel, ORDER_STOP, NULL, 0);
        backlog_write(&member->channel.outgoing, *pipe);
    }
    descriptor_close(pipe);
    if (!member->framed)
        process_signal(&member->agent, SIGKILL);
}

void rank_handle_dismiss(struct rank_handle *member)
{
    member->dismissed = member->dismissed || member->stage != STAGE_ENDED;
    hang_up(member);
}

void rank_handle_detach(struct rank_handle *member)
{
    if (member->host->paired) {
        process_signal(&member->agent, SIGKILL);
        descriptor_close(&member->agent.pipes[STDIN_FILENO]);
    }
    hang_up(member);
}

void rank_handle_fail(struct rank_handle *member, const char *format, ...)
{
    if (member->stage == STAGE_ENDED)
        return;
    char cause[ERROR_CAPACITY * 3 / 4];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    member->never_started = member->stage != STAGE_RUNNING;
    member->cause = snprintf(member->fate, sizeof member->fate,
                             "%s rank %d on %s: ", member->never_started ? "cannot start" : "lost",
                             member->rank, member->host->name);
    snprintf(member->fate + member->cause, sizeof member->fate - member->cause, "%s", cause);
    member->stage = STAGE_ENDED;
    if (*member->session)
        rank_handle_detach(member);
    else
        hang_up(member);
}

static void keep_last(struct buffer *buffer, size_t size)
{
    if (buffer->size > size)
        buffer_remove_front(buffer, buffer->size - size);
}

void rank_handle_exchange(struct rank_handle *member)
{
    int *pipes = member->agent.pipes;
    struct channel *channel = &member->channel;
    if (pipes[0] >= 0 && !backlog_write(&channel->outgoing, pipes[0]))
        descriptor_close(&pipes[0]);
    if (pipes[0] < 0)
        backlog_free(&channel->outgoing);
    /* A dead agent's pipes are not read to their end: an ssh master connection may keep them open. */
    bool dead = process_reap(&member->agent);
    while (channel_read(&pipes[1], &channel->incoming) && dead)
        continue;
    while (channel_read(&pipes[2], &member->noise) && dead)
        keep_last(&member->noise, NOISE_KEPT);
    keep_last(&member->noise, NOISE_KEPT);
    if (dead)
        process_free(&member->agent);
}

static void find_greeting(struct rank_handle *member)
{
    struct buffer *incoming = &member->channel.incoming;
    size_t length = strlen(AGENT_GREETING);
    char *start = incoming->size ? memmem(incoming->data, incoming->size, AGENT_GREETING, length) : NULL;
    char *end = start ? strchr(start, '\n') : NULL;
    if (!end) {
        keep_last(incoming, NOISE_KEPT);
        return;
    }
    *end = '\0';
    if (strcmp(start + length, AGENT_VERSION) == 0) {
        member->framed = true;
    } else {
        member->advice = "Install one version of yoke everywhere.";
        rank_handle_fail(member, "it has yoke %.40s, and this is " AGENT_VERSION, start + length);
    }
    buffer_remove_front(incoming, end + 1 - incoming->data);
}

/* A leader reserves ports for its next job while it runs. */
static void take_reservation(struct rank_handle *member, const char *text)
{
    struct address address;
    if (address_parse(&address, text))
        buffer_print(&member->addresses, "%s\"%s\"", member->addresses.size ? ", " : "", address.text);
    if (--member->awaited > 0 || member->stage == STAGE_RUNNING)
        return;
    member->stage = STAGE_RESERVED;
    if (!member->addresses.size)
        rank_handle_fail(member, "it cannot listen on any of its addresses");
}

static void take_report(struct rank_handle *member, const struct frame *report)
{
    char *text = report->body.data;
    if (report->kind == REPORT_ADDRESS && member->stage == STAGE_CALLED) {
        snprintf(member->ip, sizeof member->ip, "%s", text);
        member->stage = STAGE_GREETED;
        member->renewing = false;
    } else if (report->kind == REPORT_RESERVED && member->awaited > 0) {
        take_reservation(member, text);
    } else if (report->kind == REPORT_NETWORK) {
        member->network = strtoull(text, NULL, 10);
    } else if (report->kind == REPORT_ALIVE) {
        member->called = member->alive_time = clock_now();
    } else if (report->kind == REPORT_TAKEN) {
        member->unread -= smaller(member->unread, strtoull(text, NULL, 10));
    } else if (report->kind == REPORT_ENDED) {
        member->ending = (int)strtol(text, &text, 10);
        member->ran = true;
        member->stage = STAGE_ENDED;
        snprintf(member->fate, sizeof member->fate, "rank %d on %s%s", member->rank, member->host->name,
                 text);
        if (!member->lasting)
            hang_up(member);
    } else if (report->kind == REPORT_FAILED) {
        member->stage = STAGE_RESERVED; /* it was told to run, but never did */
        rank_handle_fail(member, "%s", text);
    } else {
        rank_handle_fail(member, "its agent's reports make no sense");
    }
}

static void explain_disappearance(struct rank_handle *member)
{
    struct buffer *noise = &member->noise;
    while (noise->size && isspace((unsigned char)noise->data[noise->size - 1]))
        buffer_truncate(noise, noise->size - 1);
    int ending = member->agent.ending;
    member->refused = !member->framed && ending == EXIT_UNREACHABLE;
    if (member->refused && !member->host->paired)
        member->advice = "Check that ssh reaches that host without asking anything.";
    if (member->refused && noise->size && strstr(noise->data, strerror(EHOSTUNREACH)))
        member->advice = "Check that host's address and cable" SYSTEM_UNREACHABLE_ADVICE ".";
    if (!member->framed && ending == NOT_FOUND)
        member->advice = "Install yoke there, at the same path as here or in the PATH of an ssh command.";
    if (noise->size)
        rank_handle_fail(member, "%s", noise->data);
    else
        rank_handle_fail(member, "%s %s %d",
                         member->host->local    ? "its agent"
                         : member->host->paired ? "the connection to its node"
                                                : "ssh",
                         ending < 0 ? "was killed by signal" : "exited with status", abs(ending));
}

const struct frame *rank_handle_next_output(struct rank_handle *member)
{
    if (!member->framed)
        find_greeting(member);
    for (const struct frame *report; member->framed && (report = channel_next(&member->channel));) {
        if (member->renewing && report->kind != REPORT_ADDRESS && report->kind != REPORT_NETWORK &&
            report->kind != REPORT_ALIVE)
            continue;
        if (report->kind == REPORT_STDOUT || report->kind == REPORT_STDERR || report->kind == REPORT_WISH)
            return report;
        if (member->stage != STAGE_ENDED)
            take_report(member, report);
    }
    if (member->channel.failed)
        rank_handle_fail(member, "something other than its agent wrote to the connection, or memory ran out");
    if (member->stage != STAGE_NEW && member->stage != STAGE_ENDED && !member->agent.id)
        explain_disappearance(member);
    return NULL;
}

void rank_handle_free(struct rank_handle *member)
{
    process_free(&member->agent);
    channel_free(&member->channel);
    buffer_free(&member->noise);
    buffer_free(&member->addresses);
}
