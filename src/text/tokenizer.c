#include "text/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "text/tokenizer/pipeline.h"

enum { LARGEST_TEXT = 256 << 20 };

bool tokenizer_present(const char *folder)
{
    return folder_has(folder, "tokenizer.json") || folder_has(folder, "tiktoken.model");
}

static bool refuse_folder(const char *folder)
{
    static const char *const others[] = {"tokenizer.model", "tekken.json", "vocab.json"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (folder_has(folder, others[i]))
            return failure("%s/%s is not supported; transformers' save_pretrained turns it into a "
                           "tokenizer.json",
                           folder, others[i]);
    return failure("%s has no tokenizer.json or tiktoken.model", folder);
}

static bool read_stages(struct tokenizer *tokenizer, const char *folder, const json_t *config)
{
    bool json = folder_has(folder, "tokenizer.json");
    char *path = format_text("%s/%s", folder, json ? "tokenizer.json" : "tiktoken.model");
    bool ok = path && (json ? tokenizer_read_json(tokenizer, path, folder, config)
                            : tokenizer_read_tiktoken(tokenizer, path, config));
    deallocate(path);
    added_sort(&tokenizer->added_raw);
    added_sort(&tokenizer->added_spellings);
    added_sort(&tokenizer->added_normalized);
    return ok && bpe_index(&tokenizer->bpe); /* by now the file's text is freed, which lowers the peak */
}

static int32_t end_named_in(const struct tokenizer *tokenizer, const json_t *config)
{
    const char *name = json_text(config, "eos_token");
    if (!name)
        name = json_text(json_member(config, "eos_token"), "content");
    return name ? tokenizer_find(tokenizer, name) : -1;
}

static bool read_end(struct tokenizer *tokenizer, const char *folder, const json_t *config)
{
    if ((tokenizer->end = end_named_in(tokenizer, config)) >= 0)
        return true;
    json_t *map = json_read_object(folder, "special_tokens_map.json", false);
    if (!map)
        return false;
    tokenizer->end = end_named_in(tokenizer, map);
    json_decref(map);
    return true;
}

static bool read_folder(struct tokenizer *tokenizer, const char *folder)
{
    if (!tokenizer_present(folder))
        return refuse_folder(folder);
    json_t *config = json_read_object(folder, "tokenizer_config.json", false);
    bool ok = config && read_stages(tokenizer, folder, config) && read_end(tokenizer, folder, config);
    json_decref(config);
    return ok;
}

struct tokenizer *tokenizer_load(const char *folder)
{
    struct tokenizer *tokenizer = allocate(1, sizeof *tokenizer);
    if (tokenizer && read_folder(tokenizer, folder))
        return tokenizer;
    tokenizer_free(tokenizer);
    return NULL;
}

static void special_tokens_free(struct special_tokens *special)
{
    tokens_free(&special->before);
    tokens_free(&special->between);
    tokens_free(&special->after);
}

void tokenizer_free(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    added_free(&tokenizer->added_raw);
    added_free(&tokenizer->added_spellings);
    normalizer_free(&tokenizer->normalizer);
    added_free(&tokenizer->added_normalized);
    splitter_free(&tokenizer->splitter);
    bpe_free(&tokenizer->bpe);
    special_tokens_free(&tokenizer->around_text);
    special_tokens_free(&tokenizer->around_pair);
    vocabulary_free(&tokenizer->added);
    vocabulary_free(&tokenizer->respelled);
    json_decref(tokenizer->description);
    deallocate(tokenizer);
}

/* Everything that one call of tokenizer_encode changes. */
struct encoding {
    const struct tokenizer *tokenizer;
    struct tokens *tokens;
    bool escaped;
    struct buffer normalized, unescaped, spelling;
    struct splitting splitting;
    struct bpe_work work;
};

static bool encode_word(void *context, struct span word)
{
    struct encoding *encoding = context;
    const struct tokenizer *tokenizer = encoding->tokenizer;
    return tokenizer->wordpiece.vocabulary
               ? wordpiece_encode(&tokenizer->wordpiece, &encoding->spelling, word, encoding->tokens)
               : bpe_encode(&tokenizer->bpe, &encoding->work, word, encoding->tokens);
}

bool text_unescape(const char *text, size_t size, struct buffer *plain)
{
    size_t width = strlen(TOKEN_BREAK);
    for (const char *at; size && (at = memmem(text, size, TOKEN_BREAK, width));) {
        size_t before = at - text;
        bool doubled =
            span_starts_with((struct span){at + width, size - before - width}, (struct span){at, width});
        buffer_append(plain, text, before + (doubled ? width : 0));
        text += before + (1 + doubled) * width;
        size -= before + (1 + doubled) * width;
    }
    return buffer_append(plain, text, size);
}

static bool encode_words(struct encoding *encoding, struct text_piece piece)
{
    struct buffer *plain = &encoding->unescaped;
    if (encoding->escaped && piece.text.size &&
        memmem(piece.text.data, piece.text.size, TOKEN_BREAK, strlen(TOKEN_BREAK))) {
        buffer_truncate(plain, 0);
        if (!text_unescape(piece.text.data, piece.text.size, plain))
            return false;
        piece.text = (struct span){plain->data, plain->size};
    }
    return splitting_run(&encoding->splitting, piece);
}

/* Appends the tokens of `set` that are in `piece`, and hands on what lies between them. */
static bool encode_around(struct encoding *encoding, const struct added_set *set, struct text_piece piece,
                          bool (*encode_between)(struct encoding *, struct text_piece))
{
    struct added_search search = {.set = set, .text = piece.text};
    size_t done = 0;
    for (int32_t id; (id = added_next(&search)) >= 0; done = search.end)
        if ((done < search.start && !encode_between(encoding, piece_between(piece, done, search.start))) ||
            !tokens_append(encoding->tokens, &id, 1))
            return false;
    return done == piece.text.size || encode_between(encoding, piece_between(piece, done, piece.text.size));
}

static bool encode_normalized(struct encoding *encoding, struct text_piece piece)
{
    const struct tokenizer *tokenizer = encoding->tokenizer;
    return normalize(&tokenizer->normalizer, encoding->splitting.searcher, &piece, &encoding->normalized) &&
           encode_around(encoding, &tokenizer->added_normalized, piece, encode_words);
}

static bool encode(const struct tokenizer *tokenizer, const char *text, size_t size, bool add_special,
                   bool escaped, struct tokens *tokens)
{
    if (size > LARGEST_TEXT)
        return failure("the text has %zu bytes, more than the limit of %d", size, LARGEST_TEXT);
    struct text_piece whole = {{text, size}, .first = true};
    size_t valid = valid_size(whole.text), count = tokens->count;
    if (valid < size)
        return failure("the text is not valid UTF-8 at byte %zu", valid);
    struct searcher *searcher = searcher_create();
    struct encoding encoding = {.tokenizer = tokenizer, .tokens = tokens, .escaped = escaped};
    encoding.splitting =
        (struct splitting){&tokenizer->splitter, searcher, encode_word, .context = &encoding};
    const struct special_tokens *special = &tokenizer->around_text;
    bool ok = searcher &&
              (!add_special || tokens_append(tokens, special->before.ids, special->before.count)) &&
              encode_around(&encoding, &tokenizer->added_raw, whole, encode_normalized) &&
              (!add_special || tokens_append(tokens, special->after.ids, special->after.count));
    if (!ok)
        tokens->count = count;
    buffer_free(&encoding.normalized);
    buffer_free(&encoding.unescaped);
    buffer_free(&encoding.spelling);
    splitting_free(&encoding.splitting);
    bpe_work_free(&encoding.work);
    searcher_free(searcher);
    return ok;
}

bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t size, bool add_special,
                      struct tokens *tokens)
{
    return encode(tokenizer, text, size, add_special, false, tokens);
}

