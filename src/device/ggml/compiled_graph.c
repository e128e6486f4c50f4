#include "device/ggml/compiled_graph.h"

#include <stdio.h>
#include <stdlib.h>

/* The bytes for a graph of so many nodes, and as many leaves. */
static size_t graph_bytes(size_t nodes)
{
    return ggml.graph_overhead_custom(nodes, false);
}

static size_t count_sources(const tensor *node)
{
    size_t count = 0;
    for (size_t i = 0; i < GGML_MAX_SRC; i++)
        count += node->src[i] != NULL;
    return count;
}

static bool is_view(const tensor *node)
{
    return node->op == GGML_OP_RESHAPE || node->op == GGML_OP_VIEW || node->op == GGML_OP_PERMUTE;
}

static bool is_elsewhere(const struct backend_device *unit, const tensor *source)
{
    return source && source->buffer &&
           ggml.backend_buffer_get_type(source->buffer) !=
               ggml.backend_get_default_buffer_type(unit->backend);
}

/* Back ends may fuse away a node that has no other use within their graph, unless it is an output. */
static void keep(tensor *node)
{
    node->flags |= GGML_TENSOR_FLAG_OUTPUT;
    if (node->view_src)
        node->view_src->flags |= GGML_TENSOR_FLAG_OUTPUT;
}

/* The same memory, as a tensor that needs no computing. */
static tensor *as_leaf(struct ggml_context *context, const tensor *node)
{
    tensor *leaf = ggml.new_tensor_4d(context, GGML_TYPE_F32, 1, 1, 1, 1);
    *leaf = *node;
    leaf->op = GGML_OP_NONE;
    leaf->flags = 0;
    memset(leaf->src, 0, sizeof leaf->src);
    return leaf;
}

/* ggml makes a graph by following sources, and marks the nodes that it meets. Marked ones are thus of earlier
 * pieces, and become leaves. */
static struct ggml_cgraph *graph_of(struct ggml_context *context, tensor **nodes, size_t count)
{
    size_t size = count;
    for (size_t i = 0; i < count; i++) {
        size += count_sources(nodes[i]);
        for (tensor **source = nodes[i]->src; source < nodes[i]->src + GGML_MAX_SRC; source++)
            if (*source && (*source)->flags & GGML_TENSOR_FLAG_COMPUTE) {
                keep(*source);
                *source = as_leaf(context, *source);
            }
    }
    struct ggml_cgraph *graph = ggml.new_graph_custom(context, size, false);
    bool works = false;
    for (size_t i = 0; i < count; i++) {
        ggml.build_forward_expand(graph, nodes[i]);
        works |= !is_view(nodes[i]);
    }
    return works ? graph : NULL;
}

static void note_fallback(struct backend_device *unit, const char *name)
{
    char *list = unit->device.info.fallbacks, word[64], all[sizeof unit->device.info.fallbacks + 4];
    snprintf(word, sizeof word, " %s,", name);
    snprintf(all, sizeof all, " %s,", list);
    if (!strstr(all, word))
        snprintf(list + strlen(list), sizeof unit->device.info.fallbacks - strlen(list), "%s%s",
                 *list ? ", " : "", name);
}

/* Lists the pieces' nodes, and gives the index of each, or the end, in `ends`. */
static void find_pieces(struct compiled_graph *pass, const struct graph_lowering *l, tensor **nodes,
                        size_t count, size_t *ends)
{
    const struct root *root = l->roots, *last = l->roots + l->root_count - 1;
    for (size_t i = 0; i < count; i++) {
        while (root < last && !root->exchange)
            root++;
        const yoke_array *exchange = nodes[i] == root->node ? root->exchange : NULL;
        if (exchange || (!is_view(nodes[i]) &&
                         (is_elsewhere(l->unit, nodes[i]->src[0]) || !unit_takes(l->unit, nodes[i])))) {
            if (!exchange)
                note_fallback(l->unit, ggml.op_desc(nodes[i]));
            ends[pass->piece_count] = i;
            pass->pieces[pass->piece_count++] = (struct graph_segment){NULL, nodes[i], exchange};
        }
        root += exchange != NULL;
    }
    ends[pass->piece_count++] = count;
}

static bool cut(struct compiled_graph *pass, const struct graph_lowering *l, struct ggml_cgraph *whole)
{
    tensor **nodes = ggml.graph_nodes(whole);
    size_t count = (size_t)ggml.graph_n_nodes(whole), sources = 0, bytes = 0;
    size_t *ends = arena_allocate(&pass->arena, count + 1, sizeof *ends);
    if (!ends || !(pass->pieces = arena_allocate(&pass->arena, count + 1, sizeof *pass->pieces)))
        return false;
    find_pieces(pass, l, nodes, count, ends);
    if (pass->piece_count == 1) {
        pass->pieces->graph = whole;
        return true;
    }
    for (size_t i = 0; i < count; i++) {
        nodes[i]->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
        sources += count_sources(nodes[i]);
    }
    for (size_t i = 0, first = 0; i < pass->piece_count; first = ends[i++] + 1)
        bytes += graph_bytes((ends[i] - first) * (1 + GGML_MAX_SRC));
    if (!tensor_context_open(&pass->tensor_contexts[2], sources, bytes))
        return false;
    for (size_t i = 0, first = 0; i < pass->piece_count; first = ends[i++] + 1) {
        struct graph_segment *piece = &pass->pieces[i];
        piece->graph = graph_of(pass->tensor_contexts[2].context, nodes + first, ends[i] - first);
        for (size_t j = 0; piece->node && j < GGML_MAX_SRC; j++)
            if (piece->node->src[j] && piece->node->src[j]->op != GGML_OP_NONE)
                keep(piece->node->src[j]);
        if (piece->node)
            piece->node->flags |= GGML_TENSOR_FLAG_COMPUTE;
    }
    return true;
}

