/* A grammar as a deterministic automaton over bytes, built only as far as it is asked about.
 *
 * A state is the set of all stacks of rules that may remain after some text. It is a sorted list of top
 * rules, each with the state that lies under it, so alternatives that differ only far down are still matched
 * once. Equal states have equal numbers, and 0 is the empty set. Every other state can be completed. */
#pragma once

#include "text/grammar/rules.h"

struct row {
    uint32_t next[256]; /* by byte */
    bool may_end, may_go_on;
    bool opens_set, continues_set; /* with "[", and with "," */

    /* The matcher's notes, in the token trie's kinds of characters. */
    bool sorted;
    uint32_t kinds, target; /* all characters of these kinds lead to that state */
    uint32_t possible;      /* those of which any leads anywhere */
    uint8_t room;           /* any so many characters of `kinds` are taken */
    bool full;              /* and then no more */
};

struct stack {
    grammar_rule rule;
    uint32_t budget, under;
};

struct state {
    struct stack first;
    uint32_t others;
    uint32_t visit;
    struct row *rows[2]; /* for any token, and for one that only literals take */
};

struct stacks {
    struct stack *items;
    size_t count, capacity;
};

struct states {
    const struct grammar *grammar;
    struct interner all; /* of struct state */
    struct arena rows;
    size_t kept; /* how many states the last tidying left */
    uint32_t visit;
    struct stacks pending, readers;
    size_t work; /* since the last token */
    bool failed; /* stays set. Then every row is `nothing`, and this thread has the error */
    struct row nothing;
};

/* Gives the state before any text. Free them after a failure too. */
uint32_t states_start(struct states *states, const struct grammar *grammar);
void states_free(struct states *states);

/* The state after the whole text. */
uint32_t states_end(struct states *states);

struct row *states_make_row(struct states *states, uint32_t state, bool literal);

/* Valid until the next tidying. `state` is not 0. */
static inline struct row *states_row(struct states *states, uint32_t state, bool literal)
{
    struct row *row = ((struct state *)states->all.items)[state].rows[literal];
    return row ? row : states_make_row(states, state, literal);
}

/* For after each token and each mask. If much has piled up, forgets all but `*state`, renumbers that, and
 * returns true. */
bool states_tidy(struct states *states, uint32_t *state);
