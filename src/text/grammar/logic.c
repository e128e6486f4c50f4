/* Negation and implication, rewritten into choices. A value fails a schema if it fails any one keyword, so a
 * negation has a branch for each keyword whose failure can be described. Leaving out the others only narrows
 * it. */
#include "text/grammar/schema.h"

static const char *const DEPENDENCIES[] = {"dependencies", "dependentRequired", "dependentSchemas"};

static json_t *negated(const json_t *schema)
{
    return json_pack("{sO}", "not", schema);
}

static json_t *object_without(const char *name)
{
    return json_pack("{ss s{sb}}", "type", "object", "properties", name, false);
}

/* Integers are numbers too, so where they are allowed no number is sure to fail. */
static void add_other_types(json_t *branches, unsigned types)
{
    static const struct {
        const char *name;
        unsigned types;
    } all[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"number", TYPE_NUMBER},
               {"string", TYPE_STRING}, {"array", TYPE_ARRAY},     {"object", TYPE_OBJECT}};
    json_t *names = json_new_array();
    for (size_t i = 0; i < COUNT_OF(all); i++)
        if (!(types & all[i].types))
            json_array_append_new(names, json_of_text(all[i].name));
    if (json_array_size(names))
        json_array_append_new(branches, json_pack("{sO}", "type", names));
    json_decref(names);
}

static void add_other_values(json_t *branches, const json_t *values)
{
    json_t *strings = json_new_object(), *lowest = NULL, *highest = NULL;
    unsigned types = 0, flags = 0;
    for (size_t i = 0; i < json_array_size(values); i++) {
        json_t *value = json_array_get(values, i);
        types |= schema_type_of(value);
        flags |= json_is_boolean(value) << json_is_true(value);
        if (json_is_string(value))
            json_object_set_new(strings, json_string_value(value), json_true());
        if (json_is_number(value) && (!lowest || json_number_value(value) < json_number_value(lowest)))
            lowest = value;
        if (json_is_number(value) && (!highest || json_number_value(value) > json_number_value(highest)))
            highest = value;
    }
    add_other_types(branches, types);
    if (types & TYPE_STRING)
        json_array_append_new(branches, json_pack("{ss sO}", "type", "string", NOT_STRINGS, strings));
    if (flags == 1 || flags == 2)
        json_array_append_new(branches, json_pack("{sb}", "const", flags == 1));
    if (lowest) {
        json_array_append_new(branches, json_pack("{ss sO}", "type", "number", "exclusiveMaximum", lowest));
        json_array_append_new(branches, json_pack("{ss sO}", "type", "number", "exclusiveMinimum", highest));
    }
    json_decref(strings);
}

static void add_broken_bounds(json_t *branches, const json_t *schema)
{
    static const struct {
        const char *keyword, *type, *opposite;
        int step; /* for counts */
    } bounds[] = {
        {"minimum", "number", "exclusiveMaximum", 0},
        {"maximum", "number", "exclusiveMinimum", 0},
        {"exclusiveMinimum", "number", "maximum", 0},
        {"exclusiveMaximum", "number", "minimum", 0},
        {"minLength", "string", "maxLength", -1},
        {"maxLength", "string", "minLength", 1},
        {"minItems", "array", "maxItems", -1},
        {"maxItems", "array", "minItems", 1},
        {"minProperties", "object", "maxProperties", -1},
    };
    enum { LARGEST_COUNT = 1000 }; /* a least length is spelled out */
    for (size_t i = 0; i < COUNT_OF(bounds); i++) {
        json_t *bound = json_member(schema, bounds[i].keyword);
        json_int_t count = json_is_integer(bound) && json_integer_value(bound) <= LARGEST_COUNT
                               ? json_integer_value(bound) + bounds[i].step
                               : -1;
        if (json_is_number(bound) && (!bounds[i].step || count >= 0))
            json_array_append_new(branches,
                                  json_pack("{ss so}", "type", bounds[i].type, bounds[i].opposite,
                                            bounds[i].step ? json_integer(count) : json_incref(bound)));
    }
}

static void add_broken_members(json_t *branches, const json_t *schema)
{
    const json_t *required = json_member(schema, "required"), *items = json_member(schema, "items");
    for (size_t i = 0; i < json_array_size(required); i++)
        if (json_is_string(json_array_get(required, i)))
            json_array_append_new(branches, object_without(json_string_value(json_array_get(required, i))));
    for (json_entry *entry = json_first(json_member(schema, "properties")); entry; entry = json_next(entry))
        json_array_append_new(branches,
                              json_pack("{ss s[s] s{so}}", "type", "object", "required", json_key(entry),
                                        "properties", json_key(entry), negated(json_value(entry))));
    if (json_is_object(items) && !json_member(schema, "prefixItems"))
        json_array_append_new(branches, json_pack("{ss si s[o]}", "type", "array", "minItems", 1,
                                                  "prefixItems", negated(items)));
    if (json_member(schema, "contains") && !json_member(schema, "minContains"))
        json_array_append_new(branches, json_pack("{ss so}", "type", "array", "items",
                                                  negated(json_member(schema, "contains"))));
}

