/* A chain of neighbouring row-wise operations, which becomes one generated kernel. */
#pragma once

#include "device/gpu/lowering.h"

enum { MOST_CHAIN_MEMBERS = 64 };

/* One block reduces a row's lines into shared memory, in so many words at most. */
enum { MOST_CHAIN_WORDS = MOST_SHARED_BYTES / sizeof(float) - WARP_LANES };

struct fused_chain {
    const struct lowering *l;
    const yoke_array *members[MOST_CHAIN_MEMBERS];
    size_t member_count;
    /* The kernel's buffers: the outputs, then the inputs, then the step. */
    struct chain_output {
        const yoke_array *array;
        struct operand *operand; /* NULL for its plain items */
    } outputs[MOST_KERNEL_BUFFERS];
    const yoke_array *inputs[MOST_KERNEL_BUFFERS];
    size_t output_count, input_count;
    size_t threads, blocks; /* for each row */
};

/* Where an array is in such a list, or `count`. */
static inline size_t place_among(const yoke_array *const *arrays, size_t count, const yoke_array *array)
{
    size_t place = 0;
    while (place < count && arrays[place] != array)
        place++;
    return place;
}

/* Such a number is written into the kernel's source. */
static inline bool is_literal(const yoke_array *array)
{
    return array->operation == OP_CONSTANT && shape_items(&array->shape) == 1;
}

/* The shared memory that an operation needs, in words. It is 0 for one that reduces nothing. */
size_t reduction_words(const yoke_array *array);

/* Writes the kernel's name and its source, which follows kernels/rowwise.h. */
bool generate_chain(const struct fused_chain *chain, char name[static 64], struct buffer *source);
