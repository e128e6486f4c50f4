#include "text/grammar/token_trie.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/tokenizer/characters.h"

struct trie_entry {
    struct span text;
    int32_t token;
};

static struct span spelling_of(const struct token_view *reading, size_t token)
{
    return (struct span){reading->bytes.data + reading->starts[token],
                         reading->starts[token + 1] - reading->starts[token]};
}

static int compare_entries(const void *first, const void *second)
{
    struct span a = ((const struct trie_entry *)first)->text, b = ((const struct trie_entry *)second)->text;
    int order = memcmp(a.data, b.data, smaller(a.size, b.size));
    return order ? order : (int)a.size - (int)b.size;
}

static bool add_node(struct trie *trie, struct trie_node node)
{
    if (!reserve(&trie->nodes, &trie->capacity, trie->count + 1, sizeof node))
        return false;
    trie->nodes[trie->count++] = node;
    return true;
}

static bool starts_character(char byte)
{
    return (byte & 0xc0) != 0x80;
}

/* Tells each node on a token's path about the rest of it. */
static void summarise(struct trie *trie, const uint32_t *path, struct span text)
{
    uint32_t kinds = valid_size(text) < text.size ? KIND_BROKEN : 0;
    struct trie_node *last = &trie->nodes[path[text.size]];
    last->end = trie->count;
    for (size_t depth = text.size; depth-- > 0;) {
        struct trie_node *node = &trie->nodes[path[depth]];
        bool starts = starts_character(text.data[depth]);
        kinds |= starts ? kind_of(text.data[depth]) : 0;
        node->kinds |= starts ? kinds : KIND_BROKEN;
        node->longest = larger(node->longest, last->length - node->length);
        node->end = trie->count;
    }
}

static bool build_trie(struct trie *trie, struct trie_entry *entries, size_t count)
{
    qsort(entries, count, sizeof *entries, compare_entries);
    trie->tokens = allocate(count, sizeof *trie->tokens);
    trie->lengths = allocate(count, sizeof *trie->lengths);
    if (!trie->tokens || !trie->lengths || !add_node(trie, (struct trie_node){.end = 1}))
        return false;
    uint32_t path[LONGEST_SPELLING + 1] = {0};
    struct span previous = {0};
    for (size_t i = 0; i < count; i++) {
        struct span text = entries[i].text;
        size_t depth = 0;
        while (depth < smaller(previous.size, text.size) && previous.data[depth] == text.data[depth])
            depth++;
        for (; depth < text.size; depth++) {
            struct trie_node node = {.first_token = i, .byte = text.data[depth], .depth = depth + 1};
            node.length = trie->nodes[path[depth]].length + starts_character(text.data[depth]);
            path[depth + 1] = trie->count;
            if (!add_node(trie, node))
                return false;
        }
        summarise(trie, path, text);
        trie->tokens[i] = entries[i].token;
        trie->lengths[i] = trie->nodes[path[text.size]].length;
        previous = text;
    }
    if (!add_node(trie, (struct trie_node){.first_token = count}))
        return false;
    trie->count--;
    return true;
}

static bool build_tries(const struct token_trie *token_trie, struct token_view *reading)
{
    struct trie_entry *entries = allocate(token_trie->vocabulary, sizeof *entries);
    bool ok = entries;
    for (enum token_role role = TOKEN_ORDINARY; ok && role <= TOKEN_ADDED; role++) {
        size_t count = 0;
        for (size_t token = 0; token < token_trie->vocabulary; token++)
            if (token_trie->roles[token] == role)
                entries[count++] = (struct trie_entry){spelling_of(reading, token), token};
        ok = build_trie(&reading->tries[role], entries, count);
    }
    deallocate(entries);
    return ok;
}

static bool read_spellings(struct token_view *reading, const struct tokenizer *tokenizer, size_t vocabulary,
                           bool (*spell)(const struct tokenizer *, int32_t, struct buffer *))
{
    reading->starts = allocate(vocabulary + 1, sizeof *reading->starts);
    bool ok = reading->starts && buffer_append(&reading->bytes, "", 0);
    for (size_t token = 0; ok && token < vocabulary; token++) {
        ok = spell(tokenizer, token, &reading->bytes);
        if (reading->bytes.size - reading->starts[token] > LONGEST_SPELLING)
            buffer_truncate(&reading->bytes, reading->starts[token]);
        reading->starts[token + 1] = reading->bytes.size;
    }
    return ok;
}

static void reading_free(struct token_view *reading)
{
    buffer_free(&reading->bytes);
    deallocate(reading->starts);
    for (size_t i = 0; i < COUNT_OF(reading->tries); i++) {
        deallocate(reading->tries[i].nodes);
        deallocate(reading->tries[i].tokens);
        deallocate(reading->tries[i].lengths);
    }
    *reading = (struct token_view){0};
}

/* Some vocabularies add runs of whitespace as tokens. Those mark nothing, so they stay ordinary. */
static bool assign_roles(struct token_trie *token_trie, const struct tokenizer *tokenizer,
                         const struct tokens *stops)
{
    struct tokens added = {0};
    bool ok = tokenizer_added(tokenizer, false, &added);
    for (size_t i = 0; i < added.count; i++) {
        size_t token = added.ids[i];
        struct span text =
            token < token_trie->vocabulary ? spelling_of(&token_trie->later, token) : (struct span){"", 0};
        if (strspn(text.data, " \t\r\n") < text.size)
            token_trie->roles[token] = TOKEN_ADDED;
    }
    tokens_free(&added);
    for (size_t token = 0; token < token_trie->vocabulary; token++)
        if (spelling_of(&token_trie->later, token).size == 0)
            token_trie->roles[token] = TOKEN_UNUSED;
    for (size_t i = 0; ok && stops && i < stops->count; i++)
        if ((size_t)stops->ids[i] < token_trie->vocabulary) {
            token_trie->roles[stops->ids[i]] = TOKEN_STOP;
            ok = tokens_append(&token_trie->stops, &stops->ids[i], 1);
        }
    return ok;
}

static bool read_tokens(struct token_trie *token_trie, const struct tokenizer *tokenizer,
                        const struct tokens *stops)
{
    token_trie->roles = allocate(token_trie->vocabulary, 1);
    if (!token_trie->roles ||
        !read_spellings(&token_trie->later, tokenizer, token_trie->vocabulary, tokenizer_bytes) ||
        !read_spellings(&token_trie->first, tokenizer, token_trie->vocabulary, tokenizer_first_bytes) ||
        !assign_roles(token_trie, tokenizer, stops) || !build_tries(token_trie, &token_trie->later))
        return false;
    /* A first token only ever loses bytes. */
    if (token_trie->first.bytes.size != token_trie->later.bytes.size)
        return build_tries(token_trie, &token_trie->first);
    reading_free(&token_trie->first);
    return true;
}

struct token_trie *token_trie_create(const struct tokenizer *tokenizer, size_t vocabulary,
                                     const struct tokens *stops)
{
    struct token_trie *token_trie = allocate(1, sizeof *token_trie);
    if (!token_trie)
        return NULL;
    token_trie->vocabulary = vocabulary;
    if (read_tokens(token_trie, tokenizer, stops))
        return token_trie;
    token_trie_free(token_trie);
    return NULL;
}

void token_trie_free(struct token_trie *token_trie)
{
    if (!token_trie)
        return;
    deallocate(token_trie->roles);
    tokens_free(&token_trie->stops);
    reading_free(&token_trie->later);
    reading_free(&token_trie->first);
    deallocate(token_trie);
}
