#include <sodium.h>
#include <stdio.h>
#include <time.h>

#include "base/system.h"
#include "server/catalog.h"
#include "server/http.h"
#include "server/service.h"

struct server *server_create(const struct server_settings *settings, yoke_engine *engine,
                             struct catalog *catalog)
{
    struct server *server = allocate(1, sizeof *server);
    if (!server)
        return NULL;
    *server = (struct server){settings,
                              engine,
                              catalog,
                              .created = time(NULL),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER};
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

static void raise_flag(struct server *server, bool *flag)
{
    pthread_mutex_lock(&server->lock);
    *flag = true;
    pthread_cond_broadcast(&server->changed);
    pthread_mutex_unlock(&server->lock);
}

void server_open(struct server *server)
{
    raise_flag(server, &server->open);
}

bool server_await_open(struct server *server, double seconds)
{
    double deadline = clock_now() + seconds;
    pthread_mutex_lock(&server->lock);
    while (!server->open && !server->closing && clock_now() < deadline)
        clock_await(&server->changed, &server->lock, deadline);
    bool open = server->open;
    pthread_mutex_unlock(&server->lock);
    return open;
}

void server_free(struct server *server)
{
    if (!server)
        return;
    struct saved_error saved = error_save();
    if (server->catalog)
        catalog_close(server->catalog);
    else
        yoke_engine_abort(server->engine);
    raise_flag(server, &server->closing);
    http_stop(server->http);
    pthread_cond_destroy(&server->changed);
    pthread_mutex_destroy(&server->lock);
    deallocate(server);
    error_restore(&saved);
}
