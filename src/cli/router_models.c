#include "cli/router_models.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/file.h"
#include "base/json_fields.h"
#include "base/system.h"
#include "launch/channel.h"
#include "launch/hosts.h"
#include "launch/process.h"

/* A model counts as fitting with room for so many tokens, unless --context says otherwise. */
enum { WANTED_CONTEXT = 32768 };

/* Rank 0 keeps a third of what the model leaves for its requests, which should be this much at least. */
enum { LEAST_REQUEST_BYTES = 32 << 20, MOST_REQUEST_BYTES = 1 << 30 };

/* Each command gets its own of these. */
#define ROUTER_FLAGS                                                                                         \
    "--model, --models, --served-model-name, --idle-seconds, --memory-limit, --hosts, --host, --port, "      \
    "--api-key, --no-api-key, --allowed-origins, --allowed-hosts, --install"

/* They describe --model, so only it and its adapters get them. */
#define DEFAULT_MODELS_FLAGS                                                                                 \
    "--adapter-path, --quantize, --quantize-except, --draft-model, --speculate, --chat-template, --context"

struct listed_model {
    const char *model, *adapter;
    bool is_default; /* or one of its adapters */
    json_t *plan;
};

struct preparation {
    struct router_models *models;
    const struct router_flags *flags;
    struct listed_model listed[MOST_MODELS];
    const char *program, *hosts; /* the second is NULL without --hosts */
};

static char *keep(struct preparation *self, const char *text, size_t size)
{
    return arena_copy(&self->models->arena, text, size);
}

static bool is_path(const char *name)
{
    return folder_exists(name) || file_exists(name);
}

static bool add_model(struct preparation *self, const char *name, struct listed_model model)
{
    struct catalog *catalog = &self->models->catalog;
    for (size_t i = 0; i < catalog->count && self->listed[i].model; i++)
        if (strcmp(name, catalog->entries[i].name) == 0)
            return strcmp(model.model, self->listed[i].model) == 0 ||
                   failure("two models are named %s", name);
    if (catalog->count == MOST_MODELS)
        return failure("there are more than %d models", MOST_MODELS);
    bool stays = catalog->count == 0 || self->flags->idle_seconds == 0;
    self->listed[catalog->count] = model;
    catalog->entries[catalog->count++] =
        (struct catalog_entry){name, .idle_seconds = stays ? INFINITY : self->flags->idle_seconds};
    return true;
}

/* An item is a model or an adapter's folder, with NAME= before it or without. */
static bool add_item(struct preparation *self, char *item)
{
    char *sign = is_path(item) ? NULL : strchr(item, '='), *source = sign ? sign + 1 : item;
    if (sign)
        *sign = '\0';
    if (!*item || !*source)
        return failure("an item is empty");
    bool is_adapter = folder_has(source, "adapter_config.json") && !folder_has(source, "config.json");
    return add_model(self, item,
                     is_adapter ? (struct listed_model){self->listed->model, source, .is_default = true}
                                : (struct listed_model){.model = source});
}

static bool list_models(struct preparation *self)
{
    const struct router_flags *flags = self->flags;
    bool ok =
        add_model(self, flags->name, (struct listed_model){flags->model->settings.model, .is_default = true});
    for (const char *rest = flags->list; ok && *(rest += strspn(rest, ", ")); rest += strcspn(rest, ",")) {
        char *item = keep(self, rest, strcspn(rest, ","));
        ok = item && add_item(self, item);
    }
    return ok;
}

/* `all` becomes the machines that answer now, since each gets a memory limit of its own. */
static int settle_hosts(struct preparation *self)
{
    const struct rank_flags *ranks = &self->flags->model->ranks;
    const char *command = self->flags->usage->command;
    struct hosts hosts = {0};
    struct buffer names = {0};
    int status = choose_hosts_led_here(command, "--models", ranks, &hosts);
    for (int i = 0; i < hosts.count; i++)
        buffer_print(&names, i ? ",%s" : "%s", hosts.items[i].name);
    if (status == KEEP_GOING && ranks->hosts &&
        (names.failed || !(self->hosts = keep(self, names.data, names.size))))
        status = report_failure();
    buffer_free(&names);
    hosts_free(&hosts);
    return status;
}

