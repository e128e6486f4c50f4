/* JSON arrays. */
#include <math.h>
#include <string.h>

#include "text/grammar/containers.h"

/* A set of up to the first many values may have them in any order, and a larger one has the schema's. */
enum { MOST_UNORDERED = 8, MOST_ENUMERATED = 1024 };

/* Older drafts give the first items as a list in "items", and the rest in "additionalItems". */
static const char *prefix_keyword(const json_t *schema)
{
    return json_is_array(json_member(schema, "items")) ? "items" : "prefixItems";
}

/* `constant` is NULL, or the one value that the item may have. */
static grammar_rule item_rule(struct compiler *compiler, size_t index, const json_t *constant)
{
    struct schema_job *job = schema_job(compiler, compiler->count + 1);
    if (job && constant)
        job->parts[job->count++] = (struct schema_part){constant, true, .name = "#"};
    for (size_t i = 0; job && i < compiler->count; i++) {
        const struct schema_part *part = compiler->parts[i];
        const char *keyword = prefix_keyword(part->schema);
        const json_t *schema = json_array_get(json_member(part->schema, keyword), index);
        if (schema)
            job->parts[job->count++] = (struct schema_part){schema, false, part, keyword, .index = index + 1};
        else
            job_add_member(job, part, strcmp(keyword, "items") == 0 ? "additionalItems" : "items");
    }
    return job ? job->rule : RULE_NEVER;
}

/* The value of a keyword that all items must satisfy, or NULL. */
static const json_t *of_items(struct compiler *compiler, const char *keyword)
{
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *holder =
            schema_with(compiler, json_member(compiler->parts[i]->schema, "items"), keyword);
        if (holder)
            return json_get(holder, keyword);
    }
    return NULL;
}

static bool may_equal_any(struct compiler *compiler, const json_t *values, const json_t *value)
{
    for (size_t i = 0; i < json_array_size(values) && rules_spend(compiler->grammar, 2); i++)
        if (schema_may_equal(json_array_get(values, i), value))
            return true;
    return false;
}

/* Distinct values among which the items are, or NULL if they are too many to list. */
static json_t *enumerate_items(struct compiler *compiler)
{
    const json_t *listed = of_items(compiler, "enum"), *type = of_items(compiler, "type");
    const json_t *low = of_items(compiler, "minimum"), *high = of_items(compiler, "maximum");
    unsigned types = schema_types(schema_keep(compiler, json_pack("{sO*}", "type", type)));
    if (types == TYPE_BOOLEAN)
        return schema_keep(compiler, json_pack("[bb]", false, true));
    double first = ceil(json_number_value(low)), span = json_number_value(high) - first;
    bool ranged = types == TYPE_INTEGER && low && high && span < MOST_ENUMERATED && fabs(first) < 0x1p52;
    if (listed ? json_array_size(listed) > MOST_ENUMERATED : !ranged)
        return NULL;
    json_t *values = schema_keep(compiler, json_new_array());
    for (size_t i = 0; i < json_array_size(listed); i++)
        if (!may_equal_any(compiler, values, json_array_get(listed, i)))
            json_array_append(values, json_array_get(listed, i));
    for (json_int_t i = 0; !listed && (double)i <= span; i++)
        json_array_append_new(values, json_integer((json_int_t)first + i));
    return values;
}

/* A rule for each subset of the values that has come already. */
static void add_unordered(struct compiler *compiler, struct hash_chain *chain, const json_t *values,
                          size_t least)
{
    struct grammar *grammar = compiler->grammar;
    size_t count = json_array_size(values);
    grammar_rule items[MOST_UNORDERED], after[1 << MOST_UNORDERED];
    for (size_t i = 0; i < count; i++)
        items[i] = item_rule(compiler, 0, json_array_get(values, i));
    for (unsigned taken = 1u << count; taken-- > 0;) {
        chain->members = RULE_NEVER;
        for (size_t i = 0; i < count; i++)
            if (!(taken >> i & 1))
                chain->members = rule_either(grammar, rule_step(grammar, items[i], after[taken | 1u << i]),
                                             chain->members);
        chain->may_close = (size_t)__builtin_popcount(taken) >= least;
        after[taken] = chain_after_member(grammar, chain);
    }
}

