#include "cli/router.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/system.h"
#include "cli/output.h"
#include "launch/channel.h"
#include "launch/process.h"
#include "node/installed_server.h"
#include "server/upstream.h"

/* How long a model's server may take to end, beyond its requests, before it is killed. */
static const double STOP_SECONDS = 20;

struct model_server {
    struct process process;
    int log;            /* its stderr */
    struct buffer line; /* the start of one there */
    char complaint[ERROR_CAPACITY];
    double started_at, kill_at;
};

struct model_router {
    struct router_models models;
    struct model_server servers[MOST_MODELS];
    struct server *server;
    struct memory_pool memory;
    struct catalog_ticket first; /* for the default model, until that has loaded once */
    char key[33];
    int signals;
    double drain_seconds;
    bool stopping;
};

/* The servers get our key, and may download nothing, since requests start them. */
static bool set_environment(struct model_router *self)
{
    unsigned char random[sizeof self->key / 2];
    if (sodium_init() < 0)
        return failure("libsodium cannot start");
    randombytes_buf(random, sizeof random);
    self->models.catalog.key = sodium_bin2hex(self->key, sizeof self->key, random, sizeof random);
    return (setenv("YOKE_API_KEY", self->key, 1) == 0 && setenv("HF_HUB_OFFLINE", "1", 1) == 0 &&
            setenv(ROUTED_VARIABLE, "1", 1) == 0) ||
           system_failure("cannot set a variable");
}

static void tell(const struct model_router *self, size_t model, const char *text)
{
    char *line = format_text("[%s] %s", self->models.catalog.entries[model].name, text);
    if (line)
        log_line(line);
    free(line);
}

/* It is detached, so that only we get the terminal's signals. */
static void start_server(struct model_router *self, size_t model)
{
    struct model_server *server = &self->servers[model];
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC), ends[2] = {-1, -1};
    bool ok = descriptor_pipe(ends) &&
              process_start(&server->process, (const char *const *)self->models.commands[model].items,
                            (struct process_options){(int[]){nothing, STDOUT_FILENO, ends[1]}, true, true});
    server->log = ends[0];
    server->started_at = clock_now();
    server->kill_at = INFINITY;
    *server->complaint = '\0';
    descriptor_close(&nothing);
    descriptor_close(&ends[1]);
    if (ok && fcntl(server->log, F_SETFL, O_NONBLOCK) == 0)
        return;
    process_free(&server->process);
    descriptor_close(&server->log);
    catalog_ended(&self->models.catalog, model, error_message());
}

/* Only its launcher gets the signal, since a rank would end at once. */
static void stop_server(struct model_server *server, double seconds)
{
    if (server->process.id <= 0)
        return;
    kill(server->process.id, SIGTERM);
    server->kill_at = fmin(server->kill_at, clock_now() + seconds + STOP_SECONDS);
}

static void take_line(struct model_router *self, size_t model, const char *line)
{
    struct catalog *catalog = &self->models.catalog;
    struct model_server *server = &self->servers[model];
    char *serving = format_text(SERVING_LINE, catalog->entries[model].name, "http://127.0.0.1:"), loaded[64];
    if (serving && text_starts_with(line, serving) && catalog_look(catalog, model).state == MODEL_LOADING) {
        catalog_loaded(catalog, model, (int)strtol(line + strlen(serving), NULL, 10), clock_now());
        snprintf(loaded, sizeof loaded, "Loaded in %.1f s", clock_now() - server->started_at);
        line = loaded;
    }
    free(serving);
    if (text_starts_with(line, "yoke") && strchr(line, ':') && !text_starts_with(line, "yoke: warning"))
        snprintf(server->complaint, sizeof server->complaint, "%s", strchr(line, ':') + 2);
    if (strcmp(line, DRAINING_LINE) != 0)
        tell(self, model, line);
}

static void read_log(struct model_router *self, size_t model)
{
    struct model_server *server = &self->servers[model];
    while (server->log >= 0 && channel_read(&server->log, &server->line)) {
        for (char *end; (end = memchr(server->line.data, '\n', server->line.size));) {
            *end = '\0';
            take_line(self, model, server->line.data);
            buffer_remove_front(&server->line, end + 1 - server->line.data);
        }
    }
}

