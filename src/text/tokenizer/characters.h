/* UTF-8, and the alphabet in which byte-level vocabularies spell bytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/text.h"

struct span {
    const char *data;
    size_t size;
};

static inline struct span span_between(struct span text, size_t start, size_t end)
{
    return (struct span){text.data + start, end - start};
}

bool span_equals(struct span a, struct span b);
bool span_starts_with(struct span text, struct span start);

/* Where the first invalid character starts, or text.size. The calls below take valid text only. */
static inline size_t valid_size(struct span text)
{
    return text_valid_size(text.data, text.size);
}

int32_t character_next(struct span text, size_t *at); /* reads at *at and steps past it */
int32_t character_previous(struct span text, size_t *at);
bool character_append(struct buffer *text, int32_t code);

bool character_is_space(int32_t code); /* Unicode's White_Space */
size_t skip_spaces(struct span text, size_t at);
size_t skip_spaces_back(struct span text, size_t at, size_t floor);

enum { ALPHABET_END = 0x144 }; /* above every character that spells a byte */

bool alphabet_spell(struct span bytes, struct buffer *spelled); /* appends; takes any bytes */
int alphabet_byte(int32_t code);                                /* -1 if it spells none */
