/* What is behind a server, for the files that answer its requests. */
#pragma once

#include "comm/address.h"
#include "server/batcher.h"
#include "server/server.h"

/* A rank that was silent for the first is unhealthy, and after the second requests no longer wait for it. */
enum { SILENT_SECONDS = 3, HOPELESS_SECONDS = 30 };

struct server {
    const struct server_settings *settings;
    const struct language *language;
    const struct syntax *syntax;
    struct address address;
    char url[ADDRESS_TEXT + 16];
    int64_t created;
    struct http *http;
    atomic_size_t answered[600]; /* requests to the model, by their status */
    struct batcher batcher;
    pthread_mutex_t lexicon_lock;
    struct lexicon *lexicon; /* made when first needed */
};

/* The leader, once the batcher is open. Only what loading settled may be read. */
static inline const struct leader *server_leader(const struct server *server)
{
    return server->batcher.scheduler->leader;
}

const struct lexicon *server_lexicon(struct server *server);

/* Fails, and says why, if a rank is lost or was silent for so long. */
bool server_check_ranks(const struct server *server, double seconds);
