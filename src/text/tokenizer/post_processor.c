/* tokenizer.json's "post_processor": the special tokens around a text, and around a pair. */
#include "base/oom.h"
#include "text/tokenizer/pipeline.h"

static bool append_id(const struct tokenizer *tokenizer, const json_t *value, struct tokens *tokens)
{
    json_int_t number = json_is_integer(value) ? json_integer_value(value) : -1;
    if (number < 0 || (uint64_t)number >= tokenizer_size(tokenizer))
        return failure("a special token's id is not one of the %zu tokens'", tokenizer_size(tokenizer));
    return tokens_append(tokens, &(int32_t){number}, 1);
}

/* The type id may only go from 0 to 1, between two texts. */
static bool note_type(struct special_tokens *special, const json_t *piece, size_t texts_before)
{
    json_int_t type = json_integer_value(json_member(piece, "type_id"));
    if (type == 1 && texts_before == 1 && !special->has_types) {
        special->has_types = true;
        special->untyped = special->between.count;
    }
    return type == special->has_types;
}

/* `usual_types` tells whether the type ids have the form that struct special_tokens can hold. */
static bool read_template(const struct tokenizer *tokenizer, const json_t *part, bool pair,
                          struct special_tokens *special, bool *usual_types)
{
    const json_t *items = json_member(part, pair ? "pair" : "single");
    size_t texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i), *text = json_member(item, "Sequence"),
                     *token = json_member(item, "SpecialToken");
        *usual_types &= note_type(special, text ? text : token, texts);
        if (json_text_is(text, "id", pair && texts ? "B" : "A")) {
            texts++;
            continue;
        }
        const char *name = json_text(token, "id");
        const json_t *ids =
            name ? json_member(json_member(json_member(part, "special_tokens"), name), "ids") : NULL;
        if (!json_is_array(ids))
            return failure("item %zu of the template is not one of its special_tokens", i + 1);
        struct tokens *list = !texts               ? &special->before
                              : pair && texts == 1 ? &special->between
                                                   : &special->after;
        for (size_t j = 0; j < json_array_size(ids); j++)
            if (!append_id(tokenizer, json_array_get(ids, j), list))
                return false;
    }
    return texts == 1u + pair || failure("the template must hold the text once");
}

/* Only rerankers use the template for pairs, so a fault in it waits for one. */
static bool read_templates(struct tokenizer *tokenizer, const json_t *part)
{
    size_t ooms = oom_count();
    bool usual_types = true;
    tokenizer->refuses_pairs =
        !read_template(tokenizer, part, true, &tokenizer->around_pair, &usual_types) || !usual_types;
    return oom_count() == ooms &&
           read_template(tokenizer, part, false, &tokenizer->around_text, &usual_types);
}

/* BERT has token types, and RoBERTa has a second separator instead. */
static bool read_separators(struct tokenizer *tokenizer, const json_t *part)
{
    const json_t *cls = json_array_get(json_member(part, "cls"), 1),
                 *separator = json_array_get(json_member(part, "sep"), 1);
    struct special_tokens *text = &tokenizer->around_text, *pair = &tokenizer->around_pair;
    pair->has_types = part_is(part, "BertProcessing");
    pair->untyped = 1;
    return append_id(tokenizer, cls, &text->before) && append_id(tokenizer, separator, &text->after) &&
           append_id(tokenizer, cls, &pair->before) && append_id(tokenizer, separator, &pair->between) &&
           (pair->has_types || append_id(tokenizer, separator, &pair->between)) &&
           append_id(tokenizer, separator, &pair->after);
}

static bool read_processor(struct tokenizer *tokenizer, const json_t *part)
{
    if (part_is(part, "ByteLevel")) /* it changes offsets alone */
        return true;
    if (tokenizer->around_text.before.count || tokenizer->around_text.after.count)
        return failure("%s after a part that adds tokens is not supported", json_text(part, "type"));
    if (part_is(part, "TemplateProcessing"))
        return read_templates(tokenizer, part);
    if (part_is(part, "RobertaProcessing") || part_is(part, "BertProcessing"))
        return read_separators(tokenizer, part);
    return part_refuse(part);
}

bool post_processor_read(struct tokenizer *tokenizer, const json_t *section)
{
    struct parts parts = {0};
    bool ok = parts_collect(&parts, section, "processors");
    for (size_t i = 0; ok && i < parts.count; i++)
        ok = read_processor(tokenizer, parts.items[i]);
    return ok || failure_within("post_processor");
}
