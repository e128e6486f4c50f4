#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "api/engine.h"
#include "base/address.h"
#include "base/descriptor.h"
#include "base/file.h"
#include "base/json.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/generate_common.h"
#include "cli/output.h"
#include "cli/router.h"
#include "launch/hosts.h"
#include "launch/process.h"
#include "node/home.h"
#include "node/installed_server.h"
#include "server/server.h"

/* In seconds: how often the time is looked at, and how long a step may still take once all else is over. */
static const double WATCH_SECONDS = 0.25, LAST_STEP_SECONDS = 5;

#define EXPOSED "other computers could reach %s; give --api-key, or --no-api-key to let anyone in"

struct serve {
    bool fetches_images;
    const char *image_folder;
    struct server_settings settings;
    struct sampling_flags sampling;
    int64_t port, sequences, prompts, queue, kept_prompts, kept_bytes, disk_bytes;
    bool memory_only;
    double drain_seconds, idle_seconds;
    const char *models, *template, *template_arguments, *log_level;
    bool keyless, exposed, install, uninstall;
    yoke_engine engine;
    struct server *server;
    int signals;
    atomic_bool ended;
};

/* The first signal drains the server, and a second or the end of that time aborts it. */
static void *supervise(void *argument)
{
    struct serve *self = argument;
    double deadline = INFINITY;
    while (!self->ended) {
        descriptors_wait(&(struct pollfd){.fd = self->signals, .events = POLLIN}, 1,
                         clock_now() + WATCH_SECONDS);
        while (signals_next()) {
            if (isinf(deadline))
                log_line(DRAINING_LINE);
            deadline = fmin(deadline, clock_now() + (isinf(deadline) ? self->drain_seconds : 0));
            yoke_engine_drain(&self->engine);
        }
        if (clock_now() >= deadline)
            yoke_engine_abort(&self->engine);
        if (clock_now() >= deadline + LAST_STEP_SECONDS) {
            log_line("yoke: a step has not ended, so the server stops without it");
            _exit(EXIT_FAILURE);
        }
    }
    return NULL;
}

static bool run_supervised(struct serve *self)
{
    pthread_t supervisor;
    if ((self->signals = signals_catch()) < 0 || !system_start_thread(&supervisor, supervise, self))
        return false;
    bool ok = engine_run(&self->engine.core);
    self->ended = true;
    pthread_join(supervisor, NULL);
    return ok;
}

/* --chat-template is Jinja, or a file that has it. */
static bool create_engine(struct serve *self, yoke_model *model)
{
    struct buffer file = {0};
    const char *template = self->template && *self->template ? self->template : NULL;
    bool named = template && !strstr(template, "{{") && !strstr(template, "{%");
    bool ok = !named || file_read_text(template, LARGEST_TEXT, &file) || failure_within("--chat-template");
    const yoke_generate_settings defaults = sampling_settings(&self->sampling);
    const yoke_engine_settings settings = {sizeof settings,
                                           self->sequences,
                                           self->prompts,
                                           self->queue,
                                           self->kept_prompts,
                                           self->kept_bytes,
                                           named ? file.data : template,
                                           self->template_arguments,
                                           &defaults,
                                           self->fetches_images,
                                           self->image_folder,
                                           self->memory_only ? 0 : self->disk_bytes};
    ok = ok && api_engine_create(&self->engine, model, &settings);
    buffer_free(&file);
    return ok;
}

static void announce_split(yoke_model *model)
{
    const struct plan *plan = &model->leader.worker.plan;
    announce_ranks(model);
    if (plan->stages * plan->tp_size == 1)
        fputs("Split: none", stderr);
    else if (plan->stages == 1 || plan->tp_size == 1)
        fprintf(stderr, "Split: %s, on %zu ranks", plan->stages == 1 ? "tensor" : "pipeline",
                plan->stages * plan->tp_size);
    else
        fprintf(stderr, "Split: tensor, in %zu stages of %zu ranks", plan->stages, plan->tp_size);
    fprintf(stderr, ". Context: %zu tokens\n", model->leader.budget.context);
}

static void announce(const struct serve *self, const yoke_model *model)
{
    const struct kv_budget *budget = &model->leader.budget;
    if (budget->sequences < (size_t)self->sequences)
        fprintf(stderr, "yoke: warning: memory allows only %zu requests at once\n", budget->sequences);
    if (budget->context < model->leader.worker.model->decoder.context)
        fprintf(stderr, "yoke: warning: memory holds a context of only %zu tokens\n", budget->context);
    const struct model *described = model->leader.worker.model;
    if (model_tower(described) && described->most_image_tokens < described->tower->most_tokens)
        fprintf(stderr, "yoke: warning: for lack of memory, images are scaled down to %zu tokens\n",
                (size_t)described->most_image_tokens);
    if (model->settings.random)
        fputs("The weights are random.\n", stderr);
    fprintf(stderr, SERVING_LINE "\n", self->settings.name, server_url(self->server));
}

