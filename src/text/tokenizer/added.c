#include "text/tokenizer/added.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

bool added_insert(struct added_set *set, struct added_token token)
{
    if (token.text.size == 0)
        return true;
    token.text.data = arena_copy(&set->texts, token.text.data, token.text.size);
    if (!token.text.data || !reserve(&set->tokens, &set->capacity, set->count + 1, sizeof token))
        return false;
    set->tokens[set->count++] = token;
    set->starts[(uint8_t)token.text.data[0]] = true;
    return true;
}

static int compare_tokens(const void *first, const void *second)
{
    const struct added_token *a = first, *b = second;
    int order = memcmp(a->text.data, b->text.data, smaller(a->text.size, b->text.size));
    if (order)
        return order;
    return a->text.size == b->text.size ? a->id - b->id : a->text.size < b->text.size ? -1 : 1;
}

void added_sort(struct added_set *set)
{
    if (set->count)
        qsort(set->tokens, set->count, sizeof *set->tokens, compare_tokens);
}

void added_free(struct added_set *set)
{
    deallocate(set->tokens);
    arena_free(&set->texts);
}

/* Among tokens that agree before `depth`, the first whose byte there is at least `byte`. */
static size_t first_from(const struct added_set *set, size_t low, size_t high, size_t depth, int byte)
{
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        struct span text = set->tokens[middle].text;
        if (text.size == depth || (uint8_t)text.data[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const struct added_token *added_longest_at(const struct added_set *set, struct span text, size_t at)
{
    const struct added_token *longest = NULL;
    size_t low = 0, high = set->starts[(uint8_t)text.data[at]] ? set->count : 0;
    for (size_t depth = 0; low < high && at + depth < text.size; depth++) {
        int byte = (uint8_t)text.data[at + depth];
        low = first_from(set, low, high, depth, byte);
        high = first_from(set, low, high, depth, byte + 1);
        if (low < high && set->tokens[low].text.size == depth + 1)
            longest = &set->tokens[low];
    }
    return longest;
}

/* Unicode's \w. The ranges are the joiners, and the circled and squared letters. */
static bool is_word(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || code == 0x200c || code == 0x200d ||
           (code >= 0x24b6 && code <= 0x24e9) || (code >= 0x1f130 && code <= 0x1f149) ||
           (code >= 0x1f150 && code <= 0x1f169) || (code >= 0x1f170 && code <= 0x1f189);
}

static bool touches_word(struct span text, size_t start, size_t end)
{
    return (start > 0 && is_word(character_previous(text, &start))) ||
           (end < text.size && is_word(character_next(text, &end)));
}

int32_t added_next(struct added_search *search)
{
    struct span text = search->text;
    while (search->set->count && search->at < text.size) {
        size_t start = search->at;
        const struct added_token *token = added_longest_at(search->set, text, start);
        search->at += token ? token->text.size : 1;
        if (!token || (token->single_word && touches_word(text, start, search->at)))
            continue;
        /* A token made of spaces may lie among those that the one before it swallowed. */
        size_t swallowed = search->end;
        search->start =
            token->strip_left ? larger(skip_spaces_back(text, start, swallowed), swallowed) : start;
        search->end = token->strip_right ? skip_spaces(text, larger(search->at, swallowed)) : search->at;
        if (search->start < search->end)
            return token->id;
    }
    return -1;
}
