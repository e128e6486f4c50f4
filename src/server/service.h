/* What is behind a server, for the files that answer its requests. */
#pragma once

#include <pthread.h>

#include "base/address.h"
#include "base/memory.h"
#include "server/server.h"

struct server {
    const struct server_settings *settings;
    yoke_engine *engine; /* one of these two is NULL */
    struct catalog *catalog;
    struct address address;
    char url[ADDRESS_TEXT + 16];
    int64_t created;
    struct http_server *http;
    atomic_size_t answered[600]; /* requests to the model, by their status */

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t changed;
    bool open, closing;
};

/* Waits so long at most, and returns whether the server is open. */
bool server_await_open(struct server *server, double seconds);
