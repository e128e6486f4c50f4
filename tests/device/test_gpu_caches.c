/* The conformance suite, for attention and the recurrent operations. */
#include "device/traffic.h"

/* Queries, keys, values and weights are rounded to F16. With --precise they are whole F32s. */
static const double ROUNDED_ERROR = 0.002, PRECISE_ERROR = 2e-5;
static const double BF16_ERROR = 0.005; /* a matmul rounds its input to BF16 */

static const struct example {
    const char *name;
    size_t heads, kv_heads, key_dim, value_dim, kv_bits;
    struct kv_cache cache; /* with a value_dim if the values are in the keys */
    enum attention_mask mask;
    bool precise, sinks;
    size_t indices, block;
    bool with_lse;
} EXAMPLES[] = {
    {"grouped", 6, 2, 72, 150, .kv_bits = 16},
    {"one head each", 2, 2, 20, 20, .precise = true},
    {"sliding", 3, 1, 64, 64, 16, .cache.window = 37},
    {"latent", 18, 1, 330, 130, 16, .cache.value_dim = 130},
    {"8 bits", 4, 2, 96, 80, .kv_bits = 8},
    {"4 bits", 5, 1, 128, 64, .kv_bits = 4},
    {"latent in 4 bits, precise", 2, 1, 85, 75, 4, .cache.value_dim = 75, .precise = true},
    {"sinks", 4, 2, 32, 32, 16, .cache.window = 9, .sinks = true},
    {"indices", 50, 1, 32, 32, 16, .cache.stride = 1, .indices = 40},
    {"blocks for each KV head", 6, 2, 72, 72, 16, .cache.stride = 1, .indices = 3, .block = 7},
    {"pooled, with LSE", 3, 1, 64, 64, 16, .cache = {.value_dim = 64, .stride = 5}, .with_lse = true},
    {"no mask", 4, 2, 32, 32, 16, .mask = MASK_NONE},
    {"no cache and no mask", 2, 2, 40, 40, 16, .cache.transient = true, .mask = MASK_NONE},
};

/* Whole numbers give both sides the same scores. */
static yoke_array *select_entries(yoke_array *x, const struct example *e)
{
    yoke_array *whole = yoke_apply(OP_FLOOR, yoke_scale(x, 3));
    yoke_array *keys = yoke_kv_write(heads_of(whole, 0, 1, 9), NULL, (struct kv_cache){.stride = 1});
    return yoke_indexer(heads_of(whole, 9, e->kv_heads, 9), keys, NULL, NULL,
                        (struct indexer){e->indices, e->block, .lists = e->kv_heads});
}

/* Two layers attend to the one cache. */
static void load_example(struct pair *pair, const struct example *e, struct capacity capacity)
{
    size_t queries = e->heads * e->key_dim, keys = e->kv_heads * e->key_dim;
    *pair = pair_of(tested_device(e->precise, e->kv_bits), e->kv_bits);
    yoke_array *x = input_of(pair->graph, queries + keys + e->kv_heads * e->value_dim);
    yoke_array *q = heads_of(x, 0, e->heads, e->key_dim);
    yoke_array *v = e->cache.value_dim ? NULL : heads_of(x, queries + keys, e->kv_heads, e->value_dim);
    yoke_array *sinks = e->sinks ? yoke_scale(random_constant(pair->graph, SHAPE(e->heads)), 8) : NULL;
    yoke_array *indices = e->indices ? select_entries(x, e) : NULL;
    yoke_array *cache = yoke_kv_write(heads_of(x, queries, e->kv_heads, e->key_dim), v, e->cache);
    struct attention settings = {6 / sqrtf((float)e->key_dim), e->mask, .block = e->block,
                                 .with_lse = e->with_lse};
    yoke_array *y = yoke_attend(q, cache, sinks, indices, settings);
    if (e->sinks)
        y = yoke_join(y, yoke_attend(yoke_scale(q, -1), cache, sinks, indices, settings));
    if (e->with_lse) /* where nothing is seen, it would drown the rest */
        y = yoke_clamp(y, -9, INFINITY);
    load_pair(pair, x, y, (struct program_settings){.capacity = capacity});
}

