/* gpt-oss: attention sinks, a window in every other layer, and experts with biases. */
#include <stdio.h>

#include "models/blocks/decoder.h"
#include "models/blocks/moe.h"

struct gpt_oss {
    struct transformer transformer;
    struct moe_block experts;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
    "num_attention_heads": 64, "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64,
    "rms_norm_eps": 1e-05, "attention_bias": true, "sliding_window": 128, "num_local_experts": 128,
    "num_experts_per_tok": 4, "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn", "factor": 32,
    "truncate": false, "original_max_position_embeddings": 4096}});
// clang-format on

static const char *const RENAMES[] = {"down_proj_bias", "down_proj.bias", NULL};

static void configure(struct scope *s, void *self)
{
    struct gpt_oss *m = self;
    m->transformer = transformer_configure(s, 0);
    m->transformer.attention.sinks = true;
    m->transformer.window = config_optional(s, "sliding_window");
    m->experts = experts_configure(s, "num_local_experts", "intermediate_size", NULL);
    m->experts.activation = swiglu_oai_configure(s);
}

enum expert_matrix { GATE, UP, DOWN };

static const char *const NAMES[] = {"experts.gate_proj", "experts.up_proj", "experts.down_proj"};

/* OpenAI interleaves the rows of the gate and the up, and its floats are transposed. MLX does neither. */
static yoke_array *project(const struct scope *s, const struct moe_block *e, enum expert_matrix projection,
                           size_t width, yoke_array *x, yoke_array *places)
{
    struct weight wanted = {NAMES[projection], e->count, width, .mlx_name = NAMES[projection]};
    if (has(s, "experts.gate_up_proj") && projection != DOWN) {
        wanted.name = "experts.gate_up_proj";
        wanted.stored_rows = wanted.interleaved = 2 * width;
        wanted.first_row = projection == UP ? width : 0;
    }
    wanted.transposed = has(s, "experts.gate_up_proj") && !has(s, "experts.gate_up_proj_blocks");
    return apply_weight(s, wanted, x, places);
}

static yoke_array *biases(const struct scope *s, const struct moe_block *e, enum expert_matrix projection,
                          size_t width, yoke_array *places)
{
    char name[LONGEST_PATH];
    snprintf(name, sizeof name, "%s.bias", NAMES[projection]);
    bool interleaved = has(s, "experts.gate_up_proj_bias") && projection != DOWN;
    struct vector wanted = {name, SHAPE(e->count, width), .parts = interleaved ? 2 : 0, .part = projection};
    return yoke_take_rows(find_vector(s, interleaved ? "experts.gate_up_proj_bias" : name, wanted), places);
}

/* The last biases are blended apart, so that tensor ranks add up one row for a token, and not one for each
 * pick. */
static yoke_array *feed_forward(const struct scope *s, const struct moe_block *e, yoke_array *x)
{
    yoke_array *logits = linear_exact(s, "router", x, e->count);
    logits = yoke_add(logits, parameter(s, "router.bias", SHAPE(e->count), 0));
    struct routing routing = {.places = yoke_choose(logits, e->choice)};
    routing.weights = yoke_softmax(yoke_take(logits, routing.places));
    yoke_array *gate = project(s, e, GATE, e->width, x, routing.places);
    yoke_array *up = project(s, e, UP, e->width, x, routing.places);
    gate = yoke_add(gate, biases(s, e, GATE, e->width, routing.places));
    up = yoke_add(up, biases(s, e, UP, e->width, routing.places));
    yoke_array *y =
        blend(routing, project(s, e, DOWN, width_of(x), activate(&e->activation, gate, up), routing.places));
    return yoke_add(y, blend(routing, biases(s, e, DOWN, width_of(x), routing.places)));
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct gpt_oss *m = self;
    const struct transformer *t = &m->transformer;
    struct scope mlp = enter(s, "mlp");
    yoke_array *h = rms_norm(s, "input_layernorm", x, t->decoder.epsilon);
    x = yoke_add(
        x, attention(s, "self_attn", &t->attention, layer_window(s, index, t->window, index % 2 == 0), h));
    return yoke_add(
        x, feed_forward(&mlp, &m->experts, rms_norm(s, "post_attention_layernorm", x, t->decoder.epsilon)));
}

/* Harmony ends a reply with <|return|>, which configs list, and a tool call with this. */
const struct family GPT_OSS = {sizeof(struct gpt_oss), DEFAULTS,     configure,         decoder_embed, layer,
                               decoder_head,           {"<|call|>"}, .renames = RENAMES};
