#include "models/scope.h"

#include <stdio.h>

struct name {
    char text[2 * LONGEST_PATH];
};

static struct name full_name(const struct scope *s, const char *name)
{
    struct name full;
    snprintf(full.text, sizeof full.text, "%s%s", s->path, name);
    return full;
}

struct scope enter(const struct scope *s, const char *name)
{
    struct scope inner = *s;
    size_t length = strlen(inner.path);
    snprintf(inner.path + length, sizeof inner.path - length, "%s.", name);
    return inner;
}

struct scope enter_layer(const struct scope *s, size_t index)
{
    char name[32];
    snprintf(name, sizeof name, "layers.%zu", index);
    return enter(s, name);
}

const struct tensor *peek(const struct scope *s, const char *name)
{
    return checkpoint_peek(s->checkpoint, full_name(s, name).text);
}

bool has(const struct scope *s, const char *name)
{
    return peek(s, name);
}

size_t stored_rows(const struct scope *s, const char *name)
{
    return larger(shape_back(&peek(s, name)->shape, 2), 1);
}

void skip(const struct scope *s, const char *pattern)
{
    checkpoint_skip(s->checkpoint, full_name(s, pattern).text);
}

struct weight *find_weight(const struct scope *s, struct weight wanted)
{
    if (graph_failed(s->graph))
        return NULL;
    struct name name = full_name(s, wanted.name),
                mlx_name = full_name(s, wanted.mlx_name ? wanted.mlx_name : wanted.name);
    wanted.name = name.text;
    wanted.mlx_name = wanted.mlx_name || !wanted.stored_rows ? mlx_name.text : NULL;
    struct weight *weight = checkpoint_weight(s->checkpoint, &wanted);
    if (!weight)
        graph_fail(s->graph);
    return weight;
}

yoke_array *find_vector(const struct scope *s, const char *stored, struct vector wanted)
{
    struct name name = full_name(s, wanted.name);
    float offset = wanted.stored_less;
    wanted.name = name.text;
    struct vector *vector = checkpoint_vector(s->checkpoint, full_name(s, stored).text, &wanted);
    bool ok = vector && (!s->adapter || (adapter_is_new(s->adapter)
                                             ? adapter_grow_vector(s->adapter, vector, offset, s->layers)
                                             : adapter_attach_vector(s->adapter, vector, offset)));
    return ok ? yoke_shift(yoke_vector(s->graph, vector), offset) : graph_fail(s->graph);
}

yoke_array *parameter(const struct scope *s, const char *name, struct shape shape, float typical)
{
    return find_vector(s, name, (struct vector){name, shape, .typical = typical});
}

/* No trainer gives factors to a stack with a matrix for each head. */
static bool adapt(const struct scope *s, struct weight *weight, bool chosen)
{
    if (!s->adapter || !weight->mlx_name || (weight->stack && !chosen && !s->adapter->full))
        return true;
    struct name name = full_name(s, s->joined.name ? s->joined.name : "");
    struct placing own = {.name = weight->mlx_name}, joined = s->joined;
    joined.name = name.text;
    if (adapter_is_new(s->adapter))
        return adapter_grow(s->adapter, weight, s->joined.name ? joined : own, s->layers);
    if (!adapter_attach(s->adapter, weight, own) ||
        (s->joined.name && !weight->low_rank.down && !weight->adapted &&
         !adapter_attach(s->adapter, weight, joined)))
        return false;
    if (weight->adapted)
        quant_policy_apply(&s->checkpoint->policy, weight, s->checkpoint->dtype);
    return true;
}

static yoke_array *product(yoke_array *x, const struct weight *weight, yoke_array *places)
{
    return places ? yoke_matmul_chosen(x, weight, places) : yoke_matmul(x, weight);
}

yoke_array *apply_weight(const struct scope *s, struct weight wanted, yoke_array *x, yoke_array *places)
{
    wanted.columns = width_of(x);
    struct weight *weight = find_weight(s, wanted);
    if (!weight || !adapt(s, weight, places))
        return graph_fail(s->graph);
    const struct low_rank *low_rank = &weight->low_rank;
    yoke_array *y = product(x, weight, places);
    if (!low_rank->down)
        return y;
    yoke_array *narrow = yoke_scale(product(x, low_rank->down, places), low_rank->scale);
    return yoke_add(y, product(narrow, low_rank->up, places));
}

yoke_array *linear(const struct scope *s, const char *name, yoke_array *x, size_t width)
{
    return apply_weight(s, (struct weight){.name = name, .rows = width}, x, NULL);
}

void linears(const struct scope *s, const char *fused, const struct linear_part *parts, size_t count,
             bool bias, yoke_array *x, yoke_array **results)
{
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += parts[i].width;
    yoke_array *all = fused ? linear_biased(s, fused, x, total, bias) : NULL;
    for (size_t i = 0, first = 0; i < count; first += parts[i++].width)
        results[i] = all ? yoke_slice(all, first, parts[i].width)
                         : linear_biased(s, parts[i].name, x, parts[i].width, bias);
}

yoke_array *linear_exact(const struct scope *s, const char *name, yoke_array *x, size_t width)
{
    return apply_weight(s, (struct weight){.name = name, .rows = width, .sensitive = true}, x, NULL);
}

yoke_array *linear_biased(const struct scope *s, const char *name, yoke_array *x, size_t width, bool bias)
{
    struct scope inner = enter(s, name);
    x = linear(s, name, x, width);
    return bias ? yoke_add(x, parameter(&inner, "bias", SHAPE(width), 0)) : x;
}

yoke_array *norm_weight(const struct scope *s, const char *name, size_t width)
{
    struct scope inner = enter(s, name);
    return find_vector(&inner, "weight",
                       (struct vector){"weight", SHAPE(width), .typical = 1 - s->norm_offset,
                                       .stored_less = s->norm_offset});
}

yoke_array *rms_norm(const struct scope *s, const char *name, yoke_array *x, float epsilon)
{
    return yoke_rms_norm(x, norm_weight(s, name, width_of(x)), epsilon);
}

yoke_array *layer_norm(const struct scope *s, const char *name, yoke_array *x, float epsilon)
{
    struct scope inner = enter(s, name);
    x = yoke_add(x, yoke_scale(yoke_sum(x, 1), -1 / (float)width_of(x)));
    x = rms_norm(s, name, x, epsilon);
    return yoke_add(x, parameter(&inner, "bias", SHAPE(width_of(x)), 0));
}

yoke_array *split_heads(yoke_array *x, size_t heads)
{
    return yoke_reshape(x, SHAPE(DIM_TOKENS, heads, width_of(x) / heads));
}
