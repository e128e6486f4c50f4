/* Unicode's normal forms, in linear time. */
#pragma once

#include "text/tokenizer/characters.h"

/* Appends `text` in NFD, or with `compose` in NFC; with `compatible`, in NFKD or NFKC. */
bool normal_form(struct span text, bool compose, bool compatible, struct buffer *out);
