#include "hub/gguf_files.h"

#include <fnmatch.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/folder.h"
#include "hub/repository.h"

#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"

static const char PART_PATTERN[] = "*-" DIGITS "-of-" DIGITS ".gguf",
                  FIRST_PART[] = "*-00001-of-" DIGITS ".gguf";

static const char *base_name(const char *name)
{
    return strrchr(name, '/') ? strrchr(name, '/') + 1 : name;
}

/* A whole one or a first part. */
static bool is_model(const char *name)
{
    static const char *const companions[] = {"*mmproj*", "*imatrix*", "mtp-*", "eagle3-*",
                                             "dflash-*", "dspark-*",  ".*"};
    for (size_t i = 0; i < COUNT_OF(companions); i++)
        if (fnmatch(companions[i], base_name(name), 0) == 0)
            return false;
    return fnmatch("*.gguf", name, 0) == 0 &&
           (fnmatch(PART_PATTERN, name, 0) != 0 || fnmatch(FIRST_PART, name, 0) == 0);
}

bool gguf_any_model(const json_t *names)
{
    json_entry *entry = json_first(names);
    while (entry && !is_model(json_key(entry)))
        entry = json_next(entry);
    return entry;
}

static bool add_parts(const char *name, json_t *chosen)
{
    if (fnmatch(PART_PATTERN, name, 0) != 0)
        return json_object_set_new(chosen, name, json_null()) == 0 || failure("out of memory");
    int stem = (int)(strlen(name) - strlen("00001-of-00009.gguf"));
    const char *rest = name + stem + strlen("00001");
    bool ok = true;
    for (long part = 1, count = strtol(rest + strlen("-of-"), NULL, 10); ok && (part == 1 || part <= count);
         part++) {
        char *own = format_text("%.*s%05ld%s", stem, name, part, rest);
        ok = own && (json_object_set_new(chosen, own, json_null()) == 0 || failure("out of memory"));
        free(own);
    }
    return ok;
}

/* Q4_K is not in Q4_K_M, nor F16 in BF16. */
static bool has_tag(const char *name, const char *tag)
{
    for (const char *at = name; (at = strcasestr(at, tag)); at++)
        if ((at == name || strchr("-._/", at[-1])) && at[strlen(tag)] && strchr("-./", at[strlen(tag)]))
            return true;
    return false;
}

/* The shortest name wins, so that Q4_K_M is not UD-Q4_K_M where both are there. */
static bool comes_first(const char *name, const char *best)
{
    return !best || strlen(name) < strlen(best) || (strlen(name) == strlen(best) && strcmp(name, best) < 0);
}

static const char *find_tagged(const json_t *names, const char *tag)
{
    const char *best = NULL;
    for (json_entry *entry = json_first(names); entry; entry = json_next(entry)) {
        const char *name = json_key(entry);
        if (is_model(name) && (!tag || has_tag(name, tag)) && comes_first(name, best))
            best = name;
    }
    return best;
}

/* A file's name in lower case, without the words for its quantisation, its part and its role. */
struct name_stem {
    char text[NAME_MAX + 2];
};

static struct name_stem stem_of(const char *name)
{
    static const char *const others[] = {"gguf", "mmproj", "mtp",  "model",    "ud",
                                         "i1",   "of",     DIGITS, "q[1-8]_*", "[it]q[1-4]_*",
                                         "f16",  "f32",    "bf16", "fp16",     "??fp4*"};
    struct name_stem stem = {""};
    char words[NAME_MAX + 1], *rest;
    snprintf(words, sizeof words, "%s", base_name(name));
    size_t length = 0;
    for (char *word = strtok_r(words, "-.", &rest); word; word = strtok_r(NULL, "-.", &rest)) {
        size_t i = 0;
        while (i < COUNT_OF(others) && fnmatch(others[i], word, FNM_CASEFOLD) != 0)
            i++;
        if (i == COUNT_OF(others))
            length += (size_t)snprintf(stem.text + length, sizeof stem.text - length, "%s-", word);
    }
    return stem;
}

/* Another model's vision tower may fit and give nonsense. So a sidecar has the model's stem, or where all
 * models have the same, its start or none. */
