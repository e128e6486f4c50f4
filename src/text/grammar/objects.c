/* JSON objects. */
#include <string.h>
#include <strings.h>

#include "text/grammar/containers.h"
#include "text/tokenizer/pattern.h"

static bool pattern_finds(struct compiler *compiler, const struct schema_part *part, const char *regex,
                          const char *name)
{
    struct pattern *pattern =
        rules_spend(compiler->grammar, 256 + 16 * strlen(regex)) ? pattern_from_regex(regex) : NULL;
    struct pattern_search search = {pattern, pattern ? searcher_create() : NULL,
                                    .text = {name, strlen(name)}};
    bool found = search.searcher && search_next(&search);
    if (!search.searcher || search.failed)
        schema_refuse(compiler, part, "patternProperties", "cannot be used: %.200s", error_message());
    searcher_free(search.searcher);
    pattern_free(pattern);
    return found;
}

/* The keys that one rule is for: a name, or else those that are none of the names, and that match this one of
 * the patterns and no other. Without either, they match none. */
struct keys {
    const json_t *name;
    const char *pattern;
    const json_t *names, *patterns; /* as the keys of objects */
};

static struct schema_job *value_job(struct compiler *compiler, struct keys keys)
{
    const char *text = json_string_value(keys.name);
    struct schema_job *value = schema_job(compiler, compiler->count * (1 + json_object_size(keys.patterns)));
    for (size_t i = 0; value && i < compiler->count; i++) {
        const struct schema_part *part = compiler->parts[i];
        const json_t *schema = text ? json_get(json_member(part->schema, "properties"), text) : NULL;
        size_t before = value->count;
        if (schema)
            value->parts[value->count++] =
                (struct schema_part){schema, false, part, "properties", .name = text};
        for (json_entry *entry = json_first(json_member(part->schema, "patternProperties")); entry;
             entry = json_next(entry)) {
            const char *regex = json_key(entry);
            if (text ? pattern_finds(compiler, part, regex, text)
                     : keys.pattern && strcmp(regex, keys.pattern) == 0)
                value->parts[value->count++] =
                    (struct schema_part){json_value(entry), false, part, "patternProperties", .name = regex};
        }
        if (value->count == before)
            job_add_member(value, part, "additionalProperties");
    }
    return value;
}

/* A property, from after its first quote. */
static grammar_rule property_rule(struct compiler *compiler, struct keys keys)
{
    struct grammar *grammar = compiler->grammar;
    const json_t *name = keys.name;
    struct schema_job *value = value_job(compiler, keys);
    if (!value)
        return RULE_NEVER;
    for (size_t i = 0; i < value->count; i++)
        if (json_is_false(value->parts[i].schema))
            return RULE_NEVER;
    grammar_rule space = rule_optional(grammar, spell_range(grammar, ' ', ' ', SPELL_BARE));
    grammar_rule rest = compiler->gemma ? rule_text(grammar, ":", value->rule)
                                        : rule_text(grammar, "\":", rule_pair(grammar, space, value->rule));

    struct schema_job *key = schema_job(compiler, compiler->count + 1 + json_object_size(keys.patterns));
    if (!key)
        return RULE_NEVER;
    for (size_t i = 0; i < compiler->count; i++)
        job_add_member(key, compiler->parts[i], "propertyNames");
    const json_t *string = name ? name : schema_keep(compiler, json_pack("{ss}", "type", "string"));
    key->parts[key->count++] = (struct schema_part){string, name != NULL, .name = "#"};
    for (json_entry *entry = json_first(keys.patterns); entry && !name; entry = json_next(entry)) {
        bool wanted = keys.pattern == json_key(entry);
        const json_t *schema =
            schema_keep(compiler, json_pack("{ss}", wanted ? "pattern" : NOT_PATTERN, json_key(entry)));
        key->parts[key->count++] = (struct schema_part){schema, .name = "a key of patternProperties"};
    }
    key->form = STRING_KEY;
    key->taken = name || json_object_size(keys.names) == 0 ? NULL : keys.names;
    return rule_pair(grammar, key->rule, rest);
}

struct names {
    json_t *list;     /* in the order in which they are written */
    json_t *required; /* true or false, by name */
    size_t required_count;
    bool complete; /* whether propertyNames lists all there can be */
};

