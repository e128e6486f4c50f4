/* Makes and answers a rank's TCP connections, each with a handshake. All calls advance together, and none can
 * hold up another. */
#pragma once

#include <poll.h>

#include "comm/job_env.h"

struct connection {
    struct link *link;              /* NULL if there is no connection */
    int socket;                     /* the link's */
    const struct address *listener; /* in the job environment */
    bool dialled, encrypted;
};

/* A pair's connections, by the index of the address that was dialled. Zeroed, it has none. */
struct connections {
    struct connection at[JOB_ENV_MOST_ADDRESSES];
    const struct connection *first; /* to be connected */
};

void connections_close(struct connections *connections);

/* Listens on this rank's addresses, and replaces any port 0. It will fill in `connections`, by rank. */
struct connector *connector_open(struct job_env *job_env, struct connections *connections);
void connector_close(struct connector *connector);

/* Dials all addresses of a peer that may not listen yet, again and again, until one gives a connection. */
bool connector_seek(struct connector *connector, int peer);

/* Dials each address of a peer that listens, for a connection through every interface of ours that reaches
 * it. */
bool connector_explore(struct connector *connector, int peer);

/* The same, but for a connection to every address that answers. */
bool connector_canvass(struct connector *connector, int peer);

/* The same for one address. */
bool connector_dial(struct connector *connector, int peer, int index);

bool connector_dialling(const struct connector *connector);

/* Makes the error say why seeking has not found the peer. */
void connector_explain(const struct connector *connector, int peer, double seconds);

/* Waits until something happens, also to `other`, and moves the calls on. Fails if a sought peer is of
 * another job, or if a peer disagrees about encryption. */
bool connector_advance(struct connector *connector, struct pollfd other, double deadline);
