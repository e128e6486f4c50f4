/* tokenizer.json, as the tokenizers library reads it. */
#include "base/file.h"
#include "text/tokenizer/listed.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/tables.h"

static bool read_model(struct bpe *bpe, const json_t *model, const struct tables *tables)
{
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    if (!json_is_object(model))
        return failure("there is no \"model\"");
    /* Old files name no type. Of the four kinds, only BPE has merges. */
    const char *type = json_text(model, "type");
    if (type ? !part_is(model, "BPE") : tables->merges.size == 0)
        return failure("the model type %s is not supported, only BPE",
                       type ? type : "without merges (WordPiece, WordLevel or Unigram)");
    if (json_number_value(json_member(model, "dropout")) != 0)
        return failure("BPE with dropout is not supported");
    for (size_t i = 0; i < COUNT_OF(affixes); i++)
        if (json_string_length(json_member(model, affixes[i])))
            return failure("BPE with %s is not supported", affixes[i]);
    if (!tables_read(tables, bpe))
        return false;
    bpe->fuse_unknown = part_flag(model, "fuse_unk", false);
    bpe->byte_fallback = part_flag(model, "byte_fallback", false);
    bpe->ignore_merges = part_flag(model, "ignore_merges", false);
    struct span unknown;
    bpe->unknown = part_text(model, "unk_token", &unknown) ? vocabulary_find(&bpe->vocabulary, unknown) : -1;
    return true;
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

static bool append_id(const struct tokenizer *tokenizer, const json_t *value, struct tokens *tokens)
{
    json_int_t number = json_is_integer(value) ? json_integer_value(value) : -1;
    if (number < 0 || (uint64_t)number >= tokenizer_size(tokenizer))
        return failure("a special token's id is not one of the %zu tokens'", tokenizer_size(tokenizer));
    return tokens_append(tokens, &(int32_t){number}, 1);
}

static bool read_template(struct tokenizer *tokenizer, const json_t *part)
{
    const json_t *single = json_member(part, "single");
    size_t texts = 0;
    for (size_t i = 0; i < json_array_size(single); i++) {
        const json_t *item = json_array_get(single, i);
        if (json_text_is(json_member(item, "Sequence"), "id", "A")) {
            texts++;
            continue;
        }
        const char *name = json_text(json_member(item, "SpecialToken"), "id");
        const json_t *ids =
            name ? json_member(json_member(json_member(part, "special_tokens"), name), "ids") : NULL;
        if (!json_is_array(ids))
            return failure("item %zu of the template is not one of its special_tokens", i + 1);
        for (size_t j = 0; j < json_array_size(ids); j++)
            if (!append_id(tokenizer, json_array_get(ids, j), texts ? &tokenizer->after : &tokenizer->before))
                return false;
    }
    return texts == 1 || failure("the template must hold the text once");
}

static bool read_processor(struct tokenizer *tokenizer, const json_t *part)
{
    if (part_is(part, "ByteLevel")) /* it changes offsets alone */
        return true;
    if (tokenizer->before.count || tokenizer->after.count)
        return failure("%s after a part that adds tokens is not supported", json_text(part, "type"));
    if (part_is(part, "TemplateProcessing"))
        return read_template(tokenizer, part);
    if (part_is(part, "RobertaProcessing") || part_is(part, "BertProcessing"))
        return append_id(tokenizer, json_array_get(json_member(part, "cls"), 1), &tokenizer->before) &&
               append_id(tokenizer, json_array_get(json_member(part, "sep"), 1), &tokenizer->after);
    return subgraph_refuse(part);
}

static bool read_post_processor(struct tokenizer *tokenizer, const json_t *section)
{
    struct parts parts = {0};
    bool ok = parts_collect(&parts, section, "processors");
    for (size_t i = 0; ok && i < parts.count; i++)
        ok = read_processor(tokenizer, parts.items[i]);
    return ok || failure_within("post_processor");
}

static bool read_stages(struct tokenizer *tokenizer, const struct tables *tables, const char *folder,
                        const json_t *config)
{
    const json_t *root = tokenizer->description;
    return read_model(&tokenizer->bpe, json_member(root, "model"), tables) &&
           normalizer_read(&tokenizer->normalizer, json_member(root, "normalizer")) &&
           splitter_read(&tokenizer->splitter, json_member(root, "pre_tokenizer")) &&
           read_added_tokens(tokenizer, folder, config) &&
           read_post_processor(tokenizer, json_member(root, "post_processor")) &&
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
