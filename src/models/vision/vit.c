#include "models/vision/vit.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"

static yoke_array *silu(yoke_array *x)
{
    return yoke_apply(OP_SILU, x);
}

activation_function *vit_activation(const struct scope *s, const char *key)
{
    static activation_function *const functions[] = {gelu, gelu_tanh, gelu_tanh, silu};
    struct scope own = config_has(s, key) ? *s : config_within(s, s->defaults);
    return functions[config_word(&own, key, "gelu|gelu_pytorch_tanh|gelu_new|silu")];
}

void vit_configure(const struct scope *s, struct tower *tower, const char *placeholder_key, int32_t usual_id)
{
    struct scope outer = config_within(s, s->outer);
    tower->placeholder = (int32_t)config_count(
        &outer, config_has(&outer, placeholder_key) ? placeholder_key : "image_token_id", usual_id);
    tower->patch = config_size(s, "patch_size", REQUIRED);
    tower->layers =
        config_size(s, json_member(s->defaults, "depth") ? "depth" : "num_hidden_layers", REQUIRED);
    tower->heads =
        config_size(s, json_member(s->defaults, "num_heads") ? "num_heads" : "num_attention_heads", REQUIRED);
    tower->hidden = config_size(s, "hidden_size", REQUIRED);
    tower->mlp_width = config_size(s, "intermediate_size", REQUIRED);
    tower->activation =
        vit_activation(s, json_member(s->defaults, "hidden_act") ? "hidden_act" : "hidden_activation");
}

size_t processor_size(const struct scope *processor, const char *key, const char *member)
{
    struct scope size = config_within(processor, json_member(processor->config, key));
    size.defaults = json_member(processor->defaults, key);
    return config_large(&size, member, 0);
}

struct patch_strides strides_channels_first(const struct tower *tower)
{
    size_t area = tower->patch * tower->patch;
    return (struct patch_strides){area, tower->repeats * area, tower->patch, 1};
}

struct patch_strides strides_frames_first(const struct tower *tower)
{
    size_t area = tower->patch * tower->patch;
    return (struct patch_strides){CHANNELS * area, area, tower->patch, 1};
}

struct patch_strides strides_channels_last(const struct tower *tower)
{
    return (struct patch_strides){tower->patch * tower->patch * CHANNELS, 1, tower->patch * CHANNELS,
                                  CHANNELS};
}

yoke_array *patch_convolution(const struct scope *s, const char *name, struct tower *tower, bool bias,
                              yoke_array *pixels)
{
    const struct tensor *stored = peek(s, name);
    bool channels_last = stored && stored->shape.axes > 2 && stored->shape.sizes[1] != CHANNELS;
    tower->strides = channels_last ? strides_channels_last(tower) : strides_channels_first(tower);
    struct scope in = enter(s, name);
    if (!has(&in, "second_frame"))
        return linear_biased(s, name, pixels, tower->hidden, bias);
    size_t frame = width_of(pixels) / 2;
    tower->strides = strides_frames_first(tower);
    yoke_array *x = linear_biased(s, name, yoke_slice(pixels, 0, frame), tower->hidden, bias);
    return yoke_add(x, linear(&in, "second_frame", yoke_slice(pixels, frame, frame), tower->hidden));
}

yoke_array *add_position_embedding(yoke_array *x, yoke_array *table, yoke_array *taps)
{
    size_t count = width_of(taps) / 2;
    yoke_array *rows = yoke_cast(yoke_slice(taps, 0, count), ITEM_I32, shape_back(&table->shape, 2));
    yoke_array *weights = yoke_reshape(yoke_slice(taps, count, count), SHAPE(DIM_TOKENS, count, 1));
    return yoke_add(x, yoke_flatten(yoke_sum(yoke_multiply(yoke_take_rows(table, rows), weights), 2)));
}

