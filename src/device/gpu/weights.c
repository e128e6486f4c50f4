/* A matrix is a sequence of panels of 16 rows, and a panel is
 *
 *     codes    [chunks][a lane's words / V][32 lanes][V], where V is 4, 2 or 1, whichever divides the bits
 *     scales   [groups][8][2], for rows g and g + 8; or [groups][2] if the rows share them
 *     offsets  [groups][8][2]
 *     factors  [16] in F32
 *
 * Lane 4g + c has columns 16c to 16c + 15 of a chunk, from row g and then from row g + 8, as 16 pairs. The
 * two codes of a pair are in the two halves of a word, in planes of 16, 8, 4, 2 and 1 bits. What pads a panel
 * is zero. A panel of the K and IQ types has only its superblocks, as superblocks_transpose leaves them, and
 * any factors. */
#include "device/gpu/weights.h"

#include <stdlib.h>

#include "device/gpu/embedded.h"
#include "device/gpu/queue.h"
#include "weights/block_types.h"

#define SPECIALISED static inline __attribute__((always_inline))

enum { VECTOR_BYTES = 16, WEIGHT_ALIGNMENT = 256, LANE_COLUMNS = 16 };

struct resident {
    struct gpu *gpu;
    const struct weight *weight;
    struct gpu_view view;
};

/* Weights that share a buffer. */
struct weight_table {
    struct weight_table *next;
    struct gpu_buffer *buffer;
    size_t count;
    struct resident residents[];
};

static size_t offset_size(const struct format *format)
{
    return format_offset_bytes(format, 1);
}

struct panel_layout panel_layout_of(const struct weight *weight)
{
    const struct format *format = &weight->format;
    size_t chunks = divide_up(weight->columns, CHUNK), groups = format_groups(format, chunks * CHUNK);
    size_t scales = TILE_ROWS * format_code_bytes(format, chunks * CHUNK);
    size_t offsets =
        scales +
        round_up(groups * (format->shared_scales ? 2 : TILE_ROWS) * dtype_size(format->scale), VECTOR_BYTES);
    size_t factors = offsets + round_up(groups * TILE_ROWS * offset_size(format), VECTOR_BYTES);
    return (struct panel_layout){chunks, scales, offsets, factors,
                                 factors + (format->factored ? TILE_ROWS * sizeof(float) : 0)};
}

size_t gpu_weight_bytes(const struct weight *weight)
{
    return weight_matrices(weight) * divide_up(weight->rows, TILE_ROWS) * panel_layout_of(weight).bytes;
}

/* Once they are loaded, superblocks are bytes with a scale and a bias for every 16. */
static const struct format *define_superblocks(struct buffer *defines, enum superblock_type type)
{
    static const struct format unpacked[] = {
        {CODE_UNSIGNED, 8, 16, DTYPE_F32, OFFSET_BIAS, .factored = false},
        {CODE_UNSIGNED, 8, 16, DTYPE_F32, OFFSET_BIAS, .factored = true}};
    define(defines, "SUPERBLOCK_TYPE", type);
    define(defines, "SUPERBLOCK_ITEMS", superblock_info(type)->items);
    define(defines, "SUPERBLOCK_BYTES", superblock_info(type)->bytes);
    buffer_print(defines, "%s%s%s%s", superblock_types_h, superblock_lanes_h, iq_codebooks_h,
                 superblock_unpack_h);
    return unpacked;
}

void define_format(struct buffer *defines, const struct format *format, size_t terms)
{
    if (format->superblocks)
        format = define_superblocks(defines, format->superblocks) + format->factored;
    static const char *const codes[] = {[CODE_F32] = "F32", "F16", "BF16", "E4M3", "E2M1", "UNSIGNED"};
    static const char *const scales[] = {[DTYPE_F32] = "F32", "F16", "BF16", "E4M3", "E8M0"};
    static const char *const offsets[] = {[OFFSET_NONE] = "NONE", "BIAS", "MIDDLE", "POINT"};
    buffer_print(defines, "#define CODE_%s\n#define SCALE_%s\n#define OFFSET_%s\n", codes[format->code],
                 format->group ? scales[format->scale] : "NONE", offsets[format->offset]);
    define(defines, "BITS", format->bits);
    define(defines, "GROUP", format->group);
    define(defines, "SCALE_BYTES", dtype_size(format->scale));
    define(defines, "SHARED_SCALES", format->shared_scales);
    define(defines, "FACTORED", format->factored);
    define(defines, "TERMS", terms);
}

