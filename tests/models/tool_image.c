/* tool_image [MODEL] decodes the files that the lines of stdin name, and with a model also preprocesses them.
 * It writes FILE.rgb, and prints a line of JSON with its shape, or with the error. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "image/decode.h"
#include "models/images.h"
#include "models/vision/image_processor.h"

static json_t *write_frames(const char *path, const uint8_t *pixels, size_t frames, size_t height,
                            size_t width)
{
    char *name = format_text("%s.rgb", path);
    bool ok = name && file_write(name, pixels, frames * height * width * CHANNELS);
    free(name);
    return ok ? json_pack("{s:[i,i,i,i]}", "shape", (int)frames, (int)height, (int)width, CHANNELS) : NULL;
}

static json_t *process(const struct tower *tower, const char *path)
{
    struct buffer file = {0};
    struct bitmap bitmap = {0};
    struct image image = {0};
    json_t *result = NULL;
    bool ok = file_read_bytes(path, LARGEST_IMAGE_FILE, &file) &&
              image_decode((const uint8_t *)file.data, file.size, &bitmap);
    if (ok && !tower)
        result = write_frames(path, bitmap.pixels, 1, bitmap.height, bitmap.width);
    else if (ok && image_preprocess(tower, &bitmap, SIZE_MAX, &image))
        result = write_frames(path, image.pixels, image_frames(&image), image.rows * tower_token_side(tower),
                              image.columns * tower_token_side(tower));
    image_free(&image);
    bitmap_free(&bitmap);
    buffer_free(&file);
    return result ? result : json_pack("{s:s}", "error", error_message());
}

int main(int argc, char **argv)
{
    struct model *model = argc > 1 ? model_open(&(struct model_source){argv[1], .random = false}) : NULL;
    if (argc > 1 && !(model && model_add_tower(model, 0) && model_check_tower(model))) {
        fprintf(stderr, "%s\n", error_message());
        return 1;
    }
    for (char path[4096]; fgets(path, sizeof path, stdin);) {
        path[strcspn(path, "\n")] = 0;
        json_t *result = process(model ? model->tower : NULL, path);
        char *line = json_dumps(result, JSON_COMPACT);
        puts(line);
        free(line);
        json_decref(result);
    }
    model_close(model);
    return 0;
}
