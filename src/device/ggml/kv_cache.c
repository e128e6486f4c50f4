#include "device/ggml/kv_cache.h"

#include <math.h>
#include <stdlib.h>

#include "device/cpu/page.h"

static size_t sort_of(const yoke_array *array)
{
    return array->operation == OP_KV_WRITE ? cache_group_of(array) : SORT_RECURRENT;
}

struct cache *cache_create(struct backend_device *unit, const struct subgraph *part,
                           const struct capacity *capacity)
{
    struct cache *cache = allocate(1, sizeof *cache + part->count * sizeof *cache->bins);
    for (size_t i = 0; cache && i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (array == part->input || !cache_heads(array))
            continue;
        size_t sort = sort_of(array);
        cache->bins[cache->count++] =
            (struct layer_cache){array, .form = cache_form_of(array, unit->device.info.traits.cache_bits)};
        cache->most_lines[sort] = sort == SORT_RECURRENT
                                      ? capacity->slots + 1
                                      : round_up(capacity->pages[sort] * PAGE_TOKENS, LINE_UNIT);
        if (sort == CACHE_GROUP_WINDOW)
            cache->window = larger(cache->window, array->kv_cache.window);
    }
    if (cache)
        cache->unit = unit;
    return cache;
}

void cache_free(struct cache *cache)
{
    for (size_t i = 0; cache && i < cache->count; i++)
        tensor_context_close(&cache->bins[i].tensor_context);
    free(cache);
}

const struct layer_cache *cache_bin(const struct cache *cache, const yoke_array *array)
{
    const struct layer_cache *bin = cache->bins;
    while (bin->array != array)
        bin++;
    return bin;
}

static bool grow(const struct cache *cache, struct layer_cache *bin, size_t lines)
{
    struct layer_cache grown = {bin->array, .form = bin->form};
    if (!tensor_context_open(&grown.tensor_context, 2 * COUNT_OF(grown.tables), 0))
        return false;
    for (size_t i = 0; i < COUNT_OF(grown.tables) && grown.form.widths[i]; i++)
        grown.tables[i] =
            ggml.new_tensor_4d(grown.tensor_context.context, TYPE_INFO[grown.form.type].number,
                               (int64_t)(grown.form.heads * grown.form.widths[i]), (int64_t)lines, 1, 1);
    if (!tensor_context_place(&grown.tensor_context, cache->unit->backend, "a layer's KV cache")) {
        tensor_context_close(&grown.tensor_context);
        return false;
    }
    ggml.backend_buffer_clear(grown.tensor_context.buffer, 0);
    for (size_t i = 0; i < COUNT_OF(bin->tables) && bin->tables[i]; i++) {
        const tensor *old = bin->tables[i];
        tensor *start = ggml.view_4d(grown.tensor_context.context, grown.tables[i], old->ne[0], old->ne[1], 1,
                                     1, old->nb[1], old->nb[2], old->nb[3], 0);
        ggml.backend_view_init(start);
        ggml.backend_tensor_copy(old, start);
    }
    tensor_context_close(&bin->tensor_context);
    *bin = grown;
    return true;
}

bool cache_reserve(struct cache *cache, size_t sort, size_t lines)
{
    for (struct layer_cache *bin = cache->bins; bin < cache->bins + cache->count; bin++) {
        size_t held = bin->tables[0] ? (size_t)bin->tables[0]->ne[1] : 0;
        if (sort_of(bin->array) != sort || lines <= held)
            continue;
        size_t wanted = round_up(larger(lines, held + held / 2), sort == SORT_RECURRENT ? 1 : LINE_UNIT);
        cache->generation++;
        if (!grow(cache, bin, larger(lines, smaller(wanted, cache->most_lines[sort]))))
            return false;
    }
    return true;
}

bool cache_scramble(float *x, size_t count, size_t group)
{
    const struct kernels *kernels = kernels_choose();
    if (kernels)
        kernels->scramble(x, count, group);
    for (size_t i = 0; i < count; i++)
        x[i] /= sqrtf((float)group);
    return kernels;
}

static void move_lines(tensor *table, size_t first, size_t count, void *lines, bool inwards)
{
    if (inwards)
        ggml.backend_tensor_set(table, lines, first * table->nb[1], count * table->nb[1]);
    else
        ggml.backend_tensor_get(table, lines, first * table->nb[1], count * table->nb[1]);
}

struct kv_conversion {
    const struct kernels *kernels;
    const struct cache_form *form;
    struct page_layout layout;
    size_t table;
    float *numbers; /* [the table's width] */
};

