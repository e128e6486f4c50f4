#include "text/grammar/utf8_rules.h"

typedef grammar_rule digit_speller(struct grammar *grammar, uint32_t low, uint32_t high);

/* UTF-8, hexadecimal and surrogate pairs all write a number as digits of a few bits each. */
struct numerals {
    digit_speller *spell;
    size_t count, bits;
    uint32_t first_zero, later_zero; /* what stands for the digit 0 */
};

static grammar_rule spell_digits(struct grammar *grammar, uint32_t low, uint32_t high, struct numerals form)
{
    if (form.count == 0)
        return RULE_EMPTY;
    struct numerals later = {form.spell, form.count - 1, form.bits, form.later_zero, form.later_zero};
    uint32_t shift = later.count * form.bits, rest = (1u << shift) - 1;
    grammar_rule rule = RULE_NEVER;
    for (uint32_t end; low <= high; low = end + 1) {
        /* A run has one first digit, or else several that any digits may follow. */
        end = low & rest || high < (low | rest) ? smaller(high, low | rest) : ((high + 1) & ~rest) - 1;
        grammar_rule first =
            form.spell(grammar, form.first_zero + (low >> shift), form.first_zero + (end >> shift));
        rule = rule_either(grammar, rule,
                           rule_pair(grammar, first, spell_digits(grammar, low & rest, end & rest, later)));
    }
    return rule;
}

static grammar_rule byte_digit(struct grammar *grammar, uint32_t low, uint32_t high)
{
    return rule_bytes(grammar, low, high);
}

static grammar_rule hex_digit(struct grammar *grammar, uint32_t low, uint32_t high)
{
    grammar_rule rule = low < 10 ? rule_bytes(grammar, '0' + low, '0' + smaller(high, 9)) : RULE_NEVER;
    for (const char *ten = "aA"; high >= 10 && *ten; ten++)
        rule = rule_either(grammar, rule, rule_bytes(grammar, *ten + larger(low, 10) - 10, *ten + high - 10));
    return rule;
}

static grammar_rule escape(struct grammar *grammar, uint32_t low, uint32_t high)
{
    return rule_text(grammar, "\\u",
                     spell_digits(grammar, low, high, (struct numerals){hex_digit, 4, 4, 0, 0}));
}

enum { BARE = 1 << SPELL_BARE, QUOTED = 1 << SPELL_QUOTED };

static const struct code_point_block {
    uint32_t low, high, offset;
    unsigned kinds;
    struct numerals numerals;
} blocks[] = {
    {0, 0x7f, 0, BARE, {byte_digit, 1, 7, 0, 0}},
    {' ', '"' - 1, 0, QUOTED, {byte_digit, 1, 7, 0, 0}},
    {'"' + 1, '\\' - 1, 0, QUOTED, {byte_digit, 1, 7, 0, 0}},
    {'\\' + 1, 0x7f, 0, QUOTED, {byte_digit, 1, 7, 0, 0}},
    {0x80, 0x7ff, 0, BARE | QUOTED, {byte_digit, 2, 6, 0xc0, 0x80}},
    {0x800, 0xd7ff, 0, BARE | QUOTED, {byte_digit, 3, 6, 0xe0, 0x80}},
    {0xe000, 0xffff, 0, BARE | QUOTED, {byte_digit, 3, 6, 0xe0, 0x80}},
    {0x10000, LAST_CHARACTER, 0, BARE | QUOTED, {byte_digit, 4, 6, 0xf0, 0x80}},
    {0, 0x1f, 0, QUOTED, {escape, 1, 16, 0, 0}},
    {0x7f, 0xd7ff, 0, QUOTED, {escape, 1, 16, 0, 0}},
    {0xe000, 0xffff, 0, QUOTED, {escape, 1, 16, 0, 0}},
    {0x10000, LAST_CHARACTER, 0x10000, QUOTED, {escape, 2, 10, 0xd800, 0xdc00}},
};

static grammar_rule spell_anew(struct grammar *grammar, uint32_t low, uint32_t high, enum spelling_kind kind)
{
    static const char escaped[] = "\"\\/\b\f\n\r\t", letters[] = "\"\\/bfnrt";
    grammar_rule rule = RULE_NEVER;
    for (size_t i = 0; kind == SPELL_QUOTED && escaped[i]; i++)
        if (low <= (uint8_t)escaped[i] && (uint8_t)escaped[i] <= high)
            rule = rule_either(grammar, rule, rule_bytes(grammar, letters[i], letters[i]));
    rule = rule_text(grammar, "\\", rule);
    for (const struct code_point_block *block = blocks; block < blocks + COUNT_OF(blocks); block++)
        if (block->kinds >> kind & 1 && low <= block->high && block->low <= high)
            rule = rule_either(grammar, rule,
                               spell_digits(grammar, larger(low, block->low) - block->offset,
                                            smaller(high, block->high) - block->offset, block->numerals));
    return rule;
}

grammar_rule spell_range(struct grammar *grammar, uint32_t low, uint32_t high, enum spelling_kind kind)
{
    uint32_t number = rules_intern(grammar, &grammar->characters, (uint32_t[]){low, high, kind, 0});
    if (!number)
        return RULE_NEVER;
    struct memo *memo = (struct memo *)grammar->characters.items + number;
    if (!memo->rule)
        memo->rule = spell_anew(grammar, low, high, kind);
    return memo->rule;
}

grammar_rule spell_text(struct grammar *grammar, struct span text, enum spelling_kind kind)
{
    grammar_rule rule = RULE_EMPTY;
    for (size_t at = text.size; at > 0 && rule != RULE_NEVER;) {
        uint32_t code = character_previous(text, &at);
        rule = rule_pair(grammar, spell_range(grammar, code, code, kind), rule);
    }
    return rule;
}
