/* A GGUF file's header as nested JSON lists. A string has its length before it, an integer takes 4 bytes and
 * a real is an F32. An integer alone in a list takes 8. The tensors' bytes follow, and are all the same. A
 * second section is an mmproj. */
#include <stdio.h>
#include <stdlib.h>

#include "base/folder.h"
#include "fuzz/harness.h"
#include "models/images.h"
#include "models/locate.h"
#include "models/model.h"

enum { TENSOR_BYTES = 8192, MOST_ITEMS = 1 << 16 };

static void flatten(const json_t *value, struct buffer *file)
{
    bool is_wide = json_array_size(value) == 1 && json_is_integer(json_array_get(value, 0));
    if (is_wide || json_is_integer(value))
        buffer_append(file, &(json_int_t){json_integer_value(is_wide ? json_array_get(value, 0) : value)},
                      is_wide ? 8 : 4);
    if (json_is_real(value))
        buffer_append(file, &(float){(float)json_number_value(value)}, sizeof(float));
    if (json_is_string(value)) {
        buffer_append(file, &(uint64_t){json_string_length(value)}, sizeof(uint64_t));
        buffer_append(file, json_string_value(value), json_string_length(value));
    }
    for (size_t i = 0; !is_wide && i < json_array_size(value); i++)
        flatten(json_array_get(value, i), file);
}

static bool decode_rows(void *values, size_t matrix, size_t first_row, const struct rows *rows)
{
    (void)matrix, (void)first_row;
    for (size_t row = 0; row < rows->count; row++)
        rows_decode(rows, row, values);
    return true;
}

static void read_all(const struct checkpoint *checkpoint)
{
    static float values[MOST_ITEMS];
    struct pool *pool = pool_create(1);
    require(pool);
    for (const struct weight *weight = checkpoint->weights; weight; weight = weight->next)
        if (weight->columns <= MOST_ITEMS)
            attempt(weight_stream(weight, pool, decode_rows, values));
    for (const struct vector *vector = checkpoint->vectors; vector; vector = vector->next)
        if (shape_items(&vector->shape) <= MOST_ITEMS)
            attempt(vector_read(vector, values));
    pool_free(pool);
}

static void use_tokenizer(const char *folder)
{
    struct tokenizer *tokenizer = NULL;
    struct tokens tokens = {0};
    if (attempt(tokenizer = tokenizer_load(folder)))
        attempt(tokenizer_encode(tokenizer, "ab <s>a", 7, true, &tokens));
    tokens_free(&tokens);
    tokenizer_free(tokenizer);
}

static const char *put_file(const char *name, struct span section)
{
    json_t *header = section_json(section);
    struct buffer file = {0};
    buffer_append_text(&file, "GGUF");
    flatten(header, &file);
    json_decref(header);
    require(buffer_extend(&file, TENSOR_BYTES));
    memset(file.data + file.size - TENSOR_BYTES, 0x3c, TENSOR_BYTES);
    const char *path = scratch_put(name, (struct span){file.data, file.size});
    buffer_free(&file);
    return path;
}

bool fuzz_gguf(const struct input *input)
{
    require(setenv("YOKE_CACHE", scratch_folder(), 1) == 0);
    const char *mmproj = put_file("mmproj.gguf", input->sections[1]);
    require(input->count > 1 || remove(mmproj) == 0);
    const char *path = put_file("model.gguf", input->sections[0]);
    struct store *store;
    struct model *model = NULL;
    char *folder = NULL;
    if (attempt(folder = model_locate(path, HUB_ALL, &store, NULL, NULL))) {
        use_tokenizer(folder);
        if (attempt(model = model_open_with(&(struct model_source){folder, .random = false}, store, NULL)) &&
            attempt(model_add_tower(model, 0)))
            read_all(&model->checkpoint);
        require(tree_remove(folder));
    }
    bool opened = model;
    model_close(model);
    free(folder);
    return opened;
}
