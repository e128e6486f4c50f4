#include "weights/quant_layout.h"

#include <stdio.h>
#include <stdlib.h>

#include "weights/awq_gptq.h"
#include "weights/block_types.h"
#include "weights/quant_config.h"

enum { LONGEST_NAME = 512 };

struct tensor_search {
    const struct tensors *tensors;
    const json_t *quantization;
    const char *name;
    struct shape shape;
    size_t columns;
    struct quant_source *source;
};

/* Stacked experts are parameters and not modules, so their companions join with "_" instead of ".". */
static struct tensor *find_part(const struct tensors *tensors, const char *name, const char *part)
{
    struct tensor *tensor = NULL;
    for (const char *joint = "._"; *joint && !tensor; joint++) {
        char key[LONGEST_NAME];
        snprintf(key, sizeof key, "%s%c%s", name, *joint, part);
        tensor = tensors_find(tensors, key);
    }
    return tensor;
}

struct tensor *source_codes(const struct tensors *tensors, const char *name)
{
    struct tensor *codes = find_part(tensors, name, "weight");
    codes = codes ? codes : find_part(tensors, name, "weight_packed");
    codes = codes ? codes : find_part(tensors, name, "qweight");
    codes = codes ? codes : find_part(tensors, name, "blocks");
    return codes ? codes : tensors_find(tensors, name);
}

static const struct tensor *take(const struct tensor_search *search, const char *part)
{
    struct tensor *tensor = find_part(search->tensors, search->name, part);
    if (tensor)
        tensor->used = true;
    return tensor;
}

static bool missing(const struct tensor_search *search, const char *part)
{
    return failure("tensor %s.%s is missing, and the %s codes of %s need it", search->name, part,
                   search->source->codes->type, search->source->codes->name);
}

static bool wrong_type(const struct tensor *tensor)
{
    return failure("%s: tensor %s has type %s, which is not supported there", tensor->path, tensor->name,
                   tensor->type);
}

static struct shape shape_ending(const struct tensor_search *search, size_t rows, size_t last)
{
    struct shape shape = search->shape;
    shape.sizes[shape.axes - 2] = rows;
    shape.sizes[shape.axes - 1] = last;
    return shape;
}

static bool misshapen(const struct tensor_search *search, const struct tensor *tensor)
{
    return failure("%s: tensor %s is %s %s, which does not fit the %s matrix that config.json describes",
                   tensor->path, tensor->name, tensor->type, shape_text(&tensor->shape).text,
                   shape_text(&search->shape).text);
}

static bool check_shape(const struct tensor_search *search, const struct tensor *tensor, size_t rows,
                        size_t last)
{
    struct shape shape = shape_ending(search, rows, last);
    return shape_equal(&tensor->shape, &shape) || misshapen(search, tensor);
}

static size_t stored_bits(const struct tensor_search *search)
{
    const struct tensor *codes = search->source->codes;
    return shape_back(&codes->shape, 1) * dtype_size(codes->dtype) * 8 / search->columns;
}

static bool is_integer_width(size_t bits)
{
    return bits >= 2 && bits <= 8 && bits != 7;
}

static bool wrong_bits(const struct tensor_search *search, const char *detail)
{
    misshapen(search, search->source->codes);
    return failure("%s; codes of %zu bits%s are not supported", error_message(), stored_bits(search), detail);
}

/* Takes the group's size from the scales' shape. One scale for a whole row is a group too. */
static bool use_group_scales(const struct tensor_search *search, const struct tensor *scales)
{
    struct quant_source *source = search->source;
    struct format *format = &source->format;
    size_t groups = shape_back(&scales->shape, 1);
    if (groups == 0 || search->columns % groups)
        return misshapen(search, scales);
    source->scales = scales;
    format->group = groups == 1 && format->code == CODE_UNSIGNED ? round_up(search->columns, 32)
                                                                 : search->columns / groups;
    format->scale = scales->dtype != DTYPE_U8 ? scales->dtype : format->group == 16 ? DTYPE_E4M3 : DTYPE_E8M0;
    if (format->scale == DTYPE_OTHER || format->scale > DTYPE_E8M0)
        return wrong_type(scales);
    if (!check_shape(search, scales, source->slab_rows, groups))
        return false;
    return format->group % 32 == 0 || (format->group == 16 && format->code == CODE_E2M1) ||
           failure("%s: tensor %s has a scale for every %zu columns; only multiples of 32 are supported",
                   scales->path, scales->name, format->group);
}

