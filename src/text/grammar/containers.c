/* Arrays and objects. Both are built from the closing bracket backwards, with a step for each member. */
#include <string.h>

#include "text/grammar/schema.h"

struct chain {
    grammar_rule
        lead; /* what all members start with. It is shared, so that a wide object is opened only after it */
    grammar_rule comma, close;
    grammar_rule members; /* one or more from here on, and the closing bracket */
    bool may_close;       /* here */
};

static grammar_rule after_member(struct grammar *grammar, const struct chain *chain)
{
    return rule_either(grammar, rule_pair(grammar, chain->comma, chain->members),
                       chain->may_close ? chain->close : RULE_NEVER);
}

/* Starts with any number of `extra` members. */
static struct chain chain_start(struct compiler *compiler, const char *start, const char *close,
                                grammar_rule extra)
{
    struct grammar *grammar = compiler->grammar;
    grammar_rule lead = rule_pair(grammar, compiler->gap, rule_text(grammar, start, RULE_EMPTY));
    struct chain chain = {lead, rule_text(grammar, ",", lead),
                          rule_pair(grammar, compiler->gap, rule_text(grammar, close, RULE_EMPTY)),
                          extra == RULE_NEVER ? RULE_NEVER : rule_declare(grammar), true};
    rule_define(grammar, chain.members, rule_step(grammar, extra, after_member(grammar, &chain)));
    return chain;
}

static grammar_rule chain_finish(struct compiler *compiler, const struct chain *chain, const char *open,
                                 size_t most)
{
    struct grammar *grammar = compiler->grammar;
    grammar_rule inside = rule_either(grammar, rule_pair(grammar, chain->lead, chain->members),
                                      chain->may_close ? chain->close : RULE_NEVER);
    return rule_text(grammar, open, rule_limit(grammar, inside, most));
}

static void add_member(struct job *job, const struct part *parent, const char *keyword)
{
    const json_t *schema = json_member(parent->schema, keyword);
    if (schema)
        job->parts[job->count++] = (struct part){schema, .parent = parent, .keyword = keyword};
}

/* Older drafts give the first items as a list in "items", and the rest in "additionalItems". */
static const char *prefix_keyword(const json_t *schema)
{
    return json_is_array(json_member(schema, "items")) ? "items" : "prefixItems";
}

static grammar_rule item_rule(struct compiler *compiler, size_t index)
{
    struct job *job = schema_job(compiler, compiler->count);
    for (size_t i = 0; job && i < compiler->count; i++) {
        const struct part *part = compiler->parts[i];
        const char *keyword = prefix_keyword(part->schema);
        const json_t *schema = json_array_get(json_member(part->schema, keyword), index);
        if (schema)
            job->parts[job->count++] = (struct part){schema, false, part, keyword, .index = index + 1};
        else
            add_member(job, part, strcmp(keyword, "items") == 0 ? "additionalItems" : "items");
    }
    return job ? job->rule : RULE_NEVER;
}

grammar_rule schema_array(struct compiler *compiler)
{
    struct grammar *grammar = compiler->grammar;
    size_t least = schema_least(compiler, "minItems"), prefix = 0;
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *schema = compiler->parts[i]->schema;
        prefix = larger(prefix, json_array_size(json_member(schema, prefix_keyword(schema))));
    }
    grammar_rule later = item_rule(compiler, prefix);
    struct chain chain = chain_start(compiler, "", "]", later);
    for (size_t i = larger(least, prefix); i-- > 0 && !grammar->failed;) {
        grammar_rule item = i < prefix ? item_rule(compiler, i) : later;
        chain.members = rule_step(grammar, item, after_member(grammar, &chain));
        chain.may_close = i >= least;
    }
    return chain_finish(compiler, &chain, "[", schema_most(compiler, "maxItems"));
}

static bool any_part_has(const struct compiler *compiler, const char *keyword)
{
    for (size_t i = 0; i < compiler->count; i++)
        if (json_member(compiler->parts[i]->schema, keyword))
            return true;
    return false;
}

/* The property called `name`, or for NULL any that is not among `names`, from after its first quote. */
static grammar_rule property_rule(struct compiler *compiler, const json_t *name, const json_t *names)
{
    struct grammar *grammar = compiler->grammar;
    const char *text = json_string_value(name);
    struct job *value = schema_job(compiler, compiler->count);
    if (!value)
        return RULE_NEVER;
    for (size_t i = 0; i < compiler->count; i++) {
        const struct part *part = compiler->parts[i];
        const json_t *schema = text ? json_get(json_member(part->schema, "properties"), text) : NULL;
        if (schema)
            value->parts[value->count++] = (struct part){schema, false, part, "properties", .name = text};
        else
            add_member(value, part, "additionalProperties");
    }
    for (size_t i = 0; i < value->count; i++)
        if (json_is_false(value->parts[i].schema))
            return RULE_NEVER;
    grammar_rule space = rule_optional(grammar, spell_range(grammar, ' ', ' ', SPELL_BARE));
    grammar_rule rest = rule_text(grammar, "\":", rule_pair(grammar, space, value->rule));

    struct job *key = schema_job(compiler, compiler->count + 1);
    if (!key)
        return RULE_NEVER;
    for (size_t i = 0; i < compiler->count; i++)
        add_member(key, compiler->parts[i], "propertyNames");
    const json_t *string = name ? name : schema_keep(compiler, json_pack("{ss}", "type", "string"));
    key->parts[key->count++] = (struct part){string, name != NULL, .name = "#"};
    key->form = STRING_KEY;
    key->taken = name || json_object_size(names) == 0 ? NULL : names;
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
    return names;
}

grammar_rule schema_object(struct compiler *compiler)
{
    struct grammar *grammar = compiler->grammar;
    struct names names = collect_names(compiler);
    for (size_t i = 0; i < compiler->count; i++)
        if (json_number_value(json_member(compiler->parts[i]->schema, "minProperties")) >
            (double)larger(names.required_count, 1))
            return schema_refuse(compiler, compiler->parts[i], "minProperties",
                                 "is supported only up to 1, or the number of required properties");

    /* Whoever lists properties wants no others, unless the schema speaks of those. */
    bool open = !any_part_has(compiler, "properties") || any_part_has(compiler, "additionalProperties") ||
                any_part_has(compiler, "propertyNames");
    struct chain chain =
        chain_start(compiler, "\"", "}",
                    open && !names.complete ? property_rule(compiler, NULL, names.required) : RULE_NEVER);
    for (size_t i = json_array_size(names.list); i-- > 0 && !grammar->failed;) {
        const json_t *name = json_array_get(names.list, i);
        bool required = json_is_true(json_get(names.required, json_string_value(name)));
        grammar_rule from_here =
            rule_step(grammar, property_rule(compiler, name, NULL), after_member(grammar, &chain));
        chain.members = rule_either(grammar, from_here, required ? RULE_NEVER : chain.members);
        chain.may_close &= !required;
    }
    chain.may_close &= schema_least(compiler, "minProperties") == 0;
    return chain_finish(compiler, &chain, "{", schema_most(compiler, "maxProperties"));
}
