/* The tower of Muse Spark and Muse Glimmer: learned positions and 2D RoPE, with attention in windows but for
 * every fourth layer. */
#include <math.h>

#include "models/vision/vit.h"

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "patch_size": 14, "pos_emb_height": 32, "num_attention_heads": 16, "num_hidden_layers": 50,
    "hidden_size": 1536, "intermediate_size": 8960, "hidden_act": "gelu", "patch_temporal": 2, "merge_size": 2});
static const char PROCESSOR_DEFAULTS[] = JSON_TEXT({
    "resample": 1, "image_mean": 0.5, "image_std": 0.5, "max_image_tokens": 4096});
// clang-format on

static void configure(const struct scope *s, const struct scope *processor, void *self)
{
    struct tower *tower = self;
    vit_configure(s, tower, "image_token_id", 200092);
    tower->merge = config_size(s, "merge_size", REQUIRED);
    tower->repeats = config_size(s, "patch_temporal", REQUIRED);
    tower->window = config_size(s, "pos_emb_height", REQUIRED); /* and the side of the table of positions */
    tower->epsilon = 1e-5f;
    tower->taps = MOST_POSITION_TAPS;
    tower->merges_by_channel = true;
    tower->most_tokens = config_size(processor, "max_image_tokens", REQUIRED);
    tower->strides = strides_frames_first(tower);
}

/* MLX fuses the projections, and interleaves each head's halves. */
static bool is_converted(const struct scope *s)
{
    return has(s, "layers.0.attn.qkv_proj");
}

static yoke_array *outer_norm(const struct scope *s, const char *name, yoke_array *x)
{
    return layer_norm(s, name, x, (float)config_positive(s, "layer_norm_eps", 1e-5));
}

static yoke_array *embed(const struct scope *s, void *self, yoke_array *pixels, yoke_array *taps)
{
    struct tower *tower = self;
    size_t half = tower->hidden / tower->heads / 2;
    yoke_array *by_column = rope_angles(s, yoke_shift(patch_positions(s->graph, AXIS_COLUMN), 1), half, 0, 1);
    yoke_array *by_row = rope_angles(s, yoke_shift(patch_positions(s->graph, AXIS_ROW), 1), half, 0, 1);
    tower->rope = rope_of_angles(yoke_join(by_column, by_row));
    tower->rope.adjacent = is_converted(s);
    yoke_array *x = linear(s, "patch_embedder.patch_embedding", pixels, tower->hidden);
    yoke_array *table = parameter(s, "patch_embedder.position_embedding_table.weight",
                                  SHAPE(tower->window * tower->window, tower->hidden), 0);
    return outer_norm(s, "ln_pre", add_position_embedding(x, table, taps));
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    struct tower *tower = self;
    const struct vit_names names = {"layers", {"norm1", "norm2"},
                                    "attn",   is_converted(s) ? "qkv_proj" : NULL,
                                    "proj",   {"mlp.fc1", "mlp.fc2"}};
    tower->windowed[index] = config_layer_word(s, "layer_types", index, "full_attention|window_attention",
                                               (index + 1) % 4 != 0 && index + 1 < tower->layers);
    return vit_layer(s, tower, &names, index, x);
}

static yoke_array *finish(const struct scope *s, const struct scope *model, void *self, yoke_array *x)
{
    (void)model, (void)self;
    return outer_norm(s, "ln_post", x);
}

static yoke_array *project(const struct scope *s, const struct scope *model, void *self, yoke_array *x)
{
    struct scope outer = config_within(s, s->outer);
    activation_function *activation = vit_activation(&outer, "projector_hidden_act");
    size_t width = config_size(&outer, "projector_hidden_size", 4096);
    x = activation(linear(model, "vision_adapter.fc1", x, width));
    x = activation(linear(model, "vision_adapter.fc2", x, width));
    x = linear(model, "vision_projection", x, ((const struct tower *)self)->embedding_width);
    return yoke_rms_norm(x, NULL, (float)config_positive(model, "rms_norm_eps", REQUIRED));
}

/* The reference takes the first of its best grids from a Python set, and nearly every square image has two.
 * So this puts a pair where CPython's table of eight slots has it, by that hash and order of probing. */
enum { SET_SLOTS = 8 };

static void add_to_set(struct image_size set[static SET_SLOTS], bool taken[static SET_SLOTS],
                       struct image_size grid)
{
    static const uint64_t primes[] = {11400714785074694791u, 14029467366897019727u, 2870177450012600261u};
    uint64_t hash = primes[2];
    for (size_t i = 0; i < 2; i++) {
        hash += (i ? grid.width : grid.height) * primes[1];
        hash = (hash << 31 | hash >> 33) * primes[0];
    }
    hash += 2 ^ primes[2] ^ 3527539;
    size_t slot = hash % SET_SLOTS;
    while (taken[slot] && (set[slot].width != grid.width || set[slot].height != grid.height))
        slot = (5 * slot + 1 + (hash >>= 5)) % SET_SLOTS;
    set[slot] = grid;
    taken[slot] = true;
}

static struct image_size fit(const void *self, struct image_size size, size_t most_tokens)
{
    size_t unit = tower_token_side(self);
    double rows = (double)size.height / (double)unit, columns = (double)size.width / (double)unit;
    double ratio = columns / rows, least_error = INFINITY;
    if (rows * columns > (double)most_tokens) {
        rows = sqrt((double)most_tokens / ratio);
        columns = rows * ratio;
    }
    struct image_size set[SET_SLOTS] = {0}, best = {(size_t)nearbyint(columns), (size_t)nearbyint(rows)};
    bool taken[SET_SLOTS] = {0};
    for (size_t i = 0; i < 4; i++)
        add_to_set(set, taken,
                   (struct image_size){(size_t)(i % 2 ? ceil(columns) : floor(columns)),
                                       (size_t)(i / 2 ? ceil(rows) : floor(rows))});
    for (const struct image_size *grid = set; grid < set + SET_SLOTS; grid++) {
        size_t tokens = grid->width * grid->height;
        if (tokens == 0 || tokens > most_tokens)
            continue;
        double error =
            fabs((double)grid->height / (double)grid->width - (double)size.height / (double)size.width);
        best = error < least_error ? *grid : best;
        least_error = fmin(error, least_error);
    }
    return (struct image_size){best.width * unit, best.height * unit};
}

/* The table is resampled to a grid with height and width exchanged, which is then read in its own order. */
static struct position_taps find_taps(const void *self, struct patch_place place)
{
    size_t side = ((const struct tower *)self)->window, index = place.row * place.columns + place.column;
    size_t row = index / place.rows, column = index % place.rows;
    return bilinear_taps(((float)row + 0.5f) * (float)side / (float)place.columns - 0.5f,
                         ((float)column + 0.5f) * (float)side / (float)place.rows - 0.5f, side);
}

static bool write_tokens(const struct image_markup *markup, const struct image *image)
{
    return markup_text(markup, "<|image_start|>") && markup_placeholders(markup, image_tokens(image)) &&
           markup_text(markup, "<|image_end|>");
}

const struct tower_family MUSE_TOWER = {sizeof(struct tower),
                                        {"vision_tower"},
                                        {"vision_tower.*", "vision_adapter.*", "vision_projection.*"},
                                        DEFAULTS,
                                        PROCESSOR_DEFAULTS,
                                        .needs_processor_config = false,
                                        configure,
                                        embed,
                                        layer,
                                        finish,
                                        project,
                                        fit,
                                        find_taps,
                                        write_tokens,
                                        NULL};
