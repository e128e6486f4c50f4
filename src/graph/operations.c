#include "graph/operations.h"

#include <math.h>

_Static_assert((int)INDEXER_CANDIDATES == (int)ATTENTION_INDICES, "both take indices at one place");

/* The type that an operation wants at one of its inputs. */
static enum item_type input_type(const yoke_array *array, size_t input)
{
    enum operation operation = array->operation;
    if (operation == OP_CAST)
        return array->type == ITEM_F32 ? ITEM_I32 : ITEM_F32;
    if (reads_kv_cache(array) && input == ATTENTION_CACHE)
        return ITEM_KV_CACHE;
    bool indices =
        reads_kv_cache(array)
            ? input == ATTENTION_INDICES
            : input == 1 && (operation == OP_GATHER || operation == OP_GATHER_ROWS || operation == OP_MATMUL);
    return indices ? ITEM_I32 : ITEM_F32;
}

/* Records `array` if its inputs `fit` and have the right types, and else names them. */
static yoke_array *record(const char *name, bool fit, yoke_array array)
{
    struct graph *graph = array.inputs[0]->graph;
    for (size_t i = 0; i < MOST_INPUTS; i++)
        if (array.inputs[i] && array.inputs[i]->type != input_type(&array, i))
            return graph_refuse(graph, "input %zu of %s has the wrong type", i + 1, name);
    if (fit)
        return graph_record(graph, &array);
    struct buffer shapes = {0};
    for (size_t i = 0; i < MOST_INPUTS; i++)
        if (array.inputs[i])
            buffer_print(&shapes, "%s%s", i ? " and " : "", shape_text(&array.inputs[i]->shape).text);
    if (array.weight)
        buffer_print(&shapes, " and %s", array.weight->name);
    error_set("%s cannot take %s", name, shapes.failed ? "these shapes" : shapes.data);
    buffer_free(&shapes);
    return graph_fail(graph);
}

static size_t width(const yoke_array *x)
{
    return shape_back(&x->shape, 1);
}

static bool has_width(const yoke_array *x)
{
    return x->shape.axes > 0;
}

static struct shape with_width(const yoke_array *x, size_t size)
{
    struct shape shape = x->shape;
    shape.sizes[larger(shape.axes, 1) - 1] = size;
    return shape;
}

static bool has_shape(const yoke_array *x, struct shape shape)
{
    return shape_equal(&x->shape, &shape);
}

static bool has_heads(const yoke_array *x)
{
    return x->shape.axes == 3 && shape_varies(&x->shape);
}

yoke_array *yoke_numbers(struct graph *graph, struct shape shape, const float *numbers)
{
    float *copy = arena_allocate(&graph->arena, shape_items(&shape), sizeof *copy);
    if (!copy)
        return graph_fail(graph);
    memcpy(copy, numbers, shape_items(&shape) * sizeof *copy);
    return graph_record(graph, &(yoke_array){.operation = OP_CONSTANT, .shape = shape, .numbers = copy});
}

yoke_array *yoke_scalar(struct graph *graph, float number)
{
    return yoke_numbers(graph, (struct shape){0}, &number);
}

yoke_array *yoke_vector(struct graph *graph, const struct vector *vector)
{
    return graph_record(graph,
                        &(yoke_array){.operation = OP_VECTOR, .shape = vector->shape, .vector = vector});
}

yoke_array *yoke_positions(struct graph *graph)
{
    return graph_record(graph, &(yoke_array){.operation = OP_POSITIONS, .shape = SHAPE(DIM_TOKENS, 1)});
}

yoke_array *yoke_mrope_positions(struct graph *graph, size_t pairs, struct mrope mrope)
{
    yoke_array positions = {.operation = OP_POSITIONS, .shape = SHAPE(DIM_TOKENS, pairs), .mrope = mrope};
    return graph_record(graph, &positions);
}

yoke_array *yoke_input_embeds(yoke_array *x)
{
    return record("input_embeds", has_shape(x, SHAPE(DIM_TOKENS, width(x))),
                  (yoke_array){.operation = OP_INPUT_EMBEDS, .shape = x->shape, .inputs = {x}});
}

