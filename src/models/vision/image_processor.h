/* From pixels to what a tower takes. */
#pragma once

#include "models/vision/tower.h"

/* Resizes and tiles as the model's processor does, but to `most_tokens` at most if that is lower. Takes the
 * bitmap, also when it fails. */
bool image_preprocess(const struct tower *tower, struct bitmap *bitmap, size_t most_tokens,
                      struct image *image);
void image_free(struct image *image);

/* The most tokens that a frame of such an image has. */
size_t tower_frame_tokens(const struct tower *tower, size_t most_tokens);

/* A frame's patches are in the order of their windows, and row by row within each. */
struct patch_grid {
    size_t rows, columns, window;
};

struct patch_grid patch_grid_of(const struct tower *tower, const struct image *image);

/* Fills [patches] with their rows and columns, and `chunks` with one for each window. Returns their count. */
size_t patch_grid_order(struct patch_grid grid, struct multimodal_row *places, struct seq_chunk *chunks);

/* Both take [patches] in that order. The first fills the encoder's input, and the second the projector's. */
void image_write_patches(const struct tower *tower, const struct image *image, size_t frame,
                         const struct multimodal_row *places, float *input);
void image_merge_patches(const struct tower *tower, const struct image *image,
                         const struct multimodal_row *places, const float *states, float *merged);