static void tend(struct model_router *self, size_t model)
{
    struct model_server *server = &self->servers[model];
    if (clock_now() >= server->kill_at)
        process_signal(&server->process, SIGKILL);
    bool ended = process_reap(&server->process);
    read_log(self, model);
    if (!ended)
        return;
    int ending = server->process.ending;
    if (ending < 0 || !*server->complaint)
        snprintf(server->complaint, sizeof server->complaint, "its server ended with %s %d",
                 ending < 0 ? "signal" : "status", abs(ending));
    tell(self, model, ending == 0 ? "Unloaded" : "Its server has ended");
    descriptor_close(&server->log);
    buffer_free(&server->line);
    catalog_ended(&self->models.catalog, model, server->complaint);
}

/* Each server drains at the first signal, and aborts at the second. */
static void stop_all(struct model_router *self)
{
    catalog_close(&self->models.catalog);
    for (size_t i = 0; i < self->models.catalog.count; i++)
        stop_server(&self->servers[i], self->stopping ? 0 : self->drain_seconds);
    self->stopping = true;
}

static void obey_catalog(struct model_router *self)
{
    for (struct catalog_order order; (order = catalog_next_order(&self->models.catalog, clock_now())).kind;)
        if (order.kind == CATALOG_LOAD)
            start_server(self, order.model);
        else if (!self->stopping)
            stop_server(&self->servers[order.model], 0);
}

/* Returns whether any server is left. */
static bool take_turn(struct model_router *self)
{
    struct catalog *catalog = &self->models.catalog;
    struct pollfd watches[2 + MOST_MODELS] = {{self->signals, POLLIN, 0}, {catalog->wakeup[0], POLLIN, 0}};
    for (size_t i = 0; i < catalog->count; i++)
        watches[2 + i] = (struct pollfd){self->servers[i].log, POLLIN, 0};
    descriptors_wait(watches, 2 + catalog->count, INFINITY);
    while (signals_next()) {
        if (!self->stopping)
            log_line(DRAINING_LINE);
        stop_all(self);
    }
    bool any = false;
    for (size_t i = 0; i < catalog->count; i++) {
        tend(self, i);
        any |= self->servers[i].process.id > 0;
    }
    obey_catalog(self);
    return any;
}

/* It fails if the default model cannot be loaded. */
static bool route(struct model_router *self)
{
    struct catalog *catalog = &self->models.catalog;
    bool loaded = false, ok = catalog_request(catalog, &self->first, clock_now());
    while (ok && !loaded) {
        take_turn(self);
        ok = catalog_await(catalog, &self->first, 0, &loaded);
    }
    catalog_release(catalog, &self->first, clock_now());
    if (loaded) {
        server_open(self->server);
        char *names = format_text("%zu models", catalog->count);
        fprintf(stderr, SERVING_LINE "\n", names ? names : "models", server_url(self->server));
        free(names);
    }
    ok = ok || self->stopping;
    while (ok && (take_turn(self) || !self->stopping))
        continue;
    return ok;
}

int run_router(const struct router_flags *flags, struct server_settings settings)
{
    struct model_router *self = allocate(1, sizeof *self);
    char *key = settings.api_key ? format_text("%s", settings.api_key) : NULL; /* its variable is replaced */
    if (!self || (settings.api_key && !key)) {
        free(self);
        free(key);
        return report_failure();
    }
    for (size_t i = 0; i < MOST_MODELS; i++)
        self->servers[i] = (struct model_server){NO_PROCESS, .log = -1, .kill_at = INFINITY};
    self->first.keep_alive = NAN;
    self->drain_seconds = flags->drain_seconds;
    unsetenv(INSTALLATION_VARIABLE); /* it names one job */
    int status = router_models_prepare(&self->models, flags);
    self->memory.limit = self->models.request_bytes;
    settings.memory = &self->memory;
    settings.api_key = key;
    if (status == KEEP_GOING) {
        bool ok = set_environment(self) && upstream_prepare() && (self->signals = signals_catch()) >= 0 &&
                  (self->server = server_create(&settings, NULL, &self->models.catalog)) && route(self);
        status = ok ? EXIT_SUCCESS : report_failure();
    }
    server_free(self->server);
    router_models_free(&self->models);
    free(self);
    free(key);
    return status;
}
