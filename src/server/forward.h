/* A request to a server of several models. It waits for its model, and then passes on that server's reply. */
#pragma once

#include "server/catalog.h"
#include "server/response.h"
#include "server/upstream.h"

/* Zeroed, it is idle. */
struct forward {
    struct catalog_ticket ticket;
    struct upstream upstream;
    const char *path;
    const struct buffer *text; /* of the request's body */
    bool claims;               /* the ticket was requested */
    bool streams;
    bool continues; /* the response's status is settled, and more of its output follows */
};

/* The model that a body names. Another name gives the first that has the kind's task, or else the default. */
size_t forward_choose(const struct catalog *catalog, const json_t *body, yoke_request_kind kind);

/* Takes the reference to `body`, which was parsed from `text` and is charged so many bytes. Returns once the
 * response has its status: that of the model's server, or 200 for a stream that has waited a second. */
bool forward_begin(struct forward *forward, struct response *response, const char *path,
                   const struct buffer *text, json_t *body, size_t body_bytes);

/* Waits until the output has more, or it no longer `continues`. */
void forward_continue(struct forward *forward, struct response *response);

/* Only waits for the model, and lets go of it. */
bool forward_load(struct forward *forward, struct response *response, size_t model);

void forward_free(struct forward *forward, struct response *response);
