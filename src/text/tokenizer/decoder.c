#include "text/tokenizer/decoder.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/memory.h"

/* Steps past the next part and returns it, if it has this type. */
static const json_t *take(const struct parts *parts, size_t *at, const char *type)
{
    return *at < parts->count && part_is(parts->items[*at], type) ? parts->items[(*at)++] : NULL;
}

static bool read_replace(struct token_decoder *decoder, const json_t *part)
{
    if (!part_text(json_member(part, "pattern"), "String", &decoder->mark) || decoder->mark.size == 0)
        return failure("Replace is supported only with a String as its pattern");
    return part_text(part, "content", &decoder->space);
}

static bool read_strip(struct token_decoder *decoder, const json_t *part)
{
    json_int_t start = json_integer_value(json_member(part, "start"));
    if (start < 0 || start > 1 || json_integer_value(json_member(part, "stop")) != 0 ||
        !part_text(part, "content", &decoder->strip) || decoder->strip.size != 1)
        return failure("Strip is supported only for one ASCII character at the start");
    decoder->strip.size = start;
    return true;
}

static bool read_parts(struct token_decoder *decoder, const struct parts *parts)
{
    size_t at = 0;
    const json_t *part;
    if (take(parts, &at, "ByteLevel")) {
        decoder->byte_level = true;
    } else if ((part = take(parts, &at, "WordPiece"))) {
        decoder->spaced = true;
        decoder->cleans_up = part_flag(part, "cleanup", true);
        if (!part_text(part, "prefix", &decoder->joiner))
            return false;
    } else if ((part = take(parts, &at, "Metaspace"))) {
        enum prepend prepend;
        if (!part_metaspace(part, &decoder->mark, &prepend))
            return false;
        decoder->space = (struct span){" ", 1};
        decoder->drop_first_marks = prepend != PREPEND_NEVER;
    } else if ((part = take(parts, &at, "Replace")) && !read_replace(decoder, part)) {
        return false;
    }
    decoder->byte_fallback = !decoder->byte_level && take(parts, &at, "ByteFallback");
    bool fused = take(parts, &at, "Fuse") || decoder->byte_level;
    if (fused && (part = take(parts, &at, "Strip")) && !read_strip(decoder, part))
        return false;
    return at == parts->count ||
           failure("the type %s is not supported%s", json_text(parts->items[at], "type"),
                   parts->count > 1 ? " at this place in a Sequence" : "");
}

bool decoder_read(struct token_decoder *decoder, const json_t *section)
{
    struct parts parts = {0};
    decoder->spaced = !section;
    return (parts_collect(&parts, section, "decoders") && read_parts(decoder, &parts)) ||
           failure_within("decoder");
}

/* ByteLevel gives one U+FFFD for a broken character, and ByteFallback one for each of its bytes. */
static void give_up_pending(const struct token_decoder *decoder, struct detokenizer *stream,
                            struct buffer *text)
{
    for (size_t i = 0; i < stream->pending_size && (i == 0 || decoder->byte_fallback); i++)
        character_append(text, 0xfffd);
    stream->pending_size = 0;
}

/* The second byte is what rules out overlong forms, surrogates and codes past U+10FFFF. */
static bool continues(const struct detokenizer *stream, uint8_t byte)
{
    uint8_t lead = stream->pending_size == 1 ? stream->pending[0] : 0;
    uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return byte >= lowest && byte <= highest;
}

static void put_byte(const struct token_decoder *decoder, struct detokenizer *stream, uint8_t byte,
                     struct buffer *text)
{
    bool stripped = !stream->started && decoder->strip.size && byte == (uint8_t)decoder->strip.data[0];
    stream->started = true;
    if (stripped)
        return;
    if (stream->raw) {
        buffer_append(text, &byte, 1);
        return;
    }
    if (stream->pending_size && !continues(stream, byte))
        give_up_pending(decoder, stream, text);
    stream->pending[stream->pending_size++] = byte;
    uint8_t lead = stream->pending[0];
    if (lead >= 0x80 && (lead < 0xc2 || lead > 0xf4)) {
        give_up_pending(decoder, stream, text);
    } else if (stream->pending_size == 1 + (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0)) {
        buffer_append(text, stream->pending, stream->pending_size);
        stream->pending_size = 0;
    }
}

static bool spells_bytes(struct span token)
{
    for (size_t at = 0; at < token.size;)
        if (alphabet_byte(character_next(token, &at)) < 0)
            return false;
    return true;
}

static bool is_fallback_byte(struct span token)
{
    return token.size == 6 && span_starts_with(token, (struct span){"<0x", 3}) &&
           isxdigit((uint8_t)token.data[3]) && isxdigit((uint8_t)token.data[4]) && token.data[5] == '>';
}

static bool follows_no_space(struct span token)
{
    static const char *const starts[] = {".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (span_starts_with(token, (struct span){starts[i], strlen(starts[i])}))
            return true;
    return false;
}

static void put_text(const struct token_decoder *decoder, struct detokenizer *stream, struct span token,
                     struct buffer *text)
{
    size_t space_size = decoder->drop_first_marks && !stream->started ? 0 : decoder->space.size;
    if (stream->started && decoder->joiner.size && span_starts_with(token, decoder->joiner))
        token = span_between(token, decoder->joiner.size, token.size);
    else if (decoder->spaced && stream->started && !(decoder->cleans_up && follows_no_space(token)))
        put_byte(decoder, stream, ' ', text);
    for (size_t at = 0; at < token.size;) {
        if (decoder->mark.size && span_starts_with(span_between(token, at, token.size), decoder->mark)) {
            for (size_t i = 0; i < space_size; i++)
                put_byte(decoder, stream, decoder->space.data[i], text);
            at += decoder->mark.size;
        } else {
            put_byte(decoder, stream, token.data[at++], text);
        }
    }
    stream->started |= decoder->drop_first_marks;
}

bool decoder_push(const struct token_decoder *decoder, struct detokenizer *stream, struct span token,
                  struct buffer *text)
{
    if (decoder->byte_level && spells_bytes(token)) {
        for (size_t at = 0; at < token.size;)
            put_byte(decoder, stream, alphabet_byte(character_next(token, &at)), text);
    } else if (decoder->byte_fallback && is_fallback_byte(token)) {
        put_byte(decoder, stream, strtol(token.data + 3, NULL, 16), text);
    } else if (token.size) {
        put_text(decoder, stream, token, text);
    }
    return buffer_append(text, "", 0);
}

bool decoder_finish(const struct token_decoder *decoder, struct detokenizer *stream, struct buffer *text)
{
    give_up_pending(decoder, stream, text);
    stream->started = false;
    return buffer_append(text, "", 0);
}
