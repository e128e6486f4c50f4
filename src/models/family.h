/* A family reads its config into a struct of its own, and then records the model piece by piece. */
#pragma once

#include "models/config.h"

/* What every family has. It is the first member of a family's struct. */
struct decoder {
    size_t layers, hidden, vocabulary, context;
    size_t state_width;  /* of the last layer's result, which may be several residual streams */
    size_t output_width; /* of the head's result, which is the vocabulary unless the model is pooled */
    float epsilon;
    float embedding_scale; /* if the family has one, which a draft head then shares */
    const struct weight *embedding;
};

#define JSON_TEXT(...) #__VA_ARGS__

struct family {
    size_t size;
    const char *defaults; /* transformers' sizes for a config that leaves them out, as JSON_TEXT */
    void (*configure)(struct scope *s, void *self);
    yoke_array *(*embed)(const struct scope *s, void *self);
    /* The scope is the layer's, and x is what the one before gave. It may keep arrays for later layers. */
    yoke_array *(*layer)(const struct scope *s, void *self, size_t index, yoke_array *x);
    yoke_array *(*head)(const struct scope *s, const void *self, yoke_array *x);
    const char *stop_tokens[2]; /* that some published configs leave out */
    /* The MTP layer, if the family has one. From a token's state as the head's matrix takes it, and
     * the embedding of the next token, it gives such a state for that one. The scope is the model's. */
    yoke_array *(*predict)(const struct scope *s, void *self, yoke_array *state, yoke_array *next);
    /* With several residual streams, the MTP layer takes and gives those, and this makes the head's input. */
    yoke_array *(*predict_head)(const struct scope *s, const void *self, yoke_array *state);
    const char *const
        *renames; /* pairs for tensors_rename, from other writers' names to MLX's, and then NULL */
    /* Adds to config.json what only the model's other files tell, since the other ranks get none of those. */
    bool (*complete_config)(const char *folder, const json_t *text_config, json_t *config);
    bool mlx_shifts_norms; /* see struct export_settings */
    bool is_encoder;    /* its tokens all see each other, it has no KV cache, and `head` is its classifier */
    bool embeds_images; /* `embed` calls yoke_input_embeds, since it goes on from the result */
};

extern const struct family LLAMA, MISTRAL, MINISTRAL3, MIXTRAL, PHI3, QWEN2, QWEN3, QWEN3_MOE, QWEN3_NEXT,
    QWEN3_5, QWEN3_5_MOE, MUSE_SPARK, MUSE_GLIMMER, DEEPSEEK_V3, DEEPSEEK_V32, DEEPSEEK_V4, GLM4_MOE,
    GLM_MOE_DSA, GLM5_NEXT, GPT_OSS, GEMMA3, GEMMA4, MINIMAX_M2, MINIMAX_M3, QWEN4_EXP, DEEPSEEK_V41, BERT;
