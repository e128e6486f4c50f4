/* A vision tower with its projector, as a graph of its own, and the settings of its image processor.
 *
 * The graph has two halves. The encoder takes a row for each patch. The host then puts the patches of each
 * token side by side, and the projector gives the tokens' embeddings. */
#pragma once

#include "image/resize.h"
#include "models/blocks/rope.h"
#include "text/tokenizer.h"

/* The most for one image, whatever its processor allows. Qwen's has as many for 16.8 million pixels. */
enum { MOST_IMAGE_TOKENS = 16384 };

enum { IMAGE_DIGEST_BYTES = 32, MOST_POSITION_TAPS = 4 };

/* An image as a tower takes it: one frame, or equal tiles and then a frame with all of it. */
struct image {
    uint8_t digest[IMAGE_DIGEST_BYTES]; /* of the sizes and pixels */
    size_t rows, columns;               /* of a frame's tokens */
    size_t tile_rows, tile_columns;     /* 0 without tiles */
    uint8_t *pixels;                    /* [frames][height][width][CHANNELS] */
};

static inline size_t image_frames(const struct image *image)
{
    return image->tile_rows * image->tile_columns + 1;
}

static inline size_t image_tokens(const struct image *image)
{
    return image_frames(image) * image->rows * image->columns;
}

struct image_size {
    size_t width, height;
};

/* A patch in its frame's grid of patches. */
struct patch_place {
    size_t row, column, rows, columns;
};

/* A patch's position embedding is a weighted sum of rows of a table. */
struct position_taps {
    float rows[MOST_POSITION_TAPS], weights[MOST_POSITION_TAPS];
};

/* What every tower has. It is the first member of a family's struct. */
struct tower {
    const struct tower_family *family;
    struct graph *graph;
    struct vector *vectors; /* all that it has, latest first */

    /* The processor's */
    enum resize_filter filter;
    float scales[CHANNELS], shifts[CHANNELS]; /* from a byte to an input */
    size_t most_tokens;
    size_t tile_side; /* in pixels; 0 if it makes no tiles */

    /* Patches */
    size_t patch, merge; /* the side of a patch in pixels, and of a token in patches */
    size_t repeats;      /* of a still image, for a tower that takes video too */
    struct patch_strides {
        size_t time, channel, row, column;
    } strides;
    size_t taps;            /* that follow a patch's pixels: first their rows, and then their weights */
    size_t window;          /* the side in patches of those that attend together in a windowed layer */
    bool merges_by_channel; /* a token's row is [hidden][patches], and not [patches][hidden] */

    /* The graph */
    size_t layers, hidden, heads, mlp_width, embedding_width;
    float epsilon;
    yoke_array *(*activation)(yoke_array *x);
    struct rope rope;
    bool *windowed;      /* [layers] */
    yoke_array **states; /* [layers + 1]. The first is the input, and the last follows any final norm */
    yoke_array *merged, *embeddings;

    /* In the prompt */
    int32_t placeholder; /* the token that the chat template writes, and that embeddings stand in for */
    int32_t embedded;    /* what the language model's own tables get in its place */
    bool mrope, bidirectional;
};

/* Where a family writes an image's tokens. Without a tokenizer, only placeholders are written. */
struct image_markup {
    const struct tower *tower;
    const struct tokenizer *tokenizer;
    struct tokens *tokens;
};

bool markup_text(const struct image_markup *markup, const char *text);
bool markup_placeholders(const struct image_markup *markup, size_t count);

/* A scope's config is vision_config, unless it is called a processor's. */
struct tower_family {
    size_t size;
    const char *roots[3];   /* where writers put the encoder's tensors. The first that has any counts */
    const char *tensors[4]; /* patterns for all of its tensors, the projector's too */
    const char *defaults, *processor_defaults; /* as JSON_TEXT */
    bool needs_processor_config;               /* the published ones differ from transformers' defaults */

    void (*configure)(const struct scope *s, const struct scope *processor, void *self);
    yoke_array *(*embed)(const struct scope *s, void *self, yoke_array *pixels, yoke_array *taps);
    yoke_array *(*layer)(const struct scope *s, void *self, size_t index, yoke_array *x);
    /* These two get the model's scope too, which has the projector. */
    yoke_array *(*finish)(const struct scope *s, const struct scope *model, void *self, yoke_array *x);
    yoke_array *(*project)(const struct scope *s, const struct scope *model, void *self, yoke_array *x);

    /* The size to which the processor brings an image, when that may have so many tokens. */
    struct image_size (*fit)(const void *self, struct image_size size, size_t most_tokens);
    struct position_taps (*find_taps)(const void *self, struct patch_place place); /* or NULL */
    bool (*write_tokens)(const struct image_markup *markup, const struct image *image);
    /* For a processor that resizes twice: the first size, which `fit` then gets. Or NULL. */
    struct image_size (*prescale)(const void *self, struct image_size size, size_t most_tokens);
};

extern const struct tower_family QWEN3_5_TOWER, MUSE_TOWER, PIXTRAL_TOWER, GEMMA4_TOWER, IDEFICS3_TOWER;

/* Where convert keeps vision_config. Under that name, mlx-lm would look for the tower among its own files. */
#define SEPARATE_VISION_CONFIG "separate_vision_config"

const json_t *tower_config(const json_t *config); /* or NULL */
bool tower_has_tensors(const struct tower_family *family, const struct checkpoint *checkpoint);

/* Reads the processor's config from the checkpoint's folder. `model` is the language model's scope, and
 * `width` that of its embeddings. The checkpoint's lists of weights stay as they are. */
struct tower *tower_open(const struct tower_family *family, const struct scope *model, size_t width);
void tower_close(struct tower *tower); /* takes NULL too */

static inline size_t tower_token_side(const struct tower *tower)
{
    return tower->patch * tower->merge;
}

static inline size_t tower_patch_items(const struct tower *tower)
{
    return tower->repeats * CHANNELS * tower->patch * tower->patch;
}
