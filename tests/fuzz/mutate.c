#include "fuzz/mutate.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/random.h"

static size_t draw(struct mutator *mutator, size_t count)
{
    return random_bits(mutator->seed, mutator->draws++) % larger(count, 1);
}

static json_t *any_of(struct mutator *mutator, const json_t *list)
{
    return json_array_get(list, draw(mutator, json_array_size(list)));
}

static void learn(struct mutator *mutator, json_t *value)
{
    if (json_string_length(value) > 0 && json_string_length(value) < 40)
        json_array_append(mutator->words, value);
    for (size_t i = 0; i < json_array_size(value); i++)
        learn(mutator, json_array_get(value, i));
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member)
    {
        if (!json_get(mutator->values, key)) {
            json_object_set_new(mutator->values, key, json_new_array());
            json_array_append_new(mutator->keys, json_of_text(key));
            json_array_append_new(mutator->words, json_of_text(key));
        }
        json_array_append(json_get(mutator->values, key), member);
        learn(mutator, member);
    }
}

static void read_seed(struct mutator *mutator, const char *folder, const char *name)
{
    char *path = format_text("%s/%s", folder, name);
    struct buffer text = {0};
    require(path && file_read_text(path, LARGEST_INPUT, &text));
    json_object_set_new(mutator->seeds, name, json_of_bytes(text.data, text.size));
    struct input input = input_split(text.data, text.size);
    for (size_t i = 0; i < input.count; i++) {
        json_t *value = section_json(input.sections[i]);
        learn(mutator, value);
        json_decref(value);
    }
    input_free(&input);
    buffer_free(&text);
    free(path);
}

/* A dictionary is JSON, so it can offer values under their keys as well as words. */
static void read_dictionary(struct mutator *mutator, const char *target)
{
    char *path = format_text("%s/dictionaries/%s.json", FUZZ_FOLDER, target);
    json_t *dictionary = path && file_exists(path) ? json_read(path) : json_new_array();
    require(dictionary);
    learn(mutator, dictionary);
    json_decref(dictionary);
    free(path);
}

