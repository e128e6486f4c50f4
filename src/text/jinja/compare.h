/* Equality, order and membership, by Python's rules. */
#pragma once

#include "text/jinja/value.h"

/* Sets of outcomes: a comparison holds if the outcome is in its set. */
enum relation {
    LESS = 1,
    EQUAL = 2,
    GREATER = 4,
    UNORDERED = 8, /* NaN */
    UNEQUAL = LESS | GREATER | UNORDERED,
};

bool value_equal(struct render_state *run, struct value a, struct value b);
bool value_related(struct render_state *run, struct value a, int relation, struct value b);
bool value_contains(struct render_state *run, struct value container, struct value item);

/* Fails if Python cannot hash `key`. */
void value_require_key(struct render_state *run, struct value key);

/* A list of the items of `sequence`, in the stable order of the matching items of `keys`. */
struct value value_sorted(struct render_state *run, struct value sequence, struct value keys, bool reverse);
