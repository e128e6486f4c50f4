/* What varies from one run of a graph to the next. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/memory.h"

enum { PAGE_TOKENS = 64 };

/* Layers that see every earlier token, and layers that see a window, draw on separate sets of pages. */
enum cache_group { CACHE_GROUP_FULL, CACHE_GROUP_WINDOW, CACHE_GROUPS };

/* Where a sequence's KV cache is. Entry i holds the tokens from (first + i) * PAGE_TOKENS on. */
struct page_table {
    size_t first, count;
    const uint32_t *pages;
};

/* Consecutive tokens of one sequence. */
struct seq_chunk {
    size_t position, count;
    size_t wanted; /* how many of them, at the end, need logits */
    size_t slot;   /* of the sequence's recurrent state, which starts from zero at position 0 */
    struct page_table tables[CACHE_GROUPS];
    /* Snapshots are recurrent states in slots above the sequences', so 0 stands for none. */
    size_t restored;             /* the one that the chunk starts from */
    struct page_table snapshots; /* where the state goes at the end of each of these pages */
    bool by_token;               /* the snapshots are listed for tokens instead */
};

enum position_axis {
    AXIS_TIME,
    AXIS_ROW,
    AXIS_COLUMN,
    POSITION_AXES,
    AXIS_TOKEN_TYPE = AXIS_ROW /* in an encoder */
};

/* What a row of an encoder, or of a sequence with images, has beside its token. It travels between ranks as
 * it is. */
struct multimodal_row {
    uint32_t position_ids[POSITION_AXES]; /* for M-RoPE, and for a vision tower's patches */
    uint32_t embedding;                   /* counts the step's `embeddings` from 1; 0 for text */
    uint32_t lookahead; /* the later tokens of its image and chunk that bidirectional attention sees */
};

struct step {
    size_t rows;
    const int32_t *tokens; /* [rows], chunk after chunk, or pending_token. Only the embedding reads them */
    size_t chunk_count;
    const struct seq_chunk *chunks;
    const struct multimodal_row *multimodal; /* [rows], or NULL for text alone */
    struct input_embeddings {
        size_t count, width;
        const float *rows;
    } embeddings; /* of image tokens. Only the first stage needs them */
};

/* The most that steps will ask for. */
struct capacity {
    size_t rows, slots;
    size_t pages[CACHE_GROUPS];
};

/* Stands for the token that the device's latest sampling gave for this row of logits. It is its own inverse.
 */
static inline int32_t pending_token(int32_t row)
{
    return -1 - row;
}

static inline bool has_pending_tokens(const struct step *step)
{
    for (size_t row = 0; step->tokens && row < step->rows; row++)
        if (step->tokens[row] < 0)
            return true;
    return false;
}

static inline bool has_lookahead(const struct step *step)
{
    for (size_t row = 0; step->multimodal && row < step->rows; row++)
        if (step->multimodal[row].lookahead)
            return true;
    return false;
}

/* NULL for a token of text. */
static inline const float *input_embedding_of(const struct step *step, size_t row)
{
    size_t number = step->multimodal ? step->multimodal[row].embedding : 0;
    return number ? step->embeddings.rows + (number - 1) * step->embeddings.width : NULL;
}

static inline const struct seq_chunk *chunk_of_row(const struct step *step, size_t row, size_t *position)
{
    const struct seq_chunk *chunk = step->chunks;
    for (; row >= chunk->count; chunk++)
        row -= chunk->count;
    *position = chunk->position + row;
    return chunk;
}

static inline uint32_t page_of(const struct page_table *table, size_t position)
{
    return table->pages[position / PAGE_TOKENS - table->first];
}

/* The slot for a snapshot after the token at `position`, or 0. */
static inline size_t snapshot_after(const struct seq_chunk *chunk, size_t position)
{
    size_t unit = chunk->by_token ? 1 : PAGE_TOKENS, place = position / unit - chunk->snapshots.first;
    return place < chunk->snapshots.count && (position + 1) % unit == 0 ? chunk->snapshots.pages[place] : 0;
}

/* The most pages that a window holds of a sequence, in steps of so many rows. */
static inline size_t window_pages(size_t window, size_t rows, size_t context)
{
    return window ? smaller(divide_up(window + rows, PAGE_TOKENS) + 1, divide_up(context, PAGE_TOKENS)) : 0;
}

/* The earliest position that the token at `position` sees. A window of 0 has no limit. */
static inline size_t window_start(size_t position, size_t window)
{
    return window && position >= window ? position + 1 - window : 0;
}
