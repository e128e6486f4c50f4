/* The tensors of a model's folder, under one naming, as a model asks for them. */
#pragma once

#include "weights/quant_policy.h"

struct checkpoint {
    const char *folder, *config_path;
    bool random;
    const json_t *quantization; /* the config's, or NULL */
    enum dtype dtype;           /* the config's */
    bool fp4_experts;           /* the config's expert_dtype, which overrides its quantisation */
    struct quant_policy policy;
    bool borrowed_policy; /* its exceptions need not match */
    struct store *store;  /* which it closes. If it is NULL, the weights are the folder's */

    struct arena arena;
    struct tensors tensors;
    struct weight *weights; /* all that were asked for, latest first */
    struct vector *vectors;
    char unread[ERROR_CAPACITY]; /* why checkpoint_copies could not tell */
};

/* Reads the files' headers, unless the weights are random. Set the first group of members before. */
bool checkpoint_open(struct checkpoint *checkpoint);
void checkpoint_close(struct checkpoint *checkpoint);

/* Applies pairs for tensors_rename, which end with NULL. There may be none. */
bool checkpoint_rename(struct checkpoint *checkpoint, const char *const *pairs);

/* The tensor `name`, or the codes of matrix `name`, or NULL. */
const struct tensor *checkpoint_peek(const struct checkpoint *checkpoint, const char *name);

/* Finds the weight whose name, stack, rows and columns are those of `wanted`, and takes from it the other
 * members that are set. A * in the name stands for the number of each matrix in the stack. */
struct weight *checkpoint_weight(struct checkpoint *checkpoint, const struct weight *wanted);

/* The same for a vector. Axes of size 1 may differ from the file's. `stored` names the tensor. */
struct vector *checkpoint_vector(struct checkpoint *checkpoint, const char *stored,
                                 const struct vector *wanted);

/* Whether two matrices start with the same bytes, as copies of a tied one do. A failure to read them
 * is that of checkpoint_check_used. */
bool checkpoint_copies(struct checkpoint *checkpoint, const char *name, const char *other);

/* Leaves out, knowingly, the tensors that match a shell pattern. */
void checkpoint_skip(struct checkpoint *checkpoint, const char *pattern);

/* Fails if a tensor was neither asked for nor skipped, since the model would then not be the publisher's. */
bool checkpoint_check_used(const struct checkpoint *checkpoint);
