/* Texts that were given out, and so must last. Each is kept once. NULL is a list of none. */
#pragma once

struct pooled_string;

const char *string_pool_keep(struct pooled_string **pooled_strings, const char *text);
void string_pool_free(struct pooled_string *pooled_strings);
