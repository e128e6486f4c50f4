/* Serves an engine over HTTP, or routes requests to the servers of a catalog's models.
 * docs/reference/server.md describes the routes, the access checks and the limits.
 *
 * Each connection has a thread, which reads requests, submits them and writes their responses. So a slow
 * client holds nobody up. */
#pragma once

#include "base/memory_tracker.h"
#include "yoke/engine.h"

struct server_settings {
    const char *host;                      /* an IP address */
    int port;                              /* 0 takes a free one */
    const char *name;                      /* of the model */
    const char *api_key, *origins, *hosts; /* may be NULL; the last two are lists between commas */
    float temperature, top_p;              /* the engine's defaults, which a response repeats */
    struct memory_pool *memory;            /* the engine's, to which bodies and connections are charged too */
    void (*log)(const char *line);         /* hears of each request, on any thread; may be NULL */
};

struct catalog;

/* Starts to listen, for either an engine or a catalog. Requests wait for server_open. The arguments must
 * outlive the server. */
struct server *server_create(const struct server_settings *settings, yoke_engine *engine,
                             struct catalog *catalog);
const char *server_url(const struct server *server);

/* Call it once the model is loaded. */
void server_open(struct server *server);

/* Aborts the engine or closes the catalog, and gives responses a few seconds to reach their clients. Takes
 * NULL too, and leaves the error message as it is. */
void server_free(struct server *server);
