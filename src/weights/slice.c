#include "weights/slice.h"

/* Stored integers may have one scale for a whole row, which every slice of it then keeps. */
static bool has_row_scales(const struct weight *weight)
{
    return weight->format.code == CODE_UNSIGNED && weight->format.group >= weight->columns &&
           format_equal(weight_stored_format(weight), &weight->format);
}

size_t weight_column_unit(const struct weight *weight)
{
    weight = weight->adapted ? weight->adapted : weight; /* so that both take the same range of their input */
    return has_row_scales(weight) ? 32 : larger(weight->format.group, 1);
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
        if (has_row_scales(whole))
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