yoke_array *yoke_token_ids(struct graph *graph, size_t vocabulary)
{
    yoke_array ids = {.operation = OP_TOKENS, .type = ITEM_I32, .shape = SHAPE(DIM_TOKENS, 1)};
    ids.index_limit = vocabulary;
    return graph_record(graph, &ids);
}

yoke_array *yoke_embed(struct graph *graph, const struct weight *weight)
{
    yoke_array array = {.operation = OP_EMBED, .shape = SHAPE(DIM_TOKENS, weight->columns), .weight = weight};
    return graph_record(graph, &array);
}

yoke_array *yoke_apply(enum operation function, yoke_array *x)
{
    return record("a function", true, (yoke_array){.operation = function, .shape = x->shape, .inputs = {x}});
}

static yoke_array *broadcast(const char *name, enum operation operation, yoke_array *a, yoke_array *b)
{
    struct shape shape = {.axes = larger(a->shape.axes, b->shape.axes)};
    bool fit = true;
    for (size_t place = 1; place <= shape.axes; place++) {
        size_t left = shape_back(&a->shape, place), right = shape_back(&b->shape, place);
        shape.sizes[shape.axes - place] = larger(left, right);
        fit = fit && (left == right || left == 1 || right == 1) &&
              (larger(left, right) != DIM_TOKENS || place == shape.axes);
    }
    return record(name, fit, (yoke_array){.operation = operation, .shape = shape, .inputs = {a, b}});
}

yoke_array *yoke_add(yoke_array *a, yoke_array *b)
{
    return broadcast("add", OP_ADD, a, b);
}

yoke_array *yoke_multiply(yoke_array *a, yoke_array *b)
{
    return broadcast("multiply", OP_MULTIPLY, a, b);
}

yoke_array *yoke_divide(yoke_array *a, yoke_array *b)
{
    return broadcast("divide", OP_DIVIDE, a, b);
}

yoke_array *yoke_maximum(yoke_array *a, yoke_array *b)
{
    return broadcast("maximum", OP_MAXIMUM, a, b);
}

yoke_array *yoke_swiglu(yoke_array *gate, yoke_array *up)
{
    return broadcast("swiglu", OP_SWIGLU, gate, up);
}

yoke_array *yoke_shift(yoke_array *x, float term)
{
    return term == 0 ? x : yoke_add(x, yoke_scalar(x->graph, term));
}

yoke_array *yoke_scale(yoke_array *x, float factor)
{
    return factor == 1 ? x : yoke_multiply(x, yoke_scalar(x->graph, factor));
}

yoke_array *yoke_clamp(yoke_array *x, float lowest, float highest)
{
    if (isfinite(lowest))
        x = yoke_maximum(x, yoke_scalar(x->graph, lowest));
    if (!isfinite(highest))
        return x;
    yoke_array *negated = yoke_scale(x, -1);
    return yoke_scale(yoke_maximum(negated, yoke_scalar(x->graph, -highest)), -1);
}

yoke_array *yoke_cast(yoke_array *x, enum item_type type, size_t index_limit)
{
    yoke_array cast = {.operation = OP_CAST, .type = type, .shape = x->shape, .inputs = {x}};
    cast.index_limit = index_limit;
    return x->type == type ? x : record("cast", type == ITEM_F32 || index_limit > 0, cast);
}

yoke_array *yoke_reshape(yoke_array *x, struct shape shape)
{
    if (shape_varies(&shape) != shape_varies(&x->shape) || shape_back(&shape, 1) == DIM_TOKENS ||
        shape_items(&shape) != shape_items(&x->shape))
        return graph_refuse(x->graph, "reshape cannot make %s from %s", shape_text(&shape).text,
                            shape_text(&x->shape).text);
    return graph_record(
        x->graph, &(yoke_array){.operation = OP_RESHAPE, .type = x->type, .shape = shape, .inputs = {x}});
}

yoke_array *yoke_flatten(yoke_array *x)
{
    return yoke_reshape(x, SHAPE(DIM_TOKENS, shape_items(&x->shape)));
}

yoke_array *yoke_sum(yoke_array *x, size_t place)
{
    struct shape shape = x->shape;
    bool fit = place > 0 && place + shape_varies(&shape) <= shape.axes;
    if (fit)
        shape.sizes[shape.axes - place] = 1;
    return record("sum", fit,
                  (yoke_array){.operation = OP_SUM, .shape = shape, .inputs = {x}, .place = place});
}

