#include "text/grammar/schema.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { DEEPEST_SCHEMA = 256, WIDEST_INDENT = 40 };

static void print_place(struct buffer *text, const struct schema_part *part)
{
    if (part->depth == 0) {
        buffer_append_text(text, part->name);
        return;
    }
    print_place(text, part->parent);
    if (part->keyword)
        buffer_print(text, "/%s", part->keyword);
    if (part->name)
        buffer_print(text, "/%.100s", part->name);
    if (part->index)
        buffer_print(text, "/%zu", part->index - 1);
}

/* A long place loses its start, so that the message keeps its end. */
static void fail_at(struct compiler *compiler, const struct schema_part *part, const char *subject,
                    const char *rest)
{
    struct buffer place = {0};
    print_place(&place, part);
    size_t skip = place.size - smaller(place.size, 400);
    while (skip && skip < place.size && place.data[skip] != '/')
        skip++;
    if (!place.failed)
        error_set("%s at %s%s%s", subject, skip ? "..." : "", place.data + skip, rest);
    buffer_free(&place);
    error_copy(compiler->grammar->error);
    compiler->placed = compiler->grammar->failed = true;
}

grammar_rule schema_refuse(struct compiler *compiler, const struct schema_part *part, const char *keyword,
                           const char *format, ...)
{
    char subject[32], rest[256] = " ";
    snprintf(subject, sizeof subject, "\"%s\"", keyword);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rest + 1, sizeof rest - 1, format, arguments);
    va_end(arguments);
    if (!compiler->grammar->failed)
        fail_at(compiler, part, subject, rest);
    return RULE_NEVER;
}

json_t *schema_keep(struct compiler *compiler, json_t *value)
{
    bool kept = json_array_append_new(compiler->made, value) == 0 || failure("out of memory for a schema");
    return rules_check(compiler->grammar, kept) && rules_spend(compiler->grammar, 512) ? value : NULL;
}

static void *make_room(struct compiler *compiler, size_t size)
{
    void *memory = rules_spend(compiler->grammar, size) ? arena_allocate(&compiler->arena, 1, size) : NULL;
    rules_check(compiler->grammar, memory);
    return memory;
}

struct schema_job *schema_job(struct compiler *compiler, size_t count)
{
    struct schema_job *job = make_room(compiler, sizeof *job + count * sizeof *job->parts);
    if (!job)
        return NULL;
    job->rule = rule_declare(compiler->grammar);
    if (compiler->last_job)
        compiler->last_job->next = job;
    return compiler->last_job = job;
}

/* An object or an array as the schema that only it satisfies. */
static const json_t *describe_constant(struct compiler *compiler, json_t *value)
{
    json_int_t size = json_array_size(value) + json_object_size(value);
    json_t *schema =
        schema_keep(compiler, json_is_array(value) ? json_pack("{sss[]sbsI}", "type", "array", "prefixItems",
                                                               "items", false, "minItems", size)
                                                   : json_pack("{sss{}sbs[]}", "type", "object", "properties",
                                                               "additionalProperties", false, "required"));
    if (!schema || !rules_spend(compiler->grammar, size * 512))
        return NULL;
    bool failed = false;
    for (size_t i = 0; i < json_array_size(value); i++)
        failed |= json_array_append_new(json_member(schema, "prefixItems"),
                                        json_pack("{sO}", "const", json_array_get(value, i)));
    const char *name;
    json_t *member;
    json_object_foreach(value, name, member)
    {
        failed |=
            json_object_set_new(json_member(schema, "properties"), name, json_pack("{sO}", "const", member));
        failed |= json_array_append_new(json_member(schema, "required"), json_of_text(name));
    }
    return rules_check(compiler->grammar, !failed || failure("out of memory for a schema")) ? schema : NULL;
}

static bool add_part(struct compiler *compiler, struct schema_part draft);

static bool add_beside(struct compiler *compiler, const struct schema_part *parent, const char *keyword,
                       size_t index, const json_t *schema)
{
    bool constant = strcmp(keyword, "const") == 0 || strcmp(keyword, "enum") == 0;
    return add_part(compiler,
                    (struct schema_part){schema, constant, parent, keyword, NULL, index, .same_value = true});
}

static bool add_what_follows(struct compiler *compiler, const struct schema_part *part)
{
    const json_t *reference = json_member(part->schema, "$ref"), *all = json_member(part->schema, "allOf");
    const json_t *constant = json_get(part->schema, "const");
    if (reference) {
        const char *name = json_string_value(reference);
        const json_t *schema = schema_resolve(compiler, reference);
        if (!schema)
            return schema_refuse(compiler, part, "$ref",
                                 "must point into the schema, which \"%.100s\" does not", name);
        if (!add_part(compiler, (struct schema_part){schema, false, part, "$ref", name, .same_value = true}))
            return false;
    }
    for (size_t i = 0; i < json_array_size(all); i++)
        if (!add_beside(compiler, part, "allOf", i + 1, json_array_get(all, i)))
            return false;
    if (schema_has_logic(part->schema) &&
        !add_beside(compiler, part, "not", 0,
                    schema_derive(compiler, part->schema, DERIVE_LOGIC, schema_logic)))
        return false;
    return !constant || add_beside(compiler, part, "const", 0, constant);
}