static const yoke_array *cache_in(const struct pair *pair, enum operation operation)
{
    size_t place = 0;
    while (pair->part.arrays[place]->operation != operation)
        place++;
    return pair->part.arrays[place];
}

static void *read_records(const struct pair *pair, size_t side, const yoke_array *cache,
                          const struct seq_chunk *chunk, size_t *size)
{
    *size = entries_of(cache, chunk->position, chunk->count) * cache_heads(cache) *
            device_record_bytes(pair->devices[side], cache);
    void *records = allocate(*size, 1);
    assert_ok(program_read_cache(pair->programs[side], cache, chunk, records));
    return records;
}

static void assert_same_records(const struct pair *pair, const yoke_array *cache,
                                const struct seq_chunk *chunk)
{
    size_t size;
    void *expected = read_records(pair, ORACLE, cache, chunk, &size),
         *found = read_records(pair, TESTED, cache, chunk, &size);
    assert_memory_equal(expected, found, size);
    free(expected);
    free(found);
}

/* Steps of many rows, and then of few, which are split over the spans. */
static void each_kind_of_attention(void **state)
{
    (void)state;
    static const size_t counts[][2] = {{45, 3}, {26, 11}, {1, 1}, {3, 1}};
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++) {
        struct pair pair;
        struct traffic t = {0};
        load_example(&pair, e, (struct capacity){48, SEQUENCES + SNAPSHOTS, {PAGES, PAGES}});
        for (size_t i = 0; i < COUNT_OF(counts); i++) {
            struct seq_chunk chunks[] = {next_run(&t, 0, counts[i][0]), next_run(&t, 1, counts[i][1])};
            assert_below(
                error_of(&pair, &(struct step){chunks[0].count + chunks[1].count, NULL, 2, .chunks = chunks},
                         i),
                e->precise ? PRECISE_ERROR : ROUNDED_ERROR, e->name);
            /* An odd count of 4-bit codes ends with one that means nothing. */
            if (!e->cache.transient && e->key_dim % 2 == 0)
                assert_same_records(&pair, cache_in(&pair, OP_KV_WRITE), chunks);
        }
        close_pair(&pair);
    }
}

/* Attention may write a matmul's operand itself. Its twin gets the same scores from other queries, and has
 * operations before the matmul. The third has the same queries with another scale. */
static void a_projection_of_attention_has_the_same_bits_fused_or_not(void **state)
{
    (void)state;
    enum { HEADS = 4, OUTPUTS = 20 };
    static const struct {
        size_t head_dim, kv_bits;
        bool precise, by_head;
    } cases[] = {{48, .kv_bits = 16},
                 {80, 4, .precise = true},
                 {128, 8, .by_head = true},
                 {20, .kv_bits = 16},
                 {48, 16, .by_head = true}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        size_t head_dim = cases[i].head_dim, stack = cases[i].by_head ? HEADS : 0;
        struct pair pair = pair_of(tested_device(cases[i].precise, cases[i].kv_bits), cases[i].kv_bits);
        yoke_array *x = input_of(pair.graph, (HEADS + 2) * head_dim), *q = heads_of(x, 0, HEADS, head_dim);
        yoke_array *cache =
            yoke_kv_write(heads_of(x, HEADS * head_dim, 1, head_dim),
                          heads_of(x, (HEADS + 1) * head_dim, 1, head_dim), (struct kv_cache){0});
        const struct weight *weight = random_weight(pair.graph, format_of_floats(DTYPE_BF16), stack, OUTPUTS,
                                                    stack ? head_dim : HEADS * head_dim);
        yoke_array *twin =
            yoke_attend(yoke_scale(q, -2), cache, NULL, NULL, (struct attention){.scale = -0.25f});
        yoke_array *results[] = {yoke_attend(q, cache, NULL, NULL, (struct attention){.scale = 0.5f}),
                                 yoke_scale(yoke_scale(twin, -1), -1),
                                 yoke_attend(q, cache, NULL, NULL, (struct attention){.scale = 0.1f})};
        for (size_t j = 0; j < COUNT_OF(results); j++)
            results[j] = yoke_matmul(stack ? results[j] : yoke_flatten(results[j]), weight);
        load_pair(&pair, x, side_by_side(results, COUNT_OF(results)), (struct program_settings){0});
        struct traffic t = {0};
        struct seq_chunk chunk = next_run(&t, 0, 5);
        assert_below(error_of(&pair, &(struct step){chunk.count, NULL, 1, .chunks = &chunk}, i),
                     cases[i].precise ? PRECISE_ERROR : BF16_ERROR, "projected");
        size_t items = shape_items(&results[0]->shape);
        const float *row = program_output(pair.programs[TESTED]);
        for (size_t j = 0; j < chunk.count; j++, row += COUNT_OF(results) * items)
            assert_memory_equal(row, row + items, items * sizeof *row);
        close_pair(&pair);
    }
}

