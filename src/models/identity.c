#include "models/identity.h"

#include "base/random.h"

/* The tensors share so many pieces, and each has at least one. */
enum { PIECES = 8192, PIECE_BYTES = 4096 };

/* Tools and people change these without making another model. */
static const char *const incidental[] = {"_name_or_path", "transformers_version", "eos_token_id"};

static bool is_incidental(const char *key)
{
    for (size_t i = 0; i < COUNT_OF(incidental); i++)
        if (strcmp(key, incidental[i]) == 0)
            return true;
    return false;
}

static uint64_t hash_json(json_t *value)
{
    if (json_is_string(value))
        return hash_bytes('"', json_string_value(value), json_string_length(value));
    if (json_is_number(value)) {
        double number = json_number_value(value);
        return hash_bytes('0', &number, sizeof number);
    }
    uint64_t hash = json_is_true(value) ? 't' : json_is_false(value) ? 'f' : 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        hash = random_bits(hash, hash_json(json_array_get(value, i)));
    for (void *entry = json_object_iter(value); entry; entry = json_object_iter_next(value, entry)) {
        const char *key = json_object_iter_key(entry);
        if (!is_incidental(key))
            hash += hash_bytes(hash_json(json_object_iter_value(entry)), key, strlen(key));
    }
    return hash;
}

/* The pieces are evenly spaced from the tensor's end, where added tokens are, to its start. */
static bool hash_tensor(const struct tensor *tensor, size_t most_pieces, uint64_t *hash)
{
    uint8_t piece[PIECE_BYTES];
    size_t size = smaller(tensor->size, sizeof piece);
    size_t pieces = smaller(divide_up(tensor->size, sizeof piece), most_pieces);
    *hash = hash_bytes(tensor->size, tensor->name, strlen(tensor->name));
    for (size_t i = 0; i < pieces; i++) {
        uint64_t last = tensor->size - size;
        if (!tensor_read(tensor, last - last * i / larger(pieces - 1, 1), piece, size))
            return false;
        *hash = hash_bytes(*hash, piece, size);
    }
    return true;
}

bool model_identify(const struct model *model, struct identity *identity)
{
    const struct tensors *tensors = &model->checkpoint.tensors;
    *identity = (struct identity){.config = hash_json(model->config)};
    for (size_t i = 0; i < tensors->count; i++) {
        uint64_t hash;
        if (!hash_tensor(&tensors->items[i], divide_up(PIECES, tensors->count), &hash))
            return false;
        identity->weights += hash;
    }
    return true;
}
