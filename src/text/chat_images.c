#include "text/chat_images.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json_fields.h"
#include "base/memory.h"

enum { NUMBER_DIGITS = 4 };

/* NULL if it has none. */
static json_t *source_of(const json_t *part)
{
    static const char *const keys[] = {"image_url", "source", "image", "url", "path"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_t *member = json_member(part, keys[i]);
        if (json_text(member, "data"))
            return json_pack("s+", "data:;base64,", json_text(member, "data"));
        member = json_is_object(member) ? json_member(member, "url") : member;
        if (json_is_string(member))
            return json_incref(member);
    }
    return NULL;
}

static bool is_image(const json_t *part)
{
    const char *type = type_of(part, "");
    return strcmp(type, "image") == 0 || strcmp(type, "image_url") == 0 || strcmp(type, "input_image") == 0;
}

json_t *chat_images_mark(const struct chat_images *images, size_t index)
{
    return json_sprintf("%s%0*zu", images->mark, NUMBER_DIGITS, index);
}

static bool start(struct chat_images *images)
{
    uint64_t secret[2];
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    randombytes_buf(secret, sizeof secret);
    snprintf(images->mark, sizeof images->mark, "image%016llx%016llx", (unsigned long long)secret[0],
             (unsigned long long)secret[1]);
    return (images->taken = json_new_array());
}

static bool take_part(struct chat_images *images, json_t *parts, size_t place)
{
    size_t index = json_array_size(images->taken);
    if (index == MOST_CHAT_IMAGES)
        return failure("the messages have more than the limit of %d images", MOST_CHAT_IMAGES);
    return (images->taken || start(images)) &&
           list_add(images->taken, json_pack("{s:o, s:o*}", "name", json_sprintf("image %zu", index + 1),
                                             "source", source_of(json_array_get(parts, place)))) &&
           (json_array_set_new(
                parts, place,
                json_pack("{s:s, s:o}", "type", "text", "text", chat_images_mark(images, index))) == 0 ||
            failure("out of memory for an image"));
}

bool chat_images_take(struct chat_images *images, const json_t *messages)
{
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *parts = json_member(json_array_get(messages, i), "content");
        for (size_t place = 0; place < json_array_size(parts); place++)
            if (is_image(json_array_get(parts, place)) && !take_part(images, parts, place))
                return false;
    }
    return true;
}

void chat_images_free(struct chat_images *images)
{
    json_decref(images->taken);
    json_decref(images->rendered);
}

/* The next whole mark, or NULL. */
static const char *find_mark(const struct chat_images *images, const char *text, const char *end)
{
    size_t size = strlen(images->mark);
    const char *mark = memmem(text, end - text, images->mark, size);
    return mark && (size_t)(end - mark) >= size + NUMBER_DIGITS ? mark : NULL;
}

static bool add_text(json_t *parts, const char *text, const char *end)
{
    return text == end ||
           list_add(parts, json_pack("{s:s, s:o}", "type", "text", "text", json_of_bytes(text, end - text)));
}

/* Appends the parts that a text is made of. */
static bool split_text(struct chat_images *images, const json_t *string, json_t *parts)
{
    const char *text = json_string_value(string), *end = text + json_string_length(string);
    for (const char *mark; (mark = find_mark(images, text, end));) {
        char digits[NUMBER_DIGITS + 1] = "";
        memcpy(digits, mark + strlen(images->mark), NUMBER_DIGITS);
        if (!add_text(parts, text, mark) || !list_add(parts, json_pack("{s:s}", "type", "image")) ||
            !list_add(images->rendered,
                      json_incref(json_array_get(images->taken, strtoul(digits, NULL, 10)))))
            return false;
        text = mark + strlen(images->mark) + NUMBER_DIGITS;
    }
    return add_text(parts, text, end);
}

static bool restore_message(struct chat_images *images, json_t *message)
{
    json_t *content = json_member(message, "content"), *parts = json_new_array();
    size_t before = json_array_size(images->rendered);
    bool ok = !json_is_string(content) || split_text(images, content, parts);
    for (size_t i = 0; ok && i < json_array_size(content); i++) {
        json_t *part = json_array_get(content, i), *text = json_member(part, "text");
        ok = json_is_string(text) ? split_text(images, text, parts) : list_add(parts, json_incref(part));
    }
    if (ok && json_array_size(images->rendered) > before && json_text_is(message, "role", "user"))
        ok = json_object_set(message, "content", parts) == 0 || failure("out of memory for an image");
    json_decref(parts);
    return ok;
}

bool chat_images_restore_parts(struct chat_images *images, const json_t *messages)
{
    json_decref(images->rendered);
    images->rendered = json_new_array();
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!restore_message(images, json_array_get(messages, i)))
            return false;
    return true;
}

bool chat_images_remain(const struct chat_images *images, const struct buffer *prompt)
{
    return prompt->size && find_mark(images, prompt->data, prompt->data + prompt->size);
}

bool chat_images_replace_marks(const struct chat_images *images, const char *placeholder,
                               struct buffer *prompt)
{
    struct buffer replaced = {0};
    const char *text = prompt->data, *end = text + prompt->size;
    for (const char *mark; (mark = find_mark(images, text, end));
         text = mark + strlen(images->mark) + NUMBER_DIGITS) {
        buffer_append(&replaced, text, mark - text);
        buffer_append_text(&replaced, placeholder);
    }
    buffer_append(&replaced, text, end - text);
    buffer_free(prompt);
    *prompt = replaced;
    return !replaced.failed;
}
