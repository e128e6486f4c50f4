/* Which keywords there are, and how their values are read. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "text/grammar/schema.h"

enum { DEEPEST_SEARCH = 32, TYPE_COUNT = 7 };

static bool is_schema(const json_t *value)
{
    return json_is_object(value) || json_is_boolean(value);
}

static bool is_count(const json_t *value)
{
    double number = json_number_value(value);
    return json_is_number(value) && number >= 0 && number == floor(number);
}

static bool is_name(const json_t *value)
{
    return json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value);
}

static bool are_names(const json_t *list)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!is_name(json_array_get(list, i)))
            return false;
    return json_is_array(list);
}

static unsigned type_named(const json_t *name)
{
    static const char *const names[] = {"null", "boolean", "integer", "number", "string", "array", "object"};
    for (size_t i = 0; i < TYPE_COUNT; i++)
        if (span_equals(schema_span(name), (struct span){names[i], strlen(names[i])}))
            return 1 << i == TYPE_FRACTION ? TYPE_NUMBER : 1 << i;
    return 0;
}

static bool are_types(const json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!type_named(json_array_get(value, i)))
            return false;
    return json_is_array(value) ? json_array_size(value) <= TYPE_COUNT : type_named(value);
}

/* For keywords that are supported only where they say nothing. */
static bool is_true(const json_t *value)
{
    return json_is_true(value) || (json_is_object(value) && json_object_size(value) == 0);
}

enum {
    TEXT = 1 << JSON_STRING,
    LIST = 1 << JSON_ARRAY,
    MAP = 1 << JSON_OBJECT,
    NUMBER = 1 << JSON_INTEGER | 1 << JSON_REAL,
    FLAG = 1 << JSON_TRUE | 1 << JSON_FALSE,
};

/* Any other keyword is an annotation, as the specification says. */
static const struct keyword {
    const char *name;
    const char *wanted; /* NULL if what does not pass is valid, but not supported */
    unsigned about;     /* types */
    unsigned kinds;     /* of JSON that pass */
    bool (*passes)(const json_t *value);
} keywords[] = {
    {"$ref", "a string", 0, 0, is_name},
    {"allOf", "a list", 0, LIST, NULL},
    {"anyOf", "a list", 0, LIST, NULL},
    {"oneOf", "a list", 0, LIST, NULL},
    {"enum", "a list", 0, LIST, NULL},
    {"type", "a type of JSON or a list of them", TYPE_ANY, 0, are_types},
    {"nullable", "true or false", 0, FLAG, NULL},
    {"minLength", "a count", TYPE_STRING, 0, is_count},
    {"maxLength", "a count", TYPE_STRING, 0, is_count},
    {"pattern", "a string", TYPE_STRING, TEXT, NULL},
    {"format", "a string", TYPE_STRING, 0, is_name},
    {"minimum", "a number", TYPE_NUMBER, NUMBER, NULL},
    {"maximum", "a number", TYPE_NUMBER, NUMBER, NULL},
    {"exclusiveMinimum", "a number", TYPE_NUMBER, NUMBER | FLAG, NULL},
    {"exclusiveMaximum", "a number", TYPE_NUMBER, NUMBER | FLAG, NULL},
    {"multipleOf", "a number", TYPE_NUMBER, NUMBER, NULL},
    {"items", "a schema", TYPE_ARRAY, LIST, is_schema},
    {"prefixItems", "a list", TYPE_ARRAY, LIST, NULL},
    {"additionalItems", "a schema", TYPE_ARRAY, 0, is_schema},
    {"minItems", "a count", TYPE_ARRAY, 0, is_count},
    {"minContains", "a count", 0, 0, is_count},
    {"maxItems", "a count", TYPE_ARRAY, 0, is_count},
    {"properties", "an object", TYPE_OBJECT, MAP, NULL},
    {"required", "a list of names", TYPE_OBJECT, 0, are_names},
    {"additionalProperties", "a schema", TYPE_OBJECT, 0, is_schema},
    {"propertyNames", "a schema", TYPE_OBJECT, 0, is_schema},
    {"minProperties", "a count", TYPE_OBJECT, 0, is_count},
    {"maxProperties", "a count", TYPE_OBJECT, 0, is_count},
    {"patternProperties", "an object", TYPE_OBJECT, MAP, NULL},
    {"uniqueItems", "true or false", TYPE_ARRAY, FLAG, NULL},
    {NOT_PATTERN, "a string", TYPE_STRING, TEXT, NULL},
    {NOT_STRINGS, "an object", TYPE_STRING, MAP, NULL},
    {"not", "a schema", 0, 0, is_schema},
    {"if", "a schema", 0, 0, is_schema},
    {"contains", "a schema", 0, 0, is_schema},
    {"dependencies", "an object", 0, MAP, NULL},
    {"dependentRequired", "an object", 0, MAP, NULL},
    {"dependentSchemas", "an object", 0, MAP, NULL},
    {"unevaluatedItems", .passes = is_true},
    {"unevaluatedProperties", .passes = is_true},
    {.name = "maxContains"},
    {.name = "$dynamicRef"},
    {.name = "$recursiveRef"},
};