/* One factor in all, for each matrix of a stack or each half of it, or for each row. */
static bool use_factors(const struct tensor_search *search, const struct tensor *factors)
{
    struct quant_source *source = search->source;
    size_t count = shape_items(&factors->shape), slabs = source->rows / source->slab_rows;
    bool halves = search->shape.axes == 3 && count == 2 * slabs && source->slab_rows % 2 == 0;
    source->factors = factors;
    source->format.factored = true;
    if (!dtype_is_float(factors->dtype) && factors->dtype != DTYPE_E8M0)
        return wrong_type(factors);
    return count == 1 || count == slabs || count == source->rows || halves || misshapen(search, factors);
}

static bool find_mlx(const struct tensor_search *search)
{
    struct quant_source *source = search->source;
    struct format *format = &source->format;
    const struct tensor *scales = take(search, "scales"), *largest = take(search, "global_scale");
    if (!scales)
        return missing(search, "scales");
    format->bits = stored_bits(search);
    format->code = scales->dtype != DTYPE_U8 ? CODE_UNSIGNED : format->bits == 4 ? CODE_E2M1 : CODE_E4M3;
    if (format->code == CODE_E4M3 ? format->bits != 8 : !is_integer_width(format->bits))
        return wrong_bits(search, "");
    source->factor_form = FACTOR_LARGEST;
    if (!use_group_scales(search, scales) || (largest && !use_factors(search, largest)))
        return false;
    if (format->code != CODE_UNSIGNED)
        return true;
    format->offset = OFFSET_BIAS;
    if (!(source->offsets = take(search, "biases")))
        return missing(search, "biases");
    return (source->offsets->dtype == scales->dtype || wrong_type(source->offsets)) &&
           check_shape(search, source->offsets, source->slab_rows, shape_back(&scales->shape, 1));
}

static bool find_fp4(const struct tensor_search *search)
{
    struct quant_source *source = search->source;
    source->format = (struct format){.code = CODE_E2M1, .bits = 4};
    const struct tensor *scales = take(search, "weight_scale"), *factors = take(search, "weight_scale_2");
    if (!factors && (factors = take(search, "weight_global_scale")))
        source->factor_form = FACTOR_INVERSE;
    scales = scales ? scales : take(search, "scale");  /* DeepSeek's */
    scales = scales ? scales : take(search, "scales"); /* OpenAI's */
    if (!scales)
        return missing(search, "weight_scale");
    if (stored_bits(search) != 4)
        return wrong_bits(search, "");
    if (!use_group_scales(search, scales))
        return false;
    return factors ? use_factors(search, factors)
                   : source->format.group != 16 || missing(search, "weight_scale_2");
}

static bool find_integers(const struct tensor_search *search)
{
    struct quant_source *source = search->source;
    struct format *format = &source->format;
    size_t bits = stored_bits(search);
    *format = (struct format){.code = CODE_UNSIGNED, .bits = bits, .offset = OFFSET_MIDDLE};
    const struct tensor *scales = take(search, "weight_scale"), *order = take(search, "weight_g_idx");
    take(search, "weight_shape");
    if (order)
        return failure("%s: tensor %s reorders columns (actorder \"group\"), which is not supported",
                       order->path, order->name);
    if (!scales)
        return missing(search, "weight_scale");
    if (!is_integer_width(bits))
        return wrong_bits(search, "");
    if (!use_group_scales(search, scales))
        return false;
    if (!(source->offsets = take(search, "weight_zero_point")))
        return true;
    if (32 % bits)
        return wrong_bits(search, " with zero points");
    format->offset = OFFSET_POINT;
    return (source->offsets->dtype == DTYPE_I32 || wrong_type(source->offsets)) &&
           check_shape(search, source->offsets, divide_up(source->slab_rows * bits, 32),
                       shape_back(&scales->shape, 1));
}

