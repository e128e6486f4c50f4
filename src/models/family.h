/* A family reads its config into a struct of its own, and then records the model piece by piece. */
#pragma once

#include "models/config.h"

/* What every family has. It is the first member of a family's struct. */
struct decoder {
    size_t layers, hidden, vocabulary, context;
    float epsilon;
    const struct weight *embedding;
};

#define JSON_TEXT(...) #__VA_ARGS__

struct family {
    size_t size;
    const char *defaults; /* transformers' sizes for a config that leaves them out, as JSON_TEXT */
    void (*configure)(struct scope *s, void *self);
    yoke_array *(*embed)(const struct scope *s, void *self);
    /* The scope is the layer's, and x is [tokens, hidden]. */
    yoke_array *(*layer)(const struct scope *s, const void *self, size_t index, yoke_array *x);
    yoke_array *(*head)(const struct scope *s, const void *self, yoke_array *x);
    const char *end_of_turn; /* a stop token that published configs leave out */
    /* The MTP layer, if the family has one. From a token's state as the head's matrix takes it, and
     * the embedding of the next token, it gives such a state for that one. The scope is the model's. */
    yoke_array *(*predict)(const struct scope *s, const void *self, yoke_array *state, yoke_array *next);
};

extern const struct family LLAMA, MISTRAL, MINISTRAL3, QWEN2, QWEN3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE,
    MUSE_SPARK, DEEPSEEK_V3;
