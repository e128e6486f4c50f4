#include "hub/cache_list.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/json.h"
#include "hub/receipts.h"
#include "hub/store.h"

static bool add_size(void *total, const char *path, const char *name)
{
    (void)name;
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    *(json_int_t *)total += S_ISREG(status.st_mode) ? status.st_size : 0;
    return !S_ISDIR(status.st_mode) || folder_visit(path, "*", add_size, total);
}

static bool list_model(json_t *list, const char *name, const char *path, const char *key)
{
    json_int_t bytes = 0;
    if (!json_get(list, name))
        json_object_set_new(list, name, json_pack("{s:i, s:i}", "slice_bytes", 0, "whole_bytes", 0));
    return folder_visit(path, "*", add_size, &bytes) &&
           (json_object_set_new(json_get(list, name), key, json_integer(bytes)) == 0 ||
            failure("cannot list %s", path));
}

static bool keep_manifest(void *context, const char *path, const char *name)
{
    (void)name;
    json_t **manifest = context;
    *manifest = *manifest ? *manifest : json_read(path);
    return true;
}

static bool list_slices(void *list, const char *path, const char *name)
{
    (void)name;
    json_t *manifest = NULL;
    bool ok = folder_visit(path, "*.json", keep_manifest, &manifest);
    const char *model = json_text(manifest, "name");
    ok = ok && (!model || list_model(list, model, path, "slice_bytes"));
    json_decref(manifest);
    return ok;
}

static bool list_whole(void *list, const char *path, const char *name)
{
    const char *owner = name + strlen("models--"), *dashes = strstr(owner, "--");
    char *id = format_text("%.*s/%s", (int)(dashes - owner), owner, dashes + 2);
    bool ok = id && list_model(list, id, path, "whole_bytes");
    free(id);
    return ok;
}

json_t *cache_list_list(void)
{
    struct hub_settings settings;
    json_t *list = json_new_object();
    bool ok = hub_settings_read(&settings) && (list || failure("out of memory")) &&
              folder_visit(settings.slices, "*", list_slices, list) &&
              folder_visit(settings.cache, "models--*--*", list_whole, list);
    hub_settings_free(&settings);
    if (!ok)
        json_decref(list);
    return ok ? list : NULL;
}

char *cache_list_plans_folder(const char *name)
{
    char *root = hub_own_cache(), *plans = root ? format_text("%s/plans-1", root) : NULL;
    char *folder = plans ? store_place(plans, name) : NULL;
    free(root);
    free(plans);
    return folder;
}

bool cache_list_remove(const char *name)
{
    struct repository repository = {0};
    bool is_id = *name != '/';
    bool ok = is_id ? repository_open(&repository, name) : hub_settings_read(&repository.settings);
    char *slices = ok ? store_place(repository.settings.slices, name) : NULL;
    char *plans = slices ? cache_list_plans_folder(name) : NULL;
    ok = plans && tree_remove(plans) && (!is_id || receipts_remove_files(&repository)) && tree_remove(slices);
    free(slices);
    free(plans);
    repository_close(&repository);
    return ok;
}
