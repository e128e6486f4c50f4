#include "text/grammar/unique.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/random.h"
#include "text/grammar/token_trie.h"

static const uint64_t LONGEST_EXTENSIBLE = 99999999999999999; /* any digit may follow it within 64 bits */

bool unique_prepare(struct unique_items *set)
{
    if (set->first) {
        memmove(set->hashes, set->hashes + set->first, (set->count - set->first) * sizeof *set->hashes);
        set->count -= set->first;
        set->first = 0;
    }
    return reserve(&set->hashes, &set->capacity, set->count + LONGEST_SPELLING, sizeof *set->hashes);
}

static bool holds(const struct unique_items *set, uint64_t hash)
{
    for (size_t i = set->first; i < set->count; i++)
        if (set->hashes[i] == hash)
            return true;
    return false;
}

static bool end_item(struct unique_items *set, uint64_t hash)
{
    bool fresh = !holds(set, hash);
    set->hashes[set->count++] = hash;
    set->place = SET_BETWEEN;
    return fresh;
}

static uint64_t number_hash(const struct unique_items *set, uint64_t magnitude)
{
    return set->negative ? -magnitude : magnitude;
}

/* Whether every integer that starts with these digits has come already. */
static bool is_exhausted(const struct unique_items *set, uint64_t magnitude)
{
    bool exhausted = holds(set, number_hash(set, magnitude));
    for (uint64_t digit = 0; exhausted && magnitude && magnitude <= LONGEST_EXTENSIBLE && digit < 10; digit++)
        exhausted = is_exhausted(set, 10 * magnitude + digit);
    return exhausted;
}

static void add_character(struct unique_items *set, int32_t code)
{
    uint8_t bytes[4];
    for (ptrdiff_t i = 0, count = utf8proc_encode_char(code, bytes); i < count; i++)
        set->item = random_bits(set->item, bytes[i]);
}

/* Two spellings of one string have the same hash. */
static void take_escaped(struct unique_items *set, uint8_t byte)
{
    static const char letters[] = "btn_fr"; /* in the order of their codes */
    if (set->place == SET_ESCAPE) {
        const char *letter = strchr(letters, byte);
        set->place = byte == 'u' ? SET_HEX : SET_STRING;
        if (byte != 'u')
            add_character(set, letter ? '\b' + (int32_t)(letter - letters) : byte);
        return;
    }
    set->code = set->code << 4 | (uint32_t)strtoul((char[]){(char)byte, 0}, NULL, 16);
    if (++set->hex_digits % 4)
        return;
    set->place = SET_STRING;
    if (set->hex_digits == 4 && set->code >> 10 == 0xd800 >> 10)
        return;
    uint32_t paired = 0x10000 + ((set->code >> 16 & 0x3ff) << 10 | (set->code & 0x3ff));
    add_character(set, (int32_t)(set->hex_digits == 8 ? paired : set->code));
    set->code = set->hex_digits = 0;
}

static bool take_between(struct unique_items *set, const struct row *row, uint8_t byte)
{
    if (byte == '[' && row->opens_set) {
        set->first = set->count;
        set->place = SET_BETWEEN;
    } else if (set->place == SET_OUTSIDE || byte <= ' ' || (byte == ',' && row->continues_set)) {
        return true;
    } else if (byte == '"' || byte == '-' || (byte >= '0' && byte <= '9')) {
        set->place = byte == '"' ? SET_STRING : SET_NUMBER;
        set->item = byte == '"' ? random_mix(1) : 0;
        set->negative = byte == '-';
        return byte < '0' || unique_take(set, row, byte);
    } else {
        set->place = SET_OUTSIDE; /* the array has ended, or is another branch's */
    }
    return true;
}

bool unique_take(struct unique_items *set, const struct row *row, uint8_t byte)
{
    switch (set->place) {
    case SET_STRING:
        if (byte == '"')
            return end_item(set, set->item);
        if (byte == '\\')
            set->place = SET_ESCAPE;
        else
            set->item = random_bits(set->item, byte);
        return true;
    case SET_ESCAPE:
    case SET_HEX:
        take_escaped(set, byte);
        return true;
    case SET_NUMBER:
        if (byte >= '0' && byte <= '9')
            return !is_exhausted(set, set->item = 10 * set->item + (byte - '0'));
        if (byte > ' ' && byte != ',' && byte != ']') { /* a fraction, so another branch's */
            set->place = SET_OUTSIDE;
            return true;
        }
        return end_item(set, number_hash(set, set->item)) && take_between(set, row, byte);
    default:
        return take_between(set, row, byte);
    }
}
