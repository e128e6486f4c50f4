/* Makes and answers a rank's TCP connections while it joins. Both ends of each prove that they hold the job's
 * secret. All calls advance together, and none can hold up another. */
#pragma once

#include <poll.h>

#include "comm/roster.h"

/* A pair's connections, which never block, by the index of the address that was dialled. Others are -1. */
struct lines {
    int sockets[ROSTER_MOST_ADDRESSES];
    int first; /* the socket that was connected first, or -1 */
};

/* Listens on this rank's addresses, and replaces any port 0. It will fill in `lines`, by rank. */
struct switchboard *switchboard_open(struct roster *roster, struct lines *lines);
void switchboard_close(struct switchboard *board);

/* Dials all addresses of a peer that may not listen yet, again and again, until one gives a line. */
bool switchboard_seek(struct switchboard *board, int peer);

/* Dials each address of a peer that listens, for a line through every interface of ours that reaches it. */
bool switchboard_explore(struct switchboard *board, int peer);

/* The same, but for a line to every address that answers. */
bool switchboard_canvass(struct switchboard *board, int peer);

bool switchboard_dialling(const struct switchboard *board);

/* Makes the error say why seeking has not found the peer. */
void switchboard_explain(const struct switchboard *board, int peer, double seconds);

/* Waits until something happens, also to `other`, and moves the calls on. Fails if a sought peer is of
 * another job. */
bool switchboard_advance(struct switchboard *board, struct pollfd other, double deadline);
