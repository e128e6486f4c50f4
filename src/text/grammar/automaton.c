/* The subset construction runs all conditions side by side, and so also intersects and negates them. Each set
 * of junctions becomes a rule, and each character a step. */
#include "text/grammar/automaton.h"

#include <stdlib.h>

struct condition automaton_condition(struct automaton *automaton, bool negated)
{
    struct condition condition = {.negated = negated};
    if (!rules_check(automaton->grammar,
                     automaton->condition_count < MOST_CONDITIONS ||
                         failure("a string has more than %d conditions", MOST_CONDITIONS)))
        return condition;
    automaton->condition_count++;
    condition.start = automaton_junction(automaton);
    condition.end = automaton_junction(automaton);
    return automaton->conditions[automaton->condition_count - 1] = condition;
}

uint32_t automaton_junction(struct automaton *automaton)
{
    size_t count = automaton->junction_count, size = sizeof(struct junction);
    if (!rules_spend(automaton->grammar, size) ||
        !rules_check(automaton->grammar,
                     reserve(&automaton->junctions, &automaton->junction_capacity, count + 1, size)))
        return 0;
    automaton->junctions[count] = (struct junction){.condition = automaton->condition_count - 1};
    return automaton->junction_count++;
}

uint32_t automaton_move(struct automaton *automaton, uint32_t from, uint32_t low, uint32_t high, uint32_t to)
{
    size_t number = automaton->move_count + 1, size = sizeof(struct move);
    if (!rules_spend(automaton->grammar, size) ||
        !rules_check(automaton->grammar,
                     reserve(&automaton->moves, &automaton->move_capacity, number + 1, size)))
        return 0;
    struct junction *junction = &automaton->junctions[from];
    automaton->moves[number] = (struct move){low, high, to, junction->moves};
    automaton->move_count = junction->moves = number;
    junction->reads |= low < MOVE_FREE;
    return to;
}

uint32_t automaton_link(struct automaton *automaton, uint32_t from, uint32_t to)
{
    return automaton_move(automaton, from, MOVE_FREE, MOVE_FREE, to);
}

uint32_t automaton_range(struct automaton *automaton, uint32_t from, uint32_t low, uint32_t high)
{
    return automaton_move(automaton, from, low, high, automaton_junction(automaton));
}

uint32_t automaton_text(struct automaton *automaton, uint32_t from, struct span text)
{
    for (size_t at = 0; at < text.size && !automaton->grammar->failed;) {
        uint32_t code = character_next(text, &at);
        from = automaton_range(automaton, from, code, code);
    }
    return from;
}

uint32_t automaton_loop(struct automaton *automaton, uint32_t junction)
{
    return automaton_move(automaton, junction, 0, LAST_CHARACTER, junction);
}

/* A set is a list of the junctions that read, under a head that says whether the text may end there. */
enum { SET_ITEM, SET_REST, SET_IS_HEAD };

struct subsets {
    struct automaton *automaton;
    struct grammar *grammar;
    struct interner sets; /* of memos */
    uint32_t visit;
    uint32_t *reached; /* [junctions], those of this visit */
    size_t reached_count;
    uint32_t *moves, *cuts; /* [moves] out of one set, and [2 * moves] where their ranges start or stop */
};

static int compare_numbers(const void *first, const void *second)
{
    uint32_t a = *(const uint32_t *)first, b = *(const uint32_t *)second;
    return (a > b) - (a < b);
}

void automaton_sort(uint32_t *numbers, size_t count)
{
    qsort(numbers, count, sizeof *numbers, compare_numbers);
}

static void reach(struct subsets *subsets, uint32_t number)
{
    struct junction *junction = &subsets->automaton->junctions[number];
    if (junction->visit != subsets->visit)
        subsets->reached[subsets->reached_count++] = number;
    junction->visit = subsets->visit;
}

static void spread(struct subsets *subsets, bool at_start, bool at_end)
{
    const struct automaton *automaton = subsets->automaton;
    for (size_t i = 0; i < subsets->reached_count; i++)
        for (uint32_t at = automaton->junctions[subsets->reached[i]].moves; at;) {
            struct move move = automaton->moves[at];
            if (move.low == MOVE_FREE || (move.low == MOVE_AT_START && at_start) ||
                (move.low == MOVE_AT_END && at_end))
                reach(subsets, move.to);
            rules_spend(subsets->grammar, 1);
            at = move.previous;
        }
}

