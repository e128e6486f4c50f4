#include "weights/export_verbatim.h"

#include <fnmatch.h>
#include <stdlib.h>

enum { BLOCK_BYTES = 4 << 20 };

static bool matches(const struct tensor *tensor, const char *const *patterns)
{
    while (*patterns && fnmatch(*patterns, tensor->key, 0) != 0)
        patterns++;
    return *patterns && tensor->dtype != DTYPE_OTHER;
}

static bool copy_tensor(const struct safetensors_writer *writer, const struct tensor *tensor, uint64_t offset,
                        void *block)
{
    for (uint64_t done = 0; done < tensor->size; done += BLOCK_BYTES) {
        size_t size = smaller(tensor->size - done, BLOCK_BYTES);
        if (!tensor_read(tensor, done, block, size) || !safetensors_write(writer, offset + done, block, size))
            return false;
    }
    return true;
}

bool export_verbatim(const struct tensors *tensors, const char *const *patterns, const char *path)
{
    struct safetensors_writer writer = {0};
    uint64_t *offsets = allocate(tensors->count, sizeof *offsets);
    void *block = allocate(BLOCK_BYTES, 1);
    bool ok = offsets && block;
    for (size_t i = 0; ok && i < tensors->count; i++) {
        const struct tensor *tensor = &tensors->items[i];
        ok = !matches(tensor, patterns) ||
             safetensors_declare(&writer, tensor->name, tensor->dtype, &tensor->shape, &offsets[i]);
    }
    ok = ok && safetensors_begin(&writer, path, "pt");
    for (size_t i = 0; ok && i < tensors->count; i++)
        ok = !matches(&tensors->items[i], patterns) ||
             copy_tensor(&writer, &tensors->items[i], offsets[i], block);
    free(offsets);
    free(block);
    return safetensors_close(&writer, ok);
}