static bool find_fp8(const struct tensor_search *search)
{
    struct quant_source *source = search->source;
    source->format = (struct format){.code = CODE_E4M3, .bits = 8};
    const struct tensor *scales = take(search, "weight_scale_inv");
    scales = scales ? scales : take(search, "weight_scale");
    scales = scales ? scales : take(search, "scale_inv");
    scales = scales ? scales : take(search, "scale");
    if (!scales)
        return missing(search, "weight_scale");
    size_t block[2];
    quant_config_block(search->quantization, block);
    block[0] = block[0] ? block[0] : 128;
    block[1] = block[1] ? block[1] : 128;
    struct shape blocked =
        shape_ending(search, divide_up(source->slab_rows, block[0]), divide_up(search->columns, block[1]));
    if (!shape_equal(&scales->shape, &blocked)) {
        bool grouped = scales->shape.axes == search->shape.axes && shape_back(&scales->shape, 1) > 1;
        return grouped ? use_group_scales(search, scales) : use_factors(search, scales);
    }
    source->scales = scales;
    source->block_rows = block[0];
    source->format.group = block[1];
    source->format.scale = scales->dtype == DTYPE_U8 ? DTYPE_E8M0 : scales->dtype;
    if (!dtype_is_float(scales->dtype) && source->format.scale != DTYPE_E8M0)
        return wrong_type(scales);
    return block[1] % 32 == 0 ||
           failure("FP8 blocks of %zu columns are not supported, only multiples of 32", block[1]);
}

static bool find_awq_gptq(const struct tensor_search *search)
{
    struct quant_source *source = search->source;
    source->groups = take(search, "g_idx");
    take(search, "bias"); /* AutoGPTQ writes zeros where the model has none */
    if (!(source->scales = take(search, "scales")))
        return missing(search, "scales");
    if (!(source->offsets = take(search, "qzeros")))
        return missing(search, "qzeros");
    return awq_gptq_recognise(source, search->quantization, search->columns);
}

/* NVFP4's global scale is a tensor of its own. */
static bool find_blocks(const struct tensor_search *search)
{
    struct quant_source *source = search->source;
    const struct block_type *blocks = source->codes->blocks;
    source->format = blocks->format;
    return (search->columns % blocks->items == 0 || misshapen(search, source->codes)) &&
           check_shape(search, source->codes, source->slab_rows,
                       search->columns / blocks->items * blocks->bytes) &&
           (!find_part(search->tensors, search->name, "scale") || use_factors(search, take(search, "scale")));
}

/* A patch embedding's filters are the rows of a matrix, with several axes for the columns. */
static bool is_convolution(const struct tensor *codes, const struct shape *shape)
{
    return dtype_is_float(codes->dtype) && shape->axes == 2 && codes->shape.axes > 3 &&
           codes->shape.sizes[0] == shape->sizes[0] && shape_items(&codes->shape) == shape_items(shape);
}

