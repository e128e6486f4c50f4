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

bool has(const struct scope *s, const char *name)
{
    return checkpoint_peek(s->checkpoint, full_name(s, name).text);
}

const struct weight *find_weight(const struct scope *s, struct weight wanted)
{
    if (graph_failed(s->graph))
        return NULL;
    struct name name = full_name(s, wanted.name),
                mlx_name = full_name(s, wanted.mlx_name ? wanted.mlx_name : wanted.name);
    wanted.name = name.text;
    wanted.mlx_name = wanted.mlx_name || !wanted.stored_rows ? mlx_name.text : NULL;
    const struct weight *weight = checkpoint_weight(s->checkpoint, &wanted);
    if (!weight)
        graph_fail(s->graph);
    return weight;
}

yoke_array *parameter(const struct scope *s, const char *name, struct shape shape, float typical)
{
    const struct vector *vector = checkpoint_vector(s->checkpoint, full_name(s, name).text, &shape, typical);
    return vector ? yoke_vector(s->graph, vector) : graph_fail(s->graph);
}

yoke_array *apply_weight(const struct scope *s, struct weight wanted, yoke_array *x)
{
    wanted.columns = width_of(x);
    const struct weight *weight = find_weight(s, wanted);
    return weight ? yoke_matmul(x, weight) : graph_fail(s->graph);
}

yoke_array *linear(const struct scope *s, const char *name, yoke_array *x, size_t width)
{
    return apply_weight(s, (struct weight){.name = name, .rows = width}, x);
}

yoke_array *linear_biased(const struct scope *s, const char *name, yoke_array *x, size_t width, bool bias)
{
    struct scope inner = enter(s, name);
    x = linear(s, name, x, width);
    return bias ? yoke_add(x, parameter(&inner, "bias", SHAPE(width), 0)) : x;
}

yoke_array *norm_gain(const struct scope *s, const char *name, size_t width)
{
    struct scope inner = enter(s, name);
    return yoke_shift(parameter(&inner, "weight", SHAPE(width), 1 - s->norm_offset), s->norm_offset);
}

yoke_array *rms_norm(const struct scope *s, const char *name, yoke_array *x, float epsilon)
{
    return yoke_rms_norm(x, norm_gain(s, name, width_of(x)), epsilon);
}

yoke_array *split_heads(yoke_array *x, size_t heads)
{
    return yoke_reshape(x, SHAPE(ROWS, heads, width_of(x) / heads));
}
