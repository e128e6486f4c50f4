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

struct server *server_create(const struct server_settings *settings, const struct text_processor *language,
                             struct recovery *recovery)
{
    struct server *server = allocate(1, sizeof *server);
    if (!server)
        return NULL;
    *server = (struct server){.settings = settings,
                              .language = language,
                              .model = recovery->leader->stage.model,
                              .stage_settings = recovery->leader->stage.settings,
                              .recovery = recovery,
                              .syntax = syntax_of(language->chat),
                              .created = time(NULL),
                              .memory.pool = &server->batcher.request_memory,
                              .lexicon_lock = PTHREAD_MUTEX_INITIALIZER};
    batcher_create(&server->batcher, settings, language);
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
    return batcher_open(&server->batcher, scheduler);
}

bool server_run(struct server *server)
{
    return batcher_run(&server->batcher);
}

const struct lexicon *server_lexicon(struct server *server)
{
    pthread_mutex_lock(&server->lexicon_lock);
    if (!server->lexicon) {
        struct memory_tracker *request = memory_tracker_enter(&server->memory);
        server->lexicon = language_lexicon(server->language);
        memory_tracker_enter(request);
        memory_tracker_shrink(&server->memory);
        if (!server->lexicon)
            request->refusal = server->memory.refusal;
    }
    const struct lexicon *lexicon = server->lexicon;
    pthread_mutex_unlock(&server->lexicon_lock);
    return lexicon;
}

void server_drain(struct server *server)
{
    batcher_drain(&server->batcher);
}

void server_abort(struct server *server)
{
    batcher_drain(&server->batcher);
    batcher_fail_tasks(&server->batcher, "the server shut down before the reply was finished");
}

void server_free(struct server *server)
{
    if (!server)
        return;
    char message[ERROR_CAPACITY];
    error_copy(message);
    server_abort(server);
    batcher_close(&server->batcher);
    http_stop(server->http);
    batcher_free(&server->batcher);
    lexicon_free(server->lexicon);
    pthread_mutex_destroy(&server->lexicon_lock);
    deallocate(server);
    error_set("%s", message);
}