bool source_find(const struct tensors *tensors, const json_t *quantization, const char *name,
                 const struct shape *shape, struct quant_source *source)
{
    struct tensor_search search = {tensors, quantization, name, *shape, shape_back(shape, 1), source};
    struct tensor *codes = source_codes(tensors, name);
    if (!codes)
        return failure("tensor %s.weight is missing", name);
    codes->used = true;
    *source = (struct quant_source){.codes = codes,
                                    .rows = shape_back(shape, 3) * shape_back(shape, 2),
                                    .slab_rows = shape_back(shape, 2),
                                    .block_rows = 1};
    /* These serve engines that quantise activations with a fixed scale. Ours are finer. */
    static const char *const unneeded[] = {"input_scale",      "input_global_scale", "input_zero_point",
                                           "input_scale_ub",   "activation_scale",   "output_scale",
                                           "output_zero_point"};
    for (size_t i = 0; i < COUNT_OF(unneeded); i++)
        take(&search, unneeded[i]);
    if (codes == find_part(tensors, name, "qweight"))
        return find_awq_gptq(&search);

    if (codes->shape.axes == shape->axes + 1 && codes == find_part(tensors, name, "blocks")) {
        codes->shape.axes--; /* a row's blocks follow each other */
        codes->shape.sizes[shape->axes - 1] *= codes->shape.sizes[shape->axes];
    }

    /* llama.cpp drops the first axes where they have one item. */
    if (codes->shape.axes < shape->axes && shape_back(shape, codes->shape.axes + 1) == 1)
        codes->shape = shape->axes == 2 ? SHAPE(1, shape_back(&codes->shape, 1))
                                        : SHAPE(shape_back(&codes->shape, 3), shape_back(&codes->shape, 2),
                                                shape_back(&codes->shape, 1));
    if (codes->blocks)
        return find_blocks(&search);

    if (is_convolution(codes, shape)) {
        source->format = format_of_floats(codes->dtype);
        source->lines = search.columns / shape_back(&codes->shape, 1);
        return true;
    }

    bool ok = true, signed_fp4 = codes->dtype == DTYPE_I8 && find_part(tensors, name, "scale");
    if (dtype_is_float(codes->dtype))
        source->format = format_of_floats(codes->dtype);
    else
        ok = codes->dtype == DTYPE_U32                ? find_mlx(&search)
             : codes->dtype == DTYPE_U8 || signed_fp4 ? find_fp4(&search)
             : codes->dtype == DTYPE_I32              ? find_integers(&search)
             : codes->dtype == DTYPE_E4M3             ? find_fp8(&search)
                                                      : wrong_type(codes);
    size_t row_bytes = format_code_bytes(&source->format, search.columns);
    return ok && (row_bytes % dtype_size(codes->dtype) == 0 || misshapen(&search, codes)) &&
           check_shape(&search, codes, source->slab_rows, row_bytes / dtype_size(codes->dtype));
}

/* The row of a tensor that has one for every `unit` rows of each slab. */
static size_t coarse_row(const struct quant_source *source, size_t row, size_t unit)
{
    return row / source->slab_rows * divide_up(source->slab_rows, unit) + row % source->slab_rows / unit;
}

/* The same for a run of rows, with all of each. */
static struct byte_region coarse_region(const struct quant_source *source, const struct tensor *tensor,
                                        struct extent rows, size_t unit)
{
    struct byte_region region = tensor_region(tensor);
    region.rows =
        (struct extent){coarse_row(source, rows.first, unit), coarse_row(source, rows.end - 1, unit) + 1};
    return region;
}

static struct byte_region fine_region(const struct tensor *tensor, struct extent rows, size_t first_byte,
                                      size_t end_byte)
{
    struct byte_region region = tensor_region(tensor);
    region.rows = rows;
    region.bytes = (struct extent){first_byte, end_byte};
    return region;
}

/* The stored rows among which these are. */
static struct extent stored_extent(const struct quant_source *source, struct extent rows)
{
    size_t width = source->interleaved;
    if (width && rows.first / (width / 2) != (rows.end - 1) / (width / 2))
        return (struct extent){rows.first - rows.first % width, round_up(rows.end, width)};
    return (struct extent){interleaved_row(rows.first, width), interleaved_row(rows.end - 1, width) + 1};
}

