/* The tower of Qwen 3.5 and 3.8: learned positions and 2D RoPE, full attention, and a merger of 2 x 2
 * patches.
 */
#include <math.h>

#include "base/json.h"
#include "models/vision/vit.h"

struct qwen3_5_tower {
    struct tower tower;
    size_t table_side, least_pixels, most_pixels;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "depth": 27, "hidden_size": 1152, "hidden_act": "gelu_pytorch_tanh", "intermediate_size": 4304,
    "num_heads": 16, "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2,
    "num_position_embeddings": 2304});
static const char PROCESSOR_DEFAULTS[] = JSON_TEXT({
    "size": {"shortest_edge": 3136, "longest_edge": 1003520},
    "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]});
// clang-format on

static const struct vit_names NAMES = {
    "blocks", {"norm1", "norm2"}, "attn", "qkv", "proj", {"mlp.linear_fc1", "mlp.linear_fc2"}};

/* The members of `size` are areas, whatever their names. */
static size_t read_area(const struct scope *processor, const char *older_key, const char *member)
{
    return config_has(processor, older_key) ? config_large(processor, older_key, 0)
                                            : processor_size(processor, "size", member);
}

static void configure(const struct scope *s, const struct scope *processor, void *self)
{
    struct qwen3_5_tower *m = self;
    struct tower *tower = &m->tower;
    vit_configure(s, tower, "image_token_id", 248056);
    tower->merge = config_size(s, "spatial_merge_size", REQUIRED);
    tower->repeats = config_size(s, "temporal_patch_size", REQUIRED);
    tower->epsilon = 1e-6f;
    tower->taps = MOST_POSITION_TAPS;
    tower->mrope = true;
    m->table_side = (size_t)sqrt((double)config_size(s, "num_position_embeddings", REQUIRED));
    m->least_pixels = read_area(processor, "min_pixels", "shortest_edge");
    m->most_pixels = read_area(processor, "max_pixels", "longest_edge");
    tower->most_tokens = m->most_pixels / tower_token_side(tower) / tower_token_side(tower);
    config_require(s, json_array_size(json_member(s->config, "deepstack_visual_indexes")) == 0,
                   "deepstack_visual_indexes is not supported");
}

static yoke_array *embed(const struct scope *s, void *self, yoke_array *pixels, yoke_array *taps)
{
    struct qwen3_5_tower *m = self;
    struct tower *tower = &m->tower;
    size_t half = tower->hidden / tower->heads / 2;
    yoke_array *by_row = rope_angles(s, patch_positions(s->graph, AXIS_ROW), half, 0, 1);
    tower->rope =
        rope_of_angles(yoke_join(by_row, rope_angles(s, patch_positions(s->graph, AXIS_COLUMN), half, 0, 1)));
    yoke_array *x = patch_convolution(s, "patch_embed.proj", tower, true, pixels);
    return add_position_embedding(
        x, parameter(s, "pos_embed.weight", SHAPE(m->table_side * m->table_side, tower->hidden), 0), taps);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    return vit_layer(s, self, &NAMES, index, x);
}

static yoke_array *finish(const struct scope *s, const struct scope *model, void *self, yoke_array *x)
{
    (void)model;
    return layer_norm(s, "merger.norm", x, ((const struct tower *)self)->epsilon);
}

static yoke_array *project(const struct scope *s, const struct scope *model, void *self, yoke_array *x)
{
    (void)model;
    x = gelu(linear_biased(s, "merger.linear_fc1", x, width_of(x), true));
    return linear_biased(s, "merger.linear_fc2", x, ((const struct tower *)self)->embedding_width, true);
}

static struct image_size fit(const void *self, struct image_size size, size_t most_tokens)
{
    const struct qwen3_5_tower *m = self;
    double unit = (double)tower_token_side(&m->tower), width = (double)size.width,
           height = (double)size.height;
    double most = (double)(most_tokens + 1) * unit * unit <= (double)m->most_pixels
                      ? (double)most_tokens * unit * unit
                      : (double)m->most_pixels;
    double least = fmin((double)m->least_pixels, most);
    double columns = nearbyint(width / unit), rows = nearbyint(height / unit);
    if (rows * columns * unit * unit > most) {
        double beta = sqrt(width * height / most);
        columns = floor(width / beta / unit);
        rows = floor(height / beta / unit);
    } else if (rows * columns * unit * unit < least) {
        double beta = sqrt(least / (width * height));
        columns = ceil(width * beta / unit);
        rows = ceil(height * beta / unit);
    }
    return (struct image_size){(size_t)(columns * unit), (size_t)(rows * unit)};
}

/* The corners of the grid and of the table are aligned. */
static struct position_taps find_taps(const void *self, struct patch_place place)
{
    size_t side = ((const struct qwen3_5_tower *)self)->table_side;
    return bilinear_taps((float)(place.row * (side - 1)) / (float)larger(place.rows - 1, 1),
                         (float)(place.column * (side - 1)) / (float)larger(place.columns - 1, 1), side);
}

/* The chat template writes the tokens around them. */
static bool write_tokens(const struct image_markup *markup, const struct image *image)
{
    return markup_placeholders(markup, image_tokens(image));
}

const struct tower_family QWEN3_5_TOWER = {sizeof(struct qwen3_5_tower),
                                           {"visual", "vision_tower"},
                                           {"visual.*", "vision_tower.*"},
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
                                           NULL};