/* A rule for each next value and each count of items that are still needed. */
static void add_ordered(struct compiler *compiler, struct hash_chain *chain, const json_t *values,
                        size_t least)
{
    struct grammar *grammar = compiler->grammar;
    size_t count = json_array_size(values);
    grammar_rule members[MOST_ENUMERATED + 1] = {RULE_NEVER}; /* by the count */
    for (size_t i = count; least <= count && i-- > 0 && !grammar->failed;) {
        grammar_rule item = item_rule(compiler, 0, json_array_get(values, i));
        for (size_t needed = least + 1; needed-- > 0;) {
            chain->members = members[needed ? needed - 1 : 0];
            chain->may_close = needed <= 1;
            members[needed] = rule_either(
                grammar, rule_step(grammar, item, chain_after_member(grammar, chain)), members[needed]);
        }
    }
    chain->members = least <= count ? members[least] : RULE_NEVER;
    chain->may_close = least == 0;
}

/* Whether the items are strings or integers of which any can be made longer. The matcher can then forbid
 * duplicates without leading into a dead end. */
static bool has_extensible_items(struct compiler *compiler)
{
    static const char *const limits[] = {"enum",       "const",     "anyOf",    "oneOf",
                                         "not",        "if",        "pattern",  "format",
                                         "maximum",    "maxLength", "nullable", "exclusiveMaximum",
                                         "multipleOf", NOT_PATTERN, NOT_STRINGS};
    for (size_t i = 0; i < COUNT_OF(limits); i++)
        if (of_items(compiler, limits[i]))
            return false;
    unsigned types =
        schema_types(schema_keep(compiler, json_pack("{sO*}", "type", of_items(compiler, "type"))));
    return !(types & ~(TYPE_STRING | TYPE_INTEGER)) &&
           json_number_value(of_items(compiler, "minimum")) >= 0 &&
           json_number_value(of_items(compiler, "exclusiveMinimum")) >= 0;
}

grammar_rule schema_array(struct compiler *compiler)
{
    struct grammar *grammar = compiler->grammar;
    size_t least = schema_least(compiler, "minItems"), most = schema_most(compiler, "maxItems"), prefix = 0;
    bool unique = false;
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *schema = compiler->parts[i]->schema;
        prefix = larger(prefix, json_array_size(json_member(schema, prefix_keyword(schema))));
        unique = unique || json_is_true(json_member(schema, "uniqueItems"));
    }
    const json_t *values = unique && !prefix ? enumerate_items(compiler) : NULL;
    if (values) {
        struct hash_chain chain = chain_start(compiler, "", "]", RULE_NEVER, false);
        (json_array_size(values) <= MOST_UNORDERED ? add_unordered : add_ordered)(compiler, &chain, values,
                                                                                  least);
        return chain_finish(compiler, &chain, '[', most);
    }
    bool is_set = unique && !prefix && !compiler->gemma && has_extensible_items(compiler);
    if (unique && !is_set) /* nothing else keeps such items apart */
        most = smaller(most, 1);
    grammar_rule later = item_rule(compiler, prefix, NULL);
    struct hash_chain chain = chain_start(compiler, "", "]", later, is_set);
    for (size_t i = larger(least, prefix); i-- > 0 && !grammar->failed;) {
        grammar_rule item = i < prefix ? item_rule(compiler, i, NULL) : later;
        chain.members = rule_step(grammar, item, chain_after_member(grammar, &chain));
        chain.may_close = i >= least;
    }
    return chain_finish(compiler, &chain, '[', most);
}