struct position_taps bilinear_taps(float row, float column, size_t side)
{
    struct position_taps taps = {0};
    for (size_t tap = 0; tap < MOST_POSITION_TAPS; tap++) {
        float y = floorf(row) + (float)(tap >> 1), x = floorf(column) + (float)(tap & 1);
        if (fminf(x, y) < 0 || fmaxf(x, y) >= (float)side)
            continue;
        taps.rows[tap] = y * (float)side + x;
        taps.weights[tap] = (1 - fabsf(row - y)) * (1 - fabsf(column - x));
    }
    return taps;
}

yoke_array *patch_positions(struct graph *graph, enum position_axis axis)
{
    return yoke_slice(yoke_mrope_positions(graph, POSITION_AXES, (struct mrope){1, 1}), axis, 1);
}

yoke_array *rope_angles(const struct scope *s, yoke_array *positions, size_t width, size_t first, size_t step)
{
    struct scope parameters = config_within(s, json_member(s->config, "rope_parameters"));
    float theta =
        (float)config_positive(config_has(&parameters, "rope_theta") ? &parameters : s, "rope_theta", 10000);
    size_t count = width / 2 / step;
    config_require(s, width % (2 * step) == 0, "the vision tower's heads must have a multiple of 4 items");
    float *frequencies = allocate(count, sizeof *frequencies);
    for (size_t i = 0; frequencies && i < count; i++)
        frequencies[i] = 1 / powf(theta, (float)(2 * (first + i * step)) / (float)width);
    yoke_array *angles = frequencies
                             ? yoke_multiply(positions, yoke_numbers(s->graph, SHAPE(count), frequencies))
                             : graph_fail(s->graph);
    free(frequencies);
    return angles;
}

struct rope rope_of_angles(yoke_array *angles)
{
    yoke_array *cosines = yoke_apply(OP_COS, angles);
    return (struct rope){cosines, .sines = yoke_apply(OP_SIN, angles)};
}

yoke_array *vit_attend(yoke_array *q, yoke_array *k, yoke_array *v, float scale)
{
    yoke_array *cache = yoke_kv_write(k, v, (struct kv_cache){.transient = true});
    return yoke_flatten(yoke_attend(q, cache, NULL, NULL, (struct attention){scale, .mask = MASK_NONE}));
}

struct scope vit_enter_layer(const struct scope *s, const char *layers, size_t index)
{
    char name[LONGEST_PATH];
    snprintf(name, sizeof name, "%s.%zu", layers, index);
    return enter(s, name);
}

yoke_array *vit_attention(const struct scope *s, const struct tower *tower, const struct vit_names *names,
                          bool bias, yoke_array *x)
{
    struct scope in = enter(s, names->attention);
    size_t width = tower->hidden;
    const struct linear_part parts[] = {{"q_proj", width}, {"k_proj", width}, {"v_proj", width}};
    yoke_array *qkv[COUNT_OF(parts)];
    linears(&in, names->fused, parts, COUNT_OF(parts), bias, x, qkv);
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        qkv[i] = split_heads(qkv[i], tower->heads);
        qkv[i] = i < 2 && tower->rope.cosines ? rope(&tower->rope, qkv[i]) : qkv[i];
    }
    x = vit_attend(qkv[0], qkv[1], qkv[2], 1 / sqrtf((float)width_of(qkv[0])));
    return linear_biased(&in, names->output, x, width, bias);
}

yoke_array *vit_layer(const struct scope *s, const struct tower *tower, const struct vit_names *names,
                      size_t index, yoke_array *x)
{
    struct scope layer = vit_enter_layer(s, names->layers, index);
    yoke_array *h = layer_norm(&layer, names->norms[0], x, tower->epsilon);
    x = yoke_add(x, vit_attention(&layer, tower, names, true, h));
    h = layer_norm(&layer, names->norms[1], x, tower->epsilon);
    h = tower->activation(linear_biased(&layer, names->mlp[0], h, tower->mlp_width, true));
    return yoke_add(x, linear_biased(&layer, names->mlp[1], h, tower->hidden, true));
}