SPECIALISED uint32_t code_in(const uint8_t *stream, size_t column, size_t bits)
{
    uint32_t window;
    memcpy(&window, stream + column * bits / 8, sizeof window);
    return bits == 32 ? window : window >> column * bits % 8 & ((1u << bits % 32) - 1);
}

/* Adds the 16 codes at the start of `stream` to a lane's words, as the pairs of one of its rows. */
SPECIALISED void pack_pairs(const uint8_t *stream, size_t half, size_t bits, uint32_t *words)
{
#pragma GCC unroll 8
    for (size_t i = 0; i < LANE_COLUMNS / 2; i++) {
        size_t pair = 8 * half + i;
        uint32_t low = code_in(stream, 2 * i, bits), high = code_in(stream, 2 * i + 1, bits);
        if (bits == 32) {
            words[2 * pair] = low;
            words[2 * pair + 1] = high;
        }
        for (size_t width = 16, done = 0; width > 0; done += bits & width, width /= 2)
            if (bits & width)
                words[done + pair * width / 16] |=
                    ((low | high << 16) >> done & ((1u << width) - 1) * 0x10001) << pair * width % 16;
    }
}

SPECIALISED void pack_codes_of(const struct rows *rows, size_t first_row, size_t bits, uint8_t *codes)
{
    size_t stride = format_code_bytes(&rows->format, rows->columns), size = LANE_COLUMNS * bits / 8;
    size_t vector = bits % 4 == 0   ? 4
                    : bits % 2 == 0 ? 2
                                    : 1,
           pieces = divide_up(rows->columns, LANE_COLUMNS);
    for (size_t g = 0; g < 8 && first_row + g < rows->count; g++)
        for (size_t piece = 0; piece < pieces; piece++) {
            uint32_t words[32];
            memset(words, 0, bits * sizeof *words);
#pragma GCC unroll 2
            for (size_t half = 0; half < 2; half++) {
                uint8_t stream[(LANE_COLUMNS + 1) * sizeof(float)];
                size_t row = first_row + g + 8 * half, left = row < rows->count ? stride - piece * size : 0;
                memset(stream, 0, size + sizeof(float));
                if (left >= size)
                    memcpy(stream, rows->codes + row * stride + piece * size, size);
                else if (left)
                    memcpy(stream, rows->codes + row * stride + piece * size, left);
                pack_pairs(stream, half, bits, words);
            }
            size_t first = piece / 4 * bits * WARP_LANES + (4 * g + piece % 4) * vector;
            for (size_t i = 0; i < bits; i += vector)
                memcpy(codes + (first + i * WARP_LANES) * sizeof *words, words + i, vector * sizeof *words);
        }
}

static void pack_codes(const struct rows *rows, size_t first_row, uint8_t *codes)
{
    size_t bits = rows->format.bits;
    if (bits == 4)
        pack_codes_of(rows, first_row, 4, codes);
    else if (bits == 8)
        pack_codes_of(rows, first_row, 8, codes);
    else if (bits == 16)
        pack_codes_of(rows, first_row, 16, codes);
    else if (bits == 32)
        pack_codes_of(rows, first_row, 32, codes);
    else
        pack_codes_of(rows, first_row, smaller(bits, 7), codes);
}

/* Scales or offsets, of `size` bytes each. */
static void pack_groups(const struct rows *rows, size_t first_row, const uint8_t *from, size_t size,
                        bool shared, uint8_t *to)
{
    size_t groups = format_groups(&rows->format, rows->columns), places = shared ? 2 : TILE_ROWS;
    for (size_t place = 0; place < places; place++) {
        size_t row = shared ? 0 : first_row + place / 2 + place % 2 * 8;
        for (size_t group = 0; row < rows->count && group < groups; group++)
            for (size_t byte = 0; byte < size; byte++)
                to[(group * places + place) * size + byte] = from[(row * groups + group) * size + byte];
    }
}

static void pack_panel(const struct panel_layout *layout, const struct rows *rows, size_t first_row,
                       uint8_t *panel)
{
    const struct format *format = &rows->format;
    size_t stride = format_code_bytes(format, rows->columns), size = format_code_bytes(format, 1);
    for (size_t byte = 0; format->superblocks && byte < stride; byte += size)
        superblocks_transpose(format->superblocks, rows->codes + first_row * stride + byte, stride,
                              smaller(TILE_ROWS, rows->count - first_row), TILE_ROWS,
                              panel + byte * TILE_ROWS);
    if (!format->superblocks)
        pack_codes(rows, first_row, panel);
    pack_groups(rows, first_row, rows->scales, dtype_size(format->scale), format->shared_scales,
                panel + layout->scales);
    pack_groups(rows, first_row, rows->offsets, offset_size(format), false, panel + layout->offsets);
    if (format->factored)
        memcpy(panel + layout->factors, rows->factors + first_row,
               smaller(TILE_ROWS, rows->count - first_row) * sizeof(float));
}

