/* What is behind a server, for the files that answer its requests. */
#pragma once

#include "comm/address.h"
#include "server/batcher.h"
#include "server/server.h"

struct server {
    const struct server_settings *settings;
    const struct text_processor *text_processor;
    const struct model *model;
    const struct worker_settings *worker_settings;
    struct recovery *recovery; /* only for its status */
    const struct tool_format *tool_format;
    struct address address;
    char url[ADDRESS_TEXT + 16];
    int64_t created;
    struct http_server *http;
    atomic_size_t answered[600]; /* requests to the model, by their status */
    struct engine engine;
    pthread_mutex_t token_trie_lock;
    struct token_trie *token_trie; /* made when first needed */
    struct memory_tracker memory;  /* for that */
};

const struct token_trie *server_token_trie(struct server *server);
