#include "cli/images.h"

#include "base/json_fields.h"
#include "cli/confinement.h"
#include "image/decode.h"
#include "image/source.h"

bool images_add(json_t *images, const char *source)
{
    struct buffer file = {0};
    struct bitmap bitmap = {0};
    bool ok = confine_file("an image") &&
              image_source_read(source, &(struct image_access){true, .any_file = true}, &file) &&
              image_decode((const uint8_t *)file.data, file.size, &bitmap) &&
              list_add(images, json_pack("{s:o}", "source", image_data_url(&file)));
    bitmap_free(&bitmap);
    buffer_free(&file);
    return ok || failure_within("the image %.300s", source);
}

json_t *images_read(const struct words *sources)
{
    json_t *images = json_new_array();
    for (size_t i = 0; i < sources->count; i++)
        if (!images_add(images, sources->items[i])) {
            json_decref(images);
            return NULL;
        }
    return images;
}

bool images_attach(json_t *request, const json_t *images)
{
    const json_t *messages = json_member(request, "messages");
    json_t *message = json_array_get(messages, json_array_size(messages) - 1);
    if (json_array_size(images) == 0)
        return true;
    json_t *parts = json_new_array(), *text = json_member(message, "content");
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(images); i++)
        ok = list_add(parts, json_pack("{s:s, s:O}", "type", "image", "url",
                                       json_member(json_array_get(images, i), "source")));
    ok = ok && list_add(parts, json_pack("{s:s, s:O}", "type", "text", "text", text));
    field_set(message, "content", parts);
    return ok;
}
