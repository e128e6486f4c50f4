/* Characters, as Python classes them and changes their case. Positions are in bytes. */
#pragma once

#include "text/jinja/value.h"

static inline bool unicode_continues(char byte)
{
    return (byte & 0xc0) == 0x80;
}

/* The character after or before `*at`, which moves over it. */
int32_t unicode_next(struct value string, size_t *at);
int32_t unicode_previous(struct value string, size_t *at);

void unicode_append(struct render_state *run, struct value *string, int32_t code);

bool unicode_is_space(int32_t code);
bool unicode_is_printable(int32_t code);
bool unicode_is_letter(int32_t code);
bool unicode_is_digit(int32_t code);
bool unicode_is_alphanumeric(int32_t code);

enum casing {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZE,
    CASE_TITLE, /* str.title: a word starts after any character without case */
    CASE_WORDS, /* the title filter: a word starts after a space, a hyphen or an opening bracket */
};

struct value unicode_recase(struct render_state *run, struct value string, enum casing casing);

/* Whether the string has letters with case, and all are CASE_LOWER, or all CASE_UPPER. */
bool unicode_has_case(struct render_state *run, struct value string, enum casing casing);