static bool serve(yoke_model *model, void *context)
{
    struct serve *self = context;
    struct engine *core = &self->engine.core;
    bool ok = (!self->exposed || failure(EXPOSED, self->settings.host)) && create_engine(self, model);
    self->settings.temperature = core->settings.sampling.temperature;
    self->settings.top_p = core->settings.sampling.top_p;
    self->settings.memory = &core->request_memory;
    ok = ok && (self->server = server_create(&self->settings, &self->engine, NULL)) &&
         api_engine_load(&self->engine);
    if (ok) {
        announce_split(model);
        server_open(self->server);
        announce(self, model);
    }
    ok = ok && run_supervised(self);
    server_free(self->server);
    api_engine_destroy(&self->engine);
    return ok;
}

/* Every rank runs this, but only rank 0 needs the key, which may be in its environment alone. */
static int check_access(struct serve *self, const char *command)
{
    struct server_settings *settings = &self->settings;
    struct address address;
    if (strcasecmp(settings->host, "localhost") == 0)
        settings->host = "127.0.0.1";
    if (!address_make(&address, settings->host, 0))
        return usage_error(command, "--host: %s", error_message());
    if (settings->api_key && (self->keyless || !*settings->api_key))
        return usage_error(command, "%s",
                           self->keyless ? "--api-key contradicts --no-api-key" : "--api-key is empty");
    const char *variable = getenv("YOKE_API_KEY");
    if (!settings->api_key && !self->keyless && variable && *variable)
        settings->api_key = variable;
    self->exposed = !settings->api_key && !self->keyless && !address_is_loopback(&address);
    return self->exposed && !group_launched() ? usage_error(command, EXPOSED, settings->host) : KEEP_GOING;
}

static int settle(struct serve *self, const struct model_flags *model, const char *command)
{
    struct server_settings *settings = &self->settings;
    const char *arguments = self->template_arguments;
    json_t *variables = json_parse("--chat-template-args", arguments, strlen(arguments));
    bool is_object = json_is_object(variables);
    json_decref(variables);
    if (!is_object)
        return usage_error(command, "--chat-template-args must be a JSON object");
    if (self->models && group_launched())
        return usage_error(command, "--models starts its own ranks, so it cannot run under a launcher");
    if (!settings->name)
        settings->name = model->settings.model;
    settings->port = (int)self->port;
    settings->log =
        strcmp(self->log_level, "DEBUG") == 0 || strcmp(self->log_level, "INFO") == 0 ? log_line : NULL;
    return check_access(self, command);
}

static int install(struct rank_flags ranks, char **argv)
{
    struct hosts hosts = {0};
    ranks.waits_for_hosts = true;
    int status = choose_hosts(argv[0], &ranks, 1, &hosts);
    hosts_free(&hosts);
    if (status != KEEP_GOING)
        return status;
    char *log = home_path(SERVER_LOG);
    bool ok = log && home_await_node() && installed_server_save(argv);
    if (ok)
        printf("This machine's node starts the server now, and whenever it has stopped. Its log is %s\n",
               log);
    free(log);
    return ok ? EXIT_SUCCESS : report_failure();
}

static int uninstall(void)
{
    bool existed;
    if (!installed_server_remove(&existed))
        return report_failure();
    puts(existed ? "The server is stopped and removed." : "No server is installed.");
    return EXIT_SUCCESS;
}

