/* What is behind a server, for the files that answer its requests. */
#pragma once

#include "comm/address.h"
#include "server/batcher.h"
#include "server/server.h"

struct server {
    const struct server_settings *settings;
    const struct text_processor *language;
    const struct model *model;
    const struct stage_settings *stage_settings;
    struct recovery *recovery; /* only for its status */
    const struct syntax *syntax;
    struct address address;
    char url[ADDRESS_TEXT + 16];
    int64_t created;
    struct http *http;
    atomic_size_t answered[600]; /* requests to the model, by their status */
    struct batcher batcher;
    pthread_mutex_t lexicon_lock;
    struct lexicon *lexicon;      /* made when first needed */
    struct memory_tracker memory; /* for that */
};

const struct lexicon *server_lexicon(struct server *server);
