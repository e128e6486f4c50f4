#include "graph/memory.h"

#include <stdlib.h>

enum { ALIGNMENT = 16 }; /* floats in a cache line */

struct scratch_block {
    const yoke_array *owner; /* the array that holds the room now */
    size_t offset, size;
};

struct planner {
    const struct subgraph *part;
    size_t *last_use;            /* by index, for arrays that are not reshaped */
    struct scratch_block *rooms; /* in use, by offset */
    size_t room_count, top;
};

static const yoke_array *storage_of(const struct subgraph *part, const yoke_array *array)
{
    while (array->operation == OP_RESHAPE && array != part->input)
        array = array->inputs[0];
    return array;
}

static void note_uses(struct planner *planner, const yoke_array *array, size_t now)
{
    for (size_t i = 0; i < MOST_INPUTS; i++)
        if (array->inputs[i])
            planner->last_use[storage_of(planner->part, array->inputs[i])->index] = now;
}

static void find_last_uses(struct planner *planner)
{
    const struct subgraph *part = planner->part;
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (array == part->input)
            continue;
        note_uses(planner, array, array->index);
        if (array->operation == OP_ATTENTION) /* which may store the keys and values itself */
            note_uses(planner, array->inputs[ATTENTION_CACHE], array->index);
    }
    planner->last_use[storage_of(part, part->output)->index] = SIZE_MAX;
}

static size_t take_room(struct planner *planner, const yoke_array *array, size_t size)
{
    struct scratch_block *rooms = planner->rooms;
    if (array != planner->part->input && has_flag(array, IN_PLACE) &&
        shape_equal(&array->shape, &array->inputs[0]->shape)) {
        const yoke_array *input = storage_of(planner->part, array->inputs[0]);
        for (size_t i = 0; i < planner->room_count; i++)
            if (rooms[i].owner == input && planner->last_use[input->index] == array->index) {
                rooms[i].owner = array;
                return rooms[i].offset;
            }
    }
    size_t offset = 0, slot = 0;
    for (; slot < planner->room_count && rooms[slot].offset - offset < size; slot++)
        offset = rooms[slot].offset + rooms[slot].size;
    memmove(rooms + slot + 1, rooms + slot, (planner->room_count++ - slot) * sizeof *rooms);
    rooms[slot] = (struct scratch_block){array, offset, size};
    planner->top = larger(planner->top, offset + size);
    return offset;
}

static void release_rooms(struct planner *planner, size_t now)
{
    size_t kept = 0;
    for (size_t i = 0; i < planner->room_count; i++)
        if (planner->last_use[planner->rooms[i].owner->index] >= now)
            planner->rooms[kept++] = planner->rooms[i];
    planner->room_count = kept;
}

static size_t floats_of(const yoke_array *array, size_t rows)
{
    return round_up(shape_items(&array->shape) * (shape_varies(&array->shape) ? rows : 1), ALIGNMENT);
}

static void place(struct planner *planner, size_t rows, struct placement *placement)
{
    const struct subgraph *part = planner->part;
    size_t *offsets = placement->offsets, fixed = 0;
    bool in_chain = false;
    find_last_uses(planner);
    /* The input is written before anything runs, whatever its place in the order. */
    for (size_t i = 0; i < part->count; i++)
        if (part->arrays[i] == part->input)
            offsets[part->input->index] = take_room(planner, part->input, floats_of(part->input, rows));
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (array == part->input || array->operation == OP_RESHAPE || !shape_varies(&array->shape))
            continue;
        /* A device may run neighbouring rowwise operations row by row, so no room changes hands among them.
         */
        if (!in_chain || !is_rowwise(array))
            release_rooms(planner, array->index);
        in_chain = is_rowwise(array);
        offsets[array->index] = take_room(planner, array, floats_of(array, rows));
    }
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i], *storage = storage_of(part, array);
        if (storage != array) {
            offsets[array->index] = offsets[storage->index];
        } else if (!shape_varies(&array->shape)) {
            offsets[array->index] = planner->top + fixed;
            fixed += floats_of(array, rows);
        }
    }
    placement->size = planner->top + fixed;
}

bool place_arrays(const struct subgraph *part, size_t rows, struct placement *placement)
{
    size_t end = part->output->index + 1;
    struct planner planner = {
        .part = part,
        .last_use = allocate(end, sizeof *planner.last_use),
        .rooms = allocate(part->count, sizeof *planner.rooms),
    };
    *placement = (struct placement){.offsets = allocate(end, sizeof *placement->offsets)};
    bool ok = planner.last_use && planner.rooms && placement->offsets;
    if (ok)
        place(&planner, rows, placement);
    free(planner.last_use);
    free(planner.rooms);
    return ok;
}
