/* Arithmetic, and the operators that reach into a value. */
#pragma once

#include "text/jinja/value.h"

enum jinja_operator { ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, REMAINDER, POWER, CONCATENATE };

struct value value_operate(struct render_state *run, struct value a, enum jinja_operator operation,
                           struct value b);
struct value value_signed(struct render_state *run, struct value value, bool negate);

/* `owner.name` prefers a method to an item, and `owner[key]` an item to a method. */
struct value value_attribute(struct render_state *run, struct value owner, struct value name);
struct value value_subscript(struct render_state *run, struct value owner, struct value key);

/* `bounds` are the start, stop and step, each an integer or none. */
struct value value_slice(struct render_state *run, struct value owner, const struct value bounds[3]);

struct value value_range(int64_t start, int64_t stop, int64_t step);
