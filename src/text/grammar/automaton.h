/* Texts that meet several conditions at once. Each is a nondeterministic automaton over characters, which a
 * text must lead from its start to its end, or must not. Set `grammar` and zero the rest. Errors go to the
 * grammar. */
#pragma once

#include "text/grammar/spelling.h"

enum { MOST_CONDITIONS = 64 };

/* In place of a character: a move that takes none. It is open always, or at one end of the text. */
enum { MOVE_FREE = LAST_CHARACTER + 1, MOVE_AT_START, MOVE_AT_END };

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

/* Adds the conditions under which a regular expression finds a match in a text. One that is not supported
 * gives false and this thread's error, which the caller hands to the grammar. */
bool automaton_regex(struct automaton *automaton, struct span regex);

/* The rule for those texts that have at most `most` characters and no U+0000. Frees the automaton. */
grammar_rule automaton_finish(struct automaton *automaton, enum spelling_kind kind, size_t most);
