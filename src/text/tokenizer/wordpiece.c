#include "text/tokenizer/wordpiece.h"

static bool is_too_long(const struct wordpiece *model, struct span word)
{
    size_t characters = 0;
    for (size_t at = 0; at < word.size && characters <= model->longest_word; characters++)
        character_next(word, &at);
    return characters > model->longest_word;
}

/* Shortens the text, but not to `least` bytes, until it is a token. Gives its id, or -1. */
static int32_t find_longest(const struct vocabulary *vocabulary, struct span *text, size_t least)
{
    for (; text->size > least; character_previous(*text, &text->size)) {
        int32_t id = vocabulary_find(vocabulary, *text);
        if (id >= 0)
            return id;
    }
    return -1;
}

bool wordpiece_encode(const struct wordpiece *model, struct buffer *spelling, struct span word,
                      struct tokens *tokens)
{
    if (is_too_long(model, word))
        return tokens_append(tokens, &model->unknown, 1);
    size_t first = tokens->count;
    for (size_t done = 0; done < word.size;) {
        size_t prefix_size = done ? model->prefix.size : 0;
        buffer_truncate(spelling, 0);
        buffer_append(spelling, model->prefix.data, prefix_size);
        if (!buffer_append(spelling, word.data + done, word.size - done))
            return false;
        struct span token = {spelling->data, spelling->size};
        int32_t id = find_longest(model->vocabulary, &token, prefix_size);
        if (id < 0) {
            tokens->count = first;
            return tokens_append(tokens, &model->unknown, 1);
        }
        if (!tokens_append(tokens, &id, 1))
            return false;
        done += token.size - prefix_size;
    }
    return true;
}
