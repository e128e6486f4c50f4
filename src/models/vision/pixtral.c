/* Pixtral, the tower of Mistral Medium 3.5 and Ministral 3: 2D RoPE, RMS norms and gated MLPs. */
#include <math.h>

#include "models/vision/vit.h"

struct pixtral {
    struct tower tower;
    size_t longest_side;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
    "patch_size": 16, "hidden_act": "gelu"});
static const char PROCESSOR_DEFAULTS[] = JSON_TEXT({
    "size": {"longest_edge": 1024},
    "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]});
// clang-format on

static const struct vit_names NAMES = {"transformer.layers", .attention = "attention", .output = "o_proj"};

static void configure(const struct scope *s, const struct scope *processor, void *self)
{
    struct pixtral *m = self;
    struct tower *tower = &m->tower;
    struct scope outer = config_within(s, s->outer);
    vit_configure(s, tower, "image_token_index", 10);
    tower->merge = config_size(&outer, "spatial_merge_size", 2);
    tower->epsilon = 1e-5f;
    tower->merges_by_channel = true;
    m->longest_side = processor_size(processor, "size", "longest_edge");
    size_t side = divide_up(m->longest_side, tower_token_side(tower));
    tower->most_tokens = side * side;
    config_require(s, config_signed(&outer, "vision_feature_layer", -1) == -1,
                   "vision_feature_layer must be -1");
}

/* The even frequencies turn by the row, and the odd ones by the column. */
static yoke_array *embed(const struct scope *s, void *self, yoke_array *pixels, yoke_array *taps)
{
    (void)taps;
    struct tower *tower = self;
    size_t width = tower->hidden / tower->heads;
    yoke_array *by_row = rope_angles(s, patch_positions(s->graph, AXIS_ROW), width, 0, 2);
    tower->rope = rope_of_angles(
        yoke_join(by_row, rope_angles(s, patch_positions(s->graph, AXIS_COLUMN), width, 1, 2)));
    return rms_norm(s, "ln_pre", patch_convolution(s, "patch_conv", tower, false, pixels), tower->epsilon);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct tower *tower = self;
    struct scope in = vit_enter_layer(s, NAMES.layers, index);
    x = yoke_add(
        x, vit_attention(&in, tower, &NAMES, false, rms_norm(&in, "attention_norm", x, tower->epsilon)));
    yoke_array *h = rms_norm(&in, "ffn_norm", x, tower->epsilon);
    yoke_array *gate = linear(&in, "feed_forward.gate_proj", h, tower->mlp_width);
    yoke_array *up = linear(&in, "feed_forward.up_proj", h, tower->mlp_width);
    return yoke_add(
        x, linear(&in, "feed_forward.down_proj", yoke_multiply(tower->activation(gate), up), tower->hidden));
}

static yoke_array *finish(const struct scope *s, const struct scope *model, void *self, yoke_array *x)
{
    (void)s, (void)self;
    return rms_norm(model, "multi_modal_projector.norm", x,
                    (float)config_positive(model, "rms_norm_eps", 1e-6));
}

static yoke_array *project(const struct scope *s, const struct scope *model, void *self, yoke_array *x)
{
    const struct tower *tower = self;
    struct scope outer = config_within(s, s->outer), in = enter(model, "multi_modal_projector");
    bool bias = config_flag(&outer, "multimodal_projector_bias", false);
    x = linear(&in, "patch_merger.merging_layer", x, tower->hidden);
    x = vit_activation(&outer, "projector_hidden_act")(
        linear_biased(&in, "linear_1", x, tower->embedding_width, bias));
    return linear_biased(&in, "linear_2", x, tower->embedding_width, bias);
}

static struct image_size scale_to(struct image_size size, size_t longest, size_t unit)
{
    double ratio = fmax((double)larger(size.width, size.height) / (double)longest, 1);
    return (struct image_size){round_up(larger((size_t)((double)size.width / ratio), 1), unit),
                               round_up(larger((size_t)((double)size.height / ratio), 1), unit)};
}

static struct image_size fit(const void *self, struct image_size size, size_t most_tokens)
{
    const struct pixtral *m = self;
    size_t unit = tower_token_side(&m->tower);
    struct image_size fitted = scale_to(size, m->longest_side, unit);
    while (fitted.width / unit * (fitted.height / unit) > most_tokens)
        fitted = scale_to(size, larger(fitted.width, fitted.height) - unit, unit);
    return fitted;
}

static bool write_tokens(const struct image_markup *markup, const struct image *image)
{
    for (size_t row = 1; row <= image->rows; row++)
        if (!markup_placeholders(markup, image->columns) ||
            !markup_text(markup, row < image->rows ? "[IMG_BREAK]" : "[IMG_END]"))
            return false;
    return true;
}

const struct tower_family PIXTRAL_TOWER = {sizeof(struct pixtral),
                                           {"vision_tower.vision_model", "vision_tower"},
                                           {"vision_tower.*", "multi_modal_projector.*"},
                                           DEFAULTS,
                                           PROCESSOR_DEFAULTS,
                                           .needs_processor_config = true,
                                           configure,
                                           embed,
                                           layer,
                                           finish,
                                           project,
                                           fit,
                                           NULL,
                                           write_tokens,
                                           NULL};
