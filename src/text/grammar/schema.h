/* JSON Schema to rules. A value is described by a list of parts, all of which it must satisfy: $ref and allOf
 * add to the list, and anyOf, oneOf and enum give a list for each branch. The values within objects and
 * arrays wait in a queue, so recursion costs no stack. */
#pragma once

#include "base/json.h"
#include "text/grammar/utf8_rules.h"

enum { MOST_PARTS = 128 };

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 127,
};

/* Keywords of our own, for negations: a string has no match of a pattern, or is none of an object's keys. */
#define NOT_PATTERN "yoke:notPattern"
#define NOT_STRINGS "yoke:notStrings"

struct schema_part {
    const json_t *schema;
    bool constant; /* `schema` is the value itself */

    /* Its place, for errors: the parent's, a keyword, and a name or an index. $ref starts anew at its name.
     */
    const struct schema_part *parent;
    const char *keyword, *name;
    size_t index;    /* from 1 */
    bool same_value; /* as the parent describes */

    size_t depth;   /* since the last $ref */
    unsigned hints; /* the types that its keywords are about; none if it only leads to other parts */
};

enum string_form {
    STRING_QUOTED,
    STRING_KEY, /* with escapes, but the object writes the quotes */
    STRING_BARE,
};

/* A value that waits for its rule. */
struct schema_job {
    struct schema_job *next;
    grammar_rule rule;
    enum string_form form;
    const json_t *taken; /* an object whose keys the string may not be, or NULL */
    size_t count;
    struct schema_part parts[];
};

struct compiler {
    struct grammar *grammar;
    const json_t *root;
    const char *marker; /* which no string may have in it, or NULL */
    grammar_rule gap;   /* the whitespace that may stand within brackets */
    bool gemma;         /* the notation of grammar_gemma_json */
    struct schema_job *job, *last_job;
    const struct schema_part *parts[MOST_PARTS]; /* of this job's value, in this branch */
    size_t count;
    struct interner shaped; /* of memos: rules for lists of parts, and places in `made` for branches */
    struct arena arena;
    json_t *made; /* a list that owns the JSON made on the way */
    bool placed;  /* whether the grammar's error has its place */
};

/* schema.c */

/* Fails with `"keyword" at PLACE ...`, and gives RULE_NEVER. */
PRINTF_LIKE(4)
grammar_rule schema_refuse(struct compiler *compiler, const struct schema_part *part, const char *keyword,
                           const char *format, ...);

/* Takes JSON, which may be NULL after a failure, and keeps it as long as the compiler. */
json_t *schema_keep(struct compiler *compiler, json_t *value);

/* A new job with room for `count` parts, to which the caller adds. NULL after a failure. */
struct schema_job *schema_job(struct compiler *compiler, size_t count);

/* What `make` gives for a schema. It is made once, since parts are told apart by their addresses. */
enum derivation { DERIVE_LOGIC = 1 << 30, DERIVE_NEGATION };
typedef json_t *schema_maker(struct compiler *compiler, const json_t *schema);
json_t *schema_derive(struct compiler *compiler, const json_t *schema, enum derivation kind,
                      schema_maker *make);

/* keywords.c */

bool schema_check(struct compiler *compiler, struct schema_part *part); /* fills `hints` */
unsigned schema_types(const json_t *schema);                            /* by its own "type" */
unsigned schema_type_of(const json_t *value);
const json_t *schema_resolve(struct compiler *compiler, const json_t *reference); /* or NULL */

/* The first schema that has the keyword, among this and what its $ref and allOf add. Or NULL. */
const json_t *schema_with(struct compiler *compiler, const json_t *schema, const char *keyword);

bool schema_any_has(const struct compiler *compiler, const char *keyword); /* among the parts */

/* The tightest value of a keyword such as minItems or maxItems among the parts. */
size_t schema_least(const struct compiler *compiler, const char *keyword);
size_t schema_most(const struct compiler *compiler, const char *keyword);

/* logic.c: says in other keywords what `not`, `if`, `contains` and the dependencies of a schema say. The
 * result may allow fewer values, but never more. The caller owns it. */
bool schema_has_logic(const json_t *schema);
json_t *schema_logic(struct compiler *compiler, const json_t *schema);

/* one_of.c: a schema that keeps the values of one branch of the part's oneOf out of the others. The caller
 * owns it. */
json_t *schema_exclusion(struct compiler *compiler, const struct schema_part *part, size_t branch);
bool schema_may_equal(const json_t *a, const json_t *b);

/* strings.c, numbers.c, arrays.c and objects.c: the values of one type that satisfy the parts. `constant` is
 * the only one allowed, or NULL. */
grammar_rule schema_string(struct compiler *compiler, const json_t *constant);
grammar_rule schema_number(struct compiler *compiler, const json_t *constant, bool whole);
grammar_rule schema_array(struct compiler *compiler);
grammar_rule schema_object(struct compiler *compiler);

static inline struct span schema_span(const json_t *string)
{
    return (struct span){json_string_value(string), json_string_length(string)};
}
