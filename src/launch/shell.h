/* Command lines in which every word stays one word, in any login shell. */
#pragma once

#include "base/buffer.h"

/* Appends the words, up to a NULL, with spaces between. Only those that need it are quoted. */
bool shell_append(struct buffer *line, const char *const *words);
