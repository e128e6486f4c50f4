#include "text/tokenizer/listed.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

/* A token is a string, or an object with its flags. */
static bool add_token(json_t *tokens, const json_t *token, bool special, bool replaces)
{
    const json_t *content = json_is_object(token) ? json_member(token, "content") : token;
    if (!json_is_string(content))
        return true;
    /* A key cannot hold NUL, and a text in JSON can. */
    char *key = json_dumps(content, JSON_COMPACT);
    bool ok = key;
    if (ok && (replaces || !json_get(tokens, key))) {
        special = special || json_is_true(json_member(token, "special"));
        json_t *entry = json_pack("{s:O, s:b}", "content", content, "normalized", !special);
        ok = entry && (!json_is_object(token) || json_object_update(entry, token) == 0);
        json_object_set_new(entry, "special", json_boolean(special));
        ok = json_object_set_new(tokens, key, entry) == 0 && ok;
    }
    free(key);
    return ok || failure("out of memory");
}

struct numbered {
    long long id;
    const json_t *token;
};

static int compare_ids(const void *first, const void *second)
{
    const struct numbered *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

/* `decoder` has tokens by their ids, which only give the order. */
static bool add_decoder(json_t *tokens, const json_t *decoder, bool replaces)
{
    struct numbered *list = allocate(json_object_size(decoder) + 1, sizeof *list);
    size_t count = 0;
    for (json_entry *entry = json_first(decoder); list && entry; entry = json_next(entry))
        list[count++] = (struct numbered){strtoll(json_key(entry), NULL, 10), json_value(entry)};
    bool ok = list;
    if (ok)
        qsort(list, count, sizeof *list, compare_ids);
    for (size_t i = 0; ok && i < count; i++)
        ok = add_token(tokens, list[i].token, false, replaces);
    deallocate(list);
    return ok;
}

static bool add_special_tokens(json_t *tokens, const json_t *config)
{
    static const char *const usual[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(usual); i++)
        ok = add_token(tokens, json_member(config, usual[i]), true, false);
    const json_t *extra = json_member(config, "extra_special_tokens");
    for (json_entry *entry = json_first(extra); ok && entry; entry = json_next(entry))
        ok = add_token(tokens, json_value(entry), true, false);
    for (json_entry *entry = json_first(config); ok && entry; entry = json_next(entry))
        if (fnmatch("*_token", json_key(entry), 0) == 0)
            ok = add_token(tokens, json_value(entry), true, false);
    extra = json_array_size(extra) ? extra : json_member(config, "additional_special_tokens");
    for (size_t i = 0; ok && i < json_array_size(extra); i++)
        ok = add_token(tokens, json_array_get(extra, i), true, false);
    return ok;
}

/* Before added_tokens_decoder, two more files said the same. */
static bool add_older_files(json_t *tokens, const char *folder, const json_t *config)
{
    json_t *ids = json_read_object(folder, "added_tokens.json", false), *decoder = json_new_object();
    json_t *map = ids ? json_read_object(folder, "special_tokens_map.json", false) : NULL;
    json_t *merged = map ? json_copy(config) : NULL;
    bool ok = merged && json_object_update(merged, map) == 0;
    for (json_entry *entry = json_first(ids); ok && entry; entry = json_next(entry)) {
        char id[24];
        snprintf(id, sizeof id, "%lld", json_integer_value(json_value(entry)));
        ok = json_object_set_new(decoder, id, json_of_text(json_key(entry))) == 0;
    }
    ok = ok && add_decoder(tokens, decoder, false) && add_special_tokens(tokens, merged);
    json_decref(merged);
    json_decref(map);
    json_decref(decoder);
    json_decref(ids);
    return ok;
}

json_t *listed_tokens(const char *folder, const json_t *config, const json_t *own)
{
    json_t *tokens = json_new_object();
    bool ok = !own || json_is_array(own) || failure("added_tokens must be a list");
    for (size_t i = 0; ok && i < json_array_size(own); i++) {
        const json_t *entry = json_array_get(own, i);
        ok = json_text(entry, "content")
                 ? add_token(tokens, entry, false, true)
                 : failure("added_tokens, entry %zu: \"content\" must be a string", i + 1);
    }
    const json_t *decoder = json_member(config, "added_tokens_decoder");
    if (ok && decoder)
        ok = add_decoder(tokens, decoder, true) && add_special_tokens(tokens, config);
    else if (ok)
        ok = add_older_files(tokens, folder, config);
    if (!ok)
        json_decref(tokens);
    return ok ? tokens : NULL;
}
