/* Text to token ids and back, as a model folder's tokenizer.json says. A loaded tokenizer never changes, so
 * any number of threads may use it at once. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "text/tokens.h"

bool tokenizer_present(const char *folder);
struct tokenizer *tokenizer_load(const char *folder);
void tokenizer_free(struct tokenizer *tokenizer); /* takes NULL too */

/* Appends the ids of `text`, or nothing if it fails. `add_special` adds what the post-processor does, such as
 * BOS. Invalid UTF-8 is refused. */
bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t size, bool add_special,
                      struct tokens *tokens);

/* What the post-processor puts around a text, or around a pair of them. */
struct special_tokens {
    struct tokens before, between, after;
    bool has_types; /* the token type is 1 from the second text on, */
    size_t untyped; /* and in `between` after so many tokens */
};

/* A tokenizer that is NULL adds none. */
const struct special_tokens *tokenizer_special_tokens(const struct tokenizer *tokenizer, bool pair);

/* A noncharacter. In escaped text it stands within what would otherwise be an added token, and two of them
 * stand for one. */
#define TOKEN_BREAK "\xef\xb7\x90"
enum { TOKEN_BREAK_CODE = 0xfdd0 };

/* As tokenizer_encode without `add_special`, for escaped text. */
bool tokenizer_encode_escaped(const struct tokenizer *tokenizer, const char *text, size_t size,
                              struct tokens *tokens);

/* Appends the text that escaped text stands for. */
bool text_unescape(const char *text, size_t size, struct buffer *plain);

/* The id of an added or vocabulary token, spelled as in tokenizer.json, or -1. */
int32_t tokenizer_find(const struct tokenizer *tokenizer, const char *token);

/* The id of eos_token in tokenizer_config.json or special_tokens_map.json, or -1. */
int32_t tokenizer_end(const struct tokenizer *tokenizer);

/* The highest id + 1. */
size_t tokenizer_size(const struct tokenizer *tokenizer);

/* Appends the ids of the added tokens. */
bool tokenizer_added(const struct tokenizer *tokenizer, bool only_special, struct tokens *tokens);

/* Appends the bytes that a token stands for in the middle of a text, which may be part of a character. An id
 * without a token gives nothing. */
bool tokenizer_bytes(const struct tokenizer *tokenizer, int32_t token, struct buffer *bytes);

/* The same for a text's first token, from which some decoders drop spaces. */
bool tokenizer_first_bytes(const struct tokenizer *tokenizer, int32_t token, struct buffer *bytes);

/* Turns a stream of ids into text. Set `tokenizer` and zero the rest; there is nothing to free. */
struct detokenizer {
    const struct tokenizer *tokenizer;
    uint8_t pending[4]; /* the start of a character that a later token may complete */
    uint8_t pending_size;
    bool started;
    bool raw; /* passes bytes on unchecked, for tokenizer_bytes */
};

/* Appends whole, valid UTF-8 characters only: invalid bytes become U+FFFD. Special tokens are printed, and
 * an id without a token gives nothing. */
bool detokenizer_push(struct detokenizer *detokenizer, int32_t token, struct buffer *text);

/* Appends what was held back, and readies the detokenizer for a new text. */
bool detokenizer_finish(struct detokenizer *detokenizer, struct buffer *text);
