/* On a paired machine an agent listens on a Unix socket, so that it can outlive a connection. A launcher that
 * was cut off or started again then finds its follower, with the weights still loaded.
 *
 * The sockets lie in one folder, which is the current one for the calls that take a name, since a socket's
 * path is short. A name is a job's id, a dot, and more. An agent whose launcher is gone is an orphan. */
#pragma once

#include <stdbool.h>

enum { AGENT_SOCKET_NAME = 64 };

/* Connects to the agent of that name, which is started if there is none. Gives a socket that never blocks, or
 * -1. */
int agent_socket_connect(const char *name);

/* Stops the orphans of other jobs, whose memory this one may need. */
void agent_socket_evict(const char *name);

/* The agent's side. It finds the listener on stdin, and moves to the home folder. */
struct agent_socket {
    int listener, folder;
    char name[AGENT_SOCKET_NAME];
    bool orphaned;
};

bool agent_socket_open(struct agent_socket *self);
int agent_socket_accept(const struct agent_socket *self); /* or -1 */
void agent_socket_mark(struct agent_socket *self, bool orphaned);
void agent_socket_close(struct agent_socket *self); /* harmless without a listener */
