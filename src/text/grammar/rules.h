/* What every grammar is made of. Rules may form cycles, and may match nothing at all.
 *
 * Upper limits are counted, not spelled out. A limit gives its rule a budget, which passes to both sides of
 * an "either" and to the second half of a pair, and each step on that way spends one. Every step must lie
 * within a limit of its own, even if that is UNLIMITED. */
#pragma once

#include "base/memory.h"
#include "text/grammar.h"
#include "text/grammar/interner.h"

#define UNLIMITED (UINT32_MAX - 1)
#define IMPOSSIBLE UINT32_MAX

/* The first three are also the numbers of the only rules of their kinds. */
enum rule_kind {
    RULE_NEVER,
    RULE_EMPTY,
    RULE_END,      /* of the whole text */
    RULE_BYTES,    /* one byte from `first` to `second` */
    RULE_LITERAL,  /* the same, which an added token may spell */
    RULE_SET_BYTE, /* the same, as the bracket or a comma of an array whose items must differ */
    RULE_PAIR,     /* `first`, then `second` */
    RULE_STEP,     /* the same, at a cost */
    RULE_EITHER,
    RULE_LIMIT, /* `first`, with `second` as its budget */
};

struct rule {
    enum rule_kind kind;
    uint32_t first, second;
    uint32_t cost; /* once settled: the least budget with which it can be completed, or IMPOSSIBLE */
};

/* An item of an interner that remembers a rule for each key. */
struct memo {
    uint32_t key[4];
    grammar_rule rule;
};

struct grammar {
    struct rule *rules;
    size_t count, capacity, settled;
    grammar_rule whole;
    struct interner characters; /* of memos */
    json_t *known;              /* the rules of strings and numbers, by their descriptions */
    size_t work;
    bool has_sets, failed;
    char error[ERROR_CAPACITY];
};

/* Keeps this thread's error as the grammar's first, unless `ok`. Returns whether the grammar has none. */
bool rules_check(struct grammar *grammar, bool ok);

/* Everything that input can multiply pays here, a unit for about a byte or a few instructions. */
bool rules_spend(struct grammar *grammar, size_t work);

/* interner_add, paid for. */
uint32_t rules_intern(struct grammar *grammar, struct interner *interner, const uint32_t key[static 4]);

/* The rule that was kept under a description, or RULE_NEVER. */
grammar_rule rules_recall(struct grammar *grammar, const struct buffer *description);
grammar_rule rules_keep(struct grammar *grammar, const struct buffer *description, grammar_rule rule);

/* Finds the costs of the rules that were added since the last call. All of those must be defined. */
bool rules_settle(struct grammar *grammar);

/* All give RULE_NEVER after a failure. */
grammar_rule rule_bytes(struct grammar *grammar, uint8_t low, uint8_t high);
grammar_rule rule_set_byte(struct grammar *grammar, uint8_t byte);
grammar_rule rule_text(struct grammar *grammar, const char *text, grammar_rule then);
grammar_rule rule_pair(struct grammar *grammar, grammar_rule first, grammar_rule second);
grammar_rule rule_step(struct grammar *grammar, grammar_rule first, grammar_rule second);
grammar_rule rule_either(struct grammar *grammar, grammar_rule first, grammar_rule second);
grammar_rule rule_optional(struct grammar *grammar, grammar_rule rule);
grammar_rule rule_limit(struct grammar *grammar, grammar_rule rule, size_t most);

/* A rule to be used before it is defined. */
grammar_rule rule_declare(struct grammar *grammar);
void rule_define(struct grammar *grammar, grammar_rule declared, grammar_rule meaning);