yoke_array *yoke_slice(yoke_array *x, size_t first, size_t count)
{
    return record(
        "slice", has_width(x) && first <= width(x) && count <= width(x) - first,
        (yoke_array){.operation = OP_SLICE, .shape = with_width(x, count), .inputs = {x}, .first = first});
}

yoke_array *yoke_join(yoke_array *a, yoke_array *b)
{
    struct shape shape = with_width(a, width(a) + width(b));
    return record("join", has_width(a) && has_shape(b, with_width(a, width(b))),
                  (yoke_array){.operation = OP_CONCAT, .shape = shape, .inputs = {a, b}});
}

yoke_array *yoke_softmax(yoke_array *x)
{
    return record("softmax", has_width(x),
                  (yoke_array){.operation = OP_SOFTMAX, .shape = x->shape, .inputs = {x}});
}

yoke_array *yoke_rms_norm(yoke_array *x, yoke_array *norm_weight, float epsilon)
{
    return record(
        "rms_norm", has_width(x) && (!norm_weight || has_shape(norm_weight, SHAPE(width(x)))),
        (yoke_array){
            .operation = OP_RMS_NORM, .shape = x->shape, .inputs = {x, norm_weight}, .epsilon = epsilon});
}

yoke_array *yoke_rope(yoke_array *x, yoke_array *cosines, yoke_array *sines, bool adjacent)
{
    bool fit = has_heads(x) && has_shape(cosines, SHAPE(DIM_TOKENS, width(sines))) &&
               has_shape(sines, cosines->shape) && 2 * width(sines) <= width(x);
    return record(
        "rope", fit,
        (yoke_array){
            .operation = OP_ROPE, .shape = x->shape, .inputs = {x, cosines, sines}, .adjacent = adjacent});
}

yoke_array *yoke_choose(yoke_array *scores, struct top_k choice)
{
    bool fit = has_width(scores) && choice.groups > 0 && choice.groups <= MOST_CHOICE_GROUPS &&
               width(scores) % choice.groups == 0 && choice.kept_groups <= choice.groups &&
               choice.count <= width(scores) / choice.groups * choice.kept_groups;
    return record("choose", fit,
                  (yoke_array){.operation = OP_TOP_K,
                               .type = ITEM_I32,
                               .shape = with_width(scores, choice.count),
                               .inputs = {scores},
                               .choice = choice});
}

static bool places_below(const yoke_array *places, size_t limit)
{
    return places->type == ITEM_I32 && index_limit_of(places) <= limit;
}

yoke_array *yoke_take(yoke_array *x, yoke_array *places)
{
    return record("take", places_below(places, width(x)) && has_shape(places, with_width(x, width(places))),
                  (yoke_array){.operation = OP_GATHER, .shape = places->shape, .inputs = {x, places}});
}

yoke_array *yoke_take_rows(yoke_array *table, yoke_array *places)
{
    bool fit = table->shape.axes == 2 && !shape_varies(&table->shape) &&
               places_below(places, table->shape.sizes[0]) &&
               has_shape(places, SHAPE(DIM_TOKENS, width(places)));
    return record("gather_rows", fit,
                  (yoke_array){.operation = OP_GATHER_ROWS,
                               .shape = SHAPE(DIM_TOKENS, width(places), width(table)),
                               .inputs = {table, places}});
}

yoke_array *yoke_sinkhorn(yoke_array *x, struct sinkhorn settings)
{
    bool fit = settings.size <= MOST_SINKHORN_SIZE && settings.iterations > 0 &&
               has_shape(x, SHAPE(DIM_TOKENS, settings.size * settings.size));
    return record(
        "sinkhorn", fit,
        (yoke_array){.operation = OP_SINKHORN, .shape = x->shape, .inputs = {x}, .sinkhorn = settings});
}

static yoke_array *matmul(yoke_array *x, const struct weight *weight, bool transposed)
{
    bool fit = shape_varies(&x->shape) && width(x) == (transposed ? weight->rows : weight->columns) &&
               (!weight->stack || shape_back(&x->shape, 2) == weight->stack);
    struct shape shape = with_width(x, transposed ? weight->columns : weight->rows);
    return record("matmul", fit,
                  (yoke_array){.operation = OP_MATMUL,
                               .shape = shape,
                               .inputs = {x},
                               .weight = weight,
                               .transposed = transposed});
}

