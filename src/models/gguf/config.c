/* What the configs of all architectures have. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json_fields.h"
#include "models/gguf/architecture.h"
#include "weights/block_types.h"

enum { LONGEST_KEY = 300, MOST_NUMBERS = 4096 };

json_t *gguf_value(const struct gguf_translation *t, const char *key)
{
    char whole[LONGEST_KEY];
    snprintf(whole, sizeof whole, "%s.%s", t->architecture->name, key);
    return json_member(t->metadata->values, whole);
}

/* A list, which has a value for each layer, gives its first. */
static json_t *first_value(const struct gguf_translation *t, const char *key)
{
    json_t *value = gguf_value(t, key);
    return json_is_array(value) ? json_array_get(value, 0) : value;
}

json_int_t gguf_integer(const struct gguf_translation *t, const char *key)
{
    json_int_t value = json_integer_value(first_value(t, key));
    return value >= 0 && value <= INT32_MAX ? value : 0;
}

json_int_t gguf_layers(const struct gguf_translation *t)
{
    return gguf_integer(t, "block_count") - gguf_integer(t, "nextn_predict_layers");
}

const struct tensor *gguf_tensor(const struct gguf_translation *t, const char *format, ...)
{
    char name[LONGEST_KEY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    return tensors_find(t->tensors, name);
}

json_int_t gguf_rows(const struct tensor *tensor)
{
    return tensor ? (json_int_t)shape_back(&tensor->shape, 2) : 1;
}

json_int_t gguf_columns(const struct tensor *tensor)
{
    size_t last = tensor ? shape_back(&tensor->shape, 1) : 1;
    return (json_int_t)(tensor && tensor->blocks ? last / tensor->blocks->bytes * tensor->blocks->items
                                                 : last);
}

bool gguf_update(json_t *object, json_t *members)
{
    return json_object_update_new(object, members) == 0 || failure("out of memory");
}

json_t *gguf_numbers(const struct gguf_translation *t, const struct tensor *tensor)
{
    float values[MOST_NUMBERS];
    size_t count = shape_items(&tensor->shape);
    struct byte_region all = tensor_region(tensor);
    bool ok = (dtype_is_float(tensor->dtype) && count <= MOST_NUMBERS) ||
              failure("%s: tensor %s must have at most %d floats", tensor->path, tensor->name, MOST_NUMBERS);
    if (!ok || !store_obtain(t->store, &(struct byte_regions){&all, 1, 1}) ||
        !tensor_read_floats(tensor, 0, count, values))
        return NULL;
    json_t *list = json_new_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, all_finite(&values[i], 1) ? json_real(values[i]) : json_null());
    return list;
}

void gguf_copy(const struct gguf_translation *t, json_t *object, const char *const *pairs)
{
    for (; *pairs; pairs += 2)
        if (first_value(t, pairs[0]))
            json_object_set(object, pairs[1], first_value(t, pairs[0]));
}

json_t *gguf_layer_words(const struct gguf_translation *t, const char *key, const char *if_set,
                         const char *if_clear)
{
    const json_t *flags = gguf_value(t, key);
    json_t *words = json_is_array(flags) ? json_new_array() : NULL;
    for (size_t i = 0; i < smaller(json_array_size(flags), gguf_layers(t)); i++) {
        const json_t *flag = json_array_get(flags, i);
        json_array_append_new(
            words, json_of_text(json_is_true(flag) || json_integer_value(flag) ? if_set : if_clear));
    }
    return words;
}

json_t *gguf_layers_with(const struct gguf_translation *t, const char *matrix, const char *if_present,
                         const char *if_absent)
{
    json_t *words = json_new_array();
    for (size_t i = 0; i < smaller(gguf_layers(t), t->tensors->count); i++)
        json_array_append_new(
            words, json_of_text(gguf_tensor(t, "blk.%zu.%s.weight", i, matrix) ? if_present : if_absent));
    return words;
}

// clang-format off
static const char *const SIZES[] = {
    "embedding_length", "hidden_size", "feed_forward_length", "intermediate_size",
    "context_length", "max_position_embeddings", "nextn_predict_layers", "num_nextn_predict_layers",
    "attention.head_count", "num_attention_heads", "attention.head_count", "num_key_value_heads",
    "attention.head_count_kv", "num_key_value_heads", "attention.key_length", "head_dim",
    "attention.layer_norm_rms_epsilon", "rms_norm_eps", "attention.causal", "is_causal",
    "expert_count", "num_experts", "expert_used_count", "num_experts_per_tok",
    "expert_feed_forward_length", "moe_intermediate_size", "expert_weights_scale", "routed_scaling_factor",
    "expert_shared_feed_forward_length", "shared_expert_intermediate_size",
    "final_logit_softcapping", "final_logit_softcapping", NULL};
