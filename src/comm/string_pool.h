/* Texts that were given out, and so must last. Each is kept once. NULL is a list of none. */
#pragma once

struct saying;

const char *sayings_keep(struct saying **sayings, const char *text);
void sayings_free(struct saying *sayings);
