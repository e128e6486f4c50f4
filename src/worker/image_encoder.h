/* Runs a vision tower on rank 0, a few layers at a time, so that other sequences decode in between.
 *
 * It has a device of its own. So its programs are made for each image's size and freed again, without
 * disturbing the steps in the language model's queue, and a quantised KV cache does not apply to it. */
#pragma once

#include "device/device.h"
#include "models/vision/tower.h"

/* One image's progress. It outlasts an encoder. A zeroed one starts the image. */
struct image_encoding {
    size_t frame, layer;
    float *states;     /* between two calls */
    float *embeddings; /* [tokens][width] */
};

static inline bool image_is_encoded(const struct image_encoding *encoding, const struct image *image)
{
    return encoding->frame == image_frames(image);
}

void image_encoding_free(struct image_encoding *encoding);

/* Loads the weights. `parts` are tower_trace's. */
struct image_encoder *image_encoder_create(const struct tower *tower, const struct subgraph *parts,
                                           const struct device_settings *settings);
void image_encoder_free(struct image_encoder *encoder); /* takes NULL too */

/* Computes one layer, and more while they come to less than so many multiply-adds. */
bool image_encoder_advance(struct image_encoder *encoder, const struct image *image, double products,
                           struct image_encoding *encoding);