int command_server(int argc, char **argv)
{
    struct serve self = {.settings.host = "127.0.0.1",
                         .port = 8080,
                         .sequences = 32,
                         .prompts = 8,
                         .queue = 128,
                         .kept_prompts = 32,
                         .kept_bytes = INT64_MAX,
                         .disk_bytes = USUAL_DISK_CACHE_BYTES,
                         .drain_seconds = 30,
                         .idle_seconds = 900,
                         .template_arguments = "{}",
                         .log_level = "INFO"};
    struct server_settings *settings = &self.settings;
    struct model_flags model;
    const struct flag own[] = {
        {"--models", "[NAME=]MODEL,...",
         "More models, or adapters of --model, that requests may choose by name", .text = &self.models},
        {"--idle-seconds", "S", "Unload those after so long without a request (default 900; 0 for never)",
         .real = &self.idle_seconds, .most = 0x1p31},
        {"--served-model-name", "NAME", "What the APIs call --model", .text = &settings->name},
        {"--host", "ADDRESS", "Where to listen (default 127.0.0.1); any other computer needs the key",
         .text = &settings->host},
        {"--port", "N", "Default 8080; 0 takes a free one", .integer = &self.port, .most = LAST_PORT},
        {"--api-key", "KEY", "What clients must send (default: the variable YOKE_API_KEY)",
         .text = &settings->api_key},
        {"--no-api-key", NULL, "Let anyone in who reaches the address", .on = &self.keyless},
        {"--allowed-origins", "A,B", "Other sites whose pages may use the server, or *",
         .text = &settings->origins},
        {"--allowed-hosts", "A,B", "More names by which clients may call this computer, or *",
         .text = &settings->hosts},
        {"--allow-image-urls", NULL, "Fetch the images that requests name by http or https",
         .on = &self.fetches_images},
        {"--allow-image-folder", "FOLDER", "Read the images that requests name by a path within it",
         .text = &self.image_folder},
        {"--decode-concurrency", "N", "The most sequences that decode at once (default 32)",
         .integer = &self.sequences, .least = 1, .most = MOST_SEQUENCES},
        {"--prompt-concurrency", "N", "How many of those may be in prefill (default 8)",
         .integer = &self.prompts, .least = 1, .most = MOST_SEQUENCES},
        {"--max-queue", "N", "The most requests that wait; more get 429 (default 128)",
         .integer = &self.queue, .most = 0x1p31},
        {"--prompt-cache-size", "N", "The most conversations to keep cached (default 32)",
         .integer = &self.kept_prompts, .most = 0x1p31},
        {"--prompt-cache-bytes", "SIZE", "The most memory for those, on all ranks together",
         .bytes = &self.kept_bytes},
        {"--disk-cache-bytes", "SIZE",
         "The most that the prefix cache keeps on disk, for all models (default 32GB)",
         .bytes = &self.disk_bytes},
        {"--no-disk-cache", NULL, "Keep the prefix cache only in memory", .on = &self.memory_only},
        {"--chat-template", "JINJA", "Replaces the model's; a file's name will do too",
         .text = &self.template},
        {"--chat-template-args", "JSON",
         "Variables for the chat template, such as '{\"enable_thinking\": false}'",
         .text = &self.template_arguments},
        {"--drain-seconds", "S", "How long requests may go on after SIGTERM (default 30)",
         .real = &self.drain_seconds, .most = 86400},
        {"--log-level", "DEBUG|INFO|WARNING|ERROR|CRITICAL",
         "The first two print a line for each request (default INFO)", .text = &self.log_level},
        {"--install", NULL, "Have this machine's node keep this server running, in place of any other",
         .on = &self.install},
        {"--uninstall", NULL, "Stop the installed server, and remove it", .on = &self.uninstall},
        {0},
    };
    const struct flag *tables[] = {own,
                                   sampling_flags_table(&self.sampling),
                                   model_flags_table(&model),
                                   speculation_flags_table(&model, false),
                                   model.ranks.table,
                                   NULL};
    const struct usage usage = {argv[0], "--model MODEL [flags]",
                                "Serves OpenAI's, Anthropic's and Ollama's APIs, and a page to chat on.\n"
                                "The flags for sampling apply to requests that do not say.\n",
                                tables, NULL};
    int status = parse_flags(&usage, argc, argv);
    bool manages = !group_launched() && !getenv(INSTALLATION_VARIABLE); /* and is not that server itself */
    if (status == KEEP_GOING && manages && self.uninstall)
        return self.install ? usage_error(usage.command, "--install contradicts --uninstall") : uninstall();
    if (status == KEEP_GOING)
        status = settle_model_flags(usage.command, &model);
    if (status == KEEP_GOING)
        status = settle(&self, &model, usage.command);
    if (status == KEEP_GOING && manages && self.install)
        return install(model.ranks, argv);
    system_bound_heap();
    if (status == KEEP_GOING && self.models)
        return run_router(&(struct router_flags){&usage, argv, &model, settings->name, self.models,
                                                 self.idle_seconds, self.drain_seconds, self.queue},
                          *settings);
    model.serving = true;
    model.routed = getenv(ROUTED_VARIABLE);
    model.ranks.patience = self.drain_seconds + LAST_STEP_SECONDS;
    if (status == KEEP_GOING)
        status = run_model(&model, argc, argv, serve, &self);
    return status;
}
