/* A rank's end of the line to its agent, with a thread that reads it and sends heartbeats.
 * supervisor_client.h is what a leader does with it, and standby.h what a follower does. */
#pragma once

#include <pthread.h>

#include "comm/job_env.h"
#include "launch/channel.h"

/* Set the first three members and zero the rest. The thread makes both calls with the lock. */
struct rank_line {
    double timeout;
    void (*on_order)(struct rank_line *line, const struct frame *order);
    void (*on_beat)(struct rank_line *line);

    int socket; /* stays open until the end, so that the thread can be woken */
    pthread_t thread;
    pthread_mutex_t lock; /* guards the rest, and what its owner shares with the thread */
    pthread_cond_t changed;
    struct channel channel;
    bool closed; /* by the agent */
};

/* The line that this process was started with, or -1. */
int rank_line_descriptor(void);

bool rank_line_open(struct rank_line *line, int socket); /* takes the socket */
void rank_line_close(struct rank_line *line);

/* Needs the lock. What the socket cannot take now goes with the next heartbeat. */
void rank_line_send(struct rank_line *line, enum frame_kind kind, const char *text);

/* Joins the job that a launcher's "join_info" describes. */
yoke_group *rank_line_join(const json_t *join_info, const atomic_bool *called_off);
