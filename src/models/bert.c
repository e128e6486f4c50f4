/* BERT, an encoder with learned positions and LayerNorm after each block. */
#include <math.h>

#include "models/blocks/decoder.h"
#include "models/vision/vit.h"

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 12, "max_position_embeddings": 512, "type_vocab_size": 2, "hidden_act": "gelu"});
// clang-format on

static const char *const RENAMES[] = {
    "^bert.", "", "LayerNorm.gamma", "LayerNorm.weight", "LayerNorm.beta", "LayerNorm.bias", NULL};

struct bert {
    struct decoder decoder;
    size_t heads, mlp_width, token_types;
    activation_function *activation;
};

static void configure(struct scope *s, void *self)
{
    struct bert *m = self;
    m->decoder = decoder_sizes(s);
    m->decoder.epsilon = (float)config_positive(s, "layer_norm_eps", 1e-12);
    m->heads = config_size(s, "num_attention_heads", REQUIRED);
    m->mlp_width = config_size(s, "intermediate_size", REQUIRED);
    m->token_types = config_size(s, "type_vocab_size", REQUIRED);
    m->activation = vit_activation(s, "hidden_act");
    config_word(s, "position_embedding_type", "absolute");
    config_require(s, !config_flag(s, "is_decoder", false), "is_decoder is not supported");
    config_require(s, m->decoder.hidden % m->heads == 0,
                   "hidden_size (%zu) is not a multiple of num_attention_heads (%zu)", m->decoder.hidden,
                   m->heads);
}

static yoke_array *look_up(const struct scope *s, const char *name, size_t rows, size_t width,
                           yoke_array *ids)
{
    yoke_array *table = parameter(s, name, SHAPE(rows, width), 0);
    return yoke_flatten(yoke_take_rows(table, yoke_cast(ids, ITEM_I32, rows)));
}

static yoke_array *embed(const struct scope *s, void *self)
{
    static const char *const other_heads[] = {"cls.*", "pooler.*", "embeddings.*_ids"};
    for (size_t i = 0; i < COUNT_OF(other_heads); i++)
        skip(s, other_heads[i]);
    struct bert *m = self;
    struct decoder *sizes = &m->decoder;
    struct scope in = enter(s, "embeddings");
    sizes->embedding = find_weight(
        &in, (struct weight){.name = "word_embeddings", .rows = sizes->vocabulary, .columns = sizes->hidden});
    if (!sizes->embedding)
        return graph_fail(s->graph);
    yoke_array *x = yoke_embed(s->graph, sizes->embedding);
    x = yoke_add(x, look_up(&in, "token_type_embeddings.weight", m->token_types, sizes->hidden,
                            patch_positions(s->graph, AXIS_TOKEN_TYPE)));
    x = yoke_add(x, look_up(&in, "position_embeddings.weight", sizes->context, sizes->hidden,
                            yoke_positions(s->graph)));
    return layer_norm(&in, "LayerNorm", x, sizes->epsilon);
}

/* Projects a block's result, and adds it to the block's input. */
static yoke_array *add_and_norm(const struct scope *s, const char *name, const struct bert *m, yoke_array *x,
                                yoke_array *result)
{
    struct scope in = enter(s, name);
    x = yoke_add(x, linear_biased(&in, "dense", result, m->decoder.hidden, true));
    return layer_norm(&in, "LayerNorm", x, m->decoder.epsilon);
}

static yoke_array *layer(const struct scope *given, void *self, size_t index, yoke_array *x)
{
    static const char *const projections[] = {"attention.self.query", "attention.self.key",
                                              "attention.self.value"};
    const struct bert *m = self;
    struct scope root = *given;
    *root.path = '\0';
    struct scope s = vit_enter_layer(&root, "encoder.layer", index);
    yoke_array *qkv[COUNT_OF(projections)];
    for (size_t i = 0; i < COUNT_OF(projections); i++)
        qkv[i] = split_heads(linear_biased(&s, projections[i], x, m->decoder.hidden, true), m->heads);
    x = add_and_norm(&s, "attention.output", m, x,
                     vit_attend(qkv[0], qkv[1], qkv[2], 1 / sqrtf((float)width_of(qkv[0]))));
    return add_and_norm(&s, "output", m, x,
                        m->activation(linear_biased(&s, "intermediate.dense", x, m->mlp_width, true)));
}

static yoke_array *classify(const struct scope *s, const void *self, yoke_array *x)
{
    const struct bert *m = self;
    x = yoke_apply(OP_TANH, linear_biased(s, "pooler.dense", x, m->decoder.hidden, true));
    x = linear_exact(s, "classifier", x, 1);
    return yoke_add(x, parameter(s, "classifier.bias", SHAPE(1), 0));
}

const struct family BERT = {sizeof(struct bert), DEFAULTS,          configure, embed, layer, classify,
                            .renames = RENAMES,  .is_encoder = true};
