/* What is behind a server, for the files that answer its requests. */
#pragma once

#include "comm/address.h"
#include "server/batcher.h"
#include "server/server.h"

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

/* Once the batcher is open. These outlast every fault, and any thread may use them. */
static inline const struct model *server_model(const struct server *server)
{
    return server->batcher.scheduler->leader->stage.model;
}

static inline const struct stage_settings *server_stage_settings(const struct server *server)
{
    return server->batcher.stage_settings;
}

const struct lexicon *server_lexicon(struct server *server);
