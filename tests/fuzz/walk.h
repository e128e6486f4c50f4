/* Random texts that a grammar allows. */
#pragma once

#include "fuzz/harness.h"
#include "text/grammar.h"

/* Appends one, and returns whether it came to its end. Masks and the matcher must agree all the way. */
bool walk(const struct grammar *grammar, uint64_t seed, struct buffer *text);

/* Feeds the text to a matcher, as far as that takes it. */
void follow_text(const struct grammar *grammar, struct span text);
