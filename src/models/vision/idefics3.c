/* The tower of Idefics 3 and SmolVLM: SigLIP on square tiles, and a pixel shuffle. */
#include <stdio.h>

#include "models/vision/vit.h"

enum { LONGEST_SIDE = 4096 };

struct idefics3 {
    struct tower tower;
    size_t longest_side;
    bool splits;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
    "image_size": 224, "patch_size": 32, "hidden_act": "gelu_pytorch_tanh"});
static const char PROCESSOR_DEFAULTS[] = JSON_TEXT({
    "resample": 1, "image_mean": 0.5, "image_std": 0.5, "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364}});
// clang-format on

static const struct vit_names NAMES = {"encoder.layers", {"layer_norm1", "layer_norm2"}, "self_attn", NULL,
                                       "out_proj",       {"mlp.fc1", "mlp.fc2"}};

/* Of an image with so many tiles. */
static size_t tokens_for(const struct tower *tower, size_t tiles)
{
    size_t side = tower->tile_side / tower_token_side(tower);
    return (tiles + (tiles > 1)) * side * side;
}

static void configure(const struct scope *s, const struct scope *processor, void *self)
{
    struct idefics3 *m = self;
    struct tower *tower = &m->tower;
    struct scope outer = config_within(s, s->outer);
    vit_configure(s, tower, "image_token_id", 128257);
    tower->merge = config_size(&outer, "scale_factor", 2);
    tower->epsilon = (float)config_positive(s, "layer_norm_eps", 1e-6);
    tower->taps = 1;
    tower->tile_side = config_size(s, "image_size", REQUIRED);
    config_require(s,
                   s->checkpoint->random ||
                       processor_size(processor, "max_image_size", "longest_edge") == tower->tile_side,
                   "the image processor's max_image_size must be the vision tower's image_size");
    config_require(s, tower->tile_side % tower_token_side(tower) == 0 && tower->tile_side <= LONGEST_SIDE,
                   "image_size must be a multiple of patch_size times scale_factor, and at most %d",
                   LONGEST_SIDE);
    m->longest_side = smaller(larger(processor_size(processor, "size", "longest_edge"), 1), LONGEST_SIDE);
    m->splits = config_flag(processor, "do_image_splitting", true);
    size_t tiles = m->splits ? divide_up(m->longest_side, tower->tile_side) : 1;
    tower->most_tokens = tokens_for(tower, tiles * tiles);
}

static yoke_array *embed(const struct scope *s, void *self, yoke_array *pixels, yoke_array *taps)
{
    struct tower *tower = self;
    size_t side = tower->tile_side / tower->patch;
    yoke_array *x = patch_convolution(s, "embeddings.patch_embedding", tower, true, pixels);
    return add_position_embedding(
        x, parameter(s, "embeddings.position_embedding.weight", SHAPE(side * side, tower->hidden), 0), taps);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    return vit_layer(s, self, &NAMES, index, x);
}

static yoke_array *finish(const struct scope *s, const struct scope *model, void *self, yoke_array *x)
{
    (void)model;
    return layer_norm(s, "post_layernorm", x, ((const struct tower *)self)->epsilon);
}

static yoke_array *project(const struct scope *s, const struct scope *model, void *self, yoke_array *x)
{
    (void)s;
    return linear(model, "connector.modality_projection.proj", x,
                  ((const struct tower *)self)->embedding_width);
}

/* Makes the longer side `longest`, and rounds the other down. */
static struct image_size with_longest(struct image_size size, size_t longest)
{
    double ratio = (double)size.width / (double)size.height;
    return size.width >= size.height ? (struct image_size){longest, (size_t)((double)longest / ratio)}
                                     : (struct image_size){(size_t)((double)longest * ratio), longest};
}

static struct image_size prescale_to(struct image_size size, size_t longest)
{
    struct image_size scaled = with_longest(size, longest);
    size_t *shorter = size.width >= size.height ? &scaled.height : &scaled.width;
    *shorter = larger(round_up(*shorter, 2), 1);
    return scaled;
}

static struct image_size fit(const void *self, struct image_size size, size_t most_tokens)
{
    (void)most_tokens;
    const struct idefics3 *m = self;
    size_t side = m->tower.tile_side;
    if (!m->splits)
        return (struct image_size){side, side};
    size = with_longest(size, round_up(larger(size.width, size.height), side));
    return (struct image_size){round_up(larger(size.width, 1), side), round_up(larger(size.height, 1), side)};
}

static struct image_size prescale(const void *self, struct image_size size, size_t most_tokens)
{
    const struct idefics3 *m = self;
    size_t side = m->tower.tile_side;
    for (size_t longest = m->longest_side;; longest = round_up(longest, side) - side) {
        struct image_size scaled = prescale_to(size, longest), tiled = fit(self, scaled, most_tokens);
        if (longest <= side ||
            tokens_for(&m->tower, tiled.width / side * (tiled.height / side)) <= most_tokens)
            return scaled;
    }
}

static struct position_taps find_taps(const void *self, struct patch_place place)
{
    (void)self;
    return (struct position_taps){{(float)(place.row * place.columns + place.column)}, {1}};
}

static bool write_tokens(const struct image_markup *markup, const struct image *image)
{
    size_t count = image->rows * image->columns;
    for (size_t row = 1; row <= image->tile_rows; row++)
        for (size_t column = 1; column <= image->tile_columns; column++) {
            char text[96];
            snprintf(text, sizeof text, "%s<fake_token_around_image><row_%zu_col_%zu>",
                     row > 1 && column == 1 ? "\n" : "", row, column);
            if (!markup_text(markup, text) || !markup_placeholders(markup, count))
                return false;
        }
    return markup_text(markup, image->tile_rows ? "\n\n<fake_token_around_image><global-img>"
                                                : "<fake_token_around_image><global-img>") &&
           markup_placeholders(markup, count) && markup_text(markup, "<fake_token_around_image>");
}

const struct tower_family IDEFICS3_TOWER = {sizeof(struct idefics3),
                                            {"vision_model"},
                                            {"vision_model.*", "connector.*"},
                                            DEFAULTS,
                                            PROCESSOR_DEFAULTS,
                                            .needs_processor_config = true,
                                            configure,
                                            embed,
                                            layer,
                                            finish,
                                            project,
                                            fit,
                                            find_taps,
                                            write_tokens,
                                            prescale};