static bool upload_batch(void *context, size_t matrix, size_t first_row, const struct rows *rows)
{
    const struct resident *resident = context;
    struct gpu_runtime *runtime = resident->gpu->runtime;
    struct panel_layout layout = panel_layout_of(resident->weight);
    size_t count = divide_up(rows->count, TILE_ROWS);
    size_t first = matrix * divide_up(resident->weight->rows, TILE_ROWS) + first_row / TILE_ROWS;
    uint8_t *panels = allocate(count, layout.bytes);
    for (size_t i = 0; panels && i < count; i++)
        pack_panel(&layout, rows, i * TILE_ROWS, panels + i * layout.bytes);
    bool ok = panels &&
              runtime->calls->write(
                  runtime, view_within(resident->view, first * layout.bytes, count * layout.bytes), panels);
    free(panels);
    return ok && watchdog_advance(resident->gpu->watchdog);
}

static const struct resident *find_resident(const struct gpu *gpu, const struct weight *weight)
{
    for (const struct weight_table *table = gpu->weights; table; table = table->next)
        for (size_t i = 0; i < table->count; i++)
            if (table->residents[i].weight == weight)
                return &table->residents[i];
    return NULL;
}

struct gpu_view gpu_weights_find(const struct gpu *gpu, const struct weight *weight)
{
    const struct resident *resident = find_resident(gpu, weight);
    return resident ? resident->view : (struct gpu_view){0};
}

struct gpu_view gpu_weights_largest_buffer(const struct gpu *gpu)
{
    struct gpu_view largest = {0};
    for (const struct weight_table *table = gpu->weights; table; table = table->next)
        largest = table->buffer && table->buffer->size > largest.size ? view_of(table->buffer) : largest;
    return largest;
}

static bool fill_table(struct gpu *gpu, struct weight_table *table, size_t size)
{
    struct weight_stream *streams = allocate(table->count, sizeof *streams);
    bool ok = streams && gpu_queue_drain(gpu->queue) &&
              (table->buffer = gpu_allocate(gpu, GPU_MEMORY_DEVICE, size, "weights"));
    for (size_t i = 0; ok && i < table->count; i++) {
        table->residents[i].view.buffer = table->buffer;
        streams[i] = (struct weight_stream){table->residents[i].weight, upload_batch, &table->residents[i]};
    }
    ok = ok && weights_stream(streams, table->count, gpu->pool);
    free(streams);
    return ok;
}

static void drop_table(struct gpu *gpu)
{
    struct weight_table *table = gpu->weights;
    gpu->weights = table->next;
    gpu_release(gpu, table->buffer);
    free(table);
}

/* Loads the part's matrices from `place` on, as far as they fit in one buffer, and advances it. */
static bool load_table(struct gpu *gpu, const struct subgraph *part, size_t *place)
{
    struct weight_table *table = allocate(1, sizeof *table + part->count * sizeof *table->residents);
    if (!table)
        return false;
    table->next = gpu->weights;
    gpu->weights = table;
    size_t size = 0, added = 0, limit = gpu->runtime->largest_buffer;
    for (; *place < part->count; ++*place) {
        const struct weight *weight = part->arrays[*place]->weight;
        if (part->arrays[*place] == part->input || !weight || find_resident(gpu, weight))
            continue;
        size_t bytes = gpu_weight_bytes(weight);
        if (limit && size && size + bytes > limit)
            break;
        table->residents[table->count++] = (struct resident){gpu, weight, {NULL, size, bytes}};
        size += round_up(bytes, WEIGHT_ALIGNMENT);
        added += growth_of(weight, bytes);
    }
    bool ok = table->count == 0 || fill_table(gpu, table, size);
    if (!ok || table->count == 0)
        drop_table(gpu);
    gpu->device.info.added_bytes += ok ? added : 0;
    return ok;
}

bool gpu_weights_load(struct device *device, const struct subgraph *part)
{
    for (size_t place = 0; place < part->count;)
        if (!load_table((struct gpu *)device, part, &place))
            return false;
    return true;
}

void gpu_weights_free(struct gpu *gpu)
{
    while (gpu->weights)
        drop_table(gpu);
    gpu->device.info.added_bytes = 0;
}
