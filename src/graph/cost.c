#include "graph/cost.h"

#include <math.h>

/* How many matrices of a stack one token reads. Where a rank has only some experts, the others wait for the
 * one that most picks fell to: the mean, and about this many deviations above it. */
static double matrices_read(const yoke_array *array)
{
    const struct weight *weight = array->weight;
    if (!array->inputs[1])
        return (double)weight_matrices(weight);
    double picks = (double)shape_back(&array->inputs[1]->shape, 1);
    double held = weight->whole ? (double)weight->stack / (double)weight->whole->stack : 1;
    return picks * held + sqrt(-log(held)) * sqrt(picks * held * (1 - held));
}

static void add_matmul(struct cost *cost, const yoke_array *array)
{
    const struct weight *weight = array->weight, *whole = weight->whole ? weight->whole : weight;
    size_t bytes = weight_matrix_bytes(weight);
    double products = (double)(weight_matrices(weight) * weight->rows * weight->columns);
    cost->read_bytes += (size_t)(matrices_read(array) * (double)bytes);
    if (array->inputs[1]) {
        cost->expert_chance = (double)shape_back(&array->inputs[1]->shape, 1) / (double)whole->stack;
        products *= cost->expert_chance;
    }
    *(array->inputs[1] ? &cost->expert_bytes : &cost->common_bytes) += weight_matrices(weight) * bytes;
    *(weight->format.bits <= 8 ? &cost->quantized_products : &cost->float_products) += products;
}

static double cached_items(const yoke_array *cache)
{
    size_t items = shape_items(&cache->inputs[0]->shape) +
                   (cache->inputs[1] ? shape_items(&cache->inputs[1]->shape) : 0);
    return cache->kv_cache.window ? 0 : (double)items / (double)cache_stride_of(cache);
}

static void add_attention(struct cost *cost, const yoke_array *array)
{
    const struct kv_cache *cache = kv_cache_of(array);
    size_t stride = cache_stride_of(array->inputs[ATTENTION_CACHE]);
    cost->whole_runs |= cache->transient || array->attention.mask == MASK_NONE;
    double products =
        (double)(shape_items(&array->inputs[ATTENTION_QUERIES]->shape) + shape_items(&array->shape)) /
        (double)stride;
    if (array->inputs[ATTENTION_INDICES]) {
        cost->selected_products += products;
        cost->selected_items += cached_items(array->inputs[ATTENTION_CACHE]);
        cost->selected =
            larger(cost->selected, input_width(array, ATTENTION_INDICES) * array->attention.block * stride);
    } else {
        cost->attention_products[cache->window ? CACHE_GROUP_WINDOW : CACHE_GROUP_FULL] += products;
    }
    if (cache->transient)
        return;
    cost->window = larger(cost->window, cache->window);
    cost->sees_all |= !cache->window;
}

static void add_work(struct cost *cost, const yoke_array *array)
{
    cost->whole_runs |= array->operation == OP_TOKEN_SHIFT;
    size_t items = shape_items(&array->shape);
    switch (operation_of(array)->cost) {
    case COST_NONE:
        break;
    case COST_ITEMS:
        cost->items += shape_varies(&array->shape) ? items : 0;
        break;
    case COST_MATMUL:
        if (array->weight)
            add_matmul(cost, array);
        break;
    case COST_ATTENTION:
        add_attention(cost, array);
        break;
    case COST_INDEXER:
        cost->attention_products[CACHE_GROUP_FULL] +=
            (double)shape_items(&array->inputs[ATTENTION_QUERIES]->shape) /
            (double)cache_stride_of(array->inputs[ATTENTION_CACHE]);
        cost->sees_all = true;
        break;
    case COST_DELTA_RULE: { /* the state meets a key twice, and a query */
        double products = 3 * (double)(items * input_width(array, 0));
        cost->float_products += products;
        cost->state_products += products;
        break;
    }
    case COST_COLLECTIVE:
        cost->exchanges++;
        cost->exchanged_bytes += (array->operation == OP_ALL_REDUCE ? 2 : 1) * items * sizeof(float);
        break;
    }
}

static void add_array(struct cost *cost, const yoke_array *array, bool counted)
{
    const struct weight *weight = array->weight;
    if (weight && !counted)
        cost->weight_bytes += weight_matrices(weight) * weight_matrix_bytes(weight);
    if (array->operation == OP_VECTOR)
        cost->weight_bytes += shape_items(&array->shape) * sizeof(float);
    if (array->operation == OP_NGRAM_LOOKUP)
        cost->table_bytes += ngram_lookup_bytes(&array->lookup);
    add_work(cost, array);
    cost->operations += !is_rowwise(array) && !is_exchange(array) && array->type != ITEM_KV_CACHE;
    cost->chooses |= array->operation == OP_MATMUL && array->inputs[1];
    cost->recurrent |= has_flag(array, HAS_CACHE) && array->type != ITEM_KV_CACHE;
    cost->cached_items += array->type == ITEM_KV_CACHE ? cached_items(array) : 0;
}

