/* Kimi's tiktoken.model: a line for each token, with its bytes in base64 and its rank, which is its id. The
 * regex and the count of special tokens are in no file but the model's Python, so they are stated here. */
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "text/tokenizer/pipeline.h"

enum { RESERVED_TOKENS = 256 };

#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"

const char KIMI_PATTERN[] =
    "[\\p{Han}]+|" LEAD UPPER "*" LOWER "+" CONTRACTION "|" LEAD UPPER "+" LOWER "*" CONTRACTION
    "|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

/* Tokens are kept in the byte-level alphabet, so that every later stage is tokenizer.json's. */
static bool read_line(struct vocabulary *vocabulary, const char *line, struct buffer *spelled)
{
    uint8_t bytes[LONGEST_TOKEN / 2];
    size_t size, encoded_size = strcspn(line, " \n");
    const char *rank = line + encoded_size + strspn(line + encoded_size, " ");
    size_t digits = strspn(rank, "0123456789");
    if (digits == 0 || !strchr("\n", rank[digits + strspn(rank + digits, " \r")]) ||
        sodium_base642bin(bytes, sizeof bytes, line, encoded_size, NULL, &size, NULL,
                          sodium_base64_VARIANT_ORIGINAL) != 0)
        return failure("expected up to %zu bytes in base64, a space and a rank", sizeof bytes);
    buffer_truncate(spelled, 0);
    return alphabet_spell((struct span){(const char *)bytes, size}, spelled) &&
           vocabulary_add(vocabulary, (struct span){spelled->data, spelled->size}, strtoll(rank, NULL, 10));
}

static bool read_ranks(struct vocabulary *vocabulary, const struct buffer *file)
{
    struct buffer spelled = {0};
    bool ok = strlen(file->data) == file->size || failure("it is not a text file");
    size_t number = 1;
    for (const char *line = file->data; ok && *line; number++) {
        size_t size = strcspn(line, "\n");
        if (strspn(line, " \r") < size)
            ok = read_line(vocabulary, line, &spelled) || failure_within("line %zu", number);
        line += size + (line[size] == '\n');
    }
    buffer_free(&spelled);
    return ok && (vocabulary->count == vocabulary->size || failure("its ranks have gaps"));
}

/* tiktoken joins any two neighbours that make a token, the lowest id first. */
static bool derive_merges(struct bpe *bpe)
{
    const struct vocabulary *vocabulary = &bpe->vocabulary;
    size_t bytes = 0;
    for (int32_t id = 0; (size_t)id < vocabulary->size; id++) {
        struct span token = vocabulary_token(vocabulary, id);
        size_t cut = 0;
        character_next(token, &cut);
        bytes += cut == token.size;
        for (; cut < token.size; character_next(token, &cut)) {
            int32_t left = vocabulary_find(vocabulary, span_between(token, 0, cut));
            int32_t right = left < 0 ? -1 : vocabulary_find(vocabulary, span_between(token, cut, token.size));
            if (right >= 0 && !bpe_add_merge(bpe, (struct merge){left, right, id, id}))
                return false;
        }
    }
    return bytes == 256 || failure("only %zu of the 256 bytes have a token", bytes);
}

static bool add_special_tokens(struct tokenizer *tokenizer, const json_t *named)
{
    size_t first = tokenizer->bpe.vocabulary.size, named_count = 0;
    for (size_t id = first; id < first + RESERVED_TOKENS; id++) {
        char key[24], reserved[48];
        snprintf(key, sizeof key, "%zu", id);
        size_t size = snprintf(reserved, sizeof reserved, "<|reserved_token_%zu|>", id);
        struct added_token token = {.text = {reserved, size}, .id = id, .special = true};
        const json_t *entry = json_member(named, key);
        named_count += entry != NULL;
        if ((entry && !part_text(entry, "content", &token.text)) ||
            !vocabulary_add(&tokenizer->added, token.text, id) ||
            !added_insert(&tokenizer->added_raw, token) || !added_insert(&tokenizer->added_spellings, token))
            return failure_within("special token %zu", id);
    }
    return named_count == json_object_size(named) ||
           failure("tokenizer_config.json names special tokens other than the %d after its %zu ranks; "
                   "is it cut off?",
                   RESERVED_TOKENS, first);
}

static bool describe_stages(struct tokenizer *tokenizer)
{
    tokenizer->bpe.unknown = -1;
    tokenizer->bpe.ignore_merges = true;
    tokenizer->decoder.byte_level = true;
    tokenizer->splitter.steps[0].pattern = pattern_from_regex(KIMI_PATTERN);
    tokenizer->splitter.steps[1].kind = SPLIT_SPELL_BYTES;
    tokenizer->splitter.count = 2;
    return tokenizer->splitter.steps[0].pattern;
}

bool tokenizer_read_tiktoken(struct tokenizer *tokenizer, const char *path, const json_t *config)
{
    const char *class = json_text(config, "tokenizer_class");
    if (!json_text_is(config, "tokenizer_class", "TikTokenTokenizer"))
        return failure("%s is supported only as Kimi's, whose tokenizer_config.json has the tokenizer_class "
                       "TikTokenTokenizer; this one has %s",
                       path, class ? class : "none");
    struct buffer file = {0};
    if (!file_read_text(path, LARGEST_TOKENIZER_FILE, &file))
        return false;
    bool ok = read_ranks(&tokenizer->bpe.vocabulary, &file);
    buffer_free(&file);
    return (ok && derive_merges(&tokenizer->bpe) && describe_stages(tokenizer) &&
            add_special_tokens(tokenizer, json_member(config, "added_tokens_decoder"))) ||
           failure_within("%s", path);
}
