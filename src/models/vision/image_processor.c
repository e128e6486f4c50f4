#include "models/vision/image_processor.h"

#include <sodium.h>

static bool resize_to(const struct tower *tower, struct bitmap *bitmap, struct image_size size)
{
    struct bitmap resized;
    if (size.width == bitmap->width && size.height == bitmap->height)
        return true;
    if (!bitmap_resize(bitmap, size.width, size.height, tower->filter, &resized))
        return false;
    bitmap_free(bitmap);
    *bitmap = resized;
    return true;
}

/* The references refuse a very narrow image, or exceed their limits with it. We squeeze its longer side. */
static struct image_size within_limits(const struct tower *tower, struct image_size size, size_t most_tokens)
{
    size_t unit = tower_token_side(tower), longest = LONGEST_IMAGE_SIDE / unit;
    size_t columns = larger(size.width / unit, 1), rows = larger(size.height / unit, 1);
    size_t *longer = columns >= rows ? &columns : &rows, *shorter = columns >= rows ? &rows : &columns;
    *shorter = smaller(*shorter, most_tokens);
    *longer = smaller(smaller(*longer, most_tokens / *shorter), longest);
    return (struct image_size){columns * unit, rows * unit};
}

static bool cut_tiles(const struct tower *tower, struct bitmap *bitmap, struct image *image)
{
    size_t side = tower->tile_side, line = side * CHANNELS;
    image->tile_rows = bitmap->height / side;
    image->tile_columns = bitmap->width / side;
    uint8_t *next = image->pixels = allocate(image_frames(image), side * line);
    for (size_t tile = 0; next && tile + 1 < image_frames(image); tile++)
        for (size_t y = 0; y < side; y++, next += line)
            memcpy(
                next,
                bitmap_at(bitmap, tile % image->tile_columns * side, tile / image->tile_columns * side + y),
                line);
    return next && resize_to(tower, bitmap, (struct image_size){side, side}) &&
           memcpy(next, bitmap->pixels, side * line);
}

static bool make_frames(const struct tower *tower, struct bitmap *bitmap, size_t most_tokens,
                        struct image *image)
{
    const struct tower_family *family = tower->family;
    struct image_size size = {bitmap->width, bitmap->height};
    if (family->prescale && !resize_to(tower, bitmap, size = family->prescale(tower, size, most_tokens)))
        return false;
    size = family->fit(tower, size, most_tokens);
    if (!resize_to(tower, bitmap, tower->tile_side ? size : within_limits(tower, size, most_tokens)))
        return false;
    if (tower->tile_side && larger(size.width, size.height) > tower->tile_side)
        return cut_tiles(tower, bitmap, image);
    image->pixels = bitmap->pixels;
    bitmap->pixels = NULL;
    return true;
}

static bool compute_digest(struct image *image, size_t frame_bytes)
{
    const uint64_t sizes[] = {image->rows, image->columns, image->tile_rows, image->tile_columns};
    return (sodium_init() >= 0 && crypto_generichash(image->digest, sizeof image->digest, image->pixels,
                                                     image_frames(image) * frame_bytes,
                                                     (const uint8_t *)sizes, sizeof sizes) == 0) ||
           failure("cannot start libsodium");
}

bool image_preprocess(const struct tower *tower, struct bitmap *bitmap, size_t most_tokens,
                      struct image *image)
{
    *image = (struct image){0};
    bool ok = make_frames(tower, bitmap, smaller(most_tokens, tower->most_tokens), image);
    image->rows = bitmap->height / tower_token_side(tower);
    image->columns = bitmap->width / tower_token_side(tower);
    ok = ok && compute_digest(image, bitmap_bytes(bitmap));
    bitmap_free(bitmap);
    if (!ok)
        image_free(image);
    return ok;
}

void image_free(struct image *image)
{
    deallocate(image->pixels);
    image->pixels = NULL;
}

size_t tower_frame_tokens(const struct tower *tower, size_t most_tokens)
{
    size_t side = tower->tile_side / tower_token_side(tower);
    return side ? side * side : most_tokens;
}

struct patch_grid patch_grid_of(const struct tower *tower, const struct image *image)
{
    size_t rows = image->rows * tower->merge, columns = image->columns * tower->merge;
    return (struct patch_grid){rows, columns, tower->window ? tower->window : larger(rows, columns)};
}

size_t patch_grid_order(struct patch_grid grid, struct multimodal_row *places, struct seq_chunk *chunks)
{
    size_t count = 0;
    for (size_t top = 0; top < grid.rows; top += grid.window)
        for (size_t left = 0; left < grid.columns; left += grid.window) {
            size_t height = smaller(grid.window, grid.rows - top),
                   width = smaller(grid.window, grid.columns - left);
            chunks[count++] = (struct seq_chunk){.count = height * width};
            for (size_t i = 0; i < height * width; i++)
                *places++ = (struct multimodal_row){.position_ids = {0, top + i / width, left + i % width}};
        }
    return count;
}

static void write_pixels(const struct tower *tower, const struct bitmap *frame, struct patch_place place,
                         float *out)
{
    const struct patch_strides *strides = &tower->strides;
    for (size_t y = 0; y < tower->patch; y++)
        for (size_t x = 0; x < tower->patch; x++) {
            const uint8_t *pixel =
                bitmap_at(frame, place.column * tower->patch + x, place.row * tower->patch + y);
            for (size_t time = 0; time < tower->repeats; time++)
                for (size_t channel = 0; channel < CHANNELS; channel++)
                    out[time * strides->time + channel * strides->channel + y * strides->row +
                        x * strides->column] =
                        (float)pixel[channel] * tower->scales[channel] + tower->shifts[channel];
        }
}

void image_write_patches(const struct tower *tower, const struct image *image, size_t frame,
                         const struct multimodal_row *places, float *input)
{
    struct patch_grid grid = patch_grid_of(tower, image);
    struct bitmap bitmap = {grid.columns * tower->patch, grid.rows * tower->patch, image->pixels};
    bitmap.pixels += frame * bitmap_bytes(&bitmap);
    for (size_t i = 0; i < grid.rows * grid.columns; i++, input += 2 * tower->taps) {
        const uint32_t *ids = places[i].position_ids;
        struct patch_place place = {ids[AXIS_ROW], ids[AXIS_COLUMN], grid.rows, grid.columns};
        write_pixels(tower, &bitmap, place, input);
        input += tower_patch_items(tower);
        if (!tower->taps)
            continue;
        struct position_taps taps = tower->family->find_taps(tower, place);
        memcpy(input, taps.rows, tower->taps * sizeof *input);
        memcpy(input + tower->taps, taps.weights, tower->taps * sizeof *input);
    }
}

void image_merge_patches(const struct tower *tower, const struct image *image,
                         const struct multimodal_row *places, const float *states, float *merged)
{
    size_t merge = tower->merge, each = merge * merge, hidden = tower->hidden;
    for (size_t i = 0; i < image->rows * image->columns * each; i++, states += hidden) {
        size_t row = places[i].position_ids[AXIS_ROW], column = places[i].position_ids[AXIS_COLUMN];
        size_t member = row % merge * merge + column % merge;
        float *token = merged + (row / merge * image->columns + column / merge) * each * hidden;
        for (size_t item = 0; item < hidden; item++)
            token[tower->merges_by_channel ? item * each + member : member * hidden + item] = states[item];
    }
}
