#include "weights/slice.h"

/* Stored integers may have one scale for a whole row, which every slice of it then keeps. */
static bool stores_row_scales(const struct weight *weight)
{
    const struct format *stored = weight_stored_format(weight);
    return stored->code == CODE_UNSIGNED && stored->group >= weight->columns;
}

static bool is_as_stored(const struct weight *weight)
{
    return format_equal(weight_stored_format(weight), &weight->format);
}

size_t weight_column_unit(const struct weight *weight)
{
    weight = weight->adapted ? weight->adapted : weight; /* so that both take the same range of their input */
    size_t stored = stores_row_scales(weight) ? 32 : format_column_unit(weight_stored_format(weight)),
           unit = stored;
    while (!is_as_stored(weight) && unit % larger(weight->format.group, 1))
        unit += stored;
    return unit;
}

struct weight weight_slice(const struct weight *whole, enum weight_axis axis, struct range range)
{
    struct weight slice = {.name = whole->name,
                           .stack = whole->stack,
                           .rows = whole->rows,
                           .columns = whole->columns,
                           .format = whole->format,
                           .sensitive = whole->sensitive,
                           .adapted = whole->adapted,
                           .whole = whole};
    size_t count = range_size(range);
    if (axis == WEIGHT_MATRICES) {
        slice.origin.matrix = range.first;
        slice.stack = count;
    } else if (axis == WEIGHT_ROWS) {
        slice.origin.row = range.first;
        slice.rows = count;
        slice.format.shared_scales &= range.first % BATCH_ROWS == 0;
    } else {
        slice.origin.column = range.first;
        slice.columns = count;
        if (stores_row_scales(whole) && is_as_stored(whole))
            slice.format.group = round_up(count, 32);
    }
    return slice;
}

/* One of a batch's three arrays, of which a row of so many columns takes `bytes`. */
static void crop(size_t (*bytes)(const struct format *, size_t), const struct rows *from,
                 const uint8_t *source, size_t from_row, size_t column, const struct rows *to,
                 uint8_t *target, size_t to_row)
{
    size_t size = bytes(&to->format, to->columns);
    memcpy(target + to_row * size,
           source + from_row * bytes(&from->format, from->columns) + bytes(&from->format, column), size);
}

void rows_crop(const struct rows *from, size_t from_row, size_t column, size_t count, struct rows *to,
               size_t to_row)
{
    size_t group_start = column - column % larger(from->format.group, 1);
    for (size_t end = from_row + count; from_row < end; from_row++, to_row++) {
        crop(format_code_bytes, from, from->codes, from_row, column, to, to->codes, to_row);
        crop(format_scale_bytes, from, from->scales, from_row, group_start, to, to->scales, to_row);
        crop(format_offset_bytes, from, from->offsets, from_row, group_start, to, to->offsets, to_row);
        to->factors[to_row] = from->factors[from_row];
    }
}