void mutator_open(struct mutator *mutator, const char *target)
{
    *mutator =
        (struct mutator){json_new_object(), json_new_array(), json_new_object(), json_new_array(), 0, 0};
    char *folder = format_text("%s/seeds/%s", FUZZ_FOLDER, target);
    struct dirent **entries;
    int count = folder ? scandir(folder, &entries, NULL, alphasort) : -1;
    require(count > 0);
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.')
            read_seed(mutator, folder, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    free(folder);
    read_dictionary(mutator, target);
}

void mutator_close(struct mutator *mutator)
{
    json_decref(mutator->seeds);
    json_decref(mutator->words);
    json_decref(mutator->values);
    json_decref(mutator->keys);
}

/* Mostly small, near `old`, or at the edge of some width. */
static json_int_t draw_integer(struct mutator *mutator, json_int_t old)
{
    uint64_t near = draw(mutator, 3) - 1, power = (uint64_t)1 << draw(mutator, 64);
    const uint64_t choices[] = {near,         draw(mutator, 9),  draw(mutator, 200),  (uint64_t)old + near,
                                power + near, (uint64_t)old * 2, (uint64_t)(old / 2), near - power};
    return (json_int_t)choices[draw(mutator, COUNT_OF(choices))];
}

/* Replaces a few bytes with nothing, a word, a number, a byte, or copies of some others. */
static void change_bytes(struct mutator *mutator, struct span old, struct buffer *text)
{
    size_t start = draw(mutator, old.size + 1), from = draw(mutator, old.size + 1);
    size_t end = draw(mutator, 2) ? start : start + draw(mutator, smaller(old.size - start, 8) + 1);
    size_t kind = draw(mutator, 8), length = draw(mutator, smaller(old.size - from, 40) + 1);
    const json_t *word = any_of(mutator, mutator->words);
    buffer_append(text, old.data, start);
    if (kind < 3)
        buffer_append(text, json_string_value(word), json_string_length(word));
    else if (kind == 3)
        buffer_print(text, "%lld", (long long)draw_integer(mutator, 0));
    else if (kind == 4)
        buffer_append(text, &(uint8_t){draw(mutator, 256)}, 1);
    for (size_t copies = kind == 5 ? 1 : kind == 6 ? draw(mutator, 40) : 0; copies > 0; copies--)
        buffer_append(text, old.data + from, length);
    buffer_append(text, old.data + end, old.size - end);
}

static json_t *change_string(struct mutator *mutator, struct span old)
{
    struct buffer text = {0};
    change_bytes(mutator, old, &text);
    json_t *changed = json_of_bytes(text.data, text.size);
    buffer_free(&text);
    return changed;
}

/* One that the seeds have under this key, or else under any. */
static json_t *known_value(struct mutator *mutator, const char *key)
{
    const json_t *known = key ? json_get(mutator->values, key) : NULL;
    const char *other = json_string_value(any_of(mutator, mutator->keys));
    return json_deep_copy(any_of(mutator, known ? known : json_get(mutator->values, other)));
}

static json_t *replacement(struct mutator *mutator, const char *key, json_t *old)
{
    static const char *const odd[] = {"null",  "true",   "false", "[]",   "{}",   "\"\"",       "0",
                                      "1e308", "1e-320", "-0.5",  "1e19", "1e39", "\"\\u0000\""};
    size_t kind = draw(mutator, 10);
    if (kind < 6 && json_is_number(old))
        return json_integer(draw_integer(mutator, json_integer_value(old)));
    if (kind < 4 && json_is_string(old))
        return change_string(mutator, (struct span){json_string_value(old), json_string_length(old)});
    if (kind < 5 && json_is_boolean(old))
        return json_boolean(json_is_false(old));
    if (kind == 8) {
        const char *text = odd[draw(mutator, COUNT_OF(odd))];
        return json_parse("a value", text, strlen(text));
    }
    if (kind == 7 && json_is_string(old))
        return json_copy(any_of(mutator, mutator->words));
    return known_value(mutator, kind == 9 ? NULL : key);
}

static json_t *change_value(struct mutator *mutator, const char *key, json_t *value);

static void change_array(struct mutator *mutator, json_t *array)
{
    size_t index = draw(mutator, json_array_size(array)), kind = draw(mutator, 10);
    json_t *item = json_array_get(array, index);
    if (!item || kind == 0)
        json_array_insert_new(array, index, known_value(mutator, NULL));
    else if (kind == 1)
        json_array_insert_new(array, index, json_deep_copy(any_of(mutator, array)));
    else if (kind == 2)
        json_array_remove(array, index);
    else
        json_array_set_new(array, index, change_value(mutator, NULL, item));
}

static void change_object(struct mutator *mutator, json_t *object)
{
    json_entry *entry = json_first(object);
    for (size_t skip = draw(mutator, json_object_size(object)); skip > 0; skip--)
        entry = json_next(entry);
    const char *key = json_key(entry), *other = json_string_value(any_of(mutator, mutator->keys));
    size_t kind = draw(mutator, 10);
    if (!entry || kind < 2)
        json_object_set_new(object, other, known_value(mutator, other));
    else if (kind == 2)
        json_object_del(object, key);
    else
        json_object_set_new(object, key, change_value(mutator, key, json_value(entry)));
}

/* Gives a new reference. */
static json_t *change_value(struct mutator *mutator, const char *key, json_t *value)
{
    if (!(json_is_array(value) || json_is_object(value)) || draw(mutator, 12) == 0)
        return replacement(mutator, key, value);
    (json_is_array(value) ? change_array : change_object)(mutator, value);
    return json_incref(value);
}

static void change_section(struct mutator *mutator, struct span old, struct buffer *text)
{
    json_t *value = json_parse("a section", old.data, old.size);
    json_t *changed = value && draw(mutator, 16) ? change_value(mutator, NULL, value) : NULL;
    if (json_is_array(changed) || json_is_object(changed))
        json_append(text, changed);
    else
        change_bytes(mutator, old, text);
    json_decref(changed);
    json_decref(value);
}

void mutate(struct mutator *mutator, uint64_t seed, struct buffer *text)
{
    mutator->seed = seed;
    mutator->draws = 0;
    struct input input = input_split(text->data, text->size);
    size_t chosen = draw(mutator, 3) ? draw(mutator, input.count) : 0;
    buffer_truncate(text, 0);
    for (size_t i = 0; i < input.count; i++) {
        buffer_append_text(text, i ? SECTION_BREAK : "");
        if (i == chosen)
            change_section(mutator, input.sections[i], text);
        else
            buffer_append(text, input.sections[i].data, input.sections[i].size);
    }
    buffer_truncate(text, smaller(text->size, LARGEST_INPUT));
    input_free(&input);
}
