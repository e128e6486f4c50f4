/* What arrays and objects share. Both are built from the closing bracket backwards, with a step for each
 * member. */
#pragma once

#include "text/grammar/schema.h"

struct hash_chain {
    grammar_rule
        lead; /* what all members start with. It is shared, so that a wide object is opened only after it */
    grammar_rule comma, close;
    grammar_rule members; /* one or more from here on, and the closing bracket */
    bool may_close;       /* here */
    bool is_set;
};

/* Starts with any number of `extra` members. The brackets and commas of a set are marked for the matcher. */
struct hash_chain chain_start(struct compiler *compiler, const char *start, const char *close,
                              grammar_rule extra, bool is_set);
grammar_rule chain_after_member(struct grammar *grammar, const struct hash_chain *chain);
grammar_rule chain_finish(struct compiler *compiler, const struct hash_chain *chain, char open, size_t most);

/* Adds the schema under a keyword of `parent`, if it has one. */
void job_add_member(struct schema_job *job, const struct schema_part *parent, const char *keyword);
