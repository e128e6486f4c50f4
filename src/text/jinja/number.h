/* Numbers to and from text. Integers have 64 bits, where Python's have any number. */
#pragma once

#include "text/jinja/value.h"

_Noreturn void number_overflow(struct render_state *run);

/* As Python's int and float read a string. Undefined if it is not a number. A `base` of 0 is the
 * one that the prefix names. */
struct value number_read_integer(struct render_state *run, struct value string, int base);
struct value number_read_float(struct render_state *run, struct value string);

int64_t number_truncate(struct render_state *run, double real);

/* As repr does: the fewest digits that read back as the same float. */
void number_print_float(struct render_state *run, struct value *text, double real);
