#include "text/grammar/rules.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_WORK = 1 << 26, RULE_WORK = 32, KEY_WORK = 32 };

bool rules_check(struct grammar *grammar, bool ok)
{
    if (!ok && !grammar->failed)
        error_copy(grammar->error);
    grammar->failed |= !ok;
    return ok && !grammar->failed;
}

bool rules_spend(struct grammar *grammar, size_t work)
{
    grammar->work += work;
    return !grammar->failed &&
           (grammar->work <= MOST_WORK || rules_check(grammar, failure("the grammar grows too large")));
}

uint32_t rules_intern(struct grammar *grammar, struct interner *interner, const uint32_t key[static 4])
{
    size_t count = interner->count;
    uint32_t number = interner_add(interner, key);
    return rules_check(grammar, number) && rules_spend(grammar, number > count ? KEY_WORK : 2) ? number : 0;
}

grammar_rule rules_recall(struct grammar *grammar, const struct buffer *description)
{
    if (!rules_check(grammar, !description->failed) || !rules_spend(grammar, description->size))
        return RULE_NEVER;
    return json_integer_value(json_get(grammar->known, description->data));
}

grammar_rule rules_keep(struct grammar *grammar, const struct buffer *description, grammar_rule rule)
{
    if (!grammar->failed)
        json_object_set_new(grammar->known, description->data, json_integer(rule));
    return rule;
}

static grammar_rule add(struct grammar *grammar, enum rule_kind kind, uint32_t first, uint32_t second)
{
    if (!rules_spend(grammar, RULE_WORK) ||
        !rules_check(grammar,
                     reserve(&grammar->rules, &grammar->capacity, grammar->count + 1, sizeof(struct rule))))
        return RULE_NEVER;
    grammar->rules[grammar->count] = (struct rule){kind, first, second, IMPOSSIBLE};
    return grammar->count++;
}

grammar_rule rule_bytes(struct grammar *grammar, uint8_t low, uint8_t high)
{
    return add(grammar, RULE_BYTES, low, high);
}

grammar_rule rule_set_byte(struct grammar *grammar, uint8_t byte)
{
    grammar->has_sets = true;
    return add(grammar, RULE_SET_BYTE, byte, byte);
}

static grammar_rule spell(struct grammar *grammar, enum rule_kind kind, const char *text, grammar_rule then)
{
    for (size_t i = strlen(text); i-- > 0;)
        then = rule_pair(grammar, add(grammar, kind, (uint8_t)text[i], (uint8_t)text[i]), then);
    return then;
}

grammar_rule rule_text(struct grammar *grammar, const char *text, grammar_rule then)
{
    return spell(grammar, RULE_BYTES, text, then);
}

grammar_rule rule_pair(struct grammar *grammar, grammar_rule first, grammar_rule second)
{
    if (first == RULE_NEVER || second == RULE_NEVER)
        return RULE_NEVER;
    return first == RULE_EMPTY    ? second
           : second == RULE_EMPTY ? first
                                  : add(grammar, RULE_PAIR, first, second);
}

grammar_rule rule_step(struct grammar *grammar, grammar_rule first, grammar_rule second)
{
    return first == RULE_NEVER || second == RULE_NEVER ? RULE_NEVER : add(grammar, RULE_STEP, first, second);
}

grammar_rule rule_either(struct grammar *grammar, grammar_rule first, grammar_rule second)
{
    return first == RULE_NEVER    ? second
           : second == RULE_NEVER ? first
                                  : add(grammar, RULE_EITHER, first, second);
}

grammar_rule rule_optional(struct grammar *grammar, grammar_rule rule)
{
    return rule_either(grammar, rule, RULE_EMPTY);
}

grammar_rule rule_limit(struct grammar *grammar, grammar_rule rule, size_t most)
{
    return add(grammar, RULE_LIMIT, rule, smaller(most, UNLIMITED));
}

grammar_rule rule_declare(struct grammar *grammar)
{
    return add(grammar, RULE_EITHER, RULE_NEVER, RULE_NEVER);
}

void rule_define(struct grammar *grammar, grammar_rule declared, grammar_rule meaning)
{
    if (declared != RULE_NEVER)
        grammar->rules[declared].first = meaning;
}

static uint32_t cost_of(const struct rule *rules, struct rule rule)
{
    switch (rule.kind) {
    case RULE_NEVER:
        return IMPOSSIBLE;
    case RULE_PAIR:
    case RULE_STEP:
        if (rules[rule.first].cost == IMPOSSIBLE || rules[rule.second].cost == IMPOSSIBLE)
            return IMPOSSIBLE;
        return rules[rule.second].cost + (rule.kind == RULE_STEP);
    case RULE_EITHER:
        return smaller(rules[rule.first].cost, rules[rule.second].cost);
    case RULE_LIMIT:
        return rules[rule.first].cost <= rule.second ? 0 : IMPOSSIBLE;
    default:
        return 0;
    }
}