void source_locate(const struct quant_source *source, struct extent rows, struct extent columns,
                   struct byte_region regions[static SOURCE_TENSORS])
{
    if (source->layout != LAYOUT_ROWS) {
        awq_gptq_locate(source, rows, columns, regions);
        return;
    }
    const struct format *format = &source->format;
    size_t first_scale = format_scale_bytes(format, columns.first - columns.first % larger(format->group, 1));
    size_t end_scale = format_scale_bytes(format, columns.end);
    memset(regions, 0, SOURCE_TENSORS * sizeof *regions);
    rows = stored_extent(source, rows);
    struct extent down = rows, across = columns;
    if (source->transposed) {
        size_t width = shape_back(&source->codes->shape, 1), slab = rows.first / width;
        down =
            (struct extent){slab * source->slab_rows + columns.first, slab * source->slab_rows + columns.end};
        across = (struct extent){rows.first - slab * width, rows.end - slab * width};
    }
    const struct block_type *blocks = source->codes->blocks;
    regions[SOURCE_CODES] =
        blocks ? fine_region(source->codes, down, across.first / blocks->items * blocks->bytes,
                             divide_up(across.end, blocks->items) * blocks->bytes)
               : fine_region(source->codes, down, format_code_bytes(format, across.first),
                             format_code_bytes(format, across.end));
    if (source->lines) {
        regions[SOURCE_CODES] = tensor_region(source->codes);
        regions[SOURCE_CODES].rows = (struct extent){rows.first * source->lines, rows.end * source->lines};
    }
    if (source->scales)
        regions[SOURCE_SCALES] = source->block_rows == 1
                                     ? fine_region(source->scales, rows, first_scale, end_scale)
                                     : coarse_region(source, source->scales, rows, source->block_rows);
    if (source->offsets)
        regions[SOURCE_OFFSETS] = format->offset == OFFSET_BIAS
                                      ? fine_region(source->offsets, rows, first_scale, end_scale)
                                      : coarse_region(source, source->offsets, rows, 32 / format->bits);
    if (source->factors)
        regions[SOURCE_FACTORS] = tensor_region(source->factors);
}

/* Into rows that are as wide as the tensor's. */
static bool read_region(const struct tensor *tensor, const struct byte_region *region, uint8_t *rows)
{
    return shard_read(tensor->shard, region, rows + region->bytes.first, region->stride);
}

static bool read_block_scales(const struct quant_source *source, size_t first, struct rows *rows)
{
    size_t size = format_scale_bytes(&source->format, rows->columns);
    for (size_t i = 0; i < rows->count; i++) {
        size_t row = coarse_row(source, first + i, source->block_rows);
        if (i > 0 && row == coarse_row(source, first + i - 1, source->block_rows))
            memcpy(rows->scales + i * size, rows->scales + (i - 1) * size, size);
        else if (!tensor_read(source->scales, row * size, rows->scales + i * size, size))
            return false;
    }
    return true;
}

static bool read_zero_points(const struct quant_source *source, size_t first, struct rows *rows)
{
    size_t size = format_offset_bytes(&source->format, rows->columns), bits = source->format.bits;
    /* Zero points are packed down the rows: a word holds those of one group in neighbouring rows. */
    uint32_t *words = allocate(size, sizeof *words);
    bool ok = words;
    for (size_t i = 0; ok && i < rows->count; i++) {
        size_t place = (first + i) % source->slab_rows % (32 / bits), bytes = size * sizeof *words;
        if (i == 0 || place == 0)
            ok = tensor_read(source->offsets, coarse_row(source, first + i, 32 / bits) * bytes, words, bytes);
        for (size_t group = 0; group < size; group++)
            rows->offsets[i * size + group] = words[group] >> (place * bits) & ((1u << bits) - 1);
    }
    free(words);
    return ok;
}

