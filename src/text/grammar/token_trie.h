/* Tokens in tries, so that a prefix is matched once for all tokens that share it. */
#pragma once

#include "text/grammar.h"

enum { LONGEST_SPELLING = 255 }; /* bytes; a longer token is never allowed */

/* Characters come in kinds that most rules treat alike. A set of kinds has a bit for each. */
enum {
    KIND_LOWER = 1 << 0,
    KIND_UPPER = 1 << 1,
    KIND_DIGIT = 1 << 2,
    KIND_SPACE = 1 << 3,
    KIND_CONTROL = 1 << 4,
    KIND_ESCAPED = 1 << 5,
    KIND_WIDE = 1 << 6,     /* beyond ASCII */
    KIND_SPACIOUS = 1 << 7, /* 4 for those blocks of them with spaces, which . and \S leave out */
    KIND_SIGNS = 1 << 11,   /* 19 that the other signs share */
    KIND_BROKEN = 1 << 30,  /* U+0000, and what is not whole characters */
};

/* Of the character that starts with this byte. */
static inline uint32_t kind_of(uint8_t byte)
{
    if (byte <= ' ')
        return byte == ' ' ? KIND_SPACE : byte ? KIND_CONTROL : KIND_BROKEN;
    if (byte == 0xc2 || (byte >= 0xe1 && byte <= 0xe3) || byte == 0xef)
        return KIND_SPACIOUS << (byte >= 0xe1 && byte <= 0xe3 ? byte - 0xe0 : 0);
    if (byte >= 0x80)
        return KIND_WIDE;
    if ((byte | ' ') >= 'a' && (byte | ' ') <= 'z')
        return byte >= 'a' ? KIND_LOWER : KIND_UPPER;
    if (byte >= '0' && byte <= '9')
        return KIND_DIGIT;
    return byte == '"' || byte == '\\' ? KIND_ESCAPED : KIND_SIGNS << byte % 19;
}

/* Nodes are in depth-first order, and tokens in the order of their nodes. */
struct trie_node {
    uint32_t end;                /* of the nodes below it */
    uint32_t first_token;        /* its own last until the next node's first */
    uint32_t kinds;              /* of all that the tokens below it go on with */
    uint8_t longest;             /* the most characters that one goes on with */
    uint8_t byte, depth, length; /* the last of its path, and how many bytes and characters that has */
};

struct trie {
    struct trie_node *nodes; /* [count + 1]: the root first, and last one that only ends the tokens */
    size_t count, capacity;
    int32_t *tokens;
    uint8_t *lengths; /* of those, in characters */
};

/* What the tokens stand for at one place in a text. */
struct token_view {
    struct buffer bytes;
    uint32_t *starts;     /* [vocabulary + 1] */
    struct trie tries[2]; /* of ordinary and of added tokens */
};

enum token_role { TOKEN_ORDINARY, TOKEN_ADDED, TOKEN_STOP, TOKEN_UNUSED };

struct token_trie {
    size_t vocabulary;
    uint8_t *roles; /* [vocabulary] */
    struct tokens stops;
    struct token_view later,
        first; /* `first` is zeroed unless the decoder treats a first token differently */
};
