/* Sections: tokenizer.json, or else tiktoken.model; a text; tokenizer_config.json. */
#include <string.h>

#include "base/random.h"
#include "fuzz/harness.h"

static void decode(const struct tokenizer *tokenizer, const struct tokens *tokens)
{
    struct detokenizer detokenizer = {.tokenizer = tokenizer};
    struct buffer text = {0};
    for (size_t i = 0; i < tokens->count; i++) {
        buffer_truncate(&text, 0);
        require(detokenizer_push(&detokenizer, tokens->ids[i], &text) && is_utf8(&text));
    }
    require(detokenizer_finish(&detokenizer, &text) && is_utf8(&text));
    buffer_free(&text);
}

static void encode(const struct tokenizer *tokenizer, struct span text)
{
    struct tokens tokens = {0};
    require(attempt(tokenizer_encode(tokenizer, text.data, text.size, true, &tokens)) || tokens.count == 0);
    for (size_t i = 0; i < tokens.count; i++)
        require(tokens.ids[i] >= 0 && (size_t)tokens.ids[i] < tokenizer_size(tokenizer));
    decode(tokenizer, &tokens);
    tokens_free(&tokens);
}

/* A model may choose any id, even one that has no token. */
static void decode_at_random(const struct tokenizer *tokenizer, uint64_t seed)
{
    int32_t ids[32];
    struct buffer bytes = {0};
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        ids[i] = (int32_t)(random_bits(seed, i) % (tokenizer_size(tokenizer) + 2)) - 1;
        require(tokenizer_bytes(tokenizer, ids[i], &bytes) &&
                tokenizer_first_bytes(tokenizer, ids[i], &bytes));
    }
    decode(tokenizer, &(struct tokens){.ids = ids, .count = COUNT_OF(ids)});
    buffer_free(&bytes);
}

/* Every byte needs a rank, and these lines would fill most of an input. */
static void put_tiktoken(struct span more)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    struct buffer file = {0};
    for (size_t byte = 0; more.size && byte < 256; byte++)
        buffer_print(&file, "%c%c== %zu\n", digits[byte >> 2], digits[byte % 4 << 4], byte);
    buffer_append(&file, more.data, more.size);
    scratch_put("tiktoken.model", (struct span){file.data, file.size});
    buffer_free(&file);
}

bool fuzz_tokenizer(const struct input *input)
{
    struct span file = input->sections[0], none = {"", 0};
    scratch_put("tokenizer.json", file.data[0] == '{' ? file : none);
    put_tiktoken(file.data[0] == '{' ? none : file);
    scratch_put("tokenizer_config.json", input->sections[2]);
    struct tokenizer *tokenizer;
    bool loaded = attempt(tokenizer = tokenizer_load(scratch_folder()));
    scratch_put("tokenizer_config.json", none);
    if (loaded) {
        require(tokenizer_end(tokenizer) < (int64_t)tokenizer_size(tokenizer));
        encode(tokenizer, input->sections[1]);
        decode_at_random(tokenizer, input->seed);
    }
    tokenizer_free(tokenizer);
    return loaded;
}
