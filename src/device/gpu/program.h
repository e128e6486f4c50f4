/* A part that is ready to run on the GPU. */
#pragma once

#include "device/gpu/lowering.h"

enum { STAGING_SLOTS = 2, CACHED_SHAPES = 48 };

struct gpu_program {
    struct program program;
    struct gpu *gpu;
    struct lowering lowering;
    struct cache_pools pools;
    struct gpu_buffer *scratch, *constants, *step;

    /* In host memory. A submission is read from a slot when its turn comes, while the next may fill the
     * other. */
    struct staging {
        struct gpu_buffer *step, *input;
        uint32_t ticket;
    } staging[STAGING_SLOTS];
    struct gpu_buffer *output, *collective;
    struct buffer step_words;
    size_t submissions;
    uint32_t ticket; /* of all that it was given */

    struct cached_shape {
        struct step_shape shape;
        struct command_list *list;
        size_t used; /* by which submission */
    } shapes[CACHED_SHAPES];

    struct gpu_buffer *gathered_logits; /* on the device, where ranks share an LM head */
    struct gpu_sampler *sampler;
};

struct gpu_view program_view(const struct gpu_program *self, const struct gpu_value *value, size_t rows);

/* The launches of a step's own nodes, and those before and after them. */
void encode_nodes(const struct gpu_program *self, const struct step_shape *shape, struct command_list *list);
void encode_inputs(const struct gpu_program *self, const struct submission *submission,
                   const struct staging *slot, struct command_list *list);
void encode_outputs(const struct gpu_program *self, const struct submission *submission,
                    struct command_list *list);

/* Replaces `words` with a step as kernels/arguments.h has it. */
bool encode_step(const struct submission *submission, struct buffer *words);
