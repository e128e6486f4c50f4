/* What vision transformers share. */
#pragma once

#include "models/blocks/mlp.h"
#include "models/vision/tower.h"

/* Reads the encoder's sizes, under the names that the family's defaults have. config.json has the placeholder
 * under this key, or as image_token_id. */
void vit_configure(const struct scope *s, struct tower *tower, const char *placeholder_key, int32_t usual_id);

typedef yoke_array *activation_function(yoke_array *x);
activation_function *vit_activation(const struct scope *s, const char *key);

/* A member of the processor's `size`, or of another object such as that. */
size_t processor_size(const struct scope *processor, const char *key, const char *member);

/* The orders of a patch's items. Writers keep channels last in MLX's convolutions. */
struct patch_strides strides_channels_first(const struct tower *tower);
struct patch_strides strides_frames_first(const struct tower *tower);
struct patch_strides strides_channels_last(const struct tower *tower);

/* A convolution with one filter position for each patch. A checkpoint may have a matrix for each of two
 * frames. It sets the tower's strides. */
yoke_array *patch_convolution(const struct scope *s, const char *name, struct tower *tower, bool bias,
                              yoke_array *pixels);

/* Adds a patch's taps of a table [rows, hidden]. */
yoke_array *add_position_embedding(yoke_array *x, yoke_array *table, yoke_array *taps);

/* Bilinear taps at a place in a square table. Those outside it count as zeros. */
struct position_taps bilinear_taps(float row, float column, size_t side);

/* [tokens, 1]. */
yoke_array *patch_positions(struct graph *graph, enum position_axis axis);

/* Positions times every `step`th from `first` of RoPE's frequencies for a head of `width`. */
yoke_array *rope_angles(const struct scope *s, yoke_array *positions, size_t width, size_t first,
                        size_t step);
struct rope rope_of_angles(yoke_array *angles);

/* q, k and v are [tokens, heads, width], and the result is flat. A patch sees all others of its chunk. */
yoke_array *vit_attend(yoke_array *q, yoke_array *k, yoke_array *v, float scale);

/* The names of a layer's parts. */
struct vit_names {
    const char *layers, *norms[2], *attention, *fused, *output, *mlp[2];
};

struct scope vit_enter_layer(const struct scope *s, const char *layers, size_t index);

/* Attention with the tower's RoPE, if it has one. It uses the fused projection if there is such a name. */
yoke_array *vit_attention(const struct scope *s, const struct tower *tower, const struct vit_names *names,
                          bool bias, yoke_array *x);

/* LayerNorm before attention and before a plain MLP, all with biases. */
yoke_array *vit_layer(const struct scope *s, const struct tower *tower, const struct vit_names *names,
                      size_t index, yoke_array *x);