static const char *const ROPE_KEYS[] = {
    "rope.freq_base", "rope_theta", "rope.scaling.type", "rope_type", "rope.scaling.factor", "factor",
    "rope.scaling.original_context_length", "original_max_position_embeddings",
    "rope.scaling.yarn_truncate", "truncate", "rope.scaling.yarn_attn_factor", "attention_factor",
    "rope.scaling.yarn_beta_fast", "beta_fast", "rope.scaling.yarn_beta_slow", "beta_slow", NULL};
// clang-format on

/* Llama 3's scaling, like LongRoPE, survives only as a divisor for each frequency. */
static bool read_divisors(const struct gguf_translation *t)
{
    static const char *const kinds[] = {"long", "short"};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        const struct tensor *tensor = gguf_tensor(t, "rope_factors_%s.weight", kinds[i]);
        if (!tensor && !(tensor = gguf_tensor(t, "rope_freqs.weight")))
            continue;
        json_t *divisors = gguf_numbers(t, tensor);
        if (!divisors)
            return false;
        json_object_update_new(t->rope, json_pack("{s:s, s:o, s:i}", "rope_type", "longrope",
                                                  i ? "short_factor" : "long_factor", divisors,
                                                  "attention_factor", 1));
        gguf_copy(t, t->rope, PAIRS("rope.scaling.attn_factor", "attention_factor"));
    }
    return true;
}

static bool configure_rope(const struct gguf_translation *t)
{
    json_int_t turned = gguf_integer(t, "rope.dimension_count"),
               width = json_integer_value(json_member(t->config, "head_dim"));
    gguf_copy(t, t->rope, ROPE_KEYS);
    if (json_text_is(t->rope, "rope_type", "none"))
        json_object_del(t->rope, "rope_type");
    /* The half keeps the product with head_dim from being rounded down. */
    if (turned)
        field_set(t->rope, "partial_rotary_factor",
                  json_real(turned < width ? ((double)turned + 0.5) / (double)width : 1));
    return read_divisors(t);
}

static bool configure_shared(const struct gguf_translation *t)
{
    const struct tensor *embedding = gguf_tensor(t, "token_embd.weight");
    json_int_t heads = gguf_integer(t, "attention.head_count"),
               window = gguf_integer(t, "attention.sliding_window");
    json_object_update_new(
        t->config,
        json_pack(
            "{s:I, s:I, s:I, s:b, s:b, s:b, s:o, s:o*}", "num_hidden_layers", gguf_layers(t), "vocab_size",
            (json_int_t)(embedding ? shape_back(&embedding->shape, 2) : t->metadata->tokens.count),
            "head_dim", heads ? gguf_integer(t, "embedding_length") / heads : 0, "tie_word_embeddings",
            !gguf_tensor(t, "output.weight"), "attention_bias",
            gguf_tensor(t, "blk.0.attn_q.bias") || gguf_tensor(t, "blk.0.attn_qkv.bias"), "mlp_bias",
            !!gguf_tensor(t, "blk.0.ffn_up.bias"), "sliding_window",
            window ? json_integer(window) : json_null(), "layer_types",
            gguf_layer_words(t, "attention.sliding_window_pattern", "sliding_attention", "full_attention")));
    gguf_copy(t, t->config, SIZES);
    return configure_rope(t);
}

/* A file with an MTP layer counts if the model lacks one, and the two have the same shape. */
static bool configure_mtp_file(const struct gguf_translation *t)
{
    const struct gguf_metadata other = {.values = t->metadata->mtp};
    const struct gguf_translation mtp = {t->architecture, .metadata = &other};
    if (gguf_tensor(t, "blk.%lld.nextn.enorm.weight", gguf_layers(t)) ||
        gguf_layers(&mtp) != gguf_layers(t) ||
        gguf_integer(&mtp, "embedding_length") != gguf_integer(t, "embedding_length"))
        return true;
    return gguf_update(t->config,
                       json_pack("{s:b, s:i}", "gguf_mtp_file", true, "num_nextn_predict_layers", 1));
}

json_t *gguf_make_config(const struct gguf_architecture *architecture, struct store *store,
                         const struct gguf_metadata *metadata, const struct tensors *tensors)
{
    struct gguf_translation t = {architecture, store, metadata, tensors, .rope = json_new_object()};
    t.config = json_pack("{s:s, s:s, s:O}", "model_type", architecture->model_type, "gguf_architecture",
                         architecture->name, "rope_parameters", t.rope);
    bool ok = (t.config || failure("out of memory")) && configure_shared(&t) && configure_mtp_file(&t) &&
              (!architecture->configure || architecture->configure(&t));
    json_decref(t.rope);
    if (!ok)
        json_decref(t.config);
    return ok ? t.config : NULL;
}
