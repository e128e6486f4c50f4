/* What the readers of tokenizer.json's sections share. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/characters.h"

enum { MOST_PARTS = 32 };

/* A section with its Sequences flattened. Every item has a "type". */
struct parts {
    const json_t *items[MOST_PARTS];
    size_t count;
};

/* `section` may be NULL. A Sequence holds its parts under `list_key`. */
bool parts_collect(struct parts *parts, const json_t *section, const char *list_key);
bool part_is(const json_t *part, const char *type);
bool part_refuse(const json_t *part); /* fails, naming its type */

bool part_flag(const json_t *part, const char *key, bool otherwise);
bool part_text(const json_t *part, const char *key, struct span *text); /* borrows from `part` */

enum prepend { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER };

/* Metaspace is both a pre-tokenizer and a decoder. */
bool part_metaspace(const json_t *part, struct span *mark, enum prepend *prepend);
