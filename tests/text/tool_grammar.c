/* tool_grammar FOLDER STOP_TOKEN reads a JSON list of cases from stdin, and prints a result for each.
 *   "schema", "marker"  the grammar, which is bare with a marker. Or "without": markers that free text lacks
 *   "texts"             gives "accepted": whether the masks let each through, as the tokenizer cuts it
 *   "walks", "seed"     gives "walks": the text of each random walk through the masks, or null if it ran long
 *   "compare"           checks every mask of those walks against matcher_accept, token by token
 * A result has "error" if the grammar is refused, and the processor's microseconds for "compile" and "masks".
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/random.h"
#include "printing.h"
#include "text/grammar.h"
#include "text/masking.h"

enum { LONGEST_WALK = 400 };

struct bench {
    const struct tokenizer *tokenizer;
    const struct token_trie *token_trie;
    size_t vocabulary;
    int32_t stop;
    float *logits;
    bool *closes; /* [vocabulary]: whether a token is a single byte that tends to end a value */
    struct grammar *grammar;
    json_t *times;
};

static json_t *microseconds_since(clock_t start)
{
    return json_integer((json_int_t)(clock() - start) * 1000000 / CLOCKS_PER_SEC);
}

static bool mask(struct bench *bench, struct matcher *matcher)
{
    memset(bench->logits, 0, bench->vocabulary * sizeof *bench->logits);
    clock_t start = clock();
    bool ok = mask_logits(matcher, bench->logits, bench->vocabulary);
    json_array_append_new(bench->times, microseconds_since(start));
    return ok;
}

static json_t *try_text(struct bench *bench, const json_t *text)
{
    struct tokens tokens = {0};
    struct matcher *matcher = matcher_create(bench->grammar, bench->token_trie);
    bool allowed = true;
    bool ok = matcher &&
              tokenizer_encode(bench->tokenizer, json_string_value(text), json_string_length(text), false,
                               &tokens) &&
              tokens_append(&tokens, &bench->stop, 1);
    for (size_t i = 0; ok && allowed && i < tokens.count; i++) {
        ok = mask(bench, matcher);
        allowed = bench->logits[tokens.ids[i]] == 0;
        ok = ok && (matcher_accept(matcher, tokens.ids[i]) == allowed || failure("mask and accept disagree"));
    }
    matcher_free(matcher);
    tokens_free(&tokens);
    return ok ? json_boolean(allowed) : NULL;
}

/* A refusal leaves a matcher as it was, so only an allowed token needs a new one. */
static bool compare(struct bench *bench, const struct tokens *before)
{
    struct matcher *matcher = NULL;
    bool ok = true;
    for (size_t token = 0; ok && token < bench->vocabulary; token++) {
        if (!matcher) {
            ok = (matcher = matcher_create(bench->grammar, bench->token_trie));
            for (size_t i = 0; ok && i < before->count; i++)
                ok = matcher_accept(matcher, before->ids[i]);
        }
        bool allowed = bench->logits[token] == 0;
        ok = ok &&
             (matcher_accept(matcher, token) == allowed || failure("mask and accept disagree on %zu", token));
        if (allowed) {
            matcher_free(matcher);
            matcher = NULL;
        }
    }
    matcher_free(matcher);
    return ok;
}

/* Any allowed token. Tokens that close come more often, the more so the longer the walk has been. */
static int32_t pick(const struct bench *bench, uint64_t seed, size_t step)
{
    size_t counts[2] = {0};
    for (size_t token = 0; token < bench->vocabulary; token++)
        counts[bench->closes[token]] += bench->logits[token] == 0;
    bool closes = !counts[0] || (counts[1] && random_unit(seed, 2 * step) < 0.2 + (double)step / 200);
    size_t skip = random_bits(seed, 2 * step + 1) % larger(counts[closes], 1);
    for (size_t token = 0; token < bench->vocabulary; token++)
        if (bench->logits[token] == 0 && bench->closes[token] == closes && skip-- == 0)
            return token;
    return -1;
}