yoke_array *yoke_matmul(yoke_array *x, const struct weight *weight)
{
    return matmul(x, weight, false);
}

yoke_array *yoke_matmul_transposed(yoke_array *x, const struct weight *weight)
{
    return matmul(x, weight, true);
}

yoke_array *yoke_matmul_chosen(yoke_array *x, const struct weight *stack, yoke_array *places)
{
    size_t picks = width(places);
    bool fit = places_below(places, stack->stack) && has_shape(places, SHAPE(DIM_TOKENS, picks)) &&
               (has_shape(x, SHAPE(DIM_TOKENS, stack->columns)) ||
                has_shape(x, SHAPE(DIM_TOKENS, picks, stack->columns)));
    return record("matmul", fit,
                  (yoke_array){.operation = OP_MATMUL,
                               .shape = SHAPE(DIM_TOKENS, picks, stack->rows),
                               .inputs = {x, places},
                               .weight = stack});
}

yoke_array *yoke_swap(yoke_array *x)
{
    const size_t *sizes = x->shape.sizes;
    return record("swap", x->shape.axes == 5,
                  (yoke_array){.operation = OP_TRANSPOSE,
                               .shape = SHAPE(sizes[0], sizes[3], sizes[2], sizes[1], sizes[4]),
                               .inputs = {x}});
}

yoke_array *yoke_product(yoke_array *a, yoke_array *b)
{
    return record("product", a->shape.axes == 3 && has_shape(b, SHAPE(a->shape.sizes[0], width(a), width(b))),
                  (yoke_array){.operation = OP_BMM, .shape = with_width(a, width(b)), .inputs = {a, b}});
}

yoke_array *yoke_kv_write(yoke_array *k, yoke_array *v, struct kv_cache settings)
{
    settings.value_dim = v ? width(v) : settings.value_dim;
    bool fit = has_heads(k) && (v ? has_shape(v, with_width(k, width(v))) : settings.value_dim <= width(k)) &&
               (!settings.stride || (!settings.window && !settings.transient));
    return record("kv_write", fit,
                  (yoke_array){.operation = OP_KV_WRITE,
                               .type = ITEM_KV_CACHE,
                               .shape = with_width(k, 1),
                               .inputs = {k, v},
                               .kv_cache = settings});
}

static bool fits_cache(const yoke_array *q, const yoke_array *cache)
{
    return cache->type == ITEM_KV_CACHE && has_heads(q) && width(q) == input_width(cache, 0) &&
           q->shape.sizes[1] % cache->shape.sizes[1] == 0;
}

yoke_array *yoke_attend(yoke_array *q, yoke_array *cache, yoke_array *sinks, yoke_array *indices,
                        struct attention settings)
{
    settings.first_kv_head = 0;
    settings.kv_heads = cache->shape.sizes[1];
    settings.block = larger(settings.block, 1);
    size_t heads = shape_back(&q->shape, 2), lists = indices ? shape_back(&indices->shape, 2) : 1;
    settings.list_heads = heads / lists;
    bool fit = fits_cache(q, cache) && (!sinks || has_shape(sinks, SHAPE(heads))) &&
               (cache->kv_cache.stride ? settings.mask == MASK_CAUSAL : !indices) &&
               (!indices || (has_heads(indices) && settings.kv_heads % lists == 0)) &&
               settings.block <= MOST_BLOCK_ENTRIES;
    return record("attention", fit,
                  (yoke_array){.operation = OP_ATTENTION,
                               .shape = with_width(q, cache->kv_cache.value_dim + settings.with_lse),
                               .inputs = {q, cache, sinks, indices},
                               .attention = settings});
}

