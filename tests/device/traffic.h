/* Steps as a server makes them, for the operations that have a cache. */
#pragma once

#include "device/pair.h"

/* Every operation that has a cache, side by side. */
static inline void load_memories(struct pair *pair)
{
    yoke_array *x = input_of(pair->graph, 160), *q = heads_of(x, 0, 4, 20), *k = heads_of(x, 80, 2, 20);
    yoke_array *gates = yoke_apply(OP_SIGMOID, yoke_scale(x, 4));
    yoke_array *parts[] = {yoke_attention(q, k, heads_of(x, 120, 2, 20), 1, (struct kv_cache){0}),
                           yoke_attention(q, k, NULL, 1, (struct kv_cache){37, .value_dim = 12}),
                           yoke_convolve(yoke_slice(x, 0, 40), random_constant(pair->graph, SHAPE(40, 4))),
                           yoke_delta_rule(yoke_scale(heads_of(x, 0, 2, 20), 0.3f), yoke_scale(k, 0.3f),
                                           heads_of(x, 40, 4, 13), yoke_slice(gates, 0, 4),
                                           yoke_slice(gates, 4, 4))};
    load_pair(pair, x, side_by_side(parts, COUNT_OF(parts)), (struct program_settings){0});
}

/* The same for those that only the CPU and our own kernels have. */
static inline void load_sparse_memories(struct pair *pair)
{
    yoke_array *x = input_of(pair->graph, 160), *q = heads_of(x, 0, 4, 20), *k = heads_of(x, 80, 1, 20);
    yoke_array *gates = yoke_apply(OP_SIGMOID, yoke_scale(x, 4)),
               *logits = yoke_scale(yoke_slice(x, 20, 140), 5);
    yoke_array *cache = yoke_kv_write(k, heads_of(x, 120, 1, 9), (struct kv_cache){.stride = 3});
    yoke_array *picks = yoke_indexer(q, cache, NULL, NULL, (struct indexer){5, .with_tail = true});
    yoke_array *parts[] = {
        yoke_attend(q, cache, NULL, picks, (struct attention){.scale = 1}),
        yoke_token_pool(yoke_slice(x, 0, 140), logits, random_constant(pair->graph, SHAPE(5, 140)),
                        (struct token_pool){5, true}),
        yoke_token_pool(yoke_slice(x, 0, 7), NULL, NULL, (struct token_pool){.stride = 70}),
        yoke_delta_rule(yoke_scale(heads_of(x, 0, 1, 20), 0.3f), yoke_scale(k, 0.3f), heads_of(x, 40, 4, 13),
                        heads_of(gates, 0, 4, 20), yoke_slice(gates, 4, 4))};
    load_pair(pair, x, side_by_side(parts, COUNT_OF(parts)), (struct program_settings){0});
}

struct traffic {
    size_t lengths[SEQUENCES], restored[SEQUENCES], next_page, next_snapshot;
    uint32_t pages[SEQUENCES][PAGES], snapshots[SEQUENCES][PAGES];
};

/* The sequences take pages in turn, so each one's are scattered. */
static inline struct seq_chunk next_run(struct traffic *t, size_t slot, size_t count)
{
    struct seq_chunk chunk = {t->lengths[slot], count, .slot = slot, .restored = t->restored[slot]};
    t->lengths[slot] += count;
    t->restored[slot] = 0;
    for (size_t page = divide_up(chunk.position, PAGE_TOKENS); page * PAGE_TOKENS < t->lengths[slot];
         page++) {
        t->pages[slot][page] = t->next_page++;
        t->snapshots[slot][page] = SEQUENCES + t->next_snapshot++;
    }
    chunk.tables[CACHE_GROUP_FULL] = chunk.tables[CACHE_GROUP_WINDOW] =
        (struct page_table){0, PAGES, t->pages[slot]};
    chunk.snapshots = (struct page_table){0, PAGES, t->snapshots[slot]};
    return chunk;
}

/* Steps of prompts and of single tokens. Now and then a sequence starts again, or from another's first page.
 */
static inline void drive(struct pair *pair, size_t steps, double tolerance)
{
    struct traffic t = {0};
    for (uint64_t seed = 0; seed < steps; seed++) {
        struct seq_chunk chunks[SEQUENCES];
        struct step step = {.chunks = chunks};
        size_t reborn = seed % SEQUENCES, model = (seed + 1) % SEQUENCES;
        if (seed % 7 == 6) {
            t.lengths[reborn] = t.lengths[model] >= PAGE_TOKENS && seed % 3 ? PAGE_TOKENS : 0;
            t.pages[reborn][0] = t.pages[model][0];
            t.snapshots[reborn][0] = t.snapshots[model][0];
            t.restored[reborn] = t.lengths[reborn] ? t.snapshots[model][0] : 0;
        }
        for (size_t slot = 0; slot < SEQUENCES; slot++) {
            uint64_t bits = random_bits(seed, slot);
            if (slot == 0 || bits % 5)
                step.rows +=
                    (chunks[step.chunk_count++] = next_run(&t, slot, seed % 4 ? 1 : 1 + bits % 37)).count;
        }
        assert_true(t.next_snapshot <= SNAPSHOTS);
        assert_below(error_of(pair, &step, seed), tolerance, "a step");
    }
}
