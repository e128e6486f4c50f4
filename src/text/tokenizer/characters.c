#include "text/tokenizer/characters.h"

#include <string.h>
#include <utf8proc.h>

bool span_equals(struct span a, struct span b)
{
    return a.size == b.size && span_starts_with(a, b);
}

bool span_starts_with(struct span text, struct span start)
{
    return start.size == 0 || (text.size >= start.size && memcmp(text.data, start.data, start.size) == 0);
}

static ptrdiff_t read_character(struct span text, size_t at, int32_t *code)
{
    const uint8_t *bytes = (const uint8_t *)text.data + at;
    *code = *bytes;
    return *code < 0x80 ? 1 : utf8proc_iterate(bytes, (ptrdiff_t)(text.size - at), code);
}

int32_t character_next(struct span text, size_t *at)
{
    int32_t code;
    *at += read_character(text, *at, &code);
    return code;
}

int32_t character_previous(struct span text, size_t *at)
{
    do
        --*at;
    while ((text.data[*at] & 0xc0) == 0x80);
    size_t start = *at;
    return character_next(text, &start);
}

bool character_append(struct buffer *text, int32_t code)
{
    uint8_t bytes[4];
    return buffer_append(text, bytes, utf8proc_encode_char(code, bytes));
}

bool character_is_space(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

size_t skip_spaces(struct span text, size_t at)
{
    for (size_t next = at; at < text.size && character_is_space(character_next(text, &next));)
        at = next;
    return at;
}

size_t skip_spaces_back(struct span text, size_t at, size_t floor)
{
    for (size_t previous = at; at > floor && character_is_space(character_previous(text, &previous));)
        at = previous;
    return at;
}

/* A visible Latin-1 character spells its own byte. The 68 others take, in order, the codes from 0x100. */
static int32_t alphabet_code(uint8_t byte)
{
    if (byte <= ' ')
        return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return 0x121 + byte - 0x7f;
    return byte == 0xad ? 0x143 : byte;
}

int alphabet_byte(int32_t code)
{
    if (code < 0x100)
        return alphabet_code(code) == code ? code : -1;
    if (code < 0x143)
        return code < 0x121 ? code - 0x100 : code - 0x121 + 0x7f;
    return code == 0x143 ? 0xad : -1;
}

bool alphabet_spell(struct span bytes, struct buffer *spelled)
{
    uint8_t *end = buffer_extend(spelled, 2 * bytes.size);
    if (!end)
        return false;
    for (size_t i = 0; i < bytes.size; i++)
        end += utf8proc_encode_char(alphabet_code(bytes.data[i]), end);
    buffer_truncate(spelled, (char *)end - spelled->data);
    return true;
}
