#include "server/status.h"

#include <math.h>
#include <sodium.h>
#include <string.h>
#include <time.h>

#include "base/json_fields.h"
#include "base/system.h"
#include "server/catalog.h"
#include "server/upstream.h"

size_t status_model_count(const struct server *server)
{
    return server->catalog ? server->catalog->count : 1;
}

const char *status_model_name(const struct server *server, size_t model)
{
    return server->catalog ? server->catalog->entries[model].name : server->settings->name;
}

static json_int_t weight_bytes(const json_t *status, bool only_on_gpus)
{
    const json_t *ranks = json_member(status, "ranks");
    json_int_t bytes = ranks || only_on_gpus ? 0 : json_integer_value(json_member(status, "weights_bytes"));
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        if (!only_on_gpus || !text_starts_with(json_text(rank, "device"), "cpu"))
            bytes += json_integer_value(json_member(rank, "weights_bytes"));
    }
    return bytes;
}

/* Of a model that is not loaded, or does not answer, it gives what a plan or an earlier load has told. */
static json_t *status_of_entry(struct catalog *catalog, size_t model)
{
    static const char *const states[] = {"unloaded", "loading", "loaded", "unloading"};
    struct catalog_entry entry = catalog_look(catalog, model);
    json_t *live = entry.state == MODEL_LOADED ? upstream_get(entry.port, catalog->key, "/status") : NULL;
    json_t *status = catalog_status(catalog, model);
    if (status && json_member(live, "context")) {
        json_object_set(status, "context", json_member(live, "context"));
        catalog_note_status(catalog, model, status);
        json_object_update(status, live);
    } else if (entry.state == MODEL_LOADED) {
        json_object_update_new(
            status, json_pack("{s:s, s:s}", "status", "unhealthy", "reason", "its server does not answer"));
    }
    json_decref(live);
    field_set(status, "state", json_of_text(states[entry.state]));
    return status;
}

json_t *status_of_model(const struct server *server, size_t model)
{
    char *text = server->catalog ? NULL : yoke_engine_status(server->engine);
    json_t *status = server->catalog ? status_of_entry(server->catalog, model)
                     : text          ? json_parse("the engine's status", text, strlen(text))
                                     : NULL;
    yoke_free(text);
    if (!server->catalog)
        field_set(status, "state", json_of_text("loaded"));
    field_set(status, "model", json_of_text(status_model_name(server, model)));
    return status;
}

/* A router is as well as its worst loaded model. */
static json_t *status_of_router(struct server *server)
{
    if (catalog_is_closed(server->catalog))
        return json_pack("{s:s, s:s}", "status", "draining", "reason", "the server is shutting down");
    if (!server_await_open(server, 0))
        return json_pack("{s:s, s:s}", "status", "loading", "reason", "the model is still loading");
    json_t *worst = json_pack("{s:s}", "status", "ok");
    for (size_t model = 0; model < server->catalog->count && json_text_is(worst, "status", "ok"); model++) {
        json_t *status = status_of_model(server, model);
        if (json_array_size(json_member(status, "missing")))
            json_object_set(worst, "missing", json_member(status, "missing"));
        if (json_text_is(status, "status", "unhealthy"))
            json_object_update_new(worst, json_pack("{s:s, s:s++}", "status", "unhealthy", "reason",
                                                    status_model_name(server, model), ": ",
                                                    json_text(status, "reason")));
        json_decref(status);
    }
    return worst;
}

json_t *status_health(struct server *server)
{
    json_t *status = server->catalog ? status_of_router(server) : status_of_model(server, 0);
    json_t *missing = json_member(status, "missing");
    json_t *health =
        json_pack("{s:O, s:O*, s:O*}", "status", json_member(status, "status"), "reason",
                  json_member(status, "reason"), "missing", json_array_size(missing) ? missing : NULL);
    json_decref(status);
    return health;
}

json_int_t status_context(const struct server *server, size_t model)
{
    json_t *status = status_of_model(server, model);
    json_int_t context = json_integer_value(json_member(status, "context"));
    json_decref(status);
    return context;
}

json_t *status_date(int64_t seconds)
{
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&(time_t){seconds}, &(struct tm){0}));
    return json_of_text(date);
}

/* With the members of OpenAI and Anthropic, and vLLM's for the context. */
json_t *status_model(const struct server *server, size_t model)
{
    json_int_t context = status_context(server, model);
    const char *name = status_model_name(server, model);
    return json_pack("{s:o, s:s, s:I, s:s, s:s, s:o, s:o, s:s, s:I, s:I}", "id", json_of_text(name), "object",
                     "model", "created", (json_int_t)server->created, "owned_by", "yoke", "type", "model",
                     "display_name", json_of_text(name), "created_at", status_date(server->created),
                     "lifecycle", "active", "max_input_tokens", context - 1, "max_model_len", context);
}