bool tokenizer_encode_escaped(const struct tokenizer *tokenizer, const char *text, size_t size,
                              struct tokens *tokens)
{
    return encode(tokenizer, text, size, false, true, tokens);
}

const struct special_tokens *tokenizer_special_tokens(const struct tokenizer *tokenizer, bool pair)
{
    static const struct special_tokens none = {0};
    if (!tokenizer)
        return &none;
    if (!pair || !tokenizer->refuses_pairs)
        return pair ? &tokenizer->around_pair : &tokenizer->around_text;
    error_set("the tokenizer's template for a pair of texts is not supported");
    return NULL;
}

int32_t tokenizer_find(const struct tokenizer *tokenizer, const char *token)
{
    struct span spelling = {token, strlen(token)};
    int32_t id = vocabulary_find(&tokenizer->added, spelling);
    return id >= 0 ? id : vocabulary_find(&tokenizer->bpe.vocabulary, spelling);
}

int32_t tokenizer_end(const struct tokenizer *tokenizer)
{
    return tokenizer->end;
}

size_t tokenizer_size(const struct tokenizer *tokenizer)
{
    return larger(tokenizer->bpe.vocabulary.size, tokenizer->added.size);
}

bool tokenizer_added(const struct tokenizer *tokenizer, bool only_special, struct tokens *tokens)
{
    const struct added_set *sets[] = {&tokenizer->added_raw, &tokenizer->added_normalized};
    for (size_t s = 0; s < COUNT_OF(sets); s++)
        for (size_t i = 0; i < sets[s]->count; i++)
            if ((sets[s]->tokens[i].special || !only_special) &&
                !tokens_append(tokens, &sets[s]->tokens[i].id, 1))
                return false;
    return true;
}

bool tokenizer_bytes(const struct tokenizer *tokenizer, int32_t token, struct buffer *bytes)
{
    return detokenizer_push(&(struct detokenizer){tokenizer, .started = true, .raw = true}, token, bytes);
}

bool tokenizer_first_bytes(const struct tokenizer *tokenizer, int32_t token, struct buffer *bytes)
{
    return detokenizer_push(&(struct detokenizer){tokenizer, .raw = true}, token, bytes);
}

bool detokenizer_push(struct detokenizer *detokenizer, int32_t token, struct buffer *text)
{
    const struct tokenizer *tokenizer = detokenizer->tokenizer;
    struct span spelling = vocabulary_token(&tokenizer->respelled, token);
    if (spelling.size == 0)
        spelling = vocabulary_token(&tokenizer->added, token);
    if (spelling.size == 0)
        spelling = vocabulary_token(&tokenizer->bpe.vocabulary, token);
    return decoder_push(&tokenizer->decoder, detokenizer, spelling, text);
}

bool detokenizer_finish(struct detokenizer *detokenizer, struct buffer *text)
{
    return decoder_finish(&detokenizer->tokenizer->decoder, detokenizer, text);
}