/* Adds a part and all that it implies. False if that leaves no value, or after a failure. */
static bool add_part(struct compiler *compiler, struct schema_part draft)
{
    if (draft.constant && (json_is_array(draft.schema) || json_is_object(draft.schema))) {
        draft.schema = describe_constant(compiler, (json_t *)draft.schema);
        draft.constant = false;
    }
    struct schema_part *part = make_room(compiler, sizeof *part);
    if (!part)
        return false;
    *part = draft;
    bool anew = !part->parent || (part->keyword && strcmp(part->keyword, "$ref") == 0);
    part->depth = anew ? 0 : part->parent->depth + 1;
    if (!part->constant && json_is_boolean(part->schema))
        return json_is_true(part->schema);
    const char *fault = part->depth > DEEPEST_SCHEMA    ? " is nested too deeply"
                        : compiler->count == MOST_PARTS ? " combines too many others"
                        : !part->constant && !json_is_object(part->schema)
                            ? " must be an object, true or false"
                            : NULL;
    if (fault) {
        fail_at(compiler, part, "the schema", fault);
        return false;
    }
    for (const struct schema_part *outer = part; outer->parent && outer->same_value; outer = outer->parent)
        if (outer->parent->schema == part->schema)
            return schema_refuse(compiler, part->parent, "$ref", "leads back to itself");
    for (size_t i = 0; i < compiler->count; i++)
        if (compiler->parts[i]->schema == part->schema)
            return true;
    compiler->parts[compiler->count++] = part;
    return schema_check(compiler, part) && add_what_follows(compiler, part);
}

static grammar_rule shape_anew(struct compiler *compiler)
{
    struct grammar *grammar = compiler->grammar;
    const json_t *constant = NULL;
    unsigned types = TYPE_ANY, hints = 0;
    for (size_t i = 0; i < compiler->count; i++) {
        const struct schema_part *part = compiler->parts[i];
        if (!rules_spend(grammar, 64 + json_string_length(constant)) ||
            (part->constant && constant && !json_equal(constant, part->schema)))
            return RULE_NEVER;
        constant = part->constant ? part->schema : constant;
        types &= schema_types(part->schema);
        hints |= part->hints;
    }
    /* Whoever gives "properties" and no type wants an object, though 5 would be valid too. */
    types &= constant ? schema_type_of(constant) : hints ? hints : TYPE_ANY;
    grammar_rule rules[] = {
        types & TYPE_NULL ? rule_text(grammar, "null", RULE_EMPTY) : RULE_NEVER,
        types & TYPE_BOOLEAN && !json_is_false(constant) ? rule_text(grammar, "true", RULE_EMPTY)
                                                         : RULE_NEVER,
        types & TYPE_BOOLEAN && !json_is_true(constant) ? rule_text(grammar, "false", RULE_EMPTY)
                                                        : RULE_NEVER,
        types & TYPE_NUMBER ? schema_number(compiler, constant, !(types & TYPE_FRACTION)) : RULE_NEVER,
        types & TYPE_STRING ? schema_string(compiler, constant) : RULE_NEVER,
        types & TYPE_ARRAY ? schema_array(compiler) : RULE_NEVER,
        types & TYPE_OBJECT ? schema_object(compiler) : RULE_NEVER,
    };
    return grammar_choice(grammar, rules, COUNT_OF(rules));
}

static uint32_t extend_key(struct compiler *compiler, uint32_t key, const void *item, uint32_t tag)
{
    uint64_t address = (uintptr_t)item;
    return rules_intern(compiler->grammar, &compiler->shaped, (uint32_t[]){key, address, address >> 32, tag});
}

/* Equal lists of parts share a rule, which is what ends a recursive schema. */
static grammar_rule shape(struct compiler *compiler)
{
    uint32_t key = extend_key(compiler, 0, compiler->job->taken, compiler->job->form);
    for (size_t i = 0; i < compiler->count; i++)
        if (compiler->parts[i]->hints || compiler->parts[i]->constant)
            key = extend_key(compiler, key, compiler->parts[i]->schema, 0);
    if (!key)
        return RULE_NEVER;
    struct memo *memo = (struct memo *)compiler->shaped.items + key;
    if (!memo->rule)
        memo->rule = shape_anew(compiler);
    return memo->rule;
}

json_t *schema_derive(struct compiler *compiler, const json_t *schema, enum derivation kind,
                      schema_maker *make)
{
    uint32_t key = extend_key(compiler, 0, schema, kind);
    if (key && !((struct memo *)compiler->shaped.items)[key].rule &&
        schema_keep(compiler, make(compiler, schema)))
        ((struct memo *)compiler->shaped.items)[key].rule = json_array_size(compiler->made);
    return key ? json_array_get(compiler->made, ((struct memo *)compiler->shaped.items)[key].rule - 1) : NULL;
}