json_t *status_models(const struct server *server)
{
    size_t count = status_model_count(server);
    json_t *models = json_new_array();
    for (size_t model = 0; model < count; model++)
        list_add(models, status_model(server, model));
    return json_pack("{s:s, s:o, s:b, s:o, s:o}", "object", "list", "data", models, "has_more", false,
                     "first_id", json_of_text(status_model_name(server, 0)), "last_id",
                     json_of_text(status_model_name(server, count - 1)));
}

json_t *status_ollama_name(const char *name)
{
    return json_pack("s+", name, strchr(name, ':') ? "" : ":latest");
}

/* Apps show the start of a digest, and tell models apart by it. It is the name's, since hashing weights takes
 * minutes. */
static json_t *digest_of(const char *name)
{
    unsigned char hash[crypto_hash_sha256_BYTES];
    char text[2 * sizeof hash + 1];
    crypto_hash_sha256(hash, (const unsigned char *)name, strlen(name));
    return json_of_text(sodium_bin2hex(text, sizeof text, hash, sizeof hash));
}

static json_t *json_of_model_info(const char *name, const json_t *status)
{
    char context_key[128], width_key[128];
    const char *family = json_text(status, "model_type");
    const char *slash = strrchr(name, '/');
    snprintf(context_key, sizeof context_key, "%s.context_length", family);
    snprintf(width_key, sizeof width_key, "%s.embedding_length", family);
    return json_pack("{s:s, s:o, s:O, s:O*}", "general.architecture", family, "general.basename",
                     json_of_text(slash && slash[1] ? slash + 1 : name), context_key,
                     json_member(status, "context"), width_key, json_member(status, "dimensions"));
}

/* Every model that generates can call tools, since a template without them is taught a format. */
static json_t *json_of_capabilities(const json_t *status)
{
    if (!json_text_is(status, "task", "generate"))
        return json_pack("[s]", json_text_is(status, "task", "embed") ? "embedding" : "rerank");
    return json_pack("[s, s, s*, s*]", "completion", "tools",
                     json_integer_value(json_member(status, "max_image_tokens")) ? "vision" : NULL,
                     json_is_true(json_member(status, "reasoning")) ? "thinking" : NULL);
}

static int64_t expiry_of(const struct server *server, size_t model)
{
    struct catalog_entry entry = server->catalog ? catalog_look(server->catalog, model)
                                                 : (struct catalog_entry){.expires_at = INFINITY};
    double left = entry.users ? entry.keep_alive : entry.expires_at - clock_now();
    return (int64_t)fmin((double)time(NULL) + fmax(left, 0), UINT32_MAX);
}

json_t *status_ollama_model(const struct server *server, size_t model)
{
    json_t *status = status_of_model(server, model);
    if (!status)
        return NULL;
    const char *name = status_model_name(server, model), *family = json_text(status, "model_type");
    json_t *description = json_pack(
        "{s:o, s:o, s:o, s:o, s:o, s:I, s:I, s:O, s:{s:s, s:[s]}, s:o, s:o}", "name",
        status_ollama_name(name), "model", status_ollama_name(name), "modified_at",
        status_date(server->created), "expires_at", status_date(expiry_of(server, model)), "digest",
        digest_of(name), "size", weight_bytes(status, false), "size_vram", weight_bytes(status, true),
        "context_length", json_member(status, "context"), "details", "family", family, "families", family,
        "model_info", json_of_model_info(name, status), "capabilities", json_of_capabilities(status));
    json_decref(status);
    return description;
}

json_t *status_ollama_models(const struct server *server, bool only_loaded)
{
    json_t *models = json_new_array();
    for (size_t model = 0; model < status_model_count(server); model++)
        if (!only_loaded || !server->catalog || catalog_look(server->catalog, model).state == MODEL_LOADED)
            list_add(models, status_ollama_model(server, model));
    return json_pack("{s:o}", "models", models);
}

json_t *status_whole(const struct server *server)
{
    json_t *whole = json_pack("{s:s}", "version", yoke_version()), *models = json_new_array();
    bool ok = true;
    for (size_t model = 0; ok && model < status_model_count(server); model++)
        ok = list_add(models, status_of_model(server, model));
    json_object_update(whole, json_array_get(models, 0));
    if (server->catalog)
        json_object_set(whole, "models", models);
    json_decref(models);
    if (!ok)
        json_decref(whole);
    return ok ? whole : NULL;
}
