/* tokenizer.json, as the tokenizers library reads it. */
#include "base/file.h"
#include "text/tokenizer/listed.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/tables.h"

static bool read_bpe(struct bpe *bpe, const json_t *model, const struct tables *tables)
{
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    if (json_number_value(json_member(model, "dropout")) != 0)
        return failure("BPE with dropout is not supported");
    for (size_t i = 0; i < COUNT_OF(affixes); i++)
        if (json_string_length(json_member(model, affixes[i])))
            return failure("BPE with %s is not supported", affixes[i]);
    if (!tables_read(tables, true, bpe))
        return false;
    bpe->fuse_unknown = part_flag(model, "fuse_unk", false);
    bpe->byte_fallback = part_flag(model, "byte_fallback", false);
    bpe->ignore_merges = part_flag(model, "ignore_merges", false);
    struct span unknown;
    bpe->unknown = part_text(model, "unk_token", &unknown) ? vocabulary_find(&bpe->vocabulary, unknown) : -1;
    return true;
}

static bool read_wordpiece(struct tokenizer *tokenizer, const json_t *model, const struct tables *tables)
{
    enum { LONGEST_WORD = 1024 }; /* spelling a word takes cubic time at worst */
    struct wordpiece *wordpiece = &tokenizer->wordpiece;
    struct span unknown;
    if (!tables_read(tables, false, &tokenizer->bpe) || !part_text(model, "unk_token", &unknown) ||
        !part_text(model, "continuing_subword_prefix", &wordpiece->prefix))
        return false;
    wordpiece->vocabulary = &tokenizer->bpe.vocabulary;
    wordpiece->longest_word = json_integer_value(json_member(model, "max_input_chars_per_word"));
    if (wordpiece->longest_word < 1 || wordpiece->longest_word > LONGEST_WORD)
        return failure("max_input_chars_per_word must be from 1 to %d", LONGEST_WORD);
    wordpiece->unknown = vocabulary_find(wordpiece->vocabulary, unknown);
    return wordpiece->unknown >= 0 || failure("the unk_token %.80s is not in the vocabulary", unknown.data);
}

/* Old files name no type, so their members have to tell. */
static bool read_model(struct tokenizer *tokenizer, const json_t *model, const struct tables *tables)
{
    if (!json_is_object(model))
        return failure("there is no \"model\"");
    const char *type = json_text(model, "type");
    if (type ? part_is(model, "BPE") : tables->merges.size > 0)
        return read_bpe(&tokenizer->bpe, model, tables);
    if (type ? part_is(model, "WordPiece") : json_member(model, "max_input_chars_per_word") != NULL)
        return read_wordpiece(tokenizer, model, tables);
    return failure("the model type %s is not supported, only BPE and WordPiece",
                   type ? type : "without merges (WordLevel or Unigram)");
}

static bool add_normalized(struct tokenizer *tokenizer, struct added_token token, struct searcher *searcher)
{
    struct buffer storage = {0};
    struct text_piece piece = {.text = token.text};
    bool ok = normalize(&tokenizer->normalizer, searcher, &piece, &storage);
    if (ok && piece.text.size && !span_equals(piece.text, token.text) &&
        vocabulary_find(&tokenizer->respelled, piece.text) < 0)
        ok = vocabulary_add(&tokenizer->respelled, piece.text, token.id);
    token.text = piece.text;
    ok = ok && added_insert(&tokenizer->added_normalized, token);
    buffer_free(&storage);
    return ok;
}

/* The library takes no notice of a token's "id": one that is new gets the next after the vocabulary's. */
static bool read_added_token(struct tokenizer *tokenizer, const json_t *entry, struct searcher *searcher)
{
    struct added_token token = {
        .special = part_flag(entry, "special", false),
        .single_word = part_flag(entry, "single_word", false),
        .strip_left = part_flag(entry, "lstrip", false),
        .strip_right = part_flag(entry, "rstrip", false),
    };
    if (!part_text(entry, "content", &token.text))
        return false;
    if (token.text.size == 0)
        return true;
    const struct vocabulary *vocabulary = &tokenizer->bpe.vocabulary;
    token.id = vocabulary_find(vocabulary, token.text);
    if (token.id < 0)
        token.id = vocabulary_find(&tokenizer->added, token.text);
    if (token.id < 0) {
        token.id = vocabulary->count + tokenizer->added.count;
        if (!vocabulary_add(&tokenizer->added, token.text, token.id))
            return false;
    }
    if (!added_insert(&tokenizer->added_spellings, token))
        return false;
    return part_flag(entry, "normalized", false) ? add_normalized(tokenizer, token, searcher)
                                                 : added_insert(&tokenizer->added_raw, token);
}

static bool read_added_tokens(struct tokenizer *tokenizer, const char *folder, const json_t *config)
{
    json_t *tokens = listed_tokens(folder, config, json_member(tokenizer->description, "added_tokens"));
    struct searcher *searcher = tokens ? searcher_create() : NULL;
    bool ok = searcher;
    for (json_entry *entry = json_first(tokens); ok && entry; entry = json_next(entry))
        ok = read_added_token(tokenizer, json_value(entry), searcher) ||
             failure_within("the added token %.80s", json_key(entry));
    searcher_free(searcher);
    json_decref(tokens);
    return ok;
}

static bool read_stages(struct tokenizer *tokenizer, const struct tables *tables, const char *folder,
                        const json_t *config)
{
    const json_t *root = tokenizer->description;
    return read_model(tokenizer, json_member(root, "model"), tables) &&
           normalizer_read(&tokenizer->normalizer, json_member(root, "normalizer")) &&
           splitter_read(&tokenizer->splitter, json_member(root, "pre_tokenizer")) &&
           read_added_tokens(tokenizer, folder, config) &&
           post_processor_read(tokenizer, json_member(root, "post_processor")) &&
           decoder_read(&tokenizer->decoder, json_member(root, "decoder"));
}

bool tokenizer_read_json(struct tokenizer *tokenizer, const char *path, const char *folder,
                         const json_t *config)
{
    struct buffer file = {0};
    if (!file_read_text(path, LARGEST_TOKENIZER_FILE, &file))
        return false;
    struct tables tables;
    tokenizer->description = tables_find(&tables, path, (struct span){file.data, file.size});
    bool ok = tokenizer->description &&
              (read_stages(tokenizer, &tables, folder, config) || failure_within("%s", path));
    buffer_free(&file);
    return ok;
}
