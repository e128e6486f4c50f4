/* oneOf is anyOf where no value fits two branches. What is found of a branch here is only ever a necessary
 * condition, so a missed keyword can narrow a branch but never let a wrong value through. */
#include <string.h>

#include "text/grammar/schema.h"

static const json_t *find(struct compiler *compiler, const json_t *schema, const char *keyword)
{
    return json_get(schema_with(compiler, schema, keyword), keyword);
}

/* The values that const or enum leaves, one at a time. NULL after the last, and if there is neither. */
static const json_t *listed_value(struct compiler *compiler, const json_t *schema, size_t index)
{
    const json_t *constant = find(compiler, schema, "const");
    return constant ? (index == 0 ? constant : NULL) : json_array_get(find(compiler, schema, "enum"), index);
}

static unsigned possible_types(struct compiler *compiler, const json_t *schema)
{
    unsigned listed = 0;
    const json_t *value;
    for (size_t i = 0; (value = listed_value(compiler, schema, i)); i++)
        listed |= schema_type_of(value);
    return json_is_false(schema) ? 0 : listed ? listed : schema_types(schema_with(compiler, schema, "type"));
}

bool schema_may_equal(const json_t *a, const json_t *b)
{
    unsigned type = schema_type_of(a);
    if (type != schema_type_of(b))
        return false;
    return type & TYPE_NUMBER ? json_number_value(a) == json_number_value(b)
                              : type & (TYPE_ARRAY | TYPE_OBJECT) || json_equal(a, b);
}

static bool disjoint(struct compiler *compiler, const json_t *a, const json_t *b)
{
    if (!(possible_types(compiler, a) & possible_types(compiler, b)))
        return true;
    const json_t *ours, *theirs;
    for (size_t i = 0; (ours = listed_value(compiler, a, i)); i++)
        for (size_t j = 0; (theirs = listed_value(compiler, b, j)); j++)
            if (!rules_spend(compiler->grammar, json_string_length(ours)) || schema_may_equal(ours, theirs))
                return false;
    return listed_value(compiler, a, 0) && listed_value(compiler, b, 0);
}

static bool lists(struct compiler *compiler, const json_t *names, const json_t *name)
{
    for (size_t i = 0;
         i < json_array_size(names) && rules_spend(compiler->grammar, 4 + json_string_length(name)); i++)
        if (json_equal(json_array_get(names, i), name))
            return true;
    return false;
}

/* Adds to `exclusion` what keeps an object of `ours` from fitting `theirs`, if anything simple does. */
static bool tell_apart(struct compiler *compiler, const json_t *ours, const json_t *theirs, json_t *exclusion)
{
    const json_t *holder = schema_with(compiler, theirs, "properties");
    const json_t *their_properties = json_member(holder, "properties");
    const json_t *our_names = find(compiler, ours, "required"),
                 *their_names = find(compiler, theirs, "required");
    const char *key;
    json_t *property;

    /* A tag. It has to be written even if it has a default. */
    json_object_foreach((json_t *)find(compiler, ours, "properties"), key, property)
    {
        const json_t *other = json_member(their_properties, key);
        if (rules_spend(compiler->grammar, 4 + strlen(key)) && other && !json_is_false(property) &&
            disjoint(compiler, property, other))
            return json_array_append_new(json_member(exclusion, "required"), json_of_text(key)) == 0;
    }

    /* A property that we require and they forbid. */
    bool closed = json_is_false(json_member(holder, "additionalProperties")) &&
                  !json_member(holder, "patternProperties");
    for (size_t i = 0; closed && i < json_array_size(our_names); i++) {
        const json_t *name = json_array_get(our_names, i);
        if (rules_spend(compiler->grammar, 4 + json_string_length(name)) && json_is_string(name) &&
            !json_member(their_properties, json_string_value(name)))
            return true;
    }

    /* One that they require and we can do without. */
    for (size_t i = 0; i < json_array_size(their_names); i++) {
        const json_t *name = json_array_get(their_names, i);
        if (rules_spend(compiler->grammar, 4 + json_string_length(name)) && json_is_string(name) &&
            !lists(compiler, our_names, name))
            return json_object_set_new(json_member(exclusion, "properties"), json_string_value(name),
                                       json_false()) == 0;
    }
    return false;
}

json_t *schema_exclusion(struct compiler *compiler, const struct schema_part *part, size_t branch)
{
    const json_t *branches = json_member(part->schema, "oneOf"), *ours = json_array_get(branches, branch);
    bool objects = possible_types(compiler, ours) & TYPE_OBJECT, told = false;
    json_t *apart = NULL, *all = json_new_array();
    for (size_t i = 0; i < json_array_size(branches) && !compiler->grammar->failed; i++) {
        const json_t *theirs = json_array_get(branches, i);
        if (i == branch || disjoint(compiler, ours, theirs))
            continue;
        if (!apart)
            apart =
                schema_keep(compiler, json_pack("{sss{}s[]}", "type", "object", "properties", "required"));
        if (objects && rules_spend(compiler->grammar, 64) && tell_apart(compiler, ours, theirs, apart))
            told = true;
        else if (rules_spend(compiler->grammar, 512))
            json_array_append_new(all, json_pack("{sO}", "not", theirs));
    }
    if (told)
        json_array_append(all, apart);
    json_t *exclusion = json_array_size(all) ? json_pack("{sO}", "allOf", all) : json_true();
    json_decref(all);
    return exclusion;
}
