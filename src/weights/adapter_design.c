/* New adapters, for training. */
#include <stdlib.h>

#include "weights/adapter.h"

struct adapter *adapter_create(const struct adapter_design *design)
{
    struct adapter *adapter = allocate(1, sizeof *adapter);
    if (adapter)
        *adapter = (struct adapter){.checkpoint = {.random = true, .dtype = DTYPE_F32}, .design = *design};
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

static bool is_wanted(const struct adapter_design *design, const struct weight *weight, const char *name)
{
    for (const char *key = design->keys; key; key = next_key(key))
        if (ends_with(name, strlen(name), key))
            return true;
    return !design->keys && !weight->sensitive;
}

static struct parameter *add_parameter(struct adapter *adapter, const char *module, struct parameter like)
{
    struct arena *arena = &adapter->checkpoint.arena;
    char *name = format_text("%s.lora_%c", module, like.is_up ? 'b' : 'a');
    struct parameter *parameter = name ? arena_allocate(arena, 1, sizeof *parameter) : NULL;
    like.name = parameter ? arena_copy(arena, name, strlen(name)) : NULL;
    free(name);
    if (!like.name)
        return NULL;
    *parameter = like;
    *(adapter->last ? &adapter->last->next : &adapter->parameters) = parameter;
    return adapter->last = parameter;
}

static const struct weight *view(struct adapter *adapter, const struct parameter *parameter,
                                 const struct weight *adapted, size_t first_row, size_t rows)
{
    return checkpoint_weight(&adapter->checkpoint, &(struct weight){.name = parameter->name,
                                                                    .stack = parameter->stack,
                                                                    .rows = rows,
                                                                    .columns = parameter->columns,
                                                                    .sensitive = true,
                                                                    .stored_rows = parameter->rows,
                                                                    .first_row = first_row,
                                                                    .parameter = parameter,
                                                                    .adapted = adapted});
}

bool adapter_grow(struct adapter *adapter, struct weight *weight, struct placing placing, size_t layers)
{
    static const char root[] = "layers.";
    const struct adapter_design *design = &adapter->design;
    if (strncmp(placing.name, root, strlen(root)) != 0 || !is_wanted(design, weight, placing.name))
        return true;
    size_t layer = strtoul(placing.name + strlen(root), NULL, 10), rows = larger(placing.rows, weight->rows);
    if (layers - layer > design->layers)
        return true;
    const struct parameter *down = adapter->parameters;
    if (placing.first_row) {
        while (down->next != adapter->last)
            down = down->next;
    } else if (!(down = add_parameter(adapter, placing.name,
                                      (struct parameter){NULL, layer, weight->stack, design->rank,
                                                         weight->columns, .is_up = false})) ||
               !add_parameter(
                   adapter, placing.name,
                   (struct parameter){NULL, layer, weight->stack, rows, design->rank, .is_up = true})) {
        return false;
    }
    if (placing.interleaved) {
        adapter->last->interleaved = placing.interleaved;
        adapter->last->interleaved_rows = placing.first_row + weight->rows;
    }
    struct low_rank *low_rank = &weight->low_rank;
    low_rank->scale = (float)design->scale;
    return (low_rank->down = view(adapter, down, weight, 0, design->rank)) &&
           (low_rank->up = view(adapter, down->next, weight, placing.first_row, weight->rows));
}

bool adapter_check_design(const struct adapter *adapter)
{
    for (const char *key = adapter->design.keys; key; key = next_key(key)) {
        const struct parameter *found = adapter->parameters;
        while (found && !ends_with(found->name, strlen(found->name) - strlen(".lora_a"), key))
            found = found->next;
        if (!found)
            return failure("no matrix of those layers has the key '%.*s'; keys look like mlp.down_proj",
                           (int)strcspn(key, ","), key);
    }
    return adapter->parameters || failure("the adapter would have no matrices");
}
