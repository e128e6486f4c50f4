/* The ends of a model, and the plain transformer between them that several families are. */
#pragma once

#include "models/blocks/attention.h"
#include "models/family.h"

struct decoder decoder_configure(const struct scope *s);
yoke_array *decoder_embed(const struct scope *s, void *decoder);
yoke_array *decoder_head(const struct scope *s, const void *decoder, yoke_array *x);

yoke_array *gated_mlp(const struct scope *s, const char *name, yoke_array *x, size_t width, bool bias);

struct transformer {
    struct decoder decoder;
    struct attention_block attention;
    size_t window, first_sliding; /* layers from that one on have the window, unless layer_types differs */
    size_t mlp_width;
    bool mlp_bias;
};

/* Reads what all such families have, and gives no sliding window. */
struct transformer transformer_configure(const struct scope *s);

/* The first half of a layer, and the whole. */
yoke_array *transformer_attend(const struct scope *s, const struct transformer *m, size_t index,
                               yoke_array *x);
yoke_array *transformer_layer(const struct scope *s, const void *transformer, size_t index, yoke_array *x);

#define TRANSFORMER_FAMILY(defaults_text, configure_function)                                                \
    {                                                                                                        \
        .size = sizeof(struct transformer), .defaults = (defaults_text), .configure = (configure_function),  \
        .embed = decoder_embed, .layer = transformer_layer, .head = decoder_head,                            \
    }
