/* Places scratch values in one buffer, first fit, in the order that nodes first use them. */
#include <stdlib.h>

#include "device/gpu/lowering.h"

enum { SCRATCH_ALIGNMENT = 256 };

static size_t end_of(const struct lowering *l, const struct gpu_value *value)
{
    return value->offset + round_up(value_bytes(value, l->rows), SCRATCH_ALIGNMENT);
}

/* `live` is by offset. Returns how many it then has. */
static size_t place_value(struct lowering *l, struct gpu_value *value, struct gpu_value **live, size_t count)
{
    size_t kept = 0, slot = 0;
    for (size_t i = 0; i < count; i++)
        if (live[i]->last_node >= value->first_node)
            live[kept++] = live[i];
    for (value->offset = 0; slot < kept && live[slot]->offset < end_of(l, value); slot++)
        value->offset = end_of(l, live[slot]);
    memmove(live + slot + 1, live + slot, (kept - slot) * sizeof *live);
    live[slot] = value;
    l->scratch_bytes = larger(l->scratch_bytes, end_of(l, value));
    return kept + 1;
}

bool place_scratch(struct lowering *l)
{
    size_t count = 0, live_count = 0;
    for (const struct gpu_value *value = l->values; value; value = value->next)
        count += value->kind == VALUE_SCRATCH;
    struct gpu_value **values = allocate(2 * count, sizeof *values), **live = values ? values + count : NULL;
    if (!values)
        return false;
    size_t place = count; /* the list has the latest first */
    for (struct gpu_value *value = l->values; value; value = value->next)
        if (value->kind == VALUE_SCRATCH)
            values[--place] = value;
    for (size_t i = 0; i < count; i++)
        live_count = place_value(l, values[i], live, live_count);
    free(values);
    return true;
}