/* Made once for each branch, since parts are told apart by their addresses. */
static const json_t *exclusion(struct compiler *compiler, const struct schema_part *part, size_t branch)
{
    uint32_t key = extend_key(compiler, 0, json_member(part->schema, "oneOf"), branch);
    if (!key)
        return NULL;
    struct memo *memo = (struct memo *)compiler->shaped.items + key;
    if (!memo->rule && schema_keep(compiler, schema_exclusion(compiler, part, branch)))
        memo->rule = json_array_size(compiler->made);
    return json_array_get(compiler->made, memo->rule - 1);
}

/* Finds the simplest contradictions early, which keeps choices from multiplying. */
static bool is_contradictory(struct compiler *compiler)
{
    unsigned types = TYPE_ANY;
    for (size_t i = 0; i < compiler->count; i++) {
        const struct schema_part *part = compiler->parts[i];
        types &= part->constant ? schema_type_of(part->schema) : schema_types(part->schema);
    }
    return !types || !rules_spend(compiler->grammar, compiler->count);
}

/* Takes each branch of the next keyword that offers some. `at` counts those keywords through all parts. */
static grammar_rule choose(struct compiler *compiler, size_t at)
{
    enum { ENUM, ANY_OF, ONE_OF, CHOICES };
    static const char *const keywords[] = {"enum", "anyOf", "oneOf"};
    size_t count = compiler->count;
    if (is_contradictory(compiler))
        return RULE_NEVER;
    for (; at < count * CHOICES && rules_spend(compiler->grammar, 8); at++) {
        const struct schema_part *part = compiler->parts[at / CHOICES];
        const char *keyword = keywords[at % CHOICES];
        const json_t *branches = json_member(part->schema, keyword);
        if (!branches)
            continue;
        grammar_rule rule = RULE_NEVER;
        for (size_t i = 0; i < json_array_size(branches) && !compiler->grammar->failed; i++) {
            if (add_beside(compiler, part, keyword, i + 1, json_array_get(branches, i)) &&
                (at % CHOICES != ONE_OF ||
                 add_beside(compiler, part, keyword, i + 1, exclusion(compiler, part, i))))
                rule = rule_either(compiler->grammar, rule, choose(compiler, at + 1));
            compiler->count = count;
        }
        return rule;
    }
    return shape(compiler);
}

static void run_job(struct compiler *compiler, struct schema_job *job)
{
    compiler->job = job;
    compiler->count = 0;
    bool possible = true;
    for (size_t i = 0; possible && i < job->count; i++)
        possible = add_part(compiler, job->parts[i]);
    rule_define(compiler->grammar, job->rule, possible ? choose(compiler, 0) : RULE_NEVER);
    if (compiler->grammar->failed && !compiler->placed && compiler->count)
        fail_at(compiler, compiler->parts[0], compiler->grammar->error, "");
}

/* A space, or a new line with its indent. */
static grammar_rule make_gap(struct grammar *grammar)
{
    grammar_rule space = rule_bytes(grammar, ' ', ' '), tab = rule_bytes(grammar, '\t', '\t');
    grammar_rule indent = grammar_repeat(grammar, rule_either(grammar, space, tab), 0, WIDEST_INDENT);
    return rule_optional(grammar, rule_either(grammar, space, rule_text(grammar, "\n", indent)));
}

static grammar_rule compile(struct grammar *grammar, const json_t *schema, const json_t *root,
                            const char *marker, bool gemma)
{
    struct compiler compiler = {grammar,
                                root ? root : schema,
                                marker,
                                gemma ? RULE_EMPTY : make_gap(grammar),
                                gemma,
                                .shaped.item_size = sizeof(struct memo),
                                .made = json_new_array()};
    struct schema_job *job = schema_job(&compiler, 1);
    grammar_rule rule = job ? job->rule : RULE_NEVER;
    if (job) {
        job->parts[job->count++] = (struct schema_part){schema, .name = "#"};
        job->form = marker && !gemma ? STRING_BARE : STRING_QUOTED;
    }
    for (; job && !grammar->failed; job = job->next)
        run_job(&compiler, job);
    interner_free(&compiler.shaped);
    arena_free(&compiler.arena);
    json_decref(compiler.made);
    bool ok = rules_settle(grammar) &&
              rules_check(grammar, grammar->rules[rule].cost != IMPOSSIBLE ||
                                       failure("no value that can be written satisfies the schema"));
    return ok ? rule : RULE_NEVER;
}

grammar_rule grammar_json(struct grammar *grammar, const json_t *schema, const json_t *root)
{
    return compile(grammar, schema, root, NULL, false);
}

grammar_rule grammar_bare_json(struct grammar *grammar, const json_t *schema, const json_t *root,
                               const char *marker)
{
    return compile(grammar, schema, root, marker, false);
}

grammar_rule grammar_gemma_json(struct grammar *grammar, const json_t *schema, const json_t *root)
{
    return compile(grammar, schema, root, GEMMA_QUOTE, true);
}
