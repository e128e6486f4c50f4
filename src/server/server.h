/* Serves a model over HTTP. docs/server.md describes the routes, the guards and the limits.
 *
 * Each connection has a thread, which reads requests, makes their tokens and writes their replies. The thread
 * that calls server_run alone computes. They share only requests, so a slow client holds nobody up. */
#pragma once

#include "engine/scheduler.h"
#include "engine/text_processor.h"

struct server_settings {
    const char *host;                      /* an IP address */
    int port;                              /* 0 takes a free one */
    const char *name;                      /* of the model */
    const char *api_key, *origins, *hosts; /* may be NULL; the last two are lists between commas */
    size_t queue;                          /* the most requests that wait */
    size_t prompts;                        /* the most that are computed at once */
    size_t kept_prompts;

    /* For requests that do not say */
    size_t max_tokens;
    struct sampling sampling;
    json_t *template_variables;

    void (*log)(const char *line); /* hears of each request, on any thread; may be NULL */
};

/* For models without a chat template. It reads mlx-lm's `role_mapping`. */
extern const char PLAIN_TEMPLATE[];

/* Starts to listen. Requests wait for server_open. The arguments must outlive the server. */
struct server *server_create(const struct server_settings *settings,
                             const struct text_processor *text_processor, struct recovery *recovery);
const char *server_url(const struct server *server);

/* The scheduler's ranks must be `serving`. */
bool server_open(struct server *server, struct scheduler *scheduler);

/* Computes until the server has drained, or fails at a fault that cannot be mended. */
bool server_run(struct server *server);

/* Another thread calls these meanwhile. The first refuses new requests, and the second also fails those that
 * are left. */
void server_drain(struct server *server);
void server_abort(struct server *server);

/* Gives replies a few seconds to reach their clients. Takes NULL too, and leaves the error message as it is.
 */
void server_free(struct server *server);