static void add_name(struct compiler *compiler, struct names *names, const char *name, bool required)
{
    if (!rules_spend(compiler->grammar, 4) || !name ||
        !rules_spend(compiler->grammar, 128 + (2 + compiler->count) * strlen(name)))
        return;
    const json_t *before = json_get(names->required, name);
    if (json_is_true(before))
        return;
    names->required_count += required;
    bool ok = (before || json_array_append_new(names->list, json_of_text(name)) == 0) &&
              json_object_set_new(names->required, name, json_boolean(required)) == 0;
    rules_check(compiler->grammar, ok || failure("out of memory for a schema"));
}

/* As Jinja's dictsort does. */
static int compare_names(const void *a, const void *b)
{
    return strcasecmp(json_string_value(*(json_t *const *)a), json_string_value(*(json_t *const *)b));
}

static struct names collect_names(struct compiler *compiler)
{
    struct names names = {schema_keep(compiler, json_new_array()), schema_keep(compiler, json_new_object()),
                          0, false};
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *schema = compiler->parts[i]->schema;
        const char *name;
        json_t *property;
        json_object_foreach(json_member(schema, "properties"), name, property)
        {
            add_name(compiler, &names, name, false);
        }
        const json_t *listed =
            json_member(schema_with(compiler, json_member(schema, "propertyNames"), "enum"), "enum");
        names.complete |= listed != NULL;
        for (size_t j = 0; j < json_array_size(listed); j++)
            add_name(compiler, &names, json_string_value(json_array_get(listed, j)), false);
    }
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *required = json_member(compiler->parts[i]->schema, "required");
        for (size_t j = 0; j < json_array_size(required); j++)
            add_name(compiler, &names, json_string_value(json_array_get(required, j)), true);
    }
    if (compiler->gemma)
        json_array_sort(names.list, compare_names);
    return names;
}

/* Whoever lists properties or patterns wants no others, unless the schema speaks of those. */
static grammar_rule unnamed_rule(struct compiler *compiler, struct keys keys)
{
    bool open = !(schema_any_has(compiler, "properties") || json_object_size(keys.patterns)) ||
                schema_any_has(compiler, "additionalProperties") || schema_any_has(compiler, "propertyNames");
    grammar_rule rule = open ? property_rule(compiler, keys) : RULE_NEVER;
    for (json_entry *entry = json_first(keys.patterns); entry && !compiler->grammar->failed;
         entry = json_next(entry)) {
        keys.pattern = json_key(entry);
        rule = rule_either(compiler->grammar, rule, property_rule(compiler, keys));
    }
    return rule;
}

grammar_rule schema_object(struct compiler *compiler)
{
    struct grammar *grammar = compiler->grammar;
    struct names names = collect_names(compiler);
    json_t *patterns = schema_keep(compiler, json_new_object());
    for (size_t i = 0; i < compiler->count; i++) {
        const struct schema_part *part = compiler->parts[i];
        if (json_number_value(json_member(part->schema, "minProperties")) >
            (double)larger(names.required_count, 1))
            return schema_refuse(compiler, part, "minProperties",
                                 "is supported only up to 1, or the number of required properties");
        if (json_member(part->schema, "patternProperties"))
            json_object_update(patterns, json_member(part->schema, "patternProperties"));
    }
    struct keys keys = {.names = names.required, .patterns = patterns};
    struct hash_chain chain = chain_start(compiler, compiler->gemma ? "" : "\"", "}",
                                          names.complete ? RULE_NEVER : unnamed_rule(compiler, keys), false);
    for (size_t i = json_array_size(names.list); i-- > 0 && !grammar->failed;) {
        const json_t *name = keys.name = json_array_get(names.list, i);
        bool required = json_is_true(json_get(names.required, json_string_value(name)));
        grammar_rule from_here =
            rule_step(grammar, property_rule(compiler, keys), chain_after_member(grammar, &chain));
        chain.members = rule_either(grammar, from_here, required ? RULE_NEVER : chain.members);
        chain.may_close &= !required;
    }
    chain.may_close &= schema_least(compiler, "minProperties") == 0;
    return chain_finish(compiler, &chain, '{', schema_most(compiler, "maxProperties"));
}