static void add_broken_combinations(json_t *branches, const json_t *schema)
{
    static const char *const choices[] = {"anyOf", "oneOf"};
    const json_t *all = json_member(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all); i++)
        json_array_append_new(branches, negated(json_array_get(all, i)));
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        const json_t *any = json_member(schema, choices[i]);
        if (!json_is_array(any))
            continue;
        json_t *none = json_new_array();
        for (size_t j = 0; j < json_array_size(any); j++)
            json_array_append_new(none, negated(json_array_get(any, j)));
        json_array_append_new(branches, json_pack("{so}", "allOf", none));
    }
    if (json_member(schema, "not"))
        json_array_append(branches, json_member(schema, "not"));
}

static json_t *make_negation(struct compiler *compiler, const json_t *schema)
{
    if (!json_is_object(schema))
        return json_boolean(json_is_false(schema));
    if (json_member(schema, "$ref")) { /* older drafts ignore what stands beside it */
        const json_t *target = schema_resolve(compiler, json_member(schema, "$ref"));
        return target ? negated(target) : json_false();
    }
    json_t *branches = json_new_array();
    json_t *values = json_get(schema, "const") ? json_pack("[O]", json_get(schema, "const"))
                                               : json_incref(json_member(schema, "enum"));
    if (json_is_array(values))
        add_other_values(branches, values);
    else if (schema_types(schema))
        add_other_types(branches, schema_types(schema));
    if (json_text(schema, "pattern"))
        json_array_append_new(
            branches, json_pack("{ss sO}", "type", "string", NOT_PATTERN, json_member(schema, "pattern")));
    add_broken_bounds(branches, schema);
    add_broken_members(branches, schema);
    add_broken_combinations(branches, schema);
    rules_spend(compiler->grammar, 512 * json_array_size(branches) + 64 * json_array_size(values));
    json_decref(values);
    return json_pack("{so}", "anyOf", branches);
}

bool schema_has_logic(const json_t *schema)
{
    bool has = json_member(schema, "not") || json_member(schema, "if") || json_member(schema, "contains");
    for (size_t i = 0; i < COUNT_OF(DEPENDENCIES); i++)
        has = has || json_object_size(json_member(schema, DEPENDENCIES[i]));
    return has;
}

static json_t *or_true(json_t *schema)
{
    return schema ? schema : json_true();
}

json_t *schema_logic(struct compiler *compiler, const json_t *schema)
{
    json_t *all = json_new_array(), *condition = json_member(schema, "if");
    if (json_member(schema, "not"))
        json_array_append(
            all, schema_derive(compiler, json_member(schema, "not"), DERIVE_NEGATION, make_negation));
    if (condition)
        json_array_append_new(all, json_pack("{s[{s[OO]} {s[oO]}]}", "anyOf", "allOf", condition,
                                             or_true(json_member(schema, "then")), "allOf",
                                             negated(condition), or_true(json_member(schema, "else"))));
    if (json_member(schema, "contains")) { /* what an array must contain comes first in it */
        const json_t *stated = json_member(schema, "minContains");
        double least = stated ? json_number_value(stated) : 1;
        json_t *first = json_new_array();
        while ((double)json_array_size(first) < least && rules_spend(compiler->grammar, 512))
            json_array_append(first, json_member(schema, "contains"));
        json_array_append_new(
            all, json_pack("{sI so}", "minItems", (json_int_t)json_array_size(first), "prefixItems", first));
    }
    for (size_t i = 0; i < COUNT_OF(DEPENDENCIES); i++)
        for (json_entry *entry = json_first(json_member(schema, DEPENDENCIES[i]));
             entry && rules_spend(compiler->grammar, 2048); entry = json_next(entry)) {
            json_t *then = json_value(entry);
            then = json_is_array(then) ? json_pack("{sO}", "required", then) : json_incref(then);
            json_array_append_new(all, json_pack("{s[{s{sb}} {s[s] s[o]}]}", "anyOf", "properties",
                                                 json_key(entry), false, "required", json_key(entry), "allOf",
                                                 then));
        }
    return json_pack("{so}", "allOf", all);
}
