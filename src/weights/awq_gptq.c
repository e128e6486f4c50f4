#include "weights/awq_gptq.h"

#include <stdlib.h>
#include <strings.h>

static bool check_tensor(const struct tensor *tensor, bool floats, struct shape shape)
{
    bool typed = floats ? dtype_is_float(tensor->dtype) : tensor->dtype == DTYPE_I32;
    return (typed && shape_equal(&tensor->shape, &shape)) ||
           failure("%s: tensor %s is %s %s, but config.json describes %s %s", tensor->path, tensor->name,
                   tensor->type, shape_text(&tensor->shape).text, floats ? "floats" : "I32",
                   shape_text(&shape).text);
}

static bool choose_layout(struct quant_source *source, const json_t *quantization, size_t columns)
{
    const char *version = json_text(quantization, "version");
    bool awq = json_text_is(quantization, "quant_method", "awq");
    if (awq && version && strcasecmp(version, "gemm") != 0)
        return failure("config.json: AWQ's version %.40s is not supported, only gemm", version);
    if (awq || shape_back(&source->codes->shape, 2) == columns)
        source->layout = LAYOUT_AWQ;
    else if (json_text_is(quantization, "checkpoint_format", "gptq_v2") ||
             json_text_is(quantization, "format", "gptq_v2"))
        source->layout = LAYOUT_GPTQ_V2;
    else
        source->layout = LAYOUT_GPTQ;
    return true;
}

bool awq_gptq_recognise(struct quant_source *source, const json_t *quantization, size_t columns)
{
    if (!choose_layout(source, quantization, columns))
        return false;
    const struct tensor *codes = source->codes, *scales = source->scales;
    bool awq = source->layout == LAYOUT_AWQ;
    size_t rows = source->rows, groups = larger(shape_back(&scales->shape, 2), 1);
    size_t bits = source->packed_bits = awq ? 4 : shape_back(&codes->shape, 2) * 32 / columns;
    if ((bits != 2 && bits != 3 && bits != 4 && bits != 8) || rows * bits % 32 || columns * bits % 32)
        return failure("%s: tensor %s is %s, which is no %zu x %zu matrix in codes of 2, 3, 4 or 8 bits",
                       codes->path, codes->name, shape_text(&codes->shape).text, rows, columns);
    if (!check_tensor(codes, false, awq ? SHAPE(columns, rows / 8) : SHAPE(columns * bits / 32, rows)) ||
        !check_tensor(scales, true, SHAPE(groups, rows)) ||
        !check_tensor(source->offsets, false, SHAPE(groups, rows * bits / 32)))
        return false;

    if (groups == 1 || json_is_false(json_member(quantization, "desc_act")) ||
        json_is_true(json_member(quantization, "static_groups")))
        source->groups = NULL;
    if (source->groups) {
        source->format = format_of_floats(DTYPE_F16);
        return check_tensor(source->groups, false, SHAPE(columns));
    }
    json_int_t stated = json_integer_value(json_member(quantization, "group_size"));
    bool ragged = stated > 0 && divide_up(columns, (size_t)stated) == groups;
    size_t group = groups == 1 ? round_up(columns, 32) : ragged ? (size_t)stated : columns / groups;
    source->format = (struct format){
        .code = CODE_UNSIGNED, .bits = bits, .group = group, .scale = scales->dtype, .offset = OFFSET_POINT};
    return (group > 0 && group % 32 == 0 && divide_up(columns, group) == groups) ||
           failure("%s: tensor %s has a scale for every %zu columns; only multiples of 32 are supported",
                   scales->path, scales->name, group);
}

/* The words that hold some items of a stream of codes. */
static struct extent words_of(struct extent items, size_t bits)
{
    return (struct extent){items.first * bits / 32, divide_up(items.end * bits, 32)};
}

static struct byte_region region_of(const struct tensor *tensor, struct extent down, struct extent across)
{
    struct byte_region region = tensor_region(tensor);
    size_t size = dtype_size(tensor->dtype);
    region.rows = down;
    region.bytes = (struct extent){across.first * size, across.end * size};
    return region;
}

void awq_gptq_locate(const struct quant_source *source, struct extent rows, struct extent columns,
                     struct byte_region regions[static SOURCE_TENSORS])
{
    size_t bits = source->packed_bits, group = source->format.group;
    struct extent groups = source->groups
                               ? (struct extent){0, shape_back(&source->scales->shape, 2)}
                               : (struct extent){columns.first / group, divide_up(columns.end, group)};
    regions[SOURCE_CODES] = source->layout == LAYOUT_AWQ
                                ? region_of(source->codes, columns, words_of(rows, bits))
                                : region_of(source->codes, words_of(columns, bits), rows);
    regions[SOURCE_SCALES] = region_of(source->scales, groups, rows);
    regions[SOURCE_OFFSETS] = region_of(source->offsets, groups, words_of(rows, bits));
    regions[SOURCE_GROUPS] = source->groups ? tensor_region(source->groups) : (struct byte_region){0};
    regions[SOURCE_FACTORS] = (struct byte_region){0};
}

/* A region's bytes in memory. */
struct loaded_region {
    struct byte_region region;
    uint8_t *bytes;
};

static const uint8_t *item_at(const struct loaded_region *block, size_t row, size_t item, size_t size)
{
    const struct byte_region *region = &block->region;
    return block->bytes + (row - region->rows.first) * extent_size(region->bytes) + item * size -
           region->bytes.first;
}

