#include "text/grammar/containers.h"

static grammar_rule punctuation(struct grammar *grammar, char byte, bool is_set)
{
    return is_set ? rule_set_byte(grammar, byte) : rule_bytes(grammar, byte, byte);
}

grammar_rule chain_after_member(struct grammar *grammar, const struct hash_chain *chain)
{
    return rule_either(grammar, rule_pair(grammar, chain->comma, chain->members),
                       chain->may_close ? chain->close : RULE_NEVER);
}

struct hash_chain chain_start(struct compiler *compiler, const char *start, const char *close,
                              grammar_rule extra, bool is_set)
{
    struct grammar *grammar = compiler->grammar;
    grammar_rule lead = rule_pair(grammar, compiler->gap, rule_text(grammar, start, RULE_EMPTY));
    struct hash_chain chain = {lead,
                               rule_pair(grammar, punctuation(grammar, ',', is_set), lead),
                               rule_pair(grammar, compiler->gap, rule_text(grammar, close, RULE_EMPTY)),
                               extra == RULE_NEVER ? RULE_NEVER : rule_declare(grammar),
                               true,
                               is_set};
    rule_define(grammar, chain.members, rule_step(grammar, extra, chain_after_member(grammar, &chain)));
    return chain;
}

grammar_rule chain_finish(struct compiler *compiler, const struct hash_chain *chain, char open, size_t most)
{
    struct grammar *grammar = compiler->grammar;
    grammar_rule inside = rule_either(grammar, rule_pair(grammar, chain->lead, chain->members),
                                      chain->may_close ? chain->close : RULE_NEVER);
    return rule_pair(grammar, punctuation(grammar, open, chain->is_set), rule_limit(grammar, inside, most));
}

void job_add_member(struct schema_job *job, const struct schema_part *parent, const char *keyword)
{
    const json_t *schema = json_member(parent->schema, keyword);
    if (schema)
        job->parts[job->count++] = (struct schema_part){schema, .parent = parent, .keyword = keyword};
}