/* Gives both sides the same records, of random F16s. */
static void fill_cache(const struct pair *pair, const struct seq_chunk *chunk)
{
    const yoke_array *cache = cache_in(pair, OP_KV_WRITE);
    size_t count = chunk->count * cache_heads(cache) * device_record_bytes(pair->devices[ORACLE], cache) /
                   sizeof(uint16_t);
    uint16_t *records = allocate(count, sizeof *records);
    for (size_t i = 0; i < count; i++)
        records[i] = f16_from_float((float)(2 * random_unit(5, i) - 1));
    for (size_t side = 0; side < SIDES; side++)
        assert_ok(program_write_cache(pair->programs[side], cache, chunk, records));
    free(records);
}

/* The step crosses into longer spans. Its first tokens go again alone, and must keep their bits. */
static void check_long_context(const struct example *e, size_t first_page)
{
    enum { CONTEXT = 4090, COUNT = 34, USED = 66 };
    uint32_t pages[USED];
    for (size_t i = 0; i < USED; i++)
        pages[i] = first_page + i * 7 % USED;
    struct pair pair;
    struct seq_chunk chunk = {.count = CONTEXT, .tables = {{0, USED, pages}, {0, USED, pages}}};
    load_example(&pair, e, (struct capacity){COUNT, 1, {first_page + USED, first_page + USED}});
    fill_cache(&pair, &chunk);
    chunk.position = CONTEXT;
    chunk.count = COUNT;
    assert_below(error_of(&pair, &(struct step){COUNT, NULL, 1, .chunks = &chunk}, 1), ROUNDED_ERROR,
                 e->name);
    size_t bytes = shape_items(&pair.part.output->shape) * sizeof(float);
    void *together = memcpy(allocate(COUNT, bytes), program_output(pair.programs[TESTED]), COUNT * bytes);
    for (chunk.count = 1; chunk.count < 10; chunk.count += 8) {
        run_pair(&pair, &(struct step){chunk.count, NULL, 1, .chunks = &chunk}, 1, 1);
        assert_memory_equal(together, program_output(pair.programs[TESTED]), chunk.count * bytes);
    }
    free(together);
    close_pair(&pair);
}

static void a_long_context_gives_the_same_bits_split_or_not(void **state)
{
    (void)state;
    check_long_context(&(struct example){"all of it", 2, 1, 64, 64, .kv_bits = 16}, 0);
    check_long_context(&(struct example){"a window", 2, 1, 64, 64, 16, .cache.window = 2100}, 0);
}

static void pages_beyond_4_gib_are_found(void **state)
{
    (void)state;
    size_t page_bytes = PAGE_TOKENS * 2 * 64 * sizeof(uint16_t);
    check_long_context(&(struct example){"far pages", 2, 1, 64, 64, 16, .cache.window = 2100},
                       ((size_t)4 << 30) / page_bytes);
}

