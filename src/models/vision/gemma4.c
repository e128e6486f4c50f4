/* Gemma 4's tower: a table of positions for each axis, RoPE on each half of a head, norms on both sides of
 * each sublayer, and the mean of 3 x 3 patches. */
#include <math.h>

#include "base/json.h"
#include "models/vision/vit.h"

struct gemma4_tower {
    struct tower tower;
    size_t head_dim, kv_heads, table_rows;
    struct rope ropes[2]; /* by the column, and by the row */
    int32_t marks[2];     /* the tokens before and after an image */
    bool clipped;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
    "num_key_value_heads": 12, "head_dim": 64, "hidden_activation": "gelu_pytorch_tanh", "rope_theta": 100,
    "pooling_kernel_size": 3, "patch_size": 16, "position_embedding_size": 10240});
static const char PROCESSOR_DEFAULTS[] = JSON_TEXT({
    "do_normalize": false, "image_mean": 0, "image_std": 1, "max_soft_tokens": 280});
// clang-format on

static void configure(const struct scope *s, const struct scope *processor, void *self)
{
    struct gemma4_tower *m = self;
    struct tower *tower = &m->tower;
    struct scope outer = config_within(s, s->outer);
    struct scope text = config_within(s, json_member(s->outer, "text_config"));
    vit_configure(s, tower, "image_token_id", 258880);
    tower->merge = config_size(s, "pooling_kernel_size", REQUIRED);
    tower->epsilon = (float)config_positive(s, "rms_norm_eps", 1e-6);
    const struct tensor *filters = peek(s, "patch_embedder.input_proj"); /* a matrix, or a convolution's */
    tower->strides =
        filters && filters->shape.axes > 2 ? strides_channels_first(tower) : strides_channels_last(tower);
    tower->taps = 2;
    tower->most_tokens = config_size(processor, "max_soft_tokens", REQUIRED);
    tower->embedded = (int32_t)config_count(&text, "pad_token_id", 0);
    tower->bidirectional = config_has(&text, "use_bidirectional_attention");
    m->head_dim = config_size(s, "head_dim", REQUIRED);
    m->kv_heads = config_size(s, "num_key_value_heads", REQUIRED);
    m->table_rows = config_size(s, "position_embedding_size", REQUIRED);
    m->clipped = config_flag(s, "use_clipped_linears", false);
    m->marks[0] = (int32_t)config_count(&outer, "boi_token_id", 255999);
    m->marks[1] = (int32_t)config_count(&outer, "eoi_token_id", 258882);
}

static yoke_array *embed(const struct scope *s, void *self, yoke_array *pixels, yoke_array *taps)
{
    struct gemma4_tower *m = self;
    size_t hidden = m->tower.hidden;
    for (size_t i = 0; i < COUNT_OF(m->ropes); i++)
        m->ropes[i] = rope_of_angles(
            rope_angles(s, patch_positions(s->graph, i ? AXIS_ROW : AXIS_COLUMN), m->head_dim / 2, 0, 1));
    yoke_array *x = linear(s, "patch_embedder.input_proj", yoke_scale(yoke_shift(pixels, -0.5f), 2), hidden);
    yoke_array *tables =
        parameter(s, "patch_embedder.position_embedding_table", SHAPE(2, m->table_rows, hidden), 0);
    return add_position_embedding(x, yoke_reshape(tables, SHAPE(2 * m->table_rows, hidden)), taps);
}

static yoke_array *clip(const struct scope *s, const char *lowest, const char *highest, yoke_array *x)
{
    x = yoke_scale(yoke_maximum(x, parameter(s, lowest, SHAPE(1), -10)), -1);
    return yoke_scale(yoke_maximum(x, yoke_scale(parameter(s, highest, SHAPE(1), 10), -1)), -1);
}

static yoke_array *clipped_linear(const struct scope *s, const struct gemma4_tower *m, const char *name,
                                  yoke_array *x, size_t width)
{
    struct scope in = enter(s, name);
    x = linear(&in, "linear", m->clipped ? clip(&in, "input_min", "input_max", x) : x, width);
    return m->clipped ? clip(&in, "output_min", "output_max", x) : x;
}

static yoke_array *rotate(const struct gemma4_tower *m, yoke_array *x)
{
    size_t half = m->head_dim / 2;
    yoke_array *first = rope(&m->ropes[0], yoke_slice(x, 0, half));
    return yoke_join(first, rope(&m->ropes[1], yoke_slice(x, half, half)));
}