/* For one new rule. A use is twice the user's number, plus 1 for its second half; 0 ends a list. */
struct rule_link {
    uint32_t first_use, next_use[2];
    grammar_rule next_waiting;
    bool waiting;
};

/* Costs only fall. When one does, the rules that use it wait in a queue to be looked at again. */
bool rules_settle(struct grammar *grammar)
{
    size_t base = grammar->settled;
    struct rule *rules = grammar->rules;
    struct rule_link *links = allocate(grammar->count - base, sizeof *links);
    if (!links)
        return rules_check(grammar, false);
    grammar_rule last = grammar->count - 1;
    for (grammar_rule at = base; at <= last; at++) {
        struct rule_link *link = &links[at - base];
        uint32_t halves[] = {rules[at].first, rules[at].second};
        size_t used = rules[at].kind == RULE_LIMIT ? 1 : rules[at].kind >= RULE_PAIR ? 2 : 0;
        for (size_t i = 0; i < used; i++)
            if (halves[i] >= base) {
                link->next_use[i] = links[halves[i] - base].first_use;
                links[halves[i] - base].first_use = 2 * at + i;
            }
        link->next_waiting = at < last ? at + 1 : 0;
        link->waiting = true;
    }
    for (grammar_rule at = base <= last ? base : 0; at && rules_spend(grammar, 1);) {
        uint32_t cost = cost_of(rules, rules[at]),
                 use = cost < rules[at].cost ? links[at - base].first_use : 0;
        rules[at].cost = cost;
        for (; use; use = links[use / 2 - base].next_use[use % 2]) {
            struct rule_link *user = &links[use / 2 - base];
            if (!user->waiting) {
                links[last - base].next_waiting = use / 2;
                last = use / 2;
                user->next_waiting = 0;
                user->waiting = true;
            }
        }
        links[at - base].waiting = false;
        at = links[at - base].next_waiting;
    }
    deallocate(links);
    grammar->settled = grammar->count;
    return !grammar->failed;
}

struct grammar *grammar_create(void)
{
    struct grammar *grammar = allocate(1, sizeof *grammar);
    if (!grammar)
        return NULL;
    grammar->characters.item_size = sizeof(struct memo);
    grammar->known = json_new_object();
    grammar->settled = RULE_EMPTY;
    for (enum rule_kind kind = RULE_NEVER; kind <= RULE_END; kind++)
        add(grammar, kind, 0, 0);
    if (!grammar->failed)
        return grammar;
    grammar_free(grammar);
    return NULL;
}

static void forget(struct grammar *grammar)
{
    interner_free(&grammar->characters);
    json_decref(grammar->known);
    grammar->known = NULL;
}

void grammar_free(struct grammar *grammar)
{
    if (!grammar)
        return;
    forget(grammar);
    deallocate(grammar->rules);
    deallocate(grammar);
}

grammar_rule grammar_literal(struct grammar *grammar, const char *text)
{
    return spell(grammar, RULE_LITERAL, text, RULE_EMPTY);
}

grammar_rule grammar_sequence(struct grammar *grammar, const grammar_rule *rules, size_t count)
{
    grammar_rule rule = RULE_EMPTY;
    while (count-- > 0)
        rule = rule_pair(grammar, rules[count], rule);
    return rule;
}

grammar_rule grammar_choice(struct grammar *grammar, const grammar_rule *rules, size_t count)
{
    grammar_rule rule = RULE_NEVER;
    while (count-- > 0)
        rule = rule_either(grammar, rules[count], rule);
    return rule;
}

grammar_rule grammar_repeat(struct grammar *grammar, grammar_rule rule, size_t least, size_t most)
{
    grammar_rule rest = rule_declare(grammar);
    rule_define(grammar, rest, rule_optional(grammar, rule_step(grammar, rule, rest)));
    for (size_t i = 0; i < least && rest != RULE_NEVER; i++)
        rest = rule_step(grammar, rule, rest);
    return rule_limit(grammar, rest, most);
}

bool grammar_finish(struct grammar *grammar, grammar_rule whole)
{
    grammar->whole = rule_pair(grammar, whole, RULE_END);
    if (rules_settle(grammar))
        rules_check(grammar,
                    grammar->rules[grammar->whole].cost != IMPOSSIBLE || failure("no text fits the grammar"));
    forget(grammar);
    return !grammar->failed || failure("%s", grammar->error);
}