/* Adds nothing if the value is NULL. */
static bool add_flag(struct words *words, const char *flag, const char *value)
{
    return !value || (words_append(words, (char *)flag) && words_append(words, (char *)value));
}

/* A `server` gets the server's own flags too, and the others only those that load the model. */
static bool make_command(struct preparation *self, size_t index, const char *name, const char *memory_limits,
                         struct words *words)
{
    const struct listed_model *listed = &self->listed[index];
    const struct model_flags *model = self->flags->model;
    const struct flag *loading[] = {model->table, model->speculation_table, model->ranks.table, NULL};
    const char *speculate = model->settings.speculate;
    bool needs_draft = speculate && (strcmp(speculate, "draft") == 0 || strcmp(speculate, "mtp") == 0);
    return words_append(words, (char *)self->program) && words_append(words, (char *)name) &&
           copy_flags(self->flags->usage, self->flags->argv,
                      strcmp(name, "server") == 0 ? self->flags->usage->tables : loading,
                      listed->is_default ? ROUTER_FLAGS : ROUTER_FLAGS ", " DEFAULT_MODELS_FLAGS, words) &&
           add_flag(words, "--speculate",
                    speculate && (listed->is_default || !needs_draft) ? speculate : "auto") &&
           add_flag(words, "--model", listed->model) && add_flag(words, "--adapter-path", listed->adapter) &&
           add_flag(words, "--hosts", self->hosts) && add_flag(words, "--memory-limit", memory_limits);
}

/* Gives what it prints with --json. It explains its own failure. */
static json_t *run_command(struct words *words)
{
    struct process process = NO_PROCESS;
    struct buffer output = {0};
    int ends[2] = {-1, -1};
    bool ok = words_append(words, "--json") && descriptor_pipe(ends) &&
              process_start(
                  &process, (const char *const *)words->items,
                  (struct process_options){(int[]){STDIN_FILENO, ends[1], STDERR_FILENO}, .mortal = true});
    descriptor_close(&ends[1]);
    while (ends[0] >= 0)
        channel_read(&ends[0], &output);
    process_finish(&process, INFINITY);
    ok = ok && (process.ending == 0 || failure("`yoke %s` has failed", words->items[1]));
    json_t *result = ok ? json_parse(words->items[1], output.data, output.size) : NULL;
    buffer_free(&output);
    return result;
}

static double wanted_context(const struct preparation *self, size_t index)
{
    const json_t *plan = self->listed[index].plan;
    bool given = self->listed[index].is_default && self->flags->model->context;
    return given ? json_number(plan, "context") : fmin(WANTED_CONTEXT, json_number(plan, "longest_context"));
}

/* What the models of a rank share. */
static double shared_bytes(const struct preparation *self, const json_t *plan, size_t rank)
{
    double limit = json_number(json_array_get(json_member(plan, "ranks"), rank), "limit_bytes");
    bool holds_router = rank == 0 && self->flags->model->memory_limits;
    return fmax(limit - (holds_router ? (double)self->models->request_bytes : 0), 1);
}

/* By the rank that it fills most, under the plan that it would have alone. */
static size_t parts_needed(const struct preparation *self, size_t index)
{
    const json_t *plan = self->listed[index].plan, *ranks = json_member(plan, "ranks");
    double most = 0;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        double planned = json_number(rank, "cache_bytes"),
               cache = planned * wanted_context(self, index) / json_number(plan, "context");
        double fixed =
            json_number(rank, "device_memory_bytes") + json_number(rank, "reserved_bytes") - planned;
        double requests = i == 0 ? fmax(cache / 2, 3 * LEAST_REQUEST_BYTES - cache) : 0;
        most = fmax(most, (fixed + cache + requests) / shared_bytes(self, plan, i));
    }
    return (size_t)ceil(fmin(most, 1) * MEMORY_PARTS);
}

/* The members of an engine's status that a plan can tell. */
static char *describe(const struct preparation *self, size_t index)
{
    static const char *const shared[] = {"task",       "model_type",       "reasoning",
                                         "dimensions", "max_image_tokens", "weights_bytes"};
    json_t *status = json_pack("{s:I}", "context", (json_int_t)wanted_context(self, index));
    for (size_t i = 0; i < COUNT_OF(shared); i++)
        field_set(status, shared[i], json_incref(json_member(self->listed[index].plan, shared[i])));
    char *text = json_dumps(status, JSON_COMPACT);
    json_decref(status);
    return text;
}