static yoke_array *self_attention(const struct scope *s, const struct gemma4_tower *m, yoke_array *x)
{
    struct scope in = enter(s, "self_attn");
    size_t heads = m->tower.heads;
    float epsilon = m->tower.epsilon;
    yoke_array *q = split_heads(clipped_linear(&in, m, "q_proj", x, heads * m->head_dim), heads);
    yoke_array *k = split_heads(clipped_linear(&in, m, "k_proj", x, m->kv_heads * m->head_dim), m->kv_heads);
    yoke_array *v = split_heads(clipped_linear(&in, m, "v_proj", x, m->kv_heads * m->head_dim), m->kv_heads);
    q = rotate(m, rms_norm(&in, "q_norm", q, epsilon));
    k = rotate(m, rms_norm(&in, "k_norm", k, epsilon));
    return clipped_linear(&in, m, "o_proj", vit_attend(q, k, yoke_rms_norm(v, NULL, epsilon), 1),
                          m->tower.hidden);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct gemma4_tower *m = self;
    const struct tower *tower = &m->tower;
    struct scope in = vit_enter_layer(s, "encoder.layers", index);
    yoke_array *h = self_attention(&in, m, rms_norm(&in, "input_layernorm", x, tower->epsilon));
    x = yoke_add(x, rms_norm(&in, "post_attention_layernorm", h, tower->epsilon));
    h = rms_norm(&in, "pre_feedforward_layernorm", x, tower->epsilon);
    yoke_array *gate = clipped_linear(&in, m, "mlp.gate_proj", h, tower->mlp_width);
    yoke_array *up = clipped_linear(&in, m, "mlp.up_proj", h, tower->mlp_width);
    h = clipped_linear(&in, m, "mlp.down_proj", yoke_multiply(tower->activation(gate), up), tower->hidden);
    return yoke_add(x, rms_norm(&in, "post_feedforward_layernorm", h, tower->epsilon));
}

static yoke_array *project(const struct scope *s, const struct scope *model, void *self, yoke_array *x)
{
    const struct tower *tower = self;
    size_t patches = tower->merge * tower->merge;
    x = yoke_flatten(yoke_sum(split_heads(x, patches), 2));
    x = yoke_scale(x, sqrtf((float)tower->hidden) / (float)patches);
    if (config_flag(s, "standardize", false)) {
        x = yoke_add(x, yoke_scale(parameter(s, "std_bias", SHAPE(tower->hidden), 0), -1));
        x = yoke_multiply(x, parameter(s, "std_scale", SHAPE(tower->hidden), 1));
    }
    return linear(model, "embed_vision.embedding_projection", yoke_rms_norm(x, NULL, tower->epsilon),
                  tower->embedding_width);
}

/* It scales up too, to fill the budget. */
static struct image_size fit(const void *self, struct image_size size, size_t most_tokens)
{
    size_t unit = tower_token_side(self);
    double factor = sqrt((double)(most_tokens * unit * unit) / (double)(size.width * size.height));
    size_t columns = (size_t)(factor * (double)size.width / (double)unit);
    size_t rows = (size_t)(factor * (double)size.height / (double)unit);
    return (struct image_size){(rows ? columns : size.width / size.height) * unit,
                               (columns ? rows : size.height / size.width) * unit};
}

static struct position_taps find_taps(const void *self, struct patch_place place)
{
    size_t rows = ((const struct gemma4_tower *)self)->table_rows;
    return (struct position_taps){{(float)smaller(place.column, rows - 1), (float)(rows + place.row)},
                                  {1, 1}};
}

static bool write_tokens(const struct image_markup *markup, const struct image *image)
{
    const int32_t *marks = ((const struct gemma4_tower *)markup->tower)->marks;
    return tokens_append(markup->tokens, &marks[0], 1) && markup_placeholders(markup, image_tokens(image)) &&
           tokens_append(markup->tokens, &marks[1], 1);
}

const struct tower_family GEMMA4_TOWER = {sizeof(struct gemma4_tower),
                                          {"vision_tower"},
                                          {"vision_tower.*", "embed_vision.*"},
                                          DEFAULTS,
                                          PROCESSOR_DEFAULTS,
                                          .needs_processor_config = false,
                                          configure,
                                          embed,
                                          layer,
                                          NULL,
                                          project,
                                          fit,
                                          find_taps,
                                          write_tokens,
                                          NULL};
