/* The indexer on the CPU and on the device, against a plain sort. Inputs are small whole numbers, so scores
 * are exact on both, and many tie. */
#include "device/pair.h"

enum { DIM = 16, MOST_HEADS = 50, WIDTH = (MOST_HEADS + 1) * DIM + MOST_HEADS, CONTEXT = 2300, LATEST = 34 };

static const struct example {
    size_t heads, stride;
    struct indexer settings;
    bool weighted;
    struct indexer candidates; /* zeroed for none */
} EXAMPLES[] = {
    {MOST_HEADS, 4, {300, 1, 1, .relu = true, .with_tail = true}, .weighted = true},
    {2, 1, {7, 70, 2, .local = 2}, .weighted = false},
    {3, 2, {40, 1, 1, .candidate_block = 5, .relu = true}, true, {30, 5, 1, .local = 1, .relu = true}},
};

struct ranked {
    double score;
    size_t block;
};

static int by_score(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    return (a->score != b->score ? a->score > b->score : a->block < b->block) ? -1 : 1;
}

static double score_of(const struct example *e, const struct indexer *settings, const float *query,
                       size_t list, const float *key)
{
    size_t heads = e->heads / settings->lists;
    double total = 0;
    for (size_t head = list * heads; head < (list + 1) * heads; head++) {
        double score = 0;
        for (size_t i = 0; i < DIM; i++)
            score += query[(head + 1) * DIM + i] * key[i];
        total +=
            (e->weighted ? query[WIDTH - MOST_HEADS + head] : 1) * (settings->relu ? fmax(score, 0) : score);
    }
    return total;
}

/* Marks the picked blocks. `allowed` is NULL, or the same for the candidates. */
static void pick(const struct example *e, const struct indexer *settings, const float *rows, size_t position,
                 size_t list, const bool *allowed, bool picked[CONTEXT])
{
    static struct ranked ranking[CONTEXT];
    size_t entries = (position + 1) / e->stride, blocks = divide_up(entries, settings->block);
    for (size_t block = 0; block < CONTEXT; block++)
        ranking[block] = (struct ranked){
            block < blocks && block + settings->local >= blocks ? INFINITY : -INFINITY, block};
    for (size_t entry = 0; entry < entries; entry++) {
        double *best = &ranking[entry / settings->block].score;
        if (!allowed || allowed[entry / settings->candidate_block])
            *best = fmax(*best, score_of(e, settings, rows + position * WIDTH, list,
                                         rows + ((entry + 1) * e->stride - 1) * WIDTH));
    }
    qsort(ranking, CONTEXT, sizeof *ranking, by_score);
    for (size_t i = 0; i < CONTEXT; i++)
        picked[ranking[i].block] = i < settings->count;
    if (settings->with_tail)
        picked[larger(blocks, settings->count)] = true;
}

static void check_chunk(const struct pair *pair, const struct example *e, const float *rows,
                        const struct seq_chunk *chunk)
{
    for (size_t side = 0; side < SIDES; side++) {
        const float *found =
            run_program(pair->programs[side], &(struct step){chunk->count, NULL, 1, .chunks = chunk},
                        rows + chunk->position * WIDTH);
        for (size_t line = 0; line < chunk->count * e->settings.lists; line++) {
            size_t position = chunk->position + line / e->settings.lists;
            bool allowed[CONTEXT], picked[CONTEXT];
            if (e->candidates.count)
                pick(e, &e->candidates, rows, position, 0, NULL, allowed);
            pick(e, &e->settings, rows, position, line % e->settings.lists,
                 e->candidates.count ? allowed : NULL, picked);
            for (size_t block = 0; block < CONTEXT; block++)
                if (picked[block])
                    assert_int_equal((size_t)*found++, block);
        }
    }
}

static void write_keys(const struct pair *pair, const yoke_array *cache, const float *rows,
                       const struct seq_chunk *chunk)
{
    static uint16_t records[CONTEXT * DIM];
    size_t stride = cache->kv_cache.stride;
    for (size_t i = 0; i < chunk->count / stride * DIM; i++)
        records[i] = f16_from_float(rows[((i / DIM + 1) * stride - 1) * WIDTH + i % DIM]);
    for (size_t side = 0; side < SIDES; side++)
        assert_ok(program_write_cache(pair->programs[side], cache, chunk, records));
}

/* A sequence's first tokens, and then a long one's latest: together, and the last alone. */
static void the_best_blocks_are_picked(void **state)
{
    (void)state;
    static float rows[CONTEXT * WIDTH];
    uint32_t pages[PAGES];
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        rows[i] = (float)(random_bits(3, i) % 3) - 1;
    for (size_t i = 0; i < PAGES; i++)
        pages[i] = i * 7 % PAGES;
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++) {
        struct pair pair = {
            graph_create(),
            .devices = {device_create(&(struct device_settings){.threads = 3}), tested_device(false, 0)}};
        yoke_array *x = input_of(pair.graph, WIDTH), *q = heads_of(x, DIM, e->heads, DIM);
        yoke_array *weights = e->weighted ? yoke_slice(x, WIDTH - MOST_HEADS, e->heads) : NULL;
        yoke_array *cache =
            yoke_kv_write(heads_of(x, 0, 1, DIM), NULL, (struct kv_cache){.stride = e->stride});
        yoke_array *candidates =
            e->candidates.count ? yoke_indexer(q, cache, weights, NULL, e->candidates) : NULL;
        load_pair(
            &pair, x,
            yoke_flatten(yoke_cast(yoke_indexer(q, cache, weights, candidates, e->settings), ITEM_F32, 0)),
            (struct program_settings){.capacity = {LATEST, 1, {PAGES}}});
        struct seq_chunk chunk = {.count = 5, .tables = {{0, PAGES, pages}}};
        check_chunk(&pair, e, rows, &chunk);
        chunk.count = CONTEXT - LATEST;
        write_keys(&pair, cache, rows, &chunk);
        chunk.position = CONTEXT - LATEST;
        chunk.count = LATEST;
        check_chunk(&pair, e, rows, &chunk);
        chunk.position = CONTEXT - 1;
        chunk.count = 1;
        check_chunk(&pair, e, rows, &chunk);
        close_pair(&pair);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_best_blocks_are_picked)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