static void sequences_share_steps_pages_and_snapshots(void **state)
{
    (void)state;
    for (size_t sparse = 0; sparse < 2; sparse++) {
        struct pair pair = pair_of(tested_device(true, 0), 0);
        (sparse ? load_sparse_memories : load_memories)(&pair);
        drive(&pair, 22, PRECISE_ERROR);
        close_pair(&pair);
    }
}

/* The state goes from the oracle to the device, which goes on from it and takes a snapshot for each token. */
static void states_move_between_devices_also_beyond_4_gib(void **state)
{
    (void)state;
    enum {
        HEADS = 2,
        KEY_DIM = 32,
        CHANNELS = 40,
        SLOT_BYTES = (HEADS * KEY_DIM * CHANNELS + CHANNELS * 3) * sizeof(float)
    };
    const uint32_t slot = ((size_t)4 << 30) / SLOT_BYTES + 1, snapshots[] = {slot + 1, 0, slot + 2};
    struct pair pair = pair_of(tested_device(false, 0), 0);
    yoke_array *x = input_of(pair.graph, HEADS * CHANNELS), *k = yoke_scale(heads_of(x, 3, 1, KEY_DIM), 0.2f);
    yoke_array *gates = yoke_apply(OP_SIGMOID, yoke_slice(x, 0, HEADS));
    yoke_array *convolved =
        yoke_convolve(yoke_slice(x, 0, CHANNELS), random_constant(pair.graph, SHAPE(CHANNELS, 3)));
    yoke_array *recalled =
        yoke_delta_rule(heads_of(x, 0, 1, KEY_DIM), k, heads_of(x, 0, HEADS, CHANNELS), gates, gates);
    load_pair(&pair, x, SIDE_BY_SIDE(convolved, recalled),
              (struct program_settings){.capacity = {5, .slots = slot + 3}});
    float *input = random_input(&pair.part, 5, 9, 1);
    run_program(pair.programs[ORACLE],
                &(struct step){5, .chunk_count = 1, &(struct seq_chunk){.count = 5, .slot = slot}}, input);
    free(input);
    for (size_t i = 0; i < 2; i++) {
        const struct seq_chunk chunk = {.count = 1, .slot = slot};
        size_t size;
        void *records = read_records(&pair, ORACLE, i ? convolved : recalled, &chunk, &size);
        assert_ok(program_write_cache(pair.programs[TESTED], i ? convolved : recalled, &chunk, records));
        assert_same_records(&pair, i ? convolved : recalled, &chunk);
        free(records);
    }
    struct seq_chunk chunk = {5, 3, .slot = slot, .snapshots = {5, 3, snapshots}, .by_token = true};
    assert_below(error_of(&pair, &(struct step){3, NULL, 1, .chunks = &chunk}, 1), PRECISE_ERROR, "going on");
    chunk = (struct seq_chunk){6, 2, .slot = 0, .restored = slot + 1};
    assert_below(error_of(&pair, &(struct step){2, NULL, 1, .chunks = &chunk}, 2), PRECISE_ERROR,
                 "from a snapshot");
    close_pair(&pair);
}

static void a_sequence_of_nans_spoils_no_later_one(void **state)
{
    (void)state;
    struct pair pair = pair_of(tested_device(true, 0), 0);
    struct traffic t = {0};
    load_memories(&pair);
    struct seq_chunk chunk = next_run(&t, 0, 70);
    run_pair(&pair, &(struct step){chunk.count, NULL, 1, .chunks = &chunk}, 1, NAN);
    assert_false(all_finite(program_output(pair.programs[TESTED]), shape_items(&pair.part.output->shape)));
    drive(&pair, 2, PRECISE_ERROR);
    close_pair(&pair);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_kind_of_attention),
        cmocka_unit_test(a_projection_of_attention_has_the_same_bits_fused_or_not),
        cmocka_unit_test(a_long_context_gives_the_same_bits_split_or_not),
        cmocka_unit_test(pages_beyond_4_gib_are_found),
        cmocka_unit_test(sequences_share_steps_pages_and_snapshots),
        cmocka_unit_test(states_move_between_devices_also_beyond_4_gib),
        cmocka_unit_test(a_sequence_of_nans_spoils_no_later_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
