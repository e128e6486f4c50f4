/* Mistral's EAGLE draft: an MTP layer in all but its files. It is published only in Mistral's own format,
 * whose RoPE turns neighbours. */
#include "base/json.h"
#include "hub/hub.h"
#include "models/blocks/decoder.h"
#include "models/draft_head.h"

// clang-format off
static const char *const RENAMES[] = {
    "^tok_embeddings.", "embed_tokens.",
    "^output.", "lm_head.",
    ".attention_norm.", ".input_layernorm.",
    ".ffn_norm.", ".post_attention_layernorm.",
    ".attention.", ".self_attn.",
    ".wq.", ".q_proj.",
    ".wk.", ".k_proj.",
    ".wv.", ".v_proj.",
    ".wo.", ".o_proj.",
    ".feed_forward.w1.", ".mlp.gate_proj.",
    ".feed_forward.w2.", ".mlp.down_proj.",
    ".feed_forward.w3.", ".mlp.up_proj.",
    "_fake_quantizer.qscale_act", "_scale",
    ".qscale_act", ".input_scale",
    ".qscale_weight", ".weight_scale",
    NULL};
// clang-format on

static bool recognises(const json_t *config)
{
    return json_member(config, "dim") && !json_member(config, "model_type");
}

static void copy_member(json_t *to, const char *key, const json_t *from, const char *own_key)
{
    if (json_member(from, own_key))
        json_object_set(to, key, json_member(from, own_key));
}

static json_t *settings(const json_t *config)
{
    static const char *const keys[][2] = {{"hidden_size", "dim"},
                                          {"num_hidden_layers", "n_layers"},
                                          {"num_attention_heads", "n_heads"},
                                          {"num_key_value_heads", "n_kv_heads"},
                                          {"intermediate_size", "hidden_dim"},
                                          {"rms_norm_eps", "norm_eps"}};
    const json_t *yarn = json_member(config, "yarn"), *scaling = json_member(config, "llama_4_scaling");
    json_t *settings = json_copy(config), *rope = json_pack("{s:s}", "rope_type", yarn ? "yarn" : "default");
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        copy_member(settings, keys[i][0], config, keys[i][1]);
    const char *original = "original_max_position_embeddings";
    copy_member(rope, original, yarn ? yarn : scaling, original);
    copy_member(rope, "factor", yarn, "factor");
    copy_member(rope, "beta_fast", yarn, "beta");
    copy_member(rope, "beta_slow", yarn, "alpha");
    copy_member(rope, "llama_4_scaling_beta", scaling, "beta");
    if (json_is_false(json_member(yarn, "apply_scale")))
        json_object_set_new(rope, "attention_factor", json_integer(1));
    json_object_set_new(settings, "rope_parameters", rope);
    json_object_del(settings, "quantization"); /* the tensors tell */
    return settings;
}

static void record(const struct scope *s, struct model *model)
{
    struct transformer m = {.decoder = draft_configure(s, model),
                            .window = config_optional(s, "sliding_window")};
    config_require(s, s->checkpoint->random || has(s, "eagle_linear"),
                   "the model is no EAGLE draft, and others are read only in Hugging Face's format");
    config_require(s, model->decoder.state_width == m.decoder.hidden,
                   "an EAGLE draft cannot follow a model with several residual streams");
    m.attention = attention_configure(s, &m.decoder);
    m.attention.rope = rope_configure(s, &m.decoder, m.attention.width, 0);
    m.attention.rope.adjacent = true;
    m.mlp.width = config_size(s, "intermediate_size", REQUIRED);
    yoke_array *state = model_prediction_input(model);
    yoke_array *x = linear(s, "eagle_linear", yoke_join(draft_embed(s, model), state), m.decoder.hidden);
    for (size_t i = 0; i < m.decoder.layers && !graph_failed(s->graph); i++) {
        struct scope layer = enter_layer(s, i);
        x = transformer_layer(&layer, &m, i, x);
    }
    model->speculator.states = rms_norm(s, "norm", x, m.decoder.epsilon);
    model->speculator.logits = draft_logits(s, model, model->speculator.states);
}

const struct draft_family MISTRAL_EAGLE = {recognises, settings, RENAMES, MISTRAL_WEIGHTS, record};