static bool read_factors(const struct quant_source *source, size_t first, struct rows *rows)
{
    size_t share = source->rows / shape_items(&source->factors->shape), start = first / share;
    float stored[BATCH_ROWS];
    if (!tensor_read_floats(source->factors, start, (first + rows->count - 1) / share + 1 - start, stored))
        return false;
    for (size_t i = 0; i < rows->count; i++) {
        float value = stored[(first + i) / share - start];
        rows->factors[i] = source->factor_form == FACTOR_INVERSE   ? 1 / value
                           : source->factor_form == FACTOR_LARGEST ? nvfp4_factor(value)
                                                                   : value;
    }
    return true;
}

static bool read_transposed(const struct quant_source *source, const struct byte_region *region, size_t first,
                            struct rows *rows)
{
    size_t size = dtype_size(source->codes->dtype), columns = extent_size(region->rows),
           pitch = extent_size(region->bytes);
    uint8_t *stored = allocate(columns, pitch);
    bool ok = stored && shard_read(source->codes->shard, region, stored, pitch);
    for (size_t row = 0; ok && row < rows->count; row++) {
        size_t place =
            interleaved_row(first + row, source->interleaved) * size % region->stride - region->bytes.first;
        for (size_t i = 0; i < columns; i++)
            memcpy(rows->codes + (row * rows->columns + region->rows.first % source->slab_rows + i) * size,
                   stored + i * pitch + place, size);
    }
    free(stored);
    return ok;
}

/* Reads the region at once, and keeps `count` of its rows. */
static bool read_interleaved(const struct quant_source *source, const struct tensor *tensor,
                             const struct byte_region *region, size_t first, size_t count, uint8_t *rows)
{
    size_t pitch = extent_size(region->bytes);
    uint8_t *stored = allocate(extent_size(region->rows), pitch);
    bool ok = stored && shard_read(tensor->shard, region, stored, pitch);
    for (size_t i = 0; ok && i < count; i++)
        memcpy(rows + i * region->stride + region->bytes.first,
               stored + (interleaved_row(first + i, source->interleaved) - region->rows.first) * pitch,
               pitch);
    free(stored);
    return ok;
}

static bool read_blocks(const struct quant_source *source, const struct byte_region *region, size_t first,
                        struct rows *rows)
{
    const struct block_type *blocks = source->codes->blocks;
    size_t pitch = extent_size(region->bytes), column = region->bytes.first / blocks->bytes * blocks->items;
    uint8_t *stored = allocate(extent_size(region->rows), pitch);
    bool ok = stored && shard_read(source->codes->shard, region, stored, pitch);
    for (size_t i = 0; ok && i < rows->count; i++)
        blocks_to_row(blocks,
                      stored + (interleaved_row(first + i, source->interleaved) - region->rows.first) * pitch,
                      pitch / blocks->bytes, rows, i, column);
    free(stored);
    return ok && (!source->factors || read_factors(source, first, rows));
}

bool source_read(const struct quant_source *source, size_t first, struct extent columns, struct rows *rows)
{
    struct byte_region regions[SOURCE_TENSORS];
    source_locate(source, (struct extent){first, first + rows->count}, columns, regions);
    if (source->codes->blocks)
        return read_blocks(source, &regions[SOURCE_CODES], first, rows);
    if (source->transposed)
        return read_transposed(source, &regions[SOURCE_CODES], first, rows);
    if (source->interleaved)
        return read_interleaved(source, source->codes, &regions[SOURCE_CODES], first, rows->count,
                                rows->codes) &&
               (!source->scales || read_interleaved(source, source->scales, &regions[SOURCE_SCALES], first,
                                                    rows->count, rows->scales));
    return read_region(source->codes, &regions[SOURCE_CODES], rows->codes) &&
           (!source->scales ||
            (source->block_rows == 1 ? read_region(source->scales, &regions[SOURCE_SCALES], rows->scales)
                                     : read_block_scales(source, first, rows))) &&
           (!source->offsets || (source->format.offset == OFFSET_BIAS
                                     ? read_region(source->offsets, &regions[SOURCE_OFFSETS], rows->offsets)
                                     : read_zero_points(source, first, rows))) &&
           (!source->factors || read_factors(source, first, rows));
}
