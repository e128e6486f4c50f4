/* Rules put together by hand, added and stop tokens, and threads. test_grammar.py has JSON Schema. */
#include <math.h>
#include <pthread.h>

#include "base/json.h"
#include "folder.h"
#include "text/grammar.h"
#include "text/masking.h"

static const char description[] =
    "{\"decoder\": {\"type\": \"Sequence\", \"decoders\": [{\"type\": \"Metaspace\", \"replacement\": \"_\"},"
    " {\"type\": \"ByteFallback\"}]},"
    " \"added_tokens\": [{\"content\": \"<c>\"}, {\"content\": \"<end>\"}, {\"content\": \"\\n\\n\"}],"
    " \"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2, \"<\": 3,"
    " \"c>\": 4, \"_a\": 5, \"<0xC3>\": 6, \"<0xA9>\": 7, \"[\": 8, \"]\": 9}}}";

enum { A, B, AB, LESS, C_MORE, SPACE_A, LEAD, TRAIL, OPEN, CLOSE, CALL, END, LINES, PADDING, VOCABULARY };

struct fixture {
    void *folder;
    struct tokenizer *tokenizer;
    struct token_trie *token_trie;
    struct grammar *grammar;
    struct matcher *matcher;
};

static int set_up(void **state)
{
    struct fixture *fixture = *state = allocate(1, sizeof *fixture);
    if (!fixture || enter_folder(&fixture->folder) != 0)
        return 1;
    put_file(description, "./tokenizer.json");
    struct tokens stops = {(int32_t[]){END}, 1, 1};
    return !(fixture->tokenizer = tokenizer_load(".")) ||
           !(fixture->token_trie = token_trie_create(fixture->tokenizer, VOCABULARY, &stops)) ||
           !(fixture->grammar = grammar_create());
}

static int tear_down(void **state)
{
    struct fixture *fixture = *state;
    matcher_free(fixture->matcher);
    grammar_free(fixture->grammar);
    token_trie_free(fixture->token_trie);
    tokenizer_free(fixture->tokenizer);
    int status = remove_folder(&fixture->folder);
    free(fixture);
    return status;
}

static struct matcher *start(struct fixture *fixture, grammar_rule whole)
{
    assert_ok(grammar_finish(fixture->grammar, whole));
    assert_ok(fixture->matcher = matcher_create(fixture->grammar, fixture->token_trie));
    return fixture->matcher;
}

/* A bit for each token whose logit the mask leaves alone. */
static unsigned allowed(struct matcher *matcher)
{
    float logits[VOCABULARY];
    for (size_t i = 0; i < VOCABULARY; i++)
        logits[i] = (float)i;
    unsigned bits = 0;
    if (mask_logits(matcher, logits, VOCABULARY))
        for (size_t i = 0; i < VOCABULARY; i++)
            bits |= (logits[i] == (float)i) << i | (logits[i] != (float)i && logits[i] != -INFINITY)
                                                       << VOCABULARY;
    return bits;
}

static void step(struct matcher *matcher, int32_t token, unsigned then)
{
    assert_ok(matcher_accept(matcher, token));
    assert_int_equal(allowed(matcher), then);
}

static void tokens_have_raw_bytes(void **state)
{
    struct fixture *fixture = *state;
    struct buffer bytes = {0};
    assert_ok(tokenizer_first_bytes(fixture->tokenizer, SPACE_A, &bytes));
    static const int32_t tokens[] = {SPACE_A, LEAD, PADDING, -1, CALL};
    for (size_t i = 0; i < COUNT_OF(tokens); i++)
        assert_ok(tokenizer_bytes(fixture->tokenizer, tokens[i], &bytes));
    assert_string_equal(bytes.data, "a a\xc3<c>");
    buffer_free(&bytes);
}

static void repeats_are_counted(void **state)
{
    struct fixture *fixture = *state;
    struct grammar *grammar = fixture->grammar;
    grammar_rule letters[] = {grammar_literal(grammar, "a"), grammar_literal(grammar, "b")};
    struct matcher *matcher =
        start(fixture, grammar_repeat(grammar, grammar_choice(grammar, letters, 2), 2, 3));
    assert_int_equal(allowed(matcher), 1 << A | 1 << B | 1 << AB | 1 << SPACE_A);
    assert_refused(matcher_accept(matcher, END), "does not allow token 11");
    assert_refused(matcher_accept(matcher, PADDING), "does not allow");
    assert_refused(matcher_accept(matcher, -1), "does not allow");
    step(matcher, B, 1 << A | 1 << B | 1 << AB);
    step(matcher, A, 1 << A | 1 << B | 1 << END);
    assert_false(matcher_ended(matcher));
    step(matcher, A, 1 << END);
    assert_true(matcher_ended(matcher));
}