/* Ends a visit, and gives the rule for what may follow the junctions that it reached. */
static grammar_rule rule_of_reached(struct subsets *subsets, bool at_start)
{
    const struct automaton *automaton = subsets->automaton;
    spread(subsets, at_start, false);
    automaton_sort(subsets->reached, subsets->reached_count);
    uint32_t set = 0;
    uint64_t reading = 0; /* a bit for each condition */
    for (size_t i = 0; i < subsets->reached_count; i++) {
        const struct junction *junction = &automaton->junctions[subsets->reached[i]];
        if (junction->reads)
            set =
                rules_intern(subsets->grammar, &subsets->sets, (uint32_t[]){subsets->reached[i], set, 0, 0});
        reading |= (uint64_t)junction->reads << junction->condition;
    }
    spread(subsets, at_start, true);
    bool may_end = true, may_go_on = true;
    for (size_t i = 0; i < automaton->condition_count; i++) {
        struct condition condition = automaton->conditions[i];
        may_end &= (automaton->junctions[condition.end].visit == subsets->visit) != condition.negated;
        may_go_on &= condition.negated || reading >> i & 1;
    }
    subsets->visit++;
    subsets->reached_count = 0;
    if (!may_go_on)
        return may_end ? RULE_EMPTY : RULE_NEVER;
    uint32_t head = rules_intern(subsets->grammar, &subsets->sets, (uint32_t[]){may_end, set, true, 0});
    if (!head)
        return RULE_NEVER;
    struct memo *memo = (struct memo *)subsets->sets.items + head;
    if (!memo->rule)
        memo->rule = rule_declare(subsets->grammar);
    return memo->rule;
}

static void define_set(struct subsets *subsets, struct memo head, enum spelling_kind kind)
{
    const struct automaton *automaton = subsets->automaton;
    struct grammar *grammar = subsets->grammar;
    const struct memo *sets = subsets->sets.items;
    uint32_t *cuts = subsets->cuts;
    size_t count = 0;
    for (uint32_t set = head.key[SET_REST]; set; set = sets[set].key[SET_REST])
        for (uint32_t at = automaton->junctions[sets[set].key[SET_ITEM]].moves; at;) {
            struct move move = automaton->moves[at];
            if (move.low < MOVE_FREE) {
                cuts[2 * count] = larger(move.low, 1);
                cuts[2 * count + 1] = move.high + 1;
                subsets->moves[count++] = at;
            }
            at = move.previous;
        }
    automaton_sort(cuts, 2 * count);

    /* Characters from `low` up to the cut all lead to `target`. */
    grammar_rule rule = head.key[SET_ITEM] ? RULE_EMPTY : RULE_NEVER, target = RULE_NEVER;
    uint32_t low = 0;
    for (size_t i = 0; i < 2 * count; i++) {
        if ((i > 0 && cuts[i] == cuts[i - 1]) || !rules_spend(grammar, count))
            continue;
        for (size_t j = 0; j < count; j++) {
            struct move move = automaton->moves[subsets->moves[j]];
            if (move.low <= cuts[i] && cuts[i] <= move.high)
                reach(subsets, move.to);
        }
        grammar_rule next = rule_of_reached(subsets, false);
        if (next == target)
            continue;
        if (target != RULE_NEVER)
            rule = rule_either(grammar, rule,
                               rule_step(grammar, spell_range(grammar, low, cuts[i] - 1, kind), target));
        low = cuts[i];
        target = next;
    }
    rule_define(grammar, head.rule, rule);
}

grammar_rule automaton_finish(struct automaton *automaton, enum spelling_kind kind, size_t most)
{
    /* With this, some condition always has to read, so only a move can lead to a rule. */
    struct condition any = automaton_condition(automaton, false);
    automaton_link(automaton, any.start, automaton_loop(automaton, any.end));

    struct grammar *grammar = automaton->grammar;
    struct subsets subsets = {automaton, grammar, {.item_size = sizeof(struct memo)}, .visit = 1};
    subsets.reached = allocate(automaton->junction_count, sizeof(uint32_t));
    subsets.moves = allocate(automaton->move_count, sizeof(uint32_t));
    subsets.cuts = allocate(automaton->move_count, 2 * sizeof(uint32_t));
    grammar_rule start = RULE_NEVER;
    bool allocated = subsets.reached && subsets.moves && subsets.cuts;
    if (rules_check(grammar, allocated) && allocated) {
        for (size_t i = 0; i < automaton->condition_count; i++)
            reach(&subsets, automaton->conditions[i].start);
        start = rule_of_reached(&subsets, true);
        for (size_t number = 1; number <= subsets.sets.count && !grammar->failed; number++) {
            struct memo set = ((struct memo *)subsets.sets.items)[number];
            if (set.key[SET_IS_HEAD])
                define_set(&subsets, set, kind);
        }
    }
    interner_free(&subsets.sets);
    deallocate(subsets.reached);
    deallocate(subsets.moves);
    deallocate(subsets.cuts);
    deallocate(automaton->junctions);
    deallocate(automaton->moves);
    return rule_limit(grammar, start, most);
}
