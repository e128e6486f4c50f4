/* Whether a part can compute what another rank asks of it. Devices take that for granted. The runs must
 * already be within the capacity. */
#pragma once

#include "graph/graph.h"
#include "graph/step.h"

/* Fails unless each chunk lists all pages that its attention will read. */
bool subgraph_check_step(const struct subgraph *part, const struct step *step);

/* Fails unless the operation at this place in the part has a cache with records for the chunk. */
bool subgraph_check_cache(const struct subgraph *part, size_t place, const struct seq_chunk *chunk);
