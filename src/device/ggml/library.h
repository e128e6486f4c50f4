/* The system's ggml, loaded when it is first needed. So one build runs with it and without. */
#pragma once

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>

#include "base/error.h"

typedef struct ggml_tensor tensor;

/* clang-format off */
#define GGML_FUNCTIONS(EACH) \
    EACH(version) EACH(log_set) EACH(init) EACH(free) EACH(used_mem) EACH(tensor_overhead) EACH(nbytes) \
    EACH(nelements) EACH(op_desc) EACH(status_to_string) \
    EACH(graph_overhead_custom) EACH(new_graph_custom) EACH(build_forward_expand) EACH(graph_n_nodes) \
    EACH(graph_nodes) EACH(gallocr_new) EACH(gallocr_free) EACH(gallocr_reserve) EACH(gallocr_alloc_graph) \
    EACH(backend_load_all_from_path) EACH(backend_dev_count) EACH(backend_dev_get) EACH(backend_dev_by_type) \
    EACH(backend_dev_name) EACH(backend_dev_description) EACH(backend_dev_type) EACH(backend_dev_memory) \
    EACH(backend_dev_backend_reg) EACH(backend_dev_init) EACH(backend_reg_get_proc_address) EACH(backend_free) \
    EACH(backend_get_default_buffer_type) EACH(backend_supports_op) EACH(backend_graph_compute) \
    EACH(backend_alloc_ctx_tensors_from_buft) EACH(backend_alloc_ctx_tensors_from_buft_size) \
    EACH(backend_buffer_free) EACH(backend_buffer_clear) EACH(backend_buffer_get_type) \
    EACH(backend_buffer_set_usage) EACH(backend_view_init) EACH(backend_tensor_set) EACH(backend_tensor_get) \
    EACH(backend_tensor_copy) EACH(backend_get_device) EACH(backend_buffer_get_base) \
    EACH(new_tensor_4d) EACH(reshape_4d) EACH(view_4d) EACH(permute) EACH(cont) EACH(cast) EACH(repeat_4d) \
    EACH(concat) EACH(pad) EACH(fill) EACH(get_rows) EACH(set_rows) EACH(unary) EACH(log) EACH(sqrt) EACH(cos) \
    EACH(sin) EACH(add) EACH(sub) EACH(mul) EACH(div) EACH(scale_bias) EACH(clamp) EACH(swiglu_split) \
    EACH(sum_rows) EACH(soft_max) EACH(rms_norm) EACH(rope_ext) EACH(argsort_top_k) EACH(mul_mat) \
    EACH(mul_mat_id) EACH(flash_attn_ext) EACH(ssm_conv) EACH(gated_delta_net)
/* clang-format on */

/* ggml.add is ggml_add, and so on. */
extern struct ggml_functions {
#define MEMBER(name) __typeof__(ggml_##name) *name; /* NOLINT(bugprone-macro-parentheses) */
    GGML_FUNCTIONS(MEMBER)
#undef MEMBER
} ggml;

bool library_load(void);

/* What ggml last logged as an error on this thread, after "; " or else "". Asking forgets it. */
const char *library_complaint(void);

/* Tensors with one lifetime. A zeroed context is empty. */
struct tensor_context {
    void *memory;
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
};

/* ggml ends the process if a context gets more tensors than it was opened for. */
bool tensor_context_open(struct tensor_context *tensor_context, size_t tensors, size_t more_bytes);

/* Gives the tensors memory. `purpose` is for the error. */
bool tensor_context_place(struct tensor_context *tensor_context, ggml_backend_t backend, const char *purpose);
void tensor_context_close(struct tensor_context *tensor_context);
