/* Says which tokens may come next, so that a reply has a given form. docs/reference/structured-output.md
 * lists what of JSON Schema is supported. */
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

/* A grammar is built from rules over bytes. It keeps its first error, and later calls pass that along. */
struct grammar *grammar_create(void);
void grammar_free(struct grammar *grammar); /* takes NULL too */

typedef uint32_t grammar_rule;

/* Only here can an added token, such as <tool_call>, stand for its spelling, unless that is whitespace. */
grammar_rule grammar_literal(struct grammar *grammar, const char *text);
grammar_rule grammar_sequence(struct grammar *grammar, const grammar_rule *rules, size_t count);
grammar_rule grammar_choice(struct grammar *grammar, const grammar_rule *rules, size_t count);
grammar_rule grammar_repeat(struct grammar *grammar, grammar_rule rule, size_t least,
                            size_t most); /* SIZE_MAX for no limit */

/* Any valid UTF-8 without U+0000, even none, that has none of the markers in it. No marker may be empty. */
grammar_rule grammar_text_without(struct grammar *grammar, const char *const *markers, size_t count);

/* JSON that is valid under `schema`, whose references start from `root`. An unsupported keyword is an error
 * that names it. */
grammar_rule grammar_json(struct grammar *grammar, const json_t *schema, const json_t *root);

/* The same, but a string that is the whole value has no quotes or escapes, and no string has `marker` in it.
 */
grammar_rule grammar_bare_json(struct grammar *grammar, const json_t *schema, const json_t *root,
                               const char *marker);

/* The same as grammar_json in Gemma 4's notation. Keys are bare and sorted, strings have no escapes and stand
 * between two of this token, and there is no whitespace. */
#define GEMMA_QUOTE "<|\"|>"
grammar_rule grammar_gemma_json(struct grammar *grammar, const json_t *schema, const json_t *root);

/* Gives the first error. After this the grammar never changes, and needs none of the schemas. */
bool grammar_finish(struct grammar *grammar, grammar_rule whole);

/* A tokenizer's tokens, arranged for matching. It never changes. Ids from the tokenizer's size up to
 * `vocabulary` are never allowed, and `stops` only where a text may end. */
struct token_trie *token_trie_create(const struct tokenizer *tokenizer, size_t vocabulary,
                                     const struct tokens *stops);
void token_trie_free(struct token_trie *token_trie); /* takes NULL too */

/* Follows one reply, whose text is what a new detokenizer gives: the first token may lose a space. The
 * grammar and the token trie must outlive it. */
struct matcher *matcher_create(const struct grammar *grammar, const struct token_trie *token_trie);
void matcher_free(struct matcher *matcher); /* takes NULL too */

/* Gives [vocabulary], with 0 for each token that may not come next, until the next token is accepted. Fails
 * if that would be all of them. */
const uint8_t *matcher_allowed(struct matcher *matcher);

/* Fails for a token that was masked, and then changes nothing. */
bool matcher_accept(struct matcher *matcher, int32_t token);

/* Whether the text is whole, and nothing but a stop token could follow. */
bool matcher_ended(const struct matcher *matcher);
