#include "launch/agent_line.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/system.h"

bool agent_line_open(struct agent_line *line)
{
    char number[16];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, line->ends) != 0)
        return system_failure("cannot open a channel to the rank");
    fcntl(line->ends[0], F_SETFD, FD_CLOEXEC);
    fcntl(line->ends[0], F_SETFL, O_NONBLOCK);
    snprintf(number, sizeof number, "%d", line->ends[1]);
    return setenv(LINE_VARIABLE, number, 1) == 0 || system_failure("cannot set " LINE_VARIABLE);
}

void agent_line_tend(struct agent_line *line, struct channel *launcher, bool with_heartbeats)
{
    int *end = &line->ends[0];
    if (*end < 0)
        return;
    if (!backlog_write(&line->channel.outgoing, *end))
        backlog_free(&line->channel.outgoing);
    channel_read(end, &line->channel.incoming);
    for (const struct frame *report; (report = channel_next(&line->channel));) {
        if (report->kind == REPORT_ALIVE)
            line->alive_until = clock_now() + strtod(report->body.data, NULL);
        if (report->kind == REPORT_STANDBY)
            line->standby_since = clock_now();
        if (report->kind == REPORT_WISH || (report->kind == REPORT_ALIVE && with_heartbeats))
            channel_send(launcher, report->kind, report->body.data, report->body.size);
    }
    if (*end < 0) {
        channel_send(launcher, REPORT_WISH, NULL, 0);
        agent_line_close(line);
    }
}

void agent_line_close(struct agent_line *line)
{
    descriptor_close(&line->ends[0]);
    descriptor_close(&line->ends[1]);
    channel_free(&line->channel);
    *line = NO_AGENT_LINE;
}
