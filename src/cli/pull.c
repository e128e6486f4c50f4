#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/output.h"
#include "hub/cache_list.h"
#include "hub/gguf_files.h"

enum { ANSWER_SECONDS = 1800 }; /* for a rank to list or remove terabytes */

struct pull {
    struct model_flags model;
    bool whole, list, remove, json;
};

static json_t *json_of_fetch_stats(const yoke_model *model, int rank)
{
    const struct fetch_stats *fetch_stats = &model->leader.fetches[rank];
    return json_pack("{s:s, s:I, s:I, s:I}", "host", group_host(api_group(model), rank), "share_bytes",
                     (json_int_t)fetch_stats->needed, "new_bytes", (json_int_t)fetch_stats->added,
                     "downloaded_bytes", (json_int_t)fetch_stats->downloaded);
}

static bool pull_shares(yoke_model *model, void *context)
{
    const struct pull *self = context;
    model->settings.pulling = true;
    if (!api_load(model, 1))
        return false;
    if (self->json) {
        json_t *ranks = json_new_array();
        for (int rank = 0; rank < yoke_rank_count(model); rank++)
            json_array_append_new(ranks, json_of_fetch_stats(model, rank));
        const struct store *store = model->leader.worker.model->checkpoint.store;
        return print_json(
            json_pack("{s:s, s:s?, s:o}", "model", store->name, "commit", store->commit, "ranks", ranks));
    }
    for (int rank = 0; rank < yoke_rank_count(model); rank++) {
        const struct fetch_stats *fetch_stats = &model->leader.fetches[rank];
        printf("Rank %d on %s has its shard of %.3f GB, of which %.3f GB are new\n", rank,
               group_host(api_group(model), rank), (double)fetch_stats->needed / 1e9,
               (double)fetch_stats->added / 1e9);
    }
    return true;
}

static bool pull_whole(const struct pull *self)
{
    char *folder = hub_resolve(self->model.settings.model, HUB_ALL, show_download, NULL);
    bool ok =
        folder && (self->json ? print_json(json_pack("{s:o}", "folder", json_of_text(folder)))
                              : puts(folder) != EOF || system_failure("cannot write to standard output"));
    free(folder);
    return ok;
}

/* As the caches know it: a folder or GGUF file by its full path, and an id without its revision or variant.
 */
static json_t *cached_name(const char *model)
{
    struct store *gguf;
    char *path = gguf_find_local(model, &gguf) && gguf ? format_text("%s", gguf->name)
                 : folder_exists(model)                ? realpath(model, NULL)
                                                       : NULL;
    store_close(gguf);
    json_t *name = path ? json_of_text(path)
                        : json_of_bytes(model, *model == '/' ? strlen(model) : strcspn(model, "@:"));
    free(path);
    return name;
}

/* What this machine has, or has of the model that the order names. */
static json_t *list_here(const json_t *order)
{
    const char *name = json_text(order, "model");
    json_t *all = cache_list_list(), *chosen = all && name ? json_new_object() : json_incref(all);
    if (chosen && name && json_get(all, name))
        json_object_set(chosen, name, json_get(all, name));
    json_decref(all);
    return chosen;
}

/* Leaves the model's entry with what went, and adds what other programs' files take. */
static bool remove_here(const json_t *order, const json_t *models)
{
    const char *name = json_text(order, "model");
    json_t *sizes = json_member(models, name), *after = cache_list_remove(name) ? list_here(order) : NULL;
    json_int_t kept = json_integer_value(json_member(json_member(after, name), "whole_bytes"));
    json_object_set_new(sizes, "whole_bytes",
                        json_integer(json_integer_value(json_member(sizes, "whole_bytes")) - kept));
    json_object_set_new(sizes, "kept_bytes", json_integer(kept));
    bool ok = after;
    json_decref(after);
    return ok;
}

/* All list before any removes, since ranks may share a cache. */
static json_t *obey(yoke_group *group, const json_t *order, bool remove)
{
    json_t *models = list_here(order);
    bool ok = yoke_group_barrier(group) && models &&
              (!remove || json_object_size(models) == 0 || remove_here(order, models));
    json_t *answer = ok ? json_pack("{s:O}", "models", models)
                        : json_pack("{s:o}", "error", json_of_text(error_message()));
    json_decref(models);
    return answer;
}

static json_t *receive_json(yoke_group *group, int peer)
{
    struct buffer message = {0};
    json_t *body = group_receive(group, peer, &message, ANSWER_SECONDS) ? message_json(&message) : NULL;
    buffer_free(&message);
    return body;
}

static bool answer_leader(const struct pull *self, yoke_group *group)
{
    json_t *order = receive_json(group, 0);
    bool ok = order && send_json(group, 0, MESSAGE_REPORT, obey(group, order, self->remove));
    json_decref(order);
    return ok;
}

