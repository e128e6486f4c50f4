/* Lowers what reads a weight, and the choice of experts. */
#include <math.h>

#include "device/ggml/lowering.h"

/* Vulkan sums experts' matmuls for many tokens in F16 whatever it is asked, and NVFP4's weights reach 2,688
 * before their factor. So the input is divided by this. More would push its small numbers out of F16. */
static const float HEADROOM = 64;

/* Sums in F16 could overflow, above all before NVFP4's factor. ggml's setter has changed its name. */
static tensor *summed_in_f32(tensor *product)
{
    product->op_params[0] = GGML_PREC_F32;
    return product;
}

/* A place outside of the range becomes the nearest inside, and its result is then multiplied by zero. */
static struct narrowed narrow_places(struct graph_lowering *l, tensor *given, size_t first, size_t count)
{
    if (l->narrowed.given == given && l->narrowed.first == first)
        return l->narrowed;
    struct ggml_context *context = l->context;
    tensor *numbers = reshaped(l, ggml.cast(context, given, GGML_TYPE_F32), 0, 1, 1, 1);
    tensor *moved = ggml.scale_bias(context, numbers, 1, -(float)first);
    /* Some versions clamp in place, so it gets a copy. */
    tensor *inside = ggml.clamp(context, scaled(l, moved, 1), 0, (float)(count - 1));
    tensor *apart = ggml.unary(context, ggml.sub(context, moved, inside), GGML_UNARY_OP_ABS);
    tensor *kept = ggml.unary(context, ggml.scale_bias(context, apart, -1, 1), GGML_UNARY_OP_RELU);
    return l->narrowed = (struct narrowed){given, first, ggml.cast(context, inside, GGML_TYPE_I32),
                                           reshaped(l, kept, 1, 0, 1, 1)};
}

tensor *lower_embedding(struct graph_lowering *l, const yoke_array *array)
{
    const struct weight *weight = array->weight;
    const struct held *held = weights_find(l->unit, array);
    struct narrowed tokens = {.places = graph_input_of(l, GRAPH_INPUT_TOKENS, 0, l->graph_key->rows, 1)};
    if (weight->whole && weight->rows < weight->whole->rows)
        tokens = narrow_places(l, tokens.places, weight->origin.row, weight->rows);
    tensor *y = narrowed(l, ggml.get_rows(l->context, held->matrix, tokens.places), 0, 0, weight->columns);
    if (held->factors)
        y = ggml.mul(l->context, y,
                     ggml.get_rows(l->context, reshaped(l, held->factors, 1, 0, 1, 1), tokens.places));
    return tokens.kept ? ggml.mul(l->context, y, tokens.kept) : y;
}

/* x is (columns, 1 or picks, tokens). One token may not name an expert twice, as narrowed places do, so then
 * each pick counts as a token. */
static tensor *by_experts(struct graph_lowering *l, const yoke_array *array, const struct held *held,
                          tensor *x)
{
    const struct weight *weight = array->weight;
    size_t picks = input_width(array, 1);
    struct narrowed experts = {.places = lower(l, array->inputs[1])};
    if (weight->whole && weight->stack < weight->whole->stack) {
        experts = narrow_places(l, experts.places, weight->origin.matrix, weight->stack);
        if ((size_t)x->ne[1] < picks)
            x = ggml.repeat_4d(l->context, x, x->ne[0], (int64_t)picks, x->ne[2], 1);
        x = reshaped(l, x, held->form.columns, 1, 0, 1);
        picks = 1;
    }
    bool quietened = held->factors && l->graph_key->rows > 1;
    tensor *y =
        summed_in_f32(ggml.mul_mat_id(l->context, held->matrix, quietened ? scaled(l, x, 1 / HEADROOM) : x,
                                      reshaped(l, experts.places, picks, 0, 1, 1)));
    y = quietened ? scaled(l, y, HEADROOM) : y;
    if (held->factors || experts.kept)
        y = reshaped(l, y, held->form.rows, 0, 1, 1);
    if (held->factors)
        y = ggml.mul(l->context, y,
                     ggml.get_rows(l->context, held->factors, reshaped(l, experts.places, 0, 1, 1, 1)));
    return experts.kept ? ggml.mul(l->context, y, experts.kept) : y;
}

tensor *lower_matmul(struct graph_lowering *l, const yoke_array *array)
{
    const struct held *held = weights_find(l->unit, array);
    size_t columns = held->form.columns, stack = array->weight->stack;
    tensor *x = padded(l, lower(l, array->inputs[0]), columns), *y;
    if (array->inputs[1])
        return by_experts(l, array, held, reshaped(l, x, columns, 0, l->graph_key->rows, 1));
    if (stack > 1) {
        /* Vulkan gives wrong matmuls of Q6_K with an input that is only a view. */
        x = ggml.cont(l->context, swapped(l, reshaped(l, x, columns, stack, 0, 1), 1));
        y = ggml.mul_mat(l->context, held->matrix, x);
        y = ggml.cont(l->context, swapped(l, summed_in_f32(y), 1));
    } else {
        y = summed_in_f32(ggml.mul_mat(l->context, held->matrix, reshaped(l, x, columns, 0, 1, 1)));
    }
    return held->factors ? ggml.mul(l->context, y, held->factors) : y;
}

static tensor *best_of(struct graph_lowering *l, tensor *scores, size_t count)
{
    return ggml.cont(l->context, ggml.argsort_top_k(l->context, scores, (int)count));
}

/* Its tensor has whole numbers. Which of two equal scores wins is the back end's choice. */
tensor *lower_choice(struct graph_lowering *l, const yoke_array *array)
{
    struct ggml_context *context = l->context;
    const struct top_k *choice = &array->choice;
    size_t width = input_width(array, 0), size = width / choice->groups, counted = smaller(size, 2);
    tensor *scores = lower(l, array->inputs[0]);
    if (choice->kept_groups < choice->groups) {
        tensor *groups = reshaped(l, scores, size, choice->groups, 0, 1);
        tensor *leaders = ggml.get_rows(context, reshaped(l, scores, 1, size, choice->groups, 0),
                                        best_of(l, groups, counted));
        tensor *merits = ggml.sum_rows(context, reshaped(l, leaders, counted, choice->groups, 0, 1));
        tensor *kept = best_of(l, reshaped(l, merits, choice->groups, 0, 1, 1), choice->kept_groups);
        scores = ggml.set_rows(context, ggml.fill(context, groups, -INFINITY),
                               ggml.get_rows(context, groups, kept), kept);
    }
    return best_of(l, reshaped(l, scores, width, 0, 1, 1), choice->count);
}
