#include "models/fingerprint.h"

#include <stdlib.h>

#include "base/random.h"
#include "models/draft_head.h"

/* The tensors share so many pieces, and each has at least one. */
enum { PIECES = 8192, PIECE_BYTES = 4096 };
enum { GLANCED_TENSORS = 256 };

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
    for (json_entry *entry = json_first(value); entry; entry = json_next(entry)) {
        const char *key = json_key(entry);
        if (!is_incidental(key))
            hash += hash_bytes(hash_json(json_value(entry)), key, strlen(key));
    }
    return hash;
}

struct file_sample {
    size_t pieces, size; /* of each piece */
};

static struct file_sample sample_of(const struct tensor *tensor, size_t most_pieces)
{
    return (struct file_sample){smaller(divide_up(tensor->size, PIECE_BYTES), most_pieces),
                                smaller(tensor->size, PIECE_BYTES)};
}

/* The pieces are evenly spaced from the tensor's end, where added tokens are, to its start. */
static uint64_t piece_offset(const struct tensor *tensor, struct file_sample sample, size_t index)
{
    uint64_t last = tensor->size - sample.size;
    return last - last * index / larger(sample.pieces - 1, 1);
}

static bool want_pieces(const struct tensor *tensor, size_t most_pieces, struct byte_regions *wanted)
{
    struct file_sample sample = sample_of(tensor, most_pieces);
    for (size_t i = 0; i < sample.pieces; i++)
        if (!tensor_want(tensor, piece_offset(tensor, sample, i), sample.size, wanted))
            return false;
    return true;
}

static bool add_hash(const struct tensor *tensor, size_t most_pieces, uint64_t *sum)
{
    uint8_t piece[PIECE_BYTES];
    struct file_sample sample = sample_of(tensor, most_pieces);
    uint64_t hash = hash_bytes(tensor->size, tensor->name, strlen(tensor->name));
    for (size_t i = 0; i < sample.pieces; i++) {
        if (!tensor_read(tensor, piece_offset(tensor, sample, i), piece, sample.size))
            return false;
        hash = hash_bytes(hash, piece, sample.size);
    }
    *sum += hash;
    return true;
}

/* These two are of every `step`th tensor. */
static bool want_tensors(const struct tensors *tensors, size_t step, size_t most_pieces,
                         struct byte_regions *wanted)
{
    for (size_t i = 0; i < tensors->count; i += step)
        if (!want_pieces(&tensors->items[i], most_pieces, wanted))
            return false;
    return true;
}

static bool add_hashes(const struct checkpoint *checkpoint, size_t step, size_t most_pieces, uint64_t *sum)
{
    const struct tensors *tensors = &checkpoint->tensors;
    struct byte_regions wanted = {0};
    bool ok = checkpoint->random ||
              (want_tensors(tensors, step, most_pieces, &wanted) && store_obtain(checkpoint->store, &wanted));
    free(wanted.items);
    for (size_t i = 0; ok && i < tensors->count; i += step)
        ok = add_hash(&tensors->items[i], most_pieces, sum);
    return ok;
}

static size_t pieces_for_each(const struct model *model)
{
    return divide_up(PIECES, larger(model->checkpoint.tensors.count, 1));
}

bool model_identify(const struct model *model, struct identity *identity)
{
    const struct adapter *adapter = model_store(model, STORE_ADAPTER) ? model->root.adapter : NULL;
    *identity = (struct identity){hash_json(model->config), adapter ? hash_json(adapter->config) : 0};
    return add_hashes(&model->checkpoint, 1, pieces_for_each(model), &identity->weights) &&
           (!adapter || add_hashes(&adapter->checkpoint, 1, pieces_for_each(model), &identity->weights));
}

bool model_want_sample(const struct model *model, struct byte_regions *wanted)
{
    return want_tensors(&model->checkpoint.tensors, 1, pieces_for_each(model), wanted);
}

bool model_quick_fingerprint(const struct model *model, uint64_t *hash)
{
    /* A step with a factor in common with a layer's count of tensors would never see some kinds. */
    size_t step = model->checkpoint.tensors.count / GLANCED_TENSORS + 1;
    while (step % 2 == 0 || step % 3 == 0)
        step++;
    *hash = hash_json(model->config);
    return add_hashes(&model->checkpoint, step, 2, hash);
}

uint64_t model_hash_configs(const struct model *model)
{
    const struct adapter *adapter = model_store(model, STORE_ADAPTER) ? model->root.adapter : NULL;
    const struct draft_head *head = model->speculator.head;
    return random_bits(random_bits(hash_json(model->config), adapter ? hash_json(adapter->config) : 0),
                       head ? hash_json(head->config) : 0);
}