static bool add_entries(json_t *entries, const yoke_group *group, int rank, json_t *answer)
{
    const char *name;
    json_t *sizes;
    json_object_foreach(json_member(answer, "models"), name, sizes)
    {
        json_t *entry =
            json_pack("{s:i, s:s, s:s}", "rank", rank, "host", group_host(group, rank), "model", name);
        json_object_update(entry, sizes);
        json_array_append_new(entries, entry);
    }
    const char *error = json_text(answer, "error");
    bool ok = answer && (!error || failure("rank %d on %s: %s", rank, group_host(group, rank), error));
    json_decref(answer);
    return ok;
}

static void print_entries(const json_t *entries, bool removed)
{
    if (json_array_size(entries))
        printf("%s%4s  %-16s  %10s  %10s  %s\n", removed ? "Removed:\n" : "", "Rank", "Host", "Slices, GB",
               "Whole, GB", "Model");
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        printf("%4d  %-16s  %10.3f  %10.3f  %s\n", (int)json_integer_value(json_member(entry, "rank")),
               json_text(entry, "host"), json_number_value(json_member(entry, "slice_bytes")) / 1e9,
               json_number_value(json_member(entry, "whole_bytes")) / 1e9, json_text(entry, "model"));
        double kept = json_number_value(json_member(entry, "kept_bytes"));
        if (kept > 0)
            printf("      Kept %.3f GB that other programs put there; `hf cache rm model/%s` deletes those\n",
                   kept / 1e9, json_text(entry, "model"));
    }
}

static bool ask_ranks(const struct pull *self, yoke_group *group)
{
    const char *model = self->model.settings.model;
    json_t *order = json_pack("{s:o*}", "model", model ? cached_name(model) : NULL),
           *entries = json_new_array();
    bool ok = (order && entries && (!model || json_text(order, "model"))) || failure("out of memory");
    for (int rank = 1; ok && rank < yoke_group_size(group); rank++)
        ok = send_json(group, rank, MESSAGE_REPORT, json_incref(order));
    for (int rank = 0; ok && rank < yoke_group_size(group); rank++)
        ok = add_entries(entries, group, rank,
                         rank ? receive_json(group, rank) : obey(group, order, self->remove));
    ok = ok &&
         (!self->remove || json_array_size(entries) ||
          failure("no cache holds %s; `yoke pull --list` with the same hosts shows what they do", model));
    if (ok && self->json)
        ok = print_json(json_pack("{s:O}", self->remove ? "removed" : "cached", entries));
    else if (ok)
        print_entries(entries, self->remove);
    json_decref(order);
    json_decref(entries);
    return ok;
}

static int manage_caches(const struct pull *self, int argc, char **argv)
{
    int status = start_ranks(&self->model.ranks, argc, argv);
    if (status != KEEP_GOING)
        return status;
    yoke_group *group = yoke_group_join(NULL);
    bool ok = group && (yoke_group_rank(group) == 0 ? ask_ranks(self, group) : answer_leader(self, group));
    status = ok ? EXIT_SUCCESS : report_failure();
    yoke_group_leave(group);
    return status;
}

int command_pull(int argc, char **argv)
{
    struct pull self = {0};
    const struct flag own[] = {
        {"--whole", NULL, "Fetch whole files onto this machine, whether or not it could run them",
         .on = &self.whole},
        {"--no-verify", NULL, "Fetch what is missing, without checking the rest",
         .on = &self.model.trusts_slices},
        {"--list", NULL, "Show what each rank's caches hold", .on = &self.list},
        {"--remove", NULL, "Delete the model's slices on each rank, and the files that yoke downloaded",
         .on = &self.remove},
        {"--json", NULL, "Print one object", .on = &self.json},
        {0},
    };
    const struct flag *tables[] = {own, model_flags_table(&self.model),
                                   speculation_flags_table(&self.model, false), self.model.ranks.table, NULL};
    const struct usage usage = {
        "pull", "--model MODEL [flags]",
        "Brings each rank the weights that a run with these flags needs, and checks those that it has.\n",
        tables, NULL};
    const struct rank_flags *ranks = &self.model.ranks;
    self.model.settings.model = ""; /* --list needs none */
    int status = parse_model_flags(&usage, &self.model, argc, argv);
    if (status != KEEP_GOING)
        return status;
    if (!*self.model.settings.model)
        self.model.settings.model = NULL;
    if (self.whole + self.list + self.remove > 1)
        return usage_error(usage.command, "give only one of --whole, --list and --remove");
    if (!self.model.settings.model && !self.list)
        return usage_error(usage.command, "--model is required");
    if (self.model.settings.random_weights)
        return usage_error(usage.command, "--random-weights leaves nothing to fetch");
    if (self.whole && (ranks->ranks > 1 || ranks->hosts || ranks->hostfile))
        return usage_error(usage.command, "--whole is for this machine alone, and takes no ranks or hosts");
    if (self.whole)
        return pull_whole(&self) ? EXIT_SUCCESS : report_failure();
    return self.list || self.remove ? manage_caches(&self, argc, argv)
                                    : run_model(&self.model, argc, argv, pull_shares, &self);
}