/* How much there is to read in a value, short of the schemas within it. */
static size_t extent_of(const json_t *value)
{
    size_t extent = json_string_length(value);
    for (size_t i = 0; i < json_array_size(value); i++)
        extent += 1 + json_string_length(json_array_get(value, i));
    return extent;
}

bool schema_check(struct compiler *compiler, struct schema_part *part)
{
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)part->schema, name, value)
    {
        const struct keyword *keyword = keywords, *end = keywords + COUNT_OF(keywords);
        while (keyword < end && strcmp(keyword->name, name) != 0)
            keyword++;
        if (!rules_spend(compiler->grammar, COUNT_OF(keywords) + (keyword < end ? extent_of(value) : 0)))
            return false;
        if (keyword == end || json_is_null(value))
            continue;
        if (!(keyword->kinds >> json_typeof(value) & 1) && !(keyword->passes && keyword->passes(value)))
            return keyword->wanted ? schema_refuse(compiler, part, name, "must be %s", keyword->wanted)
                                   : schema_refuse(compiler, part, name, "is not supported");
        part->hints |= keyword->about;
    }
    return true;
}

unsigned schema_types(const json_t *schema)
{
    const json_t *type = json_member(schema, "type");
    if (!type || json_array_size(type) > TYPE_COUNT)
        return TYPE_ANY;
    unsigned types = type_named(type);
    for (size_t i = 0; i < json_array_size(type); i++)
        types |= type_named(json_array_get(type, i));
    return types | (json_is_true(json_member(schema, "nullable")) ? TYPE_NULL : 0);
}

unsigned schema_type_of(const json_t *value)
{
    static const unsigned types[] = {
        [JSON_OBJECT] = TYPE_OBJECT,   [JSON_ARRAY] = TYPE_ARRAY,   [JSON_STRING] = TYPE_STRING,
        [JSON_INTEGER] = TYPE_INTEGER, [JSON_REAL] = TYPE_FRACTION, [JSON_TRUE] = TYPE_BOOLEAN,
        [JSON_FALSE] = TYPE_BOOLEAN,   [JSON_NULL] = TYPE_NULL,
    };
    bool whole = json_is_real(value) && json_number_value(value) == floor(json_number_value(value));
    return whole ? TYPE_INTEGER : types[json_typeof(value)];
}

/* Undoes the escapes of a URI and of a JSON pointer, up to the next slash. */
static const char *read_segment(const char *at, char *name)
{
    for (; *at && *at != '/'; at++) {
        if (at[0] == '%' && strspn(at + 1, "0123456789abcdefABCDEF") >= 2) {
            *name++ = strtol((char[]){at[1], at[2], 0}, NULL, 16);
            at += 2;
        } else if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) {
            *name++ = *++at == '0' ? '~' : '/';
        } else {
            *name++ = *at;
        }
    }
    *name = '\0';
    return at;
}

const json_t *schema_resolve(struct compiler *compiler, const json_t *reference)
{
    char name[1024];
    if (json_string_length(reference) >= sizeof name || !is_name(reference) ||
        !rules_spend(compiler->grammar, json_string_length(reference)))
        return NULL;
    const char *at = json_string_value(reference);
    const json_t *schema = *at++ == '#' ? compiler->root : NULL;
    while (schema && *at == '/') {
        at = read_segment(at + 1, name);
        bool index = json_is_array(schema) && *name && !name[strspn(name, "0123456789")];
        schema = index ? json_array_get(schema, strtoul(name, NULL, 10)) : json_get(schema, name);
    }
    return schema && !*at ? schema : NULL;
}

static const json_t *search(struct compiler *compiler, const json_t *schema, const char *keyword,
                            size_t depth)
{
    if (!schema || depth == DEEPEST_SEARCH || !rules_spend(compiler->grammar, 8))
        return NULL;
    if (json_get(schema, keyword))
        return schema;
    const json_t *all = json_member(schema, "allOf");
    const json_t *found =
        search(compiler, schema_resolve(compiler, json_member(schema, "$ref")), keyword, depth + 1);
    for (size_t i = 0; !found && i < json_array_size(all) && rules_spend(compiler->grammar, 1); i++)
        found = search(compiler, json_array_get(all, i), keyword, depth + 1);
    return found;
}

const json_t *schema_with(struct compiler *compiler, const json_t *schema, const char *keyword)
{
    return search(compiler, schema, keyword, 0);
}

static size_t tightest(const struct compiler *compiler, const char *keyword, size_t count,
                       size_t (*pick)(size_t, size_t))
{
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *value = json_member(compiler->parts[i]->schema, keyword);
        if (value)
            count = pick(count, fmin(json_number_value(value), UNLIMITED));
    }
    return count;
}

bool schema_any_has(const struct compiler *compiler, const char *keyword)
{
    for (size_t i = 0; i < compiler->count; i++)
        if (json_member(compiler->parts[i]->schema, keyword))
            return true;
    return false;
}

size_t schema_least(const struct compiler *compiler, const char *keyword)
{
    return tightest(compiler, keyword, 0, larger);
}

size_t schema_most(const struct compiler *compiler, const char *keyword)
{
    return tightest(compiler, keyword, UNLIMITED, smaller);
}
