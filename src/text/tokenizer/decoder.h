/* tokenizer.json's "decoder", in the forms that can run a token at a time. */
#pragma once

#include "text/tokenizer.h"
#include "text/tokenizer/parts.h"

struct token_decoder {
    bool spaced;             /* without a decoder, spaces join the tokens */
    struct span joiner;      /* WordPiece's prefix, which stands for no space, */
    bool cleans_up;          /* as does punctuation at a token's start */
    bool byte_level;         /* tokens spell bytes */
    bool byte_fallback;      /* <0x41> is a byte */
    struct span mark, space; /* within a token, the one becomes the other */
    bool drop_first_marks;   /* but in the first token, nothing */
    struct span strip;       /* dropped once from the start of the text */
};

bool decoder_read(struct token_decoder *decoder, const json_t *section); /* borrows from `section` */
bool decoder_push(const struct token_decoder *decoder, struct detokenizer *stream, struct span token,
                  struct buffer *text);
bool decoder_finish(const struct token_decoder *decoder, struct detokenizer *stream, struct buffer *text);
