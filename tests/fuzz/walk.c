#include "fuzz/walk.h"
#include "text/masking.h"

#include <string.h>

#include "base/random.h"

enum { BYTES = 256, STOP = BYTES + 6, VOCABULARY, LONGEST_WALK = 120 };

static struct tokenizer *tokenizer;
static struct token_trie *token_trie;

/* The first ids are the bytes themselves. Some tokens span the parts of a document. */
static void prepare(void)
{
    static const char *const longer[STOP - BYTES] = {"\":", "\",\"", "\"}", "true", "00", "]}"};
    json_t *vocabulary = json_new_object();
    struct buffer text = {0};
    for (size_t id = 0; id < STOP; id++) {
        buffer_truncate(&text, 0);
        alphabet_spell(id < BYTES ? (struct span){&(char){(char)id}, 1}
                                  : (struct span){longer[id - BYTES], strlen(longer[id - BYTES])},
                       &text);
        json_object_set_new(vocabulary, text.data, json_integer((json_int_t)id));
    }
    json_t *file = json_pack("{s{ss so s[]} s{ss} s[{ss}]}", "model", "type", "BPE", "vocab", vocabulary,
                             "merges", "decoder", "type", "ByteLevel", "added_tokens", "content", "<end>");
    require(json_write(scratch_folder(), "tokenizer.json", file));
    require((tokenizer = tokenizer_load(scratch_folder())));
    require(
        (token_trie = token_trie_create(tokenizer, VOCABULARY, &(struct tokens){&(int32_t){STOP}, 1, 1})));
    json_decref(file);
    buffer_free(&text);
}

static struct matcher *start(const struct grammar *grammar)
{
    if (!token_trie)
        prepare();
    struct matcher *matcher;
    return attempt(matcher = matcher_create(grammar, token_trie)) ? matcher : NULL;
}

/* Half the time, one that tends to end a value. */
static int32_t pick(const float *logits, uint64_t bits)
{
    static const int32_t closers[] = {STOP, '"', '}', ']', '<', ','};
    for (size_t i = 0; bits % 2 && i < COUNT_OF(closers); i++)
        if (logits[closers[i]] == 0)
            return closers[i];
    int32_t allowed[VOCABULARY], count = 0;
    for (int32_t token = 0; token < VOCABULARY; token++)
        if (logits[token] == 0)
            allowed[count++] = token;
    require(count > 0);
    return allowed[bits / 2 % count];
}

/* Only the limit on work may stop a reply: there are no dead ends. */
static bool within_limit(bool ok)
{
    require(ok || strstr(error_message(), "limit"));
    return ok;
}

bool walk(const struct grammar *grammar, uint64_t seed, struct buffer *text)
{
    struct matcher *matcher = start(grammar);
    int32_t token = -1;
    for (size_t step = 0; matcher && token != STOP && step < LONGEST_WALK; step++) {
        float logits[VOCABULARY] = {0};
        if (!within_limit(attempt(mask_logits(matcher, logits, COUNT_OF(logits)))))
            break;
        int32_t other = (int32_t)(random_bits(~seed, step) % VOCABULARY);
        require(logits[other] == 0 || !attempt(matcher_accept(matcher, other)));
        token = pick(logits, random_bits(seed, step));
        require(token == STOP || !matcher_ended(matcher));
        if (!within_limit(attempt(matcher_accept(matcher, token))))
            break;
        require(token == STOP || tokenizer_bytes(tokenizer, token, text));
    }
    matcher_free(matcher);
    return token == STOP;
}

void follow_text(const struct grammar *grammar, struct span text)
{
    struct matcher *matcher = start(grammar);
    for (size_t i = 0; matcher && i < text.size && attempt(matcher_accept(matcher, (uint8_t)text.data[i]));)
        i++;
    matcher_free(matcher);
}
