/* A connection between two machines: TLS 1.3, in which each shows a certificate that it made for its own key.
 * Only the keys count. SIGPIPE must be ignored.
 *
 * It starts with a request and its answer, each a JSON object behind four bytes of size. */
#pragma once

#include "base/address.h"
#include "comm/stream.h"
#include "node/members.h"

enum { LARGEST_NODE_MESSAGE = 4 << 20 };

struct node_link {
    int socket;
    struct ssl_st *ssl;
    char peer[KEY_TEXT]; /* which a caller sets beforehand, and the other side learns */
    short events;        /* that the last call waits for */
    bool wrong_peer;
};

#define NO_NODE_LINK ((struct node_link){.socket = -1})

/* Takes the socket, also if it fails. `peer` is the key that a caller expects, and NULL for the side that
 * answers. The link must not be moved before the handshake has ended. */
bool node_link_open(struct node_link *link, int socket, const uint8_t private_key[static KEY_SIZE],
                    const char *peer);
void node_link_close(struct node_link *link);

enum link_progress { PROGRESS_DONE, PROGRESS_WAITS, PROGRESS_CLOSED, PROGRESS_FAILED };

/* These never wait. PROGRESS_CLOSED means that the peer has said that it sends no more. */
enum link_progress node_link_handshake(struct node_link *link);
enum link_progress node_link_read(struct node_link *link, struct buffer *incoming, size_t most);
enum link_progress node_link_write(struct node_link *link, struct backlog *outgoing);
enum link_progress node_link_finish(struct node_link *link); /* says that we send no more */

/* These wait, until a time on clock_now. */
bool node_link_await_handshake(struct node_link *link, double deadline);
bool node_link_send(struct node_link *link, const json_t *message, double deadline);
json_t *node_link_receive(struct node_link *link, size_t limit, double deadline);