static bool plan_model(struct preparation *self, size_t index)
{
    struct catalog_entry *entry = &self->models->catalog.entries[index];
    struct words words = {0};
    json_t *plan = self->listed[index].plan =
        make_command(self, index, "plan", self->flags->model->memory_limits, &words) ? run_command(&words)
                                                                                     : NULL;
    free(words.items);
    if (!plan)
        return false;
    if (index == 0) {
        double memory = self->flags->model->memory_limits
                            ? json_number(json_array_get(json_member(plan, "ranks"), 0), "limit_bytes")
                            : (double)system_memory();
        self->models->request_bytes =
            (size_t)fmin(fmax(memory / 32, LEAST_REQUEST_BYTES), MOST_REQUEST_BYTES);
    }
    entry->parts = parts_needed(self, index);
    const char *task = json_text(plan, "task");
    return (entry->task = keep(self, task, strlen(task))) && (entry->status = describe(self, index));
}

/* Without --memory-limit, a quarter of what the models leave stays with other programs. */
static const char *memory_limits_of(struct preparation *self, size_t index)
{
    const struct catalog *catalog = &self->models->catalog;
    const json_t *plan = self->listed[index].plan;
    double needed = (double)catalog->entries[index].parts,
           spare = (double)catalog_allowance(catalog, index) - needed;
    double share = (needed + (self->flags->model->memory_limits ? spare : 0.75 * spare)) / MEMORY_PARTS;
    struct buffer list = {0};
    for (size_t rank = 0; rank < json_array_size(json_member(plan, "ranks")); rank++)
        buffer_print(&list, rank ? ",%.0f" : "%.0f", floor(share * shared_bytes(self, plan, rank)));
    const char *kept = list.failed ? NULL : keep(self, list.data, list.size);
    buffer_free(&list);
    return kept;
}

static bool pull_model(struct preparation *self, size_t index, const char *memory_limits)
{
    if (self->flags->model->settings.random_weights || is_path(self->listed[index].model))
        return true;
    struct words words = {0};
    json_t *result =
        make_command(self, index, "pull", memory_limits, &words) && words_append(&words, "--no-verify")
            ? run_command(&words)
            : NULL;
    bool ok = result;
    json_decref(result);
    free(words.items);
    return ok;
}

static bool ready_model(struct preparation *self, size_t index)
{
    struct words *command = &self->models->commands[index];
    const char *limits = memory_limits_of(self, index);
    return limits && pull_model(self, index, limits) &&
           make_command(self, index, "server", limits, command) && add_flag(command, "--port", "0") &&
           add_flag(command, "--served-model-name", self->models->catalog.entries[index].name);
}

static bool for_each_model(struct preparation *self, bool (*step)(struct preparation *self, size_t index))
{
    const struct catalog *catalog = &self->models->catalog;
    for (size_t i = 0; i < catalog->count; i++)
        if (!step(self, i))
            return failure_within("%s", catalog->entries[i].name);
    return true;
}

int router_models_prepare(struct router_models *models, const struct router_flags *flags)
{
    struct preparation self = {models, flags, .program = NULL};
    char *program = system_program_path();
    self.program = program ? keep(&self, program, strlen(program)) : NULL;
    free(program);
    models->catalog.max_queue = flags->max_queue;
    if (!catalog_open(&models->catalog) || !self.program)
        return report_failure();
    if (!list_models(&self))
        return usage_error(flags->usage->command, "--models: %s", error_message());
    int status = settle_hosts(&self);
    if (status == KEEP_GOING && !(for_each_model(&self, plan_model) && for_each_model(&self, ready_model)))
        status = report_failure();
    for (size_t i = 0; i < models->catalog.count; i++)
        json_decref(self.listed[i].plan);
    return status;
}

void router_models_free(struct router_models *self)
{
    for (size_t i = 0; i < self->catalog.count; i++)
        free(self->commands[i].items);
    catalog_free(&self->catalog);
    arena_free(&self->arena);
}
