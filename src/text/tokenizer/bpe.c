#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/random.h"

enum { MOST_MERGES = 1 << 24 };

/* A link of the word's list. Each field is -1 for none: a symbol that was merged away has no id. */
struct bpe_symbol {
    int32_t id, previous, next;
};

bool bpe_add_merge(struct bpe *bpe, struct merge merge)
{
    if (bpe->merge_count == MOST_MERGES)
        return failure("there are more than %d merges", MOST_MERGES);
    if (!reserve(&bpe->merges, &bpe->merge_capacity, bpe->merge_count + 1, sizeof merge))
        return false;
    bpe->merges[bpe->merge_count++] = merge;
    return true;
}

static uint32_t *slot_of(const struct bpe *bpe, int32_t left, int32_t right)
{
    for (size_t i = random_mix((uint64_t)left << 32 | (uint32_t)right);; i++) {
        uint32_t *slot = &bpe->slots[i & bpe->slot_mask];
        if (!*slot || (bpe->merges[*slot - 1].left == left && bpe->merges[*slot - 1].right == right))
            return slot;
    }
}

bool bpe_index(struct bpe *bpe)
{
    while (bpe->slot_mask < 2 * bpe->merge_count)
        bpe->slot_mask = 2 * bpe->slot_mask + 1;
    if (!(bpe->slots = allocate(bpe->slot_mask + 1, sizeof *bpe->slots)))
        return false;
    for (size_t i = 0; i < bpe->merge_count; i++)
        *slot_of(bpe, bpe->merges[i].left, bpe->merges[i].right) = i + 1;
    char text[8];
    for (int32_t code = 0; code < ALPHABET_END; code++) {
        size_t size = utf8proc_encode_char(code, (uint8_t *)text);
        bpe->character_ids[code] = vocabulary_find(&bpe->vocabulary, (struct span){text, size});
    }
    for (unsigned byte = 0; byte < COUNT_OF(bpe->byte_ids); byte++) {
        size_t size = snprintf(text, sizeof text, "<0x%02X>", byte);
        bpe->byte_ids[byte] = vocabulary_find(&bpe->vocabulary, (struct span){text, size});
    }
    return true;
}

void bpe_free(struct bpe *bpe)
{
    vocabulary_free(&bpe->vocabulary);
    deallocate(bpe->merges);
    deallocate(bpe->slots);
}

static void add_symbol(struct bpe_work *work, int32_t id)
{
    int32_t index = work->symbol_count++;
    work->symbols[index] = (struct bpe_symbol){id, index - 1, -1};
    if (index > 0)
        work->symbols[index - 1].next = index;
}

static bool falls_back(const struct bpe *bpe, struct span character)
{
    bool spelled = bpe->byte_fallback;
    for (size_t i = 0; spelled && i < character.size; i++)
        spelled = bpe->byte_ids[(uint8_t)character.data[i]] >= 0;
    return spelled;
}

/* Makes at most one symbol for each byte. */
static void spell_word(const struct bpe *bpe, struct bpe_work *work, struct span word)
{
    bool unknown_waits = false; /* as in the tokenizers library, fallback bytes overtake it */
    work->symbol_count = 0;
    for (size_t start = 0, end = 0; start < word.size; start = end) {
        int32_t code = character_next(word, &end);
        struct span character = span_between(word, start, end);
        int32_t id =
            code < ALPHABET_END ? bpe->character_ids[code] : vocabulary_find(&bpe->vocabulary, character);
        if (id < 0 && falls_back(bpe, character)) {
            for (size_t i = 0; i < character.size; i++)
                add_symbol(work, bpe->byte_ids[(uint8_t)character.data[i]]);
            continue;
        }
        if (unknown_waits && (id >= 0 || !bpe->fuse_unknown))
            add_symbol(work, bpe->unknown);
        if (id >= 0)
            add_symbol(work, id);
        unknown_waits = id < 0 && bpe->unknown >= 0;
    }
    if (unknown_waits)
        add_symbol(work, bpe->unknown);
}

/* The merge of a symbol with the next one, if there is such a merge. */
static const struct merge *merge_at(const struct bpe *bpe, const struct bpe_symbol *symbols, int32_t index)
{
    if (index < 0 || symbols[index].id < 0 || symbols[index].next < 0)
        return NULL;
    uint32_t slot = *slot_of(bpe, symbols[index].id, symbols[symbols[index].next].id);
    return slot ? &bpe->merges[slot - 1] : NULL;
}

static bool enqueue(const struct bpe *bpe, struct bpe_work *work, int32_t index)
{
    const struct merge *merge = merge_at(bpe, work->symbols, index);
    if (!merge)
        return true;
    if (!reserve(&work->queue, &work->queue_capacity, work->queue_count + 1, sizeof *work->queue))
        return false;
    uint64_t entry = (uint64_t)merge->rank << 32 | (uint32_t)index;
    size_t at = work->queue_count++;
    for (; at > 0 && work->queue[(at - 1) / 2] > entry; at = (at - 1) / 2)
        work->queue[at] = work->queue[(at - 1) / 2];
    work->queue[at] = entry;
    return true;
}

static uint64_t dequeue(struct bpe_work *work)
{
    uint64_t *queue = work->queue, first = queue[0], last = queue[--work->queue_count];
    size_t at = 0;
    for (size_t child = 1; child < work->queue_count; at = child, child = 2 * at + 1) {
        child += queue[child + 1] < queue[child]; /* `last` still lies just past the end */
        if (queue[child] >= last)
            break;
        queue[at] = queue[child];
    }
    queue[at] = last;
    return first;
}

static bool merge_symbols(const struct bpe *bpe, struct bpe_work *work)
{
    struct bpe_symbol *symbols = work->symbols;
    bool ok = true;
    work->queue_count = 0;
    for (size_t i = 0; ok && i < work->symbol_count; i++)
        ok = enqueue(bpe, work, i);
    while (ok && work->queue_count) {
        uint64_t entry = dequeue(work);
        int32_t index = entry & INT32_MAX;
        const struct merge *merge = merge_at(bpe, symbols, index);
        if (!merge || merge->rank != entry >> 32) /* a merge beside it has changed the pair */
            continue;
        struct bpe_symbol *left = &symbols[index], *right = &symbols[left->next];
        left->id = merge->result;
        left->next = right->next;
        right->id = -1;
        if (left->next >= 0)
            symbols[left->next].previous = index;
        ok = enqueue(bpe, work, left->previous) && enqueue(bpe, work, index);
    }
    return ok;
}

bool bpe_encode(const struct bpe *bpe, struct bpe_work *work, struct span word, struct tokens *tokens)
{
    int32_t whole = bpe->ignore_merges ? vocabulary_find(&bpe->vocabulary, word) : -1;
    if (whole >= 0)
        return tokens_append(tokens, &whole, 1);
    if (word.size > INT32_MAX)
        return failure("the text has a word of more than %d bytes", INT32_MAX);
    if (!reserve(&work->symbols, &work->symbol_capacity, word.size, sizeof *work->symbols))
        return false;
    spell_word(bpe, work, word);
    bool ok = merge_symbols(bpe, work);
    for (int32_t i = work->symbol_count ? 0 : -1; ok && i >= 0; i = work->symbols[i].next)
        ok = tokens_append(tokens, &work->symbols[i].id, 1);
    return ok;
}

void bpe_work_free(struct bpe_work *work)
{
    deallocate(work->symbols);
    deallocate(work->queue);
}