static uint64_t word_at(const struct loaded_region *block, size_t row, size_t word)
{
    uint32_t value;
    memcpy(&value, item_at(block, row, word, sizeof value), sizeof value);
    return value;
}

/* The code of a matrix's row, in a tensor that packs neighbouring rows into a word. */
static unsigned code_across(const struct quant_source *source, const struct loaded_region *block, size_t line,
                            size_t row)
{
    static const uint8_t awq_nibbles[] = {0, 4, 1, 5, 2, 6, 3, 7};
    size_t bits = source->packed_bits, word = row * bits / 32;
    size_t shift = source->layout == LAYOUT_AWQ ? awq_nibbles[row % 8] * bits : row * bits % 32;
    uint64_t pair =
        word_at(block, line, word) | (shift + bits > 32 ? word_at(block, line, word + 1) << 32 : 0);
    return pair >> shift & ((1u << bits) - 1);
}

static unsigned code_of(const struct quant_source *source, const struct loaded_region *codes, size_t row,
                        size_t column)
{
    if (source->layout == LAYOUT_AWQ)
        return code_across(source, codes, column, row);
    size_t bits = source->packed_bits, word = column * bits / 32, shift = column * bits % 32;
    uint64_t pair = word_at(codes, word, row) | (shift + bits > 32 ? word_at(codes, word + 1, row) << 32 : 0);
    return pair >> shift & ((1u << bits) - 1);
}

/* GPTQ's first format stores each zero point less one. */
static unsigned zero_point(const struct quant_source *source, const struct loaded_region *zeros, size_t row,
                           size_t group)
{
    return (code_across(source, zeros, group, row) + (source->layout == LAYOUT_GPTQ)) &
           ((1u << source->packed_bits) - 1);
}

/* Both of these fill one batch from the matrix's row `first` on, a few columns at a time so that what they
 * read stays in the processor's cache. */
static void repack(const struct quant_source *source, const struct loaded_region *blocks, size_t first,
                   struct extent columns, struct rows *batch)
{
    const struct format *format = &source->format;
    size_t bits = format->bits, size = dtype_size(format->scale);
    size_t pitch = format_code_bytes(format, batch->columns), groups = format_groups(format, batch->columns);
    for (size_t column = columns.first; column < columns.end; column += 8) {
        size_t count = smaller(8, columns.end - column);
        for (size_t i = 0; i < batch->count; i++) {
            uint64_t codes = 0;
            for (size_t j = 0; j < count; j++)
                codes |= (uint64_t)code_of(source, &blocks[SOURCE_CODES], first + i, column + j) << j * bits;
            memcpy(batch->codes + i * pitch + column * bits / 8, &codes, divide_up(count * bits, 8));
        }
    }
    struct extent held = blocks[SOURCE_SCALES].region.rows;
    for (size_t group = held.first; group < held.end; group++)
        for (size_t i = 0; i < batch->count; i++) {
            memcpy(batch->scales + (i * groups + group) * size,
                   item_at(&blocks[SOURCE_SCALES], group, first + i, size), size);
            batch->offsets[i * groups + group] =
                zero_point(source, &blocks[SOURCE_OFFSETS], first + i, group);
        }
}

static bool dequantise(const struct quant_source *source, const struct loaded_region *blocks, size_t first,
                       struct extent columns, struct rows *batch)
{
    enum dtype dtype = source->scales->dtype;
    for (size_t column = columns.first; column < columns.end; column++) {
        size_t group = word_at(&blocks[SOURCE_GROUPS], 0, column);
        if (group >= blocks[SOURCE_SCALES].region.rows.end)
            return failure("%s: tensor %s names group %zu, which has no scale", source->groups->path,
                           source->groups->name, group);
        const uint8_t *scales = item_at(&blocks[SOURCE_SCALES], group, first, dtype_size(dtype));
        for (size_t i = 0; i < batch->count; i++) {
            int steps = (int)code_of(source, &blocks[SOURCE_CODES], first + i, column) -
                        (int)zero_point(source, &blocks[SOURCE_OFFSETS], first + i, group);
            dtype_store(DTYPE_F16, batch->codes, i * batch->columns + column,
                        dtype_load(dtype, scales, i) * (float)steps);
        }
    }
    return true;
}

bool awq_gptq_read(const struct quant_source *source, struct extent rows, struct extent columns,
                   struct rows *batches)
{
    struct byte_region regions[SOURCE_TENSORS];
    struct loaded_region blocks[SOURCE_TENSORS] = {0};
    awq_gptq_locate(source, rows, columns, regions);
    bool ok = true;
    for (size_t i = 0; ok && i < SOURCE_TENSORS; i++) {
        const struct tensor *tensor = source_tensor(source, i);
        if (!tensor)
            continue;
        blocks[i] = (struct loaded_region){regions[i], allocate(region_size(&regions[i]), 1)};
        ok = blocks[i].bytes &&
             shard_read(tensor->shard, &regions[i], blocks[i].bytes, extent_size(regions[i].bytes));
    }
    for (size_t first = rows.first; ok && first < rows.end; first += BATCH_ROWS, batches++) {
        batches->count = smaller(BATCH_ROWS, rows.end - first);
        if (source->groups)
            ok = dequantise(source, blocks, first, columns, batches);
        else
            repack(source, blocks, first, columns, batches);
    }
    for (size_t i = 0; i < SOURCE_TENSORS; i++)
        free(blocks[i].bytes);
    return ok;
}
