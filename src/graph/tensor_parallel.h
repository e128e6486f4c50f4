/* Tensor parallel sharding: rewrites a model's graph as one rank's shard of it, with all-reduces and
 * all-gathers between the ranks.
 *
 * A matmul whose whole result is needed is divided by its columns, and the ranks' results are summed. Each
 * rank then needs only a range of the matmul's input, and that demand travels back through heads, gates and
 * reshapes until it ends in some rows of other matrices. Sums wait until an operation needs them, so that
 * several become one. Where the demand would end in no matrix, the matmul is divided by its rows and
 * gathered, which moves half as much. No family knows of any of this.
 *
 * The new arrays go into `graph`, which must not outlive the model's. Parts in one graph share their weights.
 */
#pragma once

#include "graph/graph.h"
#include "graph/shard.h"

/* The layers between some states. The first is the part's input, unless the part `embeds`. Every rank gets
 * the whole result. */
bool tensor_parallel_layers(struct graph *graph, const struct shard_spec *share, bool embeds,
                            yoke_array *const *states, size_t count, struct subgraph *part);

/* Each rank gets a range of the logits, in the order of the ranks. */
bool tensor_parallel_head(struct graph *graph, const struct shard_spec *share, const yoke_array *input,
                          const yoke_array *logits, struct subgraph *part);
