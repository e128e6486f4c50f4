/* New adapters, for training. */
#include <stdlib.h>

#include "weights/adapter.h"

struct adapter *adapter_create(const struct lora_init *design)
{
    struct adapter *adapter = allocate(1, sizeof *adapter);
    if (adapter)
        *adapter = (struct adapter){
            .checkpoint = {.random = true, .dtype = DTYPE_F32}, .full = design->full, .design = *design};
    return adapter;
}

/* Whether the first `length` letters of a name end with a whole key, which a comma may follow. */
static bool ends_with(const char *name, size_t length, const char *key)
{
    size_t size = strcspn(key, ",");
    return size < length && name[length - size - 1] == '.' && memcmp(name + length - size, key, size) == 0;
}

static const char *next_key(const char *key)
{
    key = strchr(key, ',');
    return key ? key + 1 + strspn(key + 1, " ") : NULL;
}

static bool is_wanted(const struct lora_init *design, const struct weight *weight, const char *name)
{
    for (const char *key = design->keys; key; key = next_key(key))
        if (ends_with(name, strlen(name), key))
            return true;
    return !design->keys && (design->full || !weight->sensitive);
}

static struct parameter *add_parameter(struct adapter *adapter, const char *module, struct parameter like)
{
    struct arena *arena = &adapter->checkpoint.arena;
    static const char *const ends[] = {
        [FACTOR_DOWN] = ".lora_a", [FACTOR_UP] = ".lora_b", [WHOLE_MATRIX] = ".weight", [WHOLE_VECTOR] = ""};
    char *name = format_text("%s%s", module, ends[like.role]);
    struct parameter *parameter = name ? arena_allocate(arena, 1, sizeof *parameter) : NULL;
    like.name = parameter ? arena_copy(arena, name, strlen(name)) : NULL;
    free(name);
    if (!like.name)
        return NULL;
    *parameter = like;
    *(adapter->last ? &adapter->last->next : &adapter->parameters) = parameter;
    return adapter->last = adapter->latest[like.role] = parameter;
}

static const struct weight *view(struct adapter *adapter, const struct parameter *parameter,
                                 const struct weight *adapted, size_t first_row, size_t rows)
{
    return checkpoint_weight(&adapter->checkpoint, &(struct weight){.name = parameter->name,
                                                                    .stack = parameter->stack,
                                                                    .rows = rows,
                                                                    .columns = parameter->columns,
                                                                    .sensitive = true,
                                                                    .parameter = parameter,
                                                                    .parameter_row = first_row,
                                                                    .adapted = adapted});
}

/* Whether the design has the layer of that name. */
static bool find_layer(const struct adapter *adapter, const char *name, size_t layers, size_t *layer)
{
    static const char root[] = "layers.";
    return text_starts_with(name, root) &&
           layers - (*layer = strtoul(name + strlen(root), NULL, 10)) <= adapter->design.layers;
}

static bool add_parameters(struct adapter *adapter, const struct weight *weight, struct placing placing,
                           size_t layer)
{
    size_t rows = larger(placing.rows, weight->rows), rank = adapter->design.rank;
    if (adapter->full)
        return add_parameter(
            adapter, placing.name,
            (struct parameter){NULL, layer, weight->stack, rows, weight->columns, .role = WHOLE_MATRIX});
    return add_parameter(
               adapter, placing.name,
               (struct parameter){NULL, layer, weight->stack, rank, weight->columns, .role = FACTOR_DOWN}) &&
           add_parameter(adapter, placing.name,
                         (struct parameter){NULL, layer, weight->stack, rows, rank, .role = FACTOR_UP});
}

bool adapter_grow(struct adapter *adapter, struct weight *weight, struct placing placing, size_t layers)
{
    size_t layer;
    if (!find_layer(adapter, placing.name, layers, &layer) ||
        !is_wanted(&adapter->design, weight, placing.name))
        return true;
    if (adapter->full && !format_dtype(&weight->format))
        return failure("%s is in %s, but a full fine-tune needs floats", weight->name,
                       format_name(&weight->format));
    if (!placing.first_row && !add_parameters(adapter, weight, placing, layer))
        return false;
    struct parameter *down = adapter->latest[FACTOR_DOWN],
                     *last = adapter->latest[adapter->full ? WHOLE_MATRIX : FACTOR_UP];
    if (placing.interleaved) {
        last->interleaved = placing.interleaved;
        last->interleaved_rows = placing.first_row + weight->rows;
    }
    if (adapter->full) {
        weight->format = format_of_floats(DTYPE_F32);
        weight->parameter = last;
        weight->parameter_row = placing.first_row;
        return true;
    }
    struct low_rank *low_rank = &weight->low_rank;
    low_rank->scale = (float)adapter->design.scale;
    return (low_rank->down = view(adapter, down, weight, 0, down->rows)) &&
           (low_rank->up = view(adapter, last, weight, placing.first_row, weight->rows));
}

/* A filter and a router's bias have no gradient, and mlx-lm holds Muse's gates in another form. */
bool adapter_grow_vector(struct adapter *adapter, struct vector *vector, float offset, size_t layers)
{
    size_t layer;
    if (!adapter->full || adapter->design.keys || !find_layer(adapter, vector->name, layers, &layer) ||
        vector->shape.axes != 1 || strstr(vector->name, "correction_bias") ||
        strstr(vector->name, "residual_gate") || strstr(vector->name, "sinks"))
        return true;
    vector->offset = offset;
    return (vector->parameter = add_parameter(
                adapter, vector->name,
                (struct parameter){NULL, layer, 0, 1, vector->shape.sizes[0], .role = WHOLE_VECTOR}));
}

bool adapter_check_design(const struct adapter *adapter)
{
    for (const char *key = adapter->design.keys; key; key = next_key(key)) {
        const struct parameter *found = adapter->parameters;
        while (found && !ends_with(found->name, strrchr(found->name, '.') - found->name, key))
            found = found->next;
        if (!found)
            return failure("no matrix of those layers has the key '%.*s'; keys look like mlp.down_proj",
                           (int)strcspn(key, ","), key);
    }
    return adapter->parameters || failure("the adapter would have no matrices");
}
