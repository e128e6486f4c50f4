/* Texts that meet several conditions at once. Each is a nondeterministic automaton over characters, which a
 * text must lead from its start to its end, or must not. Set `grammar` and zero the rest. Errors go to the
 * grammar. */
#pragma once

#include "text/grammar/utf8_rules.h"

enum { MOST_CONDITIONS = 64 };

/* In place of a character: a move that takes none. It is open always, or at one end of the text. */
enum { MOVE_FREE = LAST_CHARACTER + 1, MOVE_AT_START, MOVE_AT_END };

/* These two are open if the text from there on leads from the junction `high` to the one numbered after it,
 * or if it does not. automaton_expand_lookaheads removes them. */
enum { MOVE_IF_AHEAD = MOVE_AT_END + 1, MOVE_UNLESS_AHEAD };

struct junction {
    uint32_t moves; /* the number of its latest, from 1 */
    uint32_t condition, visit;
    bool reads; /* whether any of its moves takes a character */
};

struct move {
    uint32_t low, high, to, previous;
};

struct condition {
    uint32_t start, end;
    bool negated;
};

struct automaton {
    struct grammar *grammar;
    struct condition conditions[MOST_CONDITIONS];
    size_t condition_count;
    struct junction *junctions;
    size_t junction_count, junction_capacity;
    struct move *moves;
    size_t move_count, move_capacity;
};

/* Begins a condition. New junctions belong to the latest one. */
struct condition automaton_condition(struct automaton *automaton, bool negated);
uint32_t automaton_junction(struct automaton *automaton);

/* Adds a move on any character from `low` to `high`, and returns `to`. */
uint32_t automaton_move(struct automaton *automaton, uint32_t from, uint32_t low, uint32_t high, uint32_t to);
uint32_t automaton_link(struct automaton *automaton, uint32_t from, uint32_t to); /* a free move */

/* These give a new junction, which lies one such character or this text after `from`. */
uint32_t automaton_range(struct automaton *automaton, uint32_t from, uint32_t low, uint32_t high);
uint32_t automaton_text(struct automaton *automaton, uint32_t from, struct span text);

/* Lets any text lead from the junction back to it, and returns it. */
uint32_t automaton_loop(struct automaton *automaton, uint32_t junction);

void automaton_sort(uint32_t *numbers, size_t count);

/* Rebuilds the latest condition, whose end must loop, without lookaheads. */
void automaton_expand_lookaheads(struct automaton *automaton);

/* Adds the condition that a regular expression finds a match in a text, or if `negated` that it finds none.
 * One that is not supported gives false and this thread's error, which the caller hands to the grammar. */
bool automaton_regex(struct automaton *automaton, struct span regex, bool negated);

/* The rule for those texts that have at most `most` characters and no U+0000. Frees the automaton. */
grammar_rule automaton_finish(struct automaton *automaton, enum spelling_kind kind, size_t most);