static bool belongs_to(const char *sidecar, const char *model, const json_t *names)
{
    const struct name_stem own = stem_of(sidecar), wanted = stem_of(model);
    bool alone = true;
    for (json_entry *entry = json_first(names); entry && alone; entry = json_next(entry))
        alone = !is_model(json_key(entry)) || strcasecmp(stem_of(json_key(entry)).text, wanted.text) == 0;
    return strncasecmp(own.text, wanted.text, strlen(own.text) + !alone) == 0;
}

static bool add_sidecar(const char *name, json_t *chosen)
{
    return !name || json_object_set_new(chosen, name, json_true()) == 0 || failure("out of memory");
}

/* Of several, it takes the first that has one of these tags. */
static const char *find_sidecar(const json_t *names, const char *model, const char *pattern,
                                const char *const tags[static 2])
{
    const char *best[3] = {0};
    for (json_entry *entry = json_first(names); entry; entry = json_next(entry)) {
        const char *name = json_key(entry);
        size_t rank = has_tag(name, tags[0]) ? 0 : has_tag(name, tags[1]) ? 1 : 2;
        if (fnmatch(pattern, base_name(name), FNM_PERIOD) == 0 && comes_first(name, best[rank]) &&
            belongs_to(name, model, names))
            best[rank] = name;
    }
    return best[0] ? best[0] : best[1] ? best[1] : best[2];
}

static bool add_files(const json_t *names, const char *model, json_t *chosen)
{
    static const char *const floats[] = {"F16", "BF16"}, *const small[] = {"Q8_0", "Q4_0"};
    if (!add_parts(model, chosen))
        return false;
    const char *first = json_key(json_first(chosen));
    return !is_model(first) || (add_sidecar(find_sidecar(names, first, "*mmproj*.gguf", floats), chosen) &&
                                add_sidecar(find_sidecar(names, first, "mtp-*.gguf", small), chosen));
}

size_t gguf_count_sidecars(const json_t *chosen)
{
    size_t count = 0;
    for (json_entry *entry = json_first(chosen); entry; entry = json_next(entry))
        count += json_is_true(json_get(chosen, json_key(entry)));
    return count;
}

static const char *find_variant(const json_t *names, const char *variant)
{
    if (variant)
        return json_get(names, variant) ? variant : find_tagged(names, variant);
    const char *found = find_tagged(names, "Q4_K_M");
    found = found ? found : find_tagged(names, "Q8_0");
    return found ? found : find_tagged(names, NULL);
}

bool gguf_choose(const json_t *names, const char *variant, const char *place, json_t *chosen)
{
    const char *found = find_variant(names, variant);
    if (found)
        return add_files(names, found, chosen);
    error_set("%s has no GGUF file for '%.200s'%s", place, variant ? variant : "",
              gguf_any_model(names) ? "; it has" : "");
    for (json_entry *entry = json_first(names); entry; entry = json_next(entry))
        if (is_model(json_key(entry)))
            error_set("%s %s", error_message(), base_name(json_key(entry)));
    return false;
}

static bool open_chosen(const char *folder, json_t *chosen, struct store **store)
{
    for (json_entry *entry = json_first(chosen); entry; entry = json_next(entry))
        if (!file_exists_in(folder, json_key(entry)))
            return failure("%s lacks the part %s", folder, json_key(entry));
    return (*store = store_of_gguf(folder, chosen, gguf_count_sidecars(chosen)));
}

static bool add_name(void *names, const char *path, const char *name)
{
    (void)path;
    return json_object_set_new(names, name, json_null()) == 0 || failure("out of memory");
}

/* A folder that cannot be listed has no sidecars. */
static bool open_file(const char *path, struct store **store)
{
    char *folder = folder_of(path);
    json_t *names = json_new_object(), *chosen = json_new_object();
    bool ok = folder && (access(folder, R_OK) != 0 || folder_visit(folder, "*.gguf", add_name, names)) &&
              add_files(names, base_name(path), chosen) && open_chosen(folder, chosen, store);
    json_decref(chosen);
    json_decref(names);
    free(folder);
    return ok;
}

