/* An agent's end of its rank's line. */
#pragma once

#include "launch/channel.h"

struct agent_line {
    struct channel channel;
    int ends[2];          /* ours, and until it has started, the rank's */
    double alive_until;   /* by a follower's last heartbeat; 0 for a rank that sends none */
    double standby_since; /* 0 while it has a job */
};

#define NO_AGENT_LINE ((struct agent_line){.ends = {-1, -1}})

/* For the next process that is started. Close `ends[1]` after that. */
bool agent_line_open(struct agent_line *line);

/* Moves frames both ways without waiting. The launcher gets the rank's wishes, and if asked its heartbeats.
 */
void agent_line_tend(struct agent_line *line, struct channel *launcher, bool with_heartbeats);

/* A follower in standby then exits. */
void agent_line_close(struct agent_line *line);