static void clear(struct compiled_graph *pass)
{
    for (size_t i = 0; i < COUNT_OF(pass->tensor_contexts); i++)
        tensor_context_close(&pass->tensor_contexts[i]);
    arena_free(&pass->arena);
    *pass = (struct compiled_graph){.allocator = pass->allocator};
}

bool compiled_graph_build(struct compiled_graph *pass, struct graph_lowering *l)
{
    clear(pass);
    l->arena = &pass->arena;
    struct seq_group *seq_groups =
        arena_allocate(&pass->arena, l->graph_key->seq_group_count + 1, sizeof *seq_groups);
    if (!seq_groups || !lower_subgraph(l, &pass->tensor_contexts[0]))
        return false;
    /* Weights, constants and tables are leaves from other contexts. */
    size_t size = ggml.used_mem(l->context) / ggml.tensor_overhead() + 2 * l->part->count;
    if (!tensor_context_open(&pass->tensor_contexts[1], 0, graph_bytes(size)))
        return false;
    struct ggml_cgraph *whole = ggml.new_graph_custom(pass->tensor_contexts[1].context, size, false);
    for (size_t i = 0; i < l->root_count; i++)
        ggml.build_forward_expand(whole, l->roots[i].node);
    keep(pass->output = l->roots[l->root_count - 1].node);
    if (!pass->allocator)
        pass->allocator = ggml.gallocr_new(ggml.backend_get_default_buffer_type(l->unit->backend));
    /* Unless it reserves first, ggml reuses the offsets of any earlier graph with as many nodes. */
    if (!ggml.gallocr_reserve(pass->allocator, whole) || !ggml.gallocr_alloc_graph(pass->allocator, whole))
        return failure(
            "the device is out of memory for a step of %zu tokens%s; give a lower --memory-limit or "
            "--prefill-step-size",
            l->graph_key->rows, library_complaint());
    if (!unit_refresh(l->unit) || !cut(pass, l, whole))
        return false;
    pass->graph_inputs = l->graph_inputs;
    pass->graph_input_count = l->graph_input_count;
    pass->graph_key = *l->graph_key;
    pass->graph_key.seq_groups =
        memcpy(seq_groups, l->graph_key->seq_groups, l->graph_key->seq_group_count * sizeof *seq_groups);
    return true;
}

void compiled_graph_free(struct compiled_graph *pass)
{
    clear(pass);
    if (pass->allocator)
        ggml.gallocr_free(pass->allocator);
}

static bool compute(ggml_backend_t backend, struct ggml_cgraph *graph)
{
    enum ggml_status status = ggml.backend_graph_compute(backend, graph);
    return status == GGML_STATUS_SUCCESS ||
           failure("the device failed: %s%s", ggml.status_to_string(status), library_complaint());
}

/* A leaf in the host's memory. It has the tensor's contents if those are `wanted`. */
static tensor *on_host(const struct backend_device *unit, struct tensor_context *tensor_context,
                       struct arena *arena, const tensor *given, bool wanted)
{
    tensor *copy = as_leaf(tensor_context->context, given);
    if (is_elsewhere(unit, given))
        return copy;
    copy->buffer = NULL;
    copy->view_src = NULL;
    copy->extra = NULL;
    if ((copy->data = arena_allocate(arena, ggml.nbytes(given), 1)) && wanted)
        ggml.backend_tensor_get(given, copy->data, 0, ggml.nbytes(given));
    return copy->data ? copy : NULL;
}

/* A node that is a view writes into what was there. */
static bool run_on_host(struct backend_device *unit, tensor *node)
{
    enum { SIZE = GGML_MAX_SRC + 1 };
    struct tensor_context tensor_context;
    struct arena arena = {0};
    tensor *copy = tensor_context_open(&tensor_context, SIZE, graph_bytes(SIZE))
                       ? on_host(unit, &tensor_context, &arena, node, node->view_src)
                       : NULL;
    bool ok = copy;
    for (size_t i = 0; ok && i < GGML_MAX_SRC; i++)
        ok = !node->src[i] ||
             (copy->src[i] =
                  node->src[i] == node ? copy : on_host(unit, &tensor_context, &arena, node->src[i], true));
    if (ok) {
        struct ggml_cgraph *graph = ggml.new_graph_custom(tensor_context.context, SIZE, false);
        copy->op = node->op;
        ggml.build_forward_expand(graph, copy);
        if ((ok = compute(unit->host, graph)))
            ggml.backend_tensor_set(node, copy->data, 0, ggml.nbytes(node));
    }
    arena_free(&arena);
    tensor_context_close(&tensor_context);
    return ok;
}

bool piece_run(const struct graph_segment *piece, struct backend_device *unit)
{
    unit->device.info.synchronisations += piece->graph != NULL;
    bool ok = (!piece->graph || compute(unit->backend, piece->graph)) &&
              (!piece->node || piece->exchange || run_on_host(unit, piece->node));
    watchdog_advance(unit->watchdog);
    return ok;
}