static json_t *walk(struct bench *bench, uint64_t seed, bool compares)
{
    struct detokenizer detokenizer = {.tokenizer = bench->tokenizer};
    struct buffer text = {0};
    struct tokens tokens = {0};
    struct matcher *matcher = matcher_create(bench->grammar, bench->token_trie);
    bool ok = matcher;
    int32_t token = -1;
    while (ok && token != bench->stop && tokens.count < LONGEST_WALK) {
        ok = mask(bench, matcher) && (!compares || compare(bench, &tokens));
        token = pick(bench, seed, tokens.count);
        ok = ok &&
             (!matcher_ended(matcher) || token == bench->stop || failure("the text goes on after its end")) &&
             matcher_accept(matcher, token) && tokens_append(&tokens, &token, 1) &&
             (token == bench->stop || detokenizer_push(&detokenizer, token, &text));
    }
    ok = ok && detokenizer_finish(&detokenizer, &text);
    json_t *result = !ok ? NULL : token == bench->stop ? json_of_bytes(text.data, text.size) : json_null();
    matcher_free(matcher);
    tokens_free(&tokens);
    buffer_free(&text);
    return result;
}

static bool compile(struct grammar *grammar, const json_t *request)
{
    const json_t *schema = json_get(request, "schema"), *without = json_member(request, "without");
    const char *marker = json_text(request, "marker"), *markers[8];
    size_t count = smaller(json_array_size(without), COUNT_OF(markers));
    for (size_t i = 0; i < count; i++)
        markers[i] = json_string_value(json_array_get(without, i));
    return grammar_finish(grammar, without  ? grammar_text_without(grammar, markers, count)
                                   : marker ? grammar_bare_json(grammar, schema, schema, marker)
                                            : grammar_json(grammar, schema, schema));
}

static json_t *run_case(struct bench *bench, const json_t *request)
{
    clock_t start = clock();
    if (!compile(bench->grammar, request))
        return json_pack("{ssso}", "error", error_message(), "compile", microseconds_since(start));
    json_t *result =
        json_pack("{s[]s[]s[]so}", "accepted", "walks", "masks", "compile", microseconds_since(start));
    bench->times = json_member(result, "masks");
    const json_t *texts = json_member(request, "texts");
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(texts); i++)
        ok = json_array_append_new(json_member(result, "accepted"),
                                   try_text(bench, json_array_get(texts, i))) == 0;
    for (json_int_t i = 0; ok && i < json_integer_value(json_member(request, "walks")); i++) {
        uint64_t seed = random_bits(json_integer_value(json_member(request, "seed")), i);
        ok = json_array_append_new(json_member(result, "walks"),
                                   walk(bench, seed, json_member(request, "compare"))) == 0;
    }
    if (!ok)
        json_decref(result);
    return ok ? result : NULL;
}

static bool run_cases(struct bench *bench)
{
    struct buffer bytes = {0};
    for (size_t token = 0; token < bench->vocabulary; token++) {
        buffer_truncate(&bytes, 0);
        bench->closes[token] =
            (int32_t)token == bench->stop || (tokenizer_bytes(bench->tokenizer, token, &bytes) &&
                                              bytes.size == 1 && strchr("\"]},@:", bytes.data[0]));
    }
    buffer_free(&bytes);
    json_t *requests = json_read("-"), *results = json_new_array();
    bool ok = requests;
    for (size_t i = 0; ok && i < json_array_size(requests); i++) {
        bench->grammar = grammar_create();
        ok = (bench->grammar &&
              json_array_append_new(results, run_case(bench, json_array_get(requests, i))) == 0) ||
             failure_within("case %zu", i);
        grammar_free(bench->grammar);
    }
    if (ok)
        print_value(results);
    json_decref(requests);
    json_decref(results);
    return ok;
}

int main(int count, char **arguments)
{
    if (count != 3)
        return 2;
    struct tokenizer *tokenizer = tokenizer_load(arguments[1]);
    struct token_trie *token_trie = NULL;
    struct bench bench = {.tokenizer = tokenizer};
    if (tokenizer) {
        bench.vocabulary = tokenizer_size(tokenizer) + 3; /* as models pad theirs */
        bench.stop = tokenizer_find(tokenizer, arguments[2]);
        bench.token_trie = token_trie =
            token_trie_create(tokenizer, bench.vocabulary, &(struct tokens){&bench.stop, 1, 1});
        bench.logits = allocate(bench.vocabulary, sizeof *bench.logits);
        bench.closes = allocate(bench.vocabulary, sizeof *bench.closes);
    }
    bool ok = token_trie && bench.logits && bench.closes && run_cases(&bench);
    if (!ok)
        fprintf(stderr, "%s\n", error_message());
    free(bench.logits);
    free(bench.closes);
    token_trie_free(token_trie);
    tokenizer_free(tokenizer);
    return !ok;
}
