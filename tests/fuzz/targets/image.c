/* Sections: an image file; and to preprocess and encode it, config.json and the image processor's config.
 *
 * The file is a data URL, or a JSON list of its bytes and texts. In a PNG file the checksums are then mended,
 * or no changed chunk would be read. */
#include <stdlib.h>

#include "base/memory_tracker.h"
#include "fuzz/harness.h"
#include "image/decode.h"
#include "image/source.h"
#include "models/vision/image_processor.h"
#include "plan/tower_memory.h"
#include "worker/image_encoder.h"

enum { MOST_BYTES = 4 << 20, MOST_WALKED = 1000, MOST_PATCHES = 256 };

static void flatten(const json_t *value, struct buffer *file)
{
    if (json_is_integer(value))
        buffer_append(file, &(uint8_t){json_integer_value(value)}, 1);
    buffer_append(file, json_string_value(value), json_string_length(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        flatten(json_array_get(value, i), file);
}

static void mend_checksums(uint8_t *file, size_t size)
{
    for (size_t chunk = 8, end; chunk + 12 <= size; chunk = end + 4) {
        end = chunk + 8 + (file[chunk + 2] << 8 | file[chunk + 3]);
        uint32_t crc = UINT32_MAX;
        for (size_t bit = 8 * (chunk + 4); end + 4 <= size && bit < 8 * end; bit++)
            crc = crc >> 1 ^ ((crc ^ file[bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
        for (size_t i = 0; end + 4 <= size && i < 4; i++)
            file[end + i] = ~crc >> (24 - 8 * i);
    }
}

/* From a copy with no spare room, so that reading past its end is seen. */
static bool decode(struct span section, struct bitmap *bitmap)
{
    json_t *list = section_json(section);
    struct buffer file = {0};
    flatten(list, &file);
    bool ok = list || attempt(image_source_read(section.data, &(struct image_access){0}, &file));
    uint8_t *exact = allocate(larger(file.size, 1), 1);
    require(exact);
    if (file.size)
        memcpy(exact, file.data, file.size);
    if (file.size && exact[0] == 0x89)
        mend_checksums(exact, file.size);
    ok = ok && attempt(image_decode(exact, file.size, bitmap));
    require(ok ? bitmap->pixels && bitmap_check_size(bitmap->width, bitmap->height) : !bitmap->pixels);
    deallocate(exact);
    buffer_free(&file);
    json_decref(list);
    return ok;
}

static void encode(const struct tower *tower, const struct image *image)
{
    const struct device_traits traits = {DEVICE_CPU, 1, 16, false};
    struct tower_memory memory;
    struct subgraph parts[TOWER_PARTS];
    if (tower->graph->count > MOST_WALKED ||
        image_tokens(image) * tower->merge * tower->merge > MOST_PATCHES ||
        !attempt(tower_memory_of(tower, &traits, image_tokens(image), &memory)) ||
        tower_memory_total(&memory) > MOST_BYTES)
        return;
    struct image_encoder *encoder = NULL;
    struct image_encoding encoding = {0};
    if (attempt(tower_trace(tower, parts)) &&
        attempt(encoder = image_encoder_create(tower, parts, &(struct device_settings){.threads = 1})))
        while (!image_is_encoded(&encoding, image) &&
               attempt(image_encoder_advance(encoder, image, 0, &encoding)))
            continue;
    image_encoding_free(&encoding);
    image_encoder_free(encoder);
    for (size_t i = 0; i < TOWER_PARTS; i++)
        subgraph_free(&parts[i]);
}

static bool preprocess(const struct tower *tower, struct bitmap *bitmap, size_t most_tokens,
                       struct image *image)
{
    struct tokens tokens = {0};
    if (!attempt(image_preprocess(tower, bitmap, most_tokens, image)))
        return false;
    require(image->rows > 0 && image->columns > 0);
    require(image_tokens(image) <= larger(most_tokens, tower_frame_tokens(tower, most_tokens)));
    if (attempt(tower->family->write_tokens(&(struct image_markup){tower, NULL, &tokens}, image)))
        require(tokens.count >= image_tokens(image));
    tokens_free(&tokens);
    return true;
}

bool fuzz_image(const struct input *input)
{
    struct bitmap bitmap = {0};
    struct image image = {0};
    struct model *model = NULL;
    scratch_put("config.json", input->sections[1]);
    scratch_put("preprocessor_config.json", input->sections[2]);
    bool ok = input->count == 1 ||
              (attempt(model = model_open(&(struct model_source){scratch_folder(), .random = true})) &&
               attempt(model_add_tower(model, 0)) && attempt(model_check_tower(model)));
    /* As the server bounds a request's memory. */
    struct memory_pool pool = {.limit = MOST_BYTES};
    struct memory_tracker tracker = {.pool = &pool};
    memory_tracker_enter(&tracker);
    ok = ok && decode(input->sections[0], &bitmap) &&
         (!model || preprocess(model->tower, &bitmap, 1 + input->seed % 40, &image));
    memory_tracker_enter(NULL);
    memory_tracker_close(&tracker);
    if (ok && model)
        encode(model->tower, &image);
    image_free(&image);
    bitmap_free(&bitmap);
    model_close(model);
    return ok;
}
