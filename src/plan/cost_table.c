#include "plan/cost_table.h"

/* Layers with the same fingerprint cost the same. */
static bool sort_layers(struct cost_table *cost_table)
{
    const struct model *model = cost_table->model;
    uint64_t *prints =
        arena_allocate(&cost_table->arena, ENTRY_FIRST_KIND + model->decoder.layers, sizeof *prints);
    cost_table->entries = ENTRY_FIRST_KIND;
    for (size_t layer = 0; prints && layer < model->decoder.layers; layer++) {
        struct subgraph part;
        if (!subgraph_trace_own(&part, model->states[layer], model->states[layer + 1]))
            return false;
        uint64_t print = 0;
        for (size_t i = 0; i < part.count; i++)
            print += part.arrays[i] == part.input ? 0 : array_fingerprint(0, part.arrays[i]);
        subgraph_free(&part);
        size_t entry = ENTRY_FIRST_KIND;
        while (entry < cost_table->entries && prints[entry] != print)
            entry++;
        if (entry == cost_table->entries) {
            prints[cost_table->entries++] = print;
            cost_table->examples[entry] = layer;
        }
        cost_table->entry_of[layer] = entry;
    }
    return prints;
}

static bool cost_towers(struct cost_table *cost_table)
{
    struct device_traits traits = cost_table->traits;
    for (traits.kind = 0; traits.kind < DEVICE_KINDS; traits.kind++)
        if (!tower_memory_of(model_tower(cost_table->model), &traits, PLANNED_IMAGE_TOKENS,
                             &cost_table->towers[traits.kind]))
            return false;
    return true;
}

bool cost_table_open(struct cost_table *cost_table, const struct model *model, const struct device *device,
                     size_t rows)
{
    size_t layers = model->decoder.layers;
    *cost_table = (struct cost_table){model, device_info(device)->traits, .rows = rows};
    const struct stage_costs *alone;
    if (!(cost_table->entry_of = arena_allocate(&cost_table->arena, layers, sizeof(size_t))) ||
        !(cost_table->examples =
              arena_allocate(&cost_table->arena, ENTRY_FIRST_KIND + layers, sizeof(size_t))) ||
        !sort_layers(cost_table) || !cost_towers(cost_table) ||
        !(alone =
              cost_table_stage_cost(cost_table, &(struct machine_info){.kind = DEVICE_CPU}, 1, NULL, false)))
        return false;
    cost_table->whole = stage_cost_sum(alone, 0, true, 0, layers);
    layer_cost_add(&cost_table->whole, stage_cost_entry(alone, 0, ENTRY_HEAD));
    return true;
}

void cost_table_close(struct cost_table *cost_table)
{
    arena_free(&cost_table->arena);
}

/* A GPU reads its weights in the types that it holds them in. A tied head's holder is the embedding. */
static void widen(struct layer_cost *layer_cost, const struct layer_cost *holder)
{
    struct cost *cost = &layer_cost->cost;
    double growth = 1 + (double)holder->footprint.padding / (double)larger(holder->cost.weight_bytes, 1);
    size_t *figures[] = {&cost->read_bytes, &cost->common_bytes, &cost->expert_bytes};
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        *figures[i] = (size_t)((double)*figures[i] * growth);
}