yoke_array *yoke_indexer(yoke_array *q, yoke_array *cache, yoke_array *weights, yoke_array *candidates,
                         struct indexer settings)
{
    settings.block = larger(settings.block, 1);
    settings.lists = larger(settings.lists, 1);
    size_t heads = shape_back(&q->shape, 2);
    if (settings.count == 0 || settings.count > MOST_SELECTED || settings.block > MOST_BLOCK_ENTRIES)
        return graph_refuse(q->graph,
                            "an indexer can pick from 1 to %d blocks of up to %d entries, not %zu of %zu",
                            MOST_SELECTED, MOST_BLOCK_ENTRIES, settings.count, settings.block);
    bool fit = fits_cache(q, cache) && cache->kv_cache.stride && cache->shape.sizes[1] == 1 &&
               heads % settings.lists == 0 && (!settings.with_tail || settings.block == 1) &&
               (!weights || has_shape(weights, SHAPE(DIM_TOKENS, heads))) &&
               (!candidates ||
                (settings.candidate_block && has_shape(candidates, SHAPE(DIM_TOKENS, 1, width(candidates)))));
    return record(
        "indexer", fit,
        (yoke_array){.operation = OP_INDEXER,
                     .type = ITEM_I32,
                     .shape = SHAPE(DIM_TOKENS, settings.lists, settings.count + settings.with_tail),
                     .inputs = {q, cache, weights, candidates},
                     .indexer = settings});
}

yoke_array *yoke_token_pool(yoke_array *x, yoke_array *logits, yoke_array *bias, struct token_pool settings)
{
    size_t halves = 1 + settings.overlaps;
    bool fit = settings.stride > 0 && has_shape(x, SHAPE(DIM_TOKENS, width(x))) && width(x) % halves == 0 &&
               (!logits || has_shape(logits, x->shape)) &&
               (!bias || has_shape(bias, SHAPE(settings.stride, width(x))));
    return record("token_pool", fit,
                  (yoke_array){.operation = OP_TOKEN_POOL,
                               .shape = with_width(x, width(x) / halves),
                               .inputs = {x, logits, bias},
                               .token_pool = settings});
}

yoke_array *yoke_token_shift(yoke_array *x)
{
    return record("token_shift", has_shape(x, SHAPE(DIM_TOKENS, width(x))),
                  (yoke_array){.operation = OP_TOKEN_SHIFT, .shape = x->shape, .inputs = {x}});
}

yoke_array *yoke_attention(yoke_array *q, yoke_array *k, yoke_array *v, float scale, struct kv_cache cache)
{
    return yoke_attend(q, yoke_kv_write(k, v, cache), NULL, NULL, (struct attention){.scale = scale});
}

yoke_array *yoke_convolve(yoke_array *x, yoke_array *filter)
{
    return record("convolve",
                  has_shape(x, SHAPE(DIM_TOKENS, width(x))) &&
                      has_shape(filter, SHAPE(width(x), width(filter))),
                  (yoke_array){.operation = OP_CAUSAL_CONV1D, .shape = x->shape, .inputs = {x, filter}});
}

yoke_array *yoke_delta_rule(yoke_array *q, yoke_array *k, yoke_array *v, yoke_array *decay, yoke_array *beta)
{
    bool fit = has_heads(q) && has_shape(k, q->shape) && has_heads(v) &&
               v->shape.sizes[1] % q->shape.sizes[1] == 0 &&
               has_shape(beta, SHAPE(DIM_TOKENS, v->shape.sizes[1])) &&
               (has_shape(decay, beta->shape) || has_shape(decay, with_width(v, width(k))));
    return record(
        "delta_rule", fit,
        (yoke_array){.operation = OP_DELTA_RULE, .shape = v->shape, .inputs = {q, k, v, decay, beta}});
}

/* A convolution whose channel i has only the tap of i tokens ago keeps the latest ids. */
yoke_array *yoke_ngram_lookup(yoke_array *token_ids, const struct ngram_table *table)
{
    size_t length = table->length;
    float taps[LONGEST_NGRAM * LONGEST_NGRAM] = {0};
    for (size_t i = 0; i < length; i++)
        taps[i * length + length - 1 - i] = 1;
    yoke_array *ones = yoke_sum(yoke_numbers(token_ids->graph, SHAPE(length, length), taps), 2);
    yoke_array *ids = yoke_add(yoke_cast(token_ids, ITEM_F32, 0), yoke_reshape(ones, SHAPE(length)));
    ids = yoke_convolve(ids, yoke_numbers(token_ids->graph, SHAPE(length, length), taps));
    return record("ngram_lookup", length <= table->heads * table->width,
                  (yoke_array){.operation = OP_NGRAM_LOOKUP,
                               .shape = SHAPE(DIM_TOKENS, table->heads * table->width),
                               .inputs = {ids},
                               .lookup = {table, {0, table->heads}}});
}