static void convert_head(const struct kv_conversion *c, uint8_t *held, uint8_t *record, bool inwards)
{
    size_t width = c->form->widths[c->table];
    if (inwards) {
        memset(c->numbers, 0, width * sizeof *c->numbers);
        page_convert_record(c->kernels, &c->layout, c->table, c->numbers, record, true);
    } else {
        type_unpack(c->form->type, held, width, c->numbers);
    }
    if (c->form->rotated)
        cache_scramble(c->numbers, width, c->form->rotated);
    if (inwards)
        type_pack(c->form->type, c->numbers, width, held);
    else
        page_convert_record(c->kernels, &c->layout, c->table, c->numbers, record, false);
}

/* Tokens of one page. `lines` is scratch for them. */
static void move_tokens(const struct kv_conversion *c, tensor *table, size_t line, size_t count,
                        uint8_t *lines, uint8_t *records, bool inwards)
{
    size_t head_bytes = table->nb[1] / c->form->heads, record_bytes = page_record_bytes(&c->layout);
    if (!inwards)
        move_lines(table, line, count, lines, false);
    for (size_t i = 0; i < count * c->form->heads; i++)
        convert_head(c, lines + i * head_bytes, records + i * record_bytes, inwards);
    if (inwards)
        move_lines(table, line, count, lines, true);
}

static bool move_attention(struct cache *cache, const struct layer_cache *bin, const struct seq_chunk *chunk,
                           uint8_t *records, bool inwards)
{
    const struct cache_form *form = &bin->form;
    struct kv_conversion c = {kernels_choose(), form,
                              page_layout_of(bin->array, cache->unit->device.info.traits.cache_bits),
                              .numbers = allocate(form->widths[0], sizeof *c.numbers)};
    uint8_t *lines = allocate(PAGE_TOKENS, cache_line_bytes(form, 0));
    bool ok = c.kernels && c.numbers && lines;
    for (size_t done = 0, count; ok && done < chunk->count; done += count) {
        size_t line = line_of(&chunk->tables[cache_group_of(bin->array)], chunk->position + done);
        count = smaller(chunk->count - done, PAGE_TOKENS - line % PAGE_TOKENS);
        ok = cache_reserve(cache, cache_group_of(bin->array), line + count);
        for (c.table = 0; ok && c.table < COUNT_OF(bin->tables) && bin->tables[c.table]; c.table++)
            move_tokens(&c, bin->tables[c.table], line, count, lines,
                        records + done * form->heads * page_record_bytes(&c.layout), inwards);
    }
    free(lines);
    free(c.numbers);
    return ok;
}

/* ggml holds each head's state transposed. */
static bool move_delta_state(const struct layer_cache *bin, size_t line, uint8_t *records, bool inwards)
{
    size_t side = bin->form.value_dim, keys = input_width(bin->array, 1), values = input_width(bin->array, 2);
    float *state = allocate(bin->form.heads * side * side, sizeof *state);
    if (!state)
        return false;
    if (!inwards)
        move_lines(bin->tables[0], line, 1, state, false);
    for (size_t head = 0; head < bin->form.heads; head++)
        for (size_t key = 0; key < keys; key++)
            for (size_t value = 0; value < values; value++, records += sizeof *state)
                move_bytes(&state[(head * side + value) * side + key], records, sizeof *state, inwards);
    if (inwards)
        move_lines(bin->tables[0], line, 1, state, true);
    free(state);
    return true;
}

bool cache_move(struct cache *cache, const yoke_array *array, const struct seq_chunk *chunk, uint8_t *records,
                bool inwards)
{
    const struct layer_cache *bin = cache_bin(cache, array);
    if (array->operation == OP_KV_WRITE)
        return move_attention(cache, bin, chunk, records, inwards);
    if (!cache_reserve(cache, SORT_RECURRENT, chunk->slot + 2))
        return false;
    if (array->operation == OP_DELTA_RULE)
        return move_delta_state(bin, chunk->slot + 1, records, inwards);
    move_lines(bin->tables[0], chunk->slot + 1, 1, records, inwards);
    return true;
}

void cache_scrub(const struct cache *cache, const struct step *step)
{
    for (const struct layer_cache *bin = cache->bins; bin < cache->bins + cache->count; bin++) {
        void *zeros = bin->array->operation == OP_KV_WRITE ? allocate(1, bin->tables[0]->nb[1]) : NULL;
        for (const struct seq_chunk *chunk = step->chunks; zeros && chunk < step->chunks + step->chunk_count;
             chunk++)
            for (size_t position = chunk->position; position < chunk->position + chunk->count; position++)
                for (size_t i = 0; i < COUNT_OF(bin->tables) && bin->tables[i]; i++)
                    move_lines(bin->tables[i], line_of(&chunk->tables[cache_group_of(bin->array)], position),
                               1, zeros, true);
        free(zeros);
    }
}
