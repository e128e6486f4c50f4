/* The vocabulary and merges of a tokenizer.json, read straight from its text. As a tree of JSON values they
 * would take several times the memory that a rank may spend. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/bpe.h"

struct tables {
    struct span vocabulary, merges; /* empty if absent */
};

/* Finds the tables in a file's text, and parses the rest of it. Errors start with `path`. */
json_t *tables_find(struct tables *tables, const char *path, struct span file);

bool tables_read(const struct tables *tables, bool has_merges, struct bpe *bpe);
