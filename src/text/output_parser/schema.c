#include "text/output_parser/schema.h"

#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"

enum { MOST_VISITS = 512 }; /* for one value, since references may loop or multiply */

const json_t *tool_function(const json_t *tool)
{
    const json_t *function = json_member(tool, "function");
    return function ? function : tool;
}

const json_t *tool_find(const json_t *tools, struct span name)
{
    for (size_t i = 0; name.size && i < json_array_size(tools); i++) {
        const json_t *function = tool_function(json_array_get(tools, i));
        if (span_equals(span_of_json(json_member(function, "name")), name))
            return function;
    }
    return NULL;
}

const json_t *reference_target(const json_t *schema, const json_t *root)
{
    const char *at = json_text(schema, "$ref");
    if (!at || *at++ != '#')
        return NULL;
    while (root && *at == '/') {
        char key[256];
        size_t size = 0;
        for (at++; *at && *at != '/' && size + 1 < sizeof key; at++)
            key[size++] = *at == '~' && at[1] ? (*++at == '1' ? '/' : '~') : *at;
        key[size] = '\0';
        root = json_is_array(root) ? json_array_get(root, strtoul(key, NULL, 10)) : json_get(root, key);
    }
    return *at ? NULL : root;
}

struct query {
    const json_t *root;
    const struct descent *end;
    struct span text;
    size_t visits;
};

static unsigned type_named(const json_t *name)
{
    static const struct {
        const char *name;
        unsigned type;
    } types[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; json_is_string(name) && i < COUNT_OF(types); i++)
        if (strcmp(json_string_value(name), types[i].name) == 0)
            return types[i].type;
    return TYPE_ANY;
}

static unsigned type_of(const json_t *value)
{
    static const unsigned types[] = {
        [JSON_OBJECT] = TYPE_OBJECT,   [JSON_ARRAY] = TYPE_ARRAY, [JSON_STRING] = TYPE_STRING,
        [JSON_INTEGER] = TYPE_INTEGER, [JSON_REAL] = TYPE_NUMBER, [JSON_TRUE] = TYPE_BOOLEAN,
        [JSON_FALSE] = TYPE_BOOLEAN,   [JSON_NULL] = TYPE_NULL};
    return value ? types[json_typeof(value)] : TYPE_ANY;
}

static unsigned own_types(const json_t *schema, struct span text)
{
    const json_t *names = json_member(schema, "type"), *values = json_member(schema, "enum");
    unsigned named = json_is_array(names) ? 0 : type_named(names), listed = values ? 0 : TYPE_ANY;
    for (size_t i = 0; i < json_array_size(names); i++)
        named |= type_named(json_array_get(names, i));
    for (size_t i = 0; i < json_array_size(values); i++) {
        const json_t *value = json_array_get(values, i);
        if (text.data && json_is_string(value) && span_equals(span_of_json(value), text))
            return TYPE_STRING;
        listed |= type_of(value);
    }
    unsigned nullable = json_is_true(json_member(schema, "nullable")) ? TYPE_NULL : 0;
    return (named & listed & type_of(json_get(schema, "const"))) | nullable;
}

static const json_t *inner_schema(const json_t *schema, struct descent step)
{
    if (step.key) {
        const json_t *property = json_member(json_member(schema, "properties"), step.key);
        bool decided = property || json_member(schema, "patternProperties");
        return decided ? property : json_member(schema, "additionalProperties");
    }
    const json_t *item = json_array_get(json_member(schema, "prefixItems"), step.index),
                 *items = json_member(schema, "items");
    return item ? item : json_is_array(items) ? json_array_get(items, step.index) : items;
}

static unsigned types_under(struct query *query, const json_t *schema, const struct descent *path)
{
    if (!json_is_object(schema) || ++query->visits > MOST_VISITS)
        return json_is_false(schema) ? 0 : TYPE_ANY;
    unsigned types = own_types(schema, path == query->end ? query->text : (struct span){0});
    if (path != query->end)
        types = types & (path->key ? TYPE_OBJECT : TYPE_ARRAY)
                    ? types_under(query, inner_schema(schema, *path), path + 1)
                    : 0;
    types &= types_under(query, reference_target(schema, query->root), path);
    const json_t *all = json_member(schema, "allOf"),
                 *choices[] = {json_member(schema, "anyOf"), json_member(schema, "oneOf")};
    for (size_t i = 0; i < json_array_size(all); i++)
        types &= types_under(query, json_array_get(all, i), path);
    for (size_t c = 0; c < COUNT_OF(choices); c++) {
        unsigned some = choices[c] ? 0 : TYPE_ANY;
        for (size_t i = 0; i < json_array_size(choices[c]); i++)
            some |= types_under(query, json_array_get(choices[c], i), path);
        types &= some;
    }
    return types;
}

unsigned argument_types(const json_t *root, const struct descent *path, size_t depth, struct span text)
{
    unsigned types = types_under(&(struct query){root, path + depth, text, 0}, root, path);
    return types ? types : TYPE_ANY;
}
