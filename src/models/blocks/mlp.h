/* The gated MLP, and the activation functions of its gate. */
#pragma once

#include "models/config.h"

/* A zeroed one is SwiGLU. */
struct activation {
    enum {
        SWIGLU,
        GEGLU,      /* with GELU's tanh form */
        SWIGLU_OAI, /* gpt-oss's: gate * sigmoid(alpha * gate) * (up + 1) */
    } kind;
    float limit; /* if not 0, the gate is clamped from above, and `up` from both sides */
    float alpha;
};

yoke_array *gelu(yoke_array *x);
yoke_array *gelu_tanh(yoke_array *x);

struct activation swiglu_oai_configure(const struct scope *s);
yoke_array *activate(const struct activation *activation, yoke_array *gate, yoke_array *up);

struct mlp_block {
    size_t width;
    struct activation activation;
    bool bias;
    bool fused; /* gate_up_proj has the gate's rows, and then the up's */
};

yoke_array *gated_mlp(const struct scope *s, const char *name, const struct mlp_block *m, yoke_array *x);