/* Whether one of these parts ends with the matrix, as a head does. */
static bool ends_any(const struct subgraph *parts, size_t count, const struct weight *weight)
{
    for (const struct subgraph *part = parts; part < parts + count; part++) {
        size_t i = part->count;
        while (i > 0 && !part->arrays[i - 1]->weight)
            i--;
        if (i > 0 && part->arrays[i - 1]->weight == weight)
            return true;
    }
    return false;
}

/* An embedding or a head is held once, although a tied head or an MTP layer uses it again. */
struct cost subgraphs_cost(const struct subgraph *parts, size_t count)
{
    struct cost cost = {0};
    const struct weight *embedding = NULL;
    for (const struct subgraph *part = parts; part < parts + count; part++)
        for (size_t i = 0; i < part->count; i++) {
            const yoke_array *array = part->arrays[i];
            const struct weight *weight = array->weight;
            if (array == part->input)
                continue;
            add_array(&cost, array, weight && (weight == embedding || ends_any(parts, part - parts, weight)));
            embedding = array->operation == OP_EMBED ? weight : embedding;
        }
    return cost;
}

void cost_add(struct cost *cost, const struct cost *more)
{
    cost->weight_bytes += more->weight_bytes;
    cost->table_bytes += more->table_bytes;
    cost->read_bytes += more->read_bytes;
    cost->exchanged_bytes += more->exchanged_bytes;
    cost->exchanges += more->exchanges;
    cost->operations += more->operations;
    cost->items += more->items;
    cost->window = larger(cost->window, more->window);
    cost->chooses |= more->chooses;
    cost->sees_all |= more->sees_all;
    cost->whole_runs |= more->whole_runs;
    cost->recurrent |= more->recurrent;
    cost->common_bytes += more->common_bytes;
    cost->expert_bytes += more->expert_bytes;
    cost->expert_chance = more->expert_bytes ? more->expert_chance : cost->expert_chance;
    cost->quantized_products += more->quantized_products;
    cost->float_products += more->float_products;
    cost->state_products += more->state_products;
    cost->selected_products += more->selected_products;
    cost->selected = larger(cost->selected, more->selected);
    cost->cached_items += more->cached_items;
    cost->selected_items += more->selected_items;
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++)
        cost->attention_products[cache_group] += more->attention_products[cache_group];
}

/* How many tokens the first so many see between them. */
static double seen_by(size_t tokens, size_t window)
{
    double early = (double)(window ? smaller(tokens, window) : tokens);
    return early * (early + 1) / 2 + ((double)tokens - early) * (double)window;
}

/* `token_bytes` is what the full caches hold of a token. This takes back what an index lets attention skip.
 */
static void add_selected(struct work *work, const struct cost *cost, const struct seq_chunk *chunk,
                         double token_bytes)
{
    size_t end = chunk->position + chunk->count, skipped = end - smaller(end, chunk->count * cost->selected);
    double seen = seen_by(end, cost->selected) - seen_by(chunk->position, cost->selected);
    work->read_bytes -= (double)skipped * token_bytes * fmin(cost->selected_items / cost->cached_items, 1);
    work->float_products += seen * cost->selected_products;
    work->cache_products += seen * cost->selected_products;
}

void work_add(struct work *work, const struct cost *cost, const struct step *step,
              const size_t page_bytes[CACHE_GROUPS], size_t slot_bytes)
{
    double rows = (double)step->rows, picked = 1 - pow(1 - cost->expert_chance, rows);
    work->read_bytes +=
        (double)(cost->common_bytes + step->chunk_count * slot_bytes) + picked * (double)cost->expert_bytes;
    work->quantized_products += rows * cost->quantized_products;
    work->float_products += rows * cost->float_products;
    work->cache_products += rows * cost->state_products;
    for (size_t i = 0; cost->selected && i < step->chunk_count; i++)
        add_selected(work, cost, &step->chunks[i], (double)page_bytes[CACHE_GROUP_FULL] / PAGE_TOKENS);
    for (const struct seq_chunk *chunk = step->chunks; chunk < step->chunks + step->chunk_count; chunk++)
        for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++) {
            size_t window = cache_group == CACHE_GROUP_WINDOW ? cost->window : 0,
                   end = chunk->position + chunk->count;
            size_t read = end - window_start(chunk->position, window);
            double seen = seen_by(end, window) - seen_by(chunk->position, window);
            work->read_bytes += (double)(read * page_bytes[cache_group]) / PAGE_TOKENS;
            work->float_products += seen * cost->attention_products[cache_group];
            work->cache_products += seen * cost->attention_products[cache_group];
        }
}
