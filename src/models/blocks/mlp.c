#include "models/blocks/mlp.h"

#include <math.h>

struct activation swiglu_oai_configure(const struct scope *s)
{
    float limit = (float)config_positive(s, "swiglu_limit", 7);
    return (struct activation){SWIGLU_OAI, limit, (float)config_positive(s, "swiglu_alpha", 1.702)};
}

/* The normal distribution's logit is x times a polynomial in x^2. This minimax fit gives GELU within 1e-7,
 * from operations that every device has. */
yoke_array *gelu(yoke_array *x)
{
    static const float terms[] = {3.61123394e-9f,  -2.66892869e-7f, 7.93821973e-6f, -1.10480323e-4f,
                                  -6.62599684e-5f, 7.2668567e-2f,   1.59576843f};
    yoke_array *square = yoke_multiply(x, x), *factor = yoke_scale(square, terms[0]);
    for (size_t i = 1; i < COUNT_OF(terms); i++)
        factor = yoke_multiply(yoke_shift(factor, terms[i]), i + 1 < COUNT_OF(terms) ? square : x);
    return yoke_multiply(yoke_apply(OP_SIGMOID, factor), x);
}

/* (1 + tanh(z)) / 2 is sigmoid(2z). */
yoke_array *gelu_tanh(yoke_array *x)
{
    const float slope = 2 * sqrtf(2 / (float)M_PI);
    yoke_array *factor = yoke_shift(yoke_scale(yoke_multiply(x, x), 0.044715f * slope), slope);
    return yoke_multiply(yoke_apply(OP_SIGMOID, yoke_multiply(factor, x)), x);
}

yoke_array *activate(const struct activation *activation, yoke_array *gate, yoke_array *up)
{
    if (activation->limit) {
        gate = yoke_clamp(gate, -INFINITY, activation->limit);
        up = yoke_clamp(up, -activation->limit, activation->limit);
    }
    if (activation->kind == GEGLU)
        return yoke_multiply(gelu_tanh(gate), up);
    if (activation->kind == SWIGLU_OAI) {
        gate = yoke_scale(gate, activation->alpha);
        up = yoke_scale(yoke_shift(up, 1), 1 / activation->alpha);
    }
    return yoke_swiglu(gate, up);
}

yoke_array *gated_mlp(const struct scope *s, const char *name, const struct mlp_block *m, yoke_array *x)
{
    struct scope mlp = enter(s, name);
    const struct linear_part parts[] = {{"gate_proj", m->width}, {"up_proj", m->width}};
    yoke_array *halves[COUNT_OF(parts)];
    linears(&mlp, m->fused || has(&mlp, "gate_up_proj") ? "gate_up_proj" : NULL, parts, COUNT_OF(parts),
            m->bias, x, halves);
    return linear_biased(&mlp, "down_proj", activate(&m->activation, halves[0], halves[1]), width_of(x),
                         m->bias);
}
