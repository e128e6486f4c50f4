#include "text/tokenizer/parts.h"

#include "base/memory.h"

bool parts_collect(struct parts *parts, const json_t *section, const char *list_key)
{
    if (!section)
        return true;
    if (!json_text(section, "type"))
        return failure("a part has no \"type\"");
    if (!part_is(section, "Sequence")) {
        if (parts->count == MOST_PARTS)
            return failure("there are more than %d parts", MOST_PARTS);
        parts->items[parts->count++] = section;
        return true;
    }
    const json_t *list = json_member(section, list_key);
    bool ok = json_is_array(list) || failure("Sequence needs the list \"%s\"", list_key);
    for (size_t i = 0; ok && i < json_array_size(list); i++)
        ok = parts_collect(parts, json_array_get(list, i), list_key);
    return ok;
}

bool part_is(const json_t *part, const char *type)
{
    return json_text_is(part, "type", type);
}

bool part_refuse(const json_t *part)
{
    return failure("the type %s is not supported", json_text(part, "type"));
}

bool part_flag(const json_t *part, const char *key, bool otherwise)
{
    const json_t *flag = json_member(part, key);
    return flag ? json_is_true(flag) : otherwise;
}

bool part_text(const json_t *part, const char *key, struct span *text)
{
    const json_t *value = json_member(part, key);
    *text = (struct span){json_string_value(value), json_string_length(value)};
    return text->data || failure("\"%s\" must be a string", key);
}

bool part_metaspace(const json_t *part, struct span *mark, enum prepend *prepend)
{
    static const char *const schemes[] = {"always", "first", "never"};
    if (!part_text(part, "replacement", mark))
        return false;
    size_t end = 0;
    if (mark->size)
        character_next(*mark, &end);
    if (end == 0 || end != mark->size)
        return failure("Metaspace's replacement must be one character");
    const char *scheme = json_text(part, "prepend_scheme");
    *prepend = part_flag(part, "add_prefix_space", true) ? PREPEND_ALWAYS : PREPEND_NEVER;
    for (size_t i = 0; i < COUNT_OF(schemes); i++) {
        if (json_text_is(part, "prepend_scheme", schemes[i])) {
            *prepend = (enum prepend)i;
            return true;
        }
    }
    return !scheme || failure("the prepend_scheme %s is not supported", scheme);
}
