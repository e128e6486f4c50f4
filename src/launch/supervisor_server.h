/* The launcher's side of supervisor_client.h: it minds that a leading rank 0 still answers, and does its
 * bidding. */
#pragma once

#include "launch/start.h"

/* Set the first two members and zero the rest. */
struct supervisor_server {
    const struct job *job;
    struct rank_handle *members;

    bool restarts;            /* the leader replaces followers, so that their loss does not end the job */
    double timeout;           /* for the leader; 0 while it is not expected to speak */
    double silence, last_act; /* the first counts only while this process is awake itself */
    double lease_time;        /* when the followers' leases are next renewed */
    json_int_t recalls;
    struct rendezvous rendezvous; /* that the leader asked for, until it has started */
    struct {
        double pause, next; /* before it is called again, and when that will be; or 0 */
        char *reason;       /* why the last call failed, or NULL */
    } absences[GROUP_MOST_RANKS];
    json_t *told; /* the latest roll */
};

void supervisor_server_hear(struct supervisor_server *supervisor_server, const struct buffer *text);

/* Does what can be done now. The second says by when it should be called again. */
void supervisor_server_act(struct supervisor_server *supervisor_server);
double supervisor_server_due(const struct supervisor_server *supervisor_server);

/* Once the leader has ended: lets the agents go that have no job, and the followers end once they have left
 * theirs. With `keeps_followers`, those on paired machines wait for the next leader instead. */
void supervisor_server_resign(struct supervisor_server *supervisor_server, bool keeps_followers);

void supervisor_server_free(struct supervisor_server *supervisor_server);
