/* Regular expressions as tokenizers write them, in Oniguruma's syntax, run by PCRE2. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/characters.h"

struct pattern *pattern_from_regex(const char *regex);
struct pattern *pattern_from_text(struct span text);
struct pattern *pattern_read(const json_t *part); /* its "pattern": {"String" or "Regex": ...} */
void pattern_free(struct pattern *pattern);       /* takes NULL too */

/* One thread's memory for searching. Searches may share it, even while they interleave. */
struct searcher *searcher_create(void);
void searcher_free(struct searcher *searcher); /* takes NULL too */

/* A walk over the matches in a text. Set the first three members and zero the rest. */
struct pattern_search {
    const struct pattern *pattern;
    struct searcher *searcher;
    struct span text;
    size_t start, end; /* of the latest match */
    bool begun, failed;
};

bool search_next(struct pattern_search *search); /* false at the end, or if it `failed` */
