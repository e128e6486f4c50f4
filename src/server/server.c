#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/json.h"
#include "server/http.h"
#include "server/service.h"

const char PLAIN_TEMPLATE[] =
    "{% set roles = role_mapping | default({'system': 'SYSTEM: ', 'user': 'USER: ', "
    "'assistant': 'ASSISTANT: ', 'stop': '\\n'}) %}"
    "{% for message in messages %}"
    "{{ roles.get(message.role, '') }}{{ message.content }}{{ roles.get('stop', '') }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ roles.get('assistant', '').rstrip() }}{% endif %}";

struct server *server_create(const struct server_settings *settings,
                             const struct text_processor *text_processor, struct recovery *recovery)
{
    struct server *server = allocate(1, sizeof *server);
    if (!server)
        return NULL;
    *server = (struct server){.settings = settings,
                              .text_processor = text_processor,
                              .model = recovery->leader->worker.model,
                              .worker_settings = recovery->leader->worker.settings,
                              .recovery = recovery,
                              .tool_format = tool_format_of(text_processor->chat),
                              .created = time(NULL),
                              .memory.pool = &server->engine.request_memory,
                              .token_trie_lock = PTHREAD_MUTEX_INITIALIZER};
    engine_create(&server->engine, settings, text_processor);
    bool ok = (sodium_init() >= 0 || failure("libsodium cannot start")) &&
              address_make(&server->address, settings->host, settings->port) && http_start(server);
    snprintf(server->url, sizeof server->url, "http://%s", server->address.text);
    if (!ok)
        server_free(server);
    return ok ? server : NULL;
}

const char *server_url(const struct server *server)
{
    return server->url;
}

bool server_open(struct server *server, struct scheduler *scheduler)
{
    return engine_open(&server->engine, scheduler);
}

bool server_run(struct server *server)
{
    return engine_run(&server->engine);
}

const struct token_trie *server_token_trie(struct server *server)
{
    pthread_mutex_lock(&server->token_trie_lock);
    if (!server->token_trie) {
        struct memory_tracker *exchange = memory_tracker_enter(&server->memory);
        server->token_trie = text_processor_token_trie(server->text_processor);
        memory_tracker_enter(exchange);
        memory_tracker_shrink(&server->memory);
        if (!server->token_trie)
            exchange->refusal = server->memory.refusal;
    }
    const struct token_trie *token_trie = server->token_trie;
    pthread_mutex_unlock(&server->token_trie_lock);
    return token_trie;
}

void server_drain(struct server *server)
{
    engine_drain(&server->engine);
}

void server_abort(struct server *server)
{
    engine_drain(&server->engine);
    engine_fail_requests(&server->engine, "the server shut down before the reply was finished");
}

void server_free(struct server *server)
{
    if (!server)
        return;
    char message[ERROR_CAPACITY];
    error_copy(message);
    server_abort(server);
    engine_close(&server->engine);
    http_stop(server->http);
    engine_free(&server->engine);
    token_trie_free(server->token_trie);
    pthread_mutex_destroy(&server->token_trie_lock);
    deallocate(server);
    error_set("%s", message);
}
