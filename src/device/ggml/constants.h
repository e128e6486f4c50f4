/* What a part needs that does not depend on the tokens. The CPU computes it once, and the device holds it. */
#pragma once

#include "device/ggml/backend_device.h"

struct constant {
    tensor *tensor;
    tensor *inverse; /* of each item, for frequencies of RoPE */
    float first;     /* item */
};

struct constants {
    struct tensor_context tensor_context;
    struct constant *of; /* by an array's index in the graph */
    tensor *zero;
    tensor *hadamard[2]; /* of 32 and of 64, for a quantised cache */
};

/* Free them after a failure too. Fails for a part that has no form in ggml. */
bool constants_create(struct constants *constants, const struct backend_device *unit,
                      const struct subgraph *part);
void constants_free(struct constants *constants);

/* ggml's RoPE makes its own angles, from positions times `frequencies`. `magnitude` is a constant, or NULL.
 */
struct rope_params {
    const yoke_array *frequencies, *magnitude;
};

bool rope_params_of(const yoke_array *rope, struct rope_params *rope_params);
