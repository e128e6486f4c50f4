/* Makes and answers a rank's TCP connections, each with a handshake. All calls advance together, and none can
 * hold up another. */
#pragma once

#include <poll.h>

#include "comm/job_env.h"

struct connection {
    struct link *link;              /* NULL if there is no connection */
    int socket;                     /* the link's */
    const struct address *listener; /* in the roster */
    bool dialled, encrypted;
};

/* A pair's connections, by the index of the address that was dialled. Zeroed, it has none. */
struct connections {
    struct connection at[ROSTER_MOST_ADDRESSES];
    const struct connection *first; /* to be connected */
};

void lines_close(struct connections *lines);

/* Listens on this rank's addresses, and replaces any port 0. It will fill in `lines`, by rank. */
struct switchboard *switchboard_open(struct roster *roster, struct connections *lines);
void switchboard_close(struct switchboard *board);

/* Dials all addresses of a peer that may not listen yet, again and again, until one gives a line. */
bool switchboard_seek(struct switchboard *board, int peer);

/* Dials each address of a peer that listens, for a line through every interface of ours that reaches it. */
bool switchboard_explore(struct switchboard *board, int peer);

/* The same, but for a line to every address that answers. */
bool switchboard_canvass(struct switchboard *board, int peer);

/* The same for one address. */
bool switchboard_dial(struct switchboard *board, int peer, int index);

bool switchboard_dialling(const struct switchboard *board);

/* Makes the error say why seeking has not found the peer. */
void switchboard_explain(const struct switchboard *board, int peer, double seconds);

/* Waits until something happens, also to `other`, and moves the calls on. Fails if a sought peer is of
 * another job, or if a peer disagrees about encryption. */
bool switchboard_advance(struct switchboard *board, struct pollfd other, double deadline);