bool gguf_is_file(const char *path)
{
    char magic[4] = "";
    FILE *file = fnmatch("*.gguf", path, 0) == 0 ? NULL : fopen(path, "rb");
    bool found = file && fread(magic, 1, sizeof magic, file) && memcmp(magic, "GGUF", sizeof magic) == 0;
    if (file)
        fclose(file);
    return found || fnmatch("*.gguf", path, 0) == 0;
}

/* One that lacks the variant fails only if the user named it. */
static bool open_folder(const char *folder, const char *variant, bool named, struct store **store)
{
    json_t *names = json_new_object(), *others = json_new_object(), *chosen = json_new_object();
    bool ok = folder_visit(folder, "*.gguf", add_name, names) &&
              folder_visit(folder, "model*.safetensors", add_name, others);
    if (ok && (variant ? named || find_variant(names, variant)
                       : gguf_any_model(names) && !json_object_size(others)))
        ok = gguf_choose(names, variant, folder, chosen) && open_chosen(folder, chosen, store);
    json_decref(chosen);
    json_decref(others);
    json_decref(names);
    return ok;
}

/* The blob of a manifest's layer of this kind, if it has one. */
static bool add_blob(const json_t *manifest, const char *kind, json_t *chosen)
{
    const json_t *layers = json_member(manifest, "layers");
    for (size_t i = 0; i < json_array_size(layers); i++) {
        const json_t *layer = json_array_get(layers, i);
        const char *digest = json_text(layer, "digest");
        if (!json_text_is(layer, "mediaType", kind) || !digest || !strchr(digest, ':') || strchr(digest, '/'))
            continue;
        char *name = format_text("sha256-%s", strchr(digest, ':') + 1);
        bool ok = name && (json_object_size(chosen) ? add_sidecar : add_parts)(name, chosen);
        free(name);
        return ok;
    }
    return true;
}

/* Its manifests are by registry, namespace, name and tag, and name blobs by their hashes. */
static bool open_in_ollama(const char *root, const char *name, const char *tag, struct store **store)
{
    char *blobs = format_text("%s/blobs", root);
    char *pattern = format_text("%s/manifests/*/%s%s/%s", root, strchr(name, '/') ? "" : "library/", name,
                                tag ? tag : "latest");
    glob_t found = {0};
    bool ok = blobs && pattern,
         known = ok && glob(pattern, 0, NULL, &found) == 0 && file_exists(found.gl_pathv[0]);
    json_t *manifest = known ? json_read(found.gl_pathv[0]) : NULL, *chosen = json_new_object();
    ok = ok && (!known || manifest) && add_blob(manifest, "application/vnd.ollama.image.model", chosen);
    if (ok && json_object_size(chosen))
        ok = add_blob(manifest, "application/vnd.ollama.image.projector", chosen) &&
             open_chosen(blobs, chosen, store);
    json_decref(chosen);
    json_decref(manifest);
    globfree(&found);
    free(pattern);
    free(blobs);
    return ok;
}

static bool open_in_apps(const char *name, const char *variant, struct store **store)
{
    const char *home = getenv("HOME") ? getenv("HOME") : "", *own = getenv("OLLAMA_MODELS");
    char *studio = format_text("%s/.lmstudio/models/%s", home, name);
    char *ollama = own && *own ? format_text("%s", own) : format_text("%s/.ollama/models", home);
    bool ok = studio && ollama &&
              (!strchr(name, '/') || !folder_exists(studio) || open_folder(studio, variant, false, store)) &&
              (*store || open_in_ollama(ollama, name, variant, store)) &&
              (*store || open_in_ollama("/usr/share/ollama/.ollama/models", name, variant, store));
    free(studio);
    free(ollama);
    return ok;
}

bool gguf_find_local(const char *model, struct store **store)
{
    *store = NULL;
    if (folder_exists(model))
        return open_folder(model, NULL, true, store);
    if (file_exists(model))
        return !gguf_is_file(model) || open_file(model, store);
    const char *colon = strrchr(model, ':'), *variant = colon ? colon + 1 : NULL;
    char *name = format_text("%.*s", (int)(colon ? (size_t)(colon - model) : strlen(model)), model);
    bool is_id = name && is_plain_path(model) && !strpbrk(model, "*?[@");
    bool ok = name && (folder_exists(name) ? open_folder(name, variant, true, store)
                                           : !is_id || open_in_apps(name, variant, store));
    free(name);
    return ok;
}