/* The first stage's shard with no layers is the embedding and the head. */
static bool layer_cost_member(const struct cost_table *cost_table, const struct shard_spec *share,
                              enum device_kind kind, struct layer_cost *layer_costs)
{
    struct device_traits traits = cost_table->traits;
    traits.kind = kind;
    bool ok = true;
    for (size_t entry = ENTRY_HEAD; ok && entry < cost_table->entries; entry++) {
        bool ends = entry == ENTRY_HEAD;
        size_t first = ends ? 0 : cost_table->examples[entry];
        struct layer_cost *layers = &layer_costs[ends ? ENTRY_EMBEDDING : entry];
        struct rank_shard rank_shard;
        struct footprint head;
        ok = rank_shard_make(&rank_shard, cost_table->model, share, ends, first, first + !ends) &&
             rank_shard_footprint(&rank_shard, &traits, cost_table->rows, &layers->footprint, &head);
        layers->cost = subgraphs_cost(&rank_shard.parts[PART_LAYERS], 1);
        if (ok && ends) {
            layer_costs[entry] = (struct layer_cost){subgraphs_cost(&rank_shard.parts[PART_HEAD], 1), head};
            layer_costs[entry].cost.weight_bytes = /* none for a matrix that the embedding has */
                subgraphs_cost(rank_shard.parts, COUNT_OF(rank_shard.parts)).weight_bytes -
                layers->cost.weight_bytes;
        }
        rank_shard_free(&rank_shard);
    }
    if (ok && device_kind_info(kind)->is_gpu) {
        for (size_t entry = ENTRY_FIRST_KIND; entry < cost_table->entries; entry++)
            widen(&layer_costs[entry], &layer_costs[entry]);
        widen(&layer_costs[ENTRY_HEAD],
              &layer_costs[layer_costs[ENTRY_HEAD].footprint.padding ? ENTRY_HEAD : ENTRY_EMBEDDING]);
    }
    return ok;
}

static bool is_stage_cost_for(const struct stage_costs *stage_cost, const struct machine_info *machines,
                              size_t width, const double *shares, bool whole_experts)
{
    bool same = stage_cost->width == width && stage_cost->whole_experts == whole_experts;
    for (size_t member = 0; same && member < width; member++)
        same = stage_cost->shares[member] == shares[member] &&
               stage_cost->kinds[member] == machines[member].kind;
    return same;
}

const struct stage_costs *cost_table_stage_cost(struct cost_table *cost_table,
                                                const struct machine_info *machines, size_t width,
                                                const double *shares, bool whole_experts)
{
    static const double ALONE[] = {1};
    shares = width == 1 ? ALONE : shares;
    struct stage_costs *stage_cost = cost_table->stage_costs;
    while (stage_cost && !is_stage_cost_for(stage_cost, machines, width, shares, whole_experts))
        stage_cost = stage_cost->next;
    if (stage_cost ||
        !(stage_cost = arena_allocate(&cost_table->arena, 1,
                                      sizeof *stage_cost +
                                          width * cost_table->entries * sizeof *stage_cost->layer_costs)))
        return stage_cost;
    *stage_cost = (struct stage_costs){cost_table, width, .whole_experts = whole_experts,
                                       .next = cost_table->stage_costs};
    memcpy(stage_cost->shares, shares, width * sizeof *shares);
    for (size_t member = 0; member < width; member++)
        if (!layer_cost_member(cost_table, &(struct shard_spec){member, width, shares, whole_experts},
                               stage_cost->kinds[member] = machines[member].kind,
                               stage_cost->layer_costs + member * cost_table->entries)) {
            error_add_context("rank %zu", member);
            return NULL;
        }
    return cost_table->stage_costs = stage_cost;
}

void layer_cost_add(struct layer_cost *layer_cost, const struct layer_cost *more)
{
    cost_add(&layer_cost->cost, &more->cost);
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++)
        layer_cost->footprint.page[cache_group] += more->footprint.page[cache_group];
    layer_cost->footprint.padding += more->footprint.padding;
    layer_cost->footprint.slot += more->footprint.slot;
    layer_cost->footprint.scratch = larger(layer_cost->footprint.scratch, more->footprint.scratch);
}

struct layer_cost stage_cost_sum(const struct stage_costs *stage_cost, size_t member, bool embeds,
                                 size_t first, size_t end)
{
    struct layer_cost sum =
        embeds ? *stage_cost_entry(stage_cost, member, ENTRY_EMBEDDING) : (struct layer_cost){0};
    for (size_t layer = first; layer < end; layer++)
        layer_cost_add(&sum, stage_cost_entry(stage_cost, member, stage_cost->cost_table->entry_of[layer]));
    return sum;
}
