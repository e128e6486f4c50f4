#include "plan/tower_memory.h"

#include "graph/cost.h"
#include "models/vision/image_processor.h"

bool tower_trace(const struct tower *tower, struct subgraph parts[static TOWER_PARTS])
{
    parts[TOWER_PROJECTOR] = (struct subgraph){0};
    return subgraph_trace(&parts[TOWER_ENCODER], tower->states[0], tower->states[tower->layers]) &&
           subgraph_trace(&parts[TOWER_PROJECTOR], tower->merged, tower->embeddings);
}

/* One part runs at a time. Between two, the host holds the patches' states, which a GPU stages thrice more.
 */
static bool measure(const struct tower *tower, const struct subgraph *parts,
                    const struct device_traits *traits, size_t tokens, struct tower_memory *memory)
{
    size_t frame = tower_frame_tokens(tower, tokens), patches = frame * tower->merge * tower->merge;
    size_t states = patches * larger(width_of(tower->states[0]), tower->hidden) * sizeof(float);
    struct footprint encoder, projector;
    if (!device_footprint(traits, &parts[TOWER_ENCODER], patches, &encoder) ||
        !device_footprint(traits, &parts[TOWER_PROJECTOR], frame, &projector))
        return false;
    *memory = (struct tower_memory){subgraphs_cost(&parts[TOWER_ENCODER], 1).weight_bytes +
                                        subgraphs_cost(&parts[TOWER_PROJECTOR], 1).weight_bytes,
                                    encoder.padding + projector.padding,
                                    larger(encoder.scratch, projector.scratch) +
                                        states * (device_kind_info(traits->kind)->is_gpu ? 4 : 1) +
                                        encoder_cache_bytes(tower, tokens)};
    return true;
}

bool tower_memory_of(const struct tower *tower, const struct device_traits *traits, size_t most_tokens,
                     struct tower_memory *memory)
{
    *memory = (struct tower_memory){0};
    if (!tower || !device_kind_info(traits->kind)->takes_images)
        return true;
    struct device_traits own = *traits;
    own.cache_bits = own.precise ? 32 : 16;
    struct subgraph parts[TOWER_PARTS];
    bool ok = tower_trace(tower, parts) &&
              measure(tower, parts, &own, smaller(most_tokens, tower->most_tokens), memory);
    for (size_t i = 0; i < TOWER_PARTS; i++)
        subgraph_free(&parts[i]);
    return ok;
}