static void nested_repeats_count_apart(void **state)
{
    struct fixture *fixture = *state;
    struct grammar *grammar = fixture->grammar;
    grammar_rule run[] = {grammar_literal(grammar, "b"),
                          grammar_repeat(grammar, grammar_literal(grammar, "a"), 0, SIZE_MAX)};
    struct matcher *matcher =
        start(fixture, grammar_repeat(grammar, grammar_sequence(grammar, run, 2), 1, 2));
    step(matcher, B, 1 << A | 1 << B | 1 << AB | 1 << END);
    step(matcher, A, 1 << A | 1 << B | 1 << AB | 1 << END);
    step(matcher, AB, 1 << A | 1 << END);
    step(matcher, END, 1 << END);
    assert_true(matcher_ended(matcher));
}

static void only_literals_take_added_tokens(void **state)
{
    struct fixture *fixture = *state;
    struct grammar *grammar = fixture->grammar;
    grammar_rule parts[] = {grammar_text_without(grammar, (const char *[]){"<c>"}, 1),
                            grammar_literal(grammar, "<c>"), grammar_text_without(grammar, NULL, 0)};
    struct matcher *matcher = start(fixture, grammar_sequence(grammar, parts, 3));
    unsigned text = ((1 << CALL) - 1 - (1 << TRAIL)) | 1 << LINES;
    assert_int_equal(allowed(matcher), text | 1 << CALL);
    step(matcher, LEAD, 1 << TRAIL);
    step(matcher, TRAIL, text | 1 << CALL);
    step(matcher, LESS, text | 1 << CALL);
    step(matcher, CALL, text | 1 << END);
    assert_refused(matcher_accept(matcher, CALL), "does not allow");
}

static void a_text_without_tokens_fails(void **state)
{
    struct fixture *fixture = *state;
    struct matcher *matcher = start(fixture, grammar_literal(fixture->grammar, "z"));
    assert_refused(allowed(matcher), "no token");
}

static void the_first_error_is_kept(void **state)
{
    struct fixture *fixture = *state;
    struct grammar *grammar = fixture->grammar;
    json_t *schema = json_pack("{si}", "maxContains", 1);
    grammar_rule rules[] = {grammar_json(grammar, schema, schema),
                            grammar_text_without(grammar, (const char *[]){""}, 1),
                            grammar_literal(grammar, "a")};
    json_decref(schema);
    assert_refused(grammar_finish(grammar, grammar_choice(grammar, rules, 3)), "\"maxContains\" at # is not");
    assert_refused(matcher_create(grammar, fixture->token_trie), "not finished");
}

static void an_empty_choice_is_refused(void **state)
{
    struct fixture *fixture = *state;
    assert_refused(grammar_finish(fixture->grammar, grammar_choice(fixture->grammar, NULL, 0)), "no text");
}

/* Returns its argument if every mask was right. */
static void *nest(void *argument)
{
    enum { DEPTH = 5000 };
    const struct fixture *fixture = argument;
    struct matcher *matcher = matcher_create(fixture->grammar, fixture->token_trie);
    bool ok = matcher;
    for (size_t i = 0; ok && i < DEPTH; i++)
        ok = matcher_accept(matcher, OPEN) && allowed(matcher) == (1 << OPEN | 1 << CLOSE);
    for (size_t i = 1; ok && i <= DEPTH; i++)
        ok = matcher_accept(matcher, CLOSE) && allowed(matcher) == (i < DEPTH ? 1 << CLOSE : 1 << END);
    matcher_free(matcher);
    return ok ? argument : NULL;
}

static void threads_with_small_stacks_share_a_grammar(void **state)
{
    struct fixture *fixture = *state;
    json_t *schema = json_pack("{s{ss}}", "items", "$ref", "#");
    assert_ok(grammar_finish(fixture->grammar, grammar_json(fixture->grammar, schema, schema)));
    json_decref(schema);
    pthread_attr_t attributes;
    pthread_t other;
    void *theirs;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    assert_int_equal(pthread_create(&other, &attributes, nest, fixture), 0);
    pthread_attr_destroy(&attributes);
    void *ours = nest(fixture);
    assert_int_equal(pthread_join(other, &theirs), 0);
    assert_true(ours && theirs);
}

#define test(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        test(tokens_have_raw_bytes),       test(repeats_are_counted),
        test(nested_repeats_count_apart),  test(only_literals_take_added_tokens),
        test(a_text_without_tokens_fails), test(the_first_error_is_kept),
        test(an_empty_choice_is_refused),  test(threads_with_small_stacks_share_a_grammar),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
