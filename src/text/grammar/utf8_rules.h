/* Rules for the bytes that spell characters. Surrogates have none. */
#pragma once

#include "text/grammar/rules.h"
#include "text/tokenizer/characters.h"

enum { LAST_CHARACTER = 0x10ffff };

enum spelling_kind {
    SPELL_BARE,   /* UTF-8 */
    SPELL_QUOTED, /* as within a JSON string. Printable ASCII has no \u form */
};

grammar_rule spell_range(struct grammar *grammar, uint32_t low, uint32_t high, enum spelling_kind kind);
grammar_rule spell_text(struct grammar *grammar, struct span text, enum spelling_kind kind);
