/* Sections: config.json; the header of model.safetensors, without which weights are random; how to run it;
 * an adapter's config and header, if there is one.
 *
 * An entry of the header may be short for one that follows the one before: ["F32", 8, 32]. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/random.h"
#include "device/host_program.h"
#include "fuzz/harness.h"
#include "plan/planner.h"

enum { LARGEST_RUN = 1 << 20, MOST_WALKED = 2000, STEP_ROWS = 3 };

static json_t *spell_out(const json_t *entry, json_int_t *end)
{
    json_t *shape = json_copy(entry);
    json_array_remove(shape, 0);
    const char *type = json_string_value(json_array_get(entry, 0));
    uint64_t size = type ? dtype_size(dtype_named(type)) : 0;
    for (size_t i = 0; i < json_array_size(shape); i++)
        size *= json_integer_value(json_array_get(shape, i));
    json_int_t start = *end;
    *end += (json_int_t)(size % LARGEST_RUN);
    return json_pack("{ss? so s[II]}", "dtype", type, "shape", shape, "data_offsets", start, *end);
}

static void put_weights(const char *file_name, struct span section, uint64_t seed)
{
    json_t *header = section_json(section), *entry;
    json_int_t size = 0;
    const char *name;
    json_object_foreach(header, name, entry)
    {
        if (json_is_array(entry))
            json_object_set_new(header, name, spell_out(entry, &size));
    }
    struct buffer file = {0};
    buffer_extend(&file, sizeof(uint64_t));
    require(json_is_object(header) ? json_append(&file, header)
                                   : buffer_append(&file, section.data, section.size));
    memcpy(file.data, &(uint64_t){file.size - sizeof(uint64_t)}, sizeof(uint64_t));
    require(buffer_extend(&file, size));
    memset(file.data + file.size - size, (uint8_t)seed, size);
    scratch_put(file_name, (struct span){file.data, file.size});
    buffer_free(&file);
    json_decref(header);
}

/* Exchanges bring nothing from the other ranks, which changes only the numbers. */
static void run_part(struct device *device, const struct subgraph *part)
{
    const struct page_table table = {0, 1, &(uint32_t){0}};
    const struct seq_chunk chunk = {.count = STEP_ROWS, .wanted = 1, .tables = {table, table}};
    const struct step step = {STEP_ROWS, (int32_t[STEP_ROWS]){0}, 1, .chunks = &chunk};
    struct host_program *program = NULL;
    if (attempt(device_load(device, part)) &&
        attempt(program =
                    host_program_create(device, part, &(struct capacity){STEP_ROWS, 1, {1, 1}}, NULL)) &&
        attempt(host_program_start(program, &step)))
        for (struct pending_collective exchange;
             attempt(host_program_advance(program, &exchange)) && exchange.items;)
            continue;
    host_program_free(program);
}

static void run_rank_shard(const struct model *model, const struct plan *plan, size_t rank,
                           struct device *device)
{
    struct rank_shard rank_shard;
    struct footprint layers, head;
    bool small =
        attempt(plan_rank_shard(plan, model, rank, &rank_shard)) &&
        attempt(rank_shard_footprint(&rank_shard, &device_info(device)->traits, STEP_ROWS, &layers, &head)) &&
        subgraphs_cost(rank_shard.parts, COUNT_OF(rank_shard.parts)).weight_bytes < LARGEST_RUN &&
        layers.scratch + head.scratch + layers.padding + head.padding < 4 * LARGEST_RUN &&
        cache_bytes(&layers, &(struct capacity){STEP_ROWS, 1, {1, 1}}) < LARGEST_RUN;
    for (size_t i = 0; small && i < COUNT_OF(rank_shard.parts) && rank_shard.parts[i].output; i++)
        run_part(device, &rank_shard.parts[i]);
    rank_shard_free(&rank_shard);
}

static void plan_and_run(const struct model *model, const json_t *options, uint64_t seed)
{
    static struct cluster cluster;
    size_t ranks = 1 + ((size_t)json_integer_value(json_member(options, "ranks")) - 1) % 4;
    require(cluster_describe(&cluster, "4xdgx-spark", NULL));
    cluster.count = ranks;
    struct device_settings settings = {.threads = 1,
                                       .precise = json_is_true(json_member(options, "precise")),
                                       .kv_bits = json_integer_value(json_member(options, "kv_bits"))};
    struct plan_options plan_options = {.split = json_text(options, "split"),
                                        .experts = json_text(options, "experts"),
                                        .shares = json_text(options, "shares"),
                                        .load = {1, 0},
                                        .rows = STEP_ROWS};
    struct device *device;
    struct cost_table cost_table = {0};
    struct plan_estimate estimate;
    if (attempt(device = device_create(&settings)) &&
        attempt(cost_table_open(&cost_table, model, device, STEP_ROWS)) &&
        attempt(planner_choose(&cost_table, &cluster, &plan_options, &estimate)))
        run_rank_shard(model, &estimate.candidate.plan, random_mix(seed) % ranks, device);
    cost_table_close(&cost_table);
    device_free(device);
}

static struct adapter *open_adapter(struct span config, struct span header, uint64_t seed)
{
    scratch_put("adapter_config.json", config);
    put_weights("adapters.safetensors", header, seed);
    put_weights("adapter_model.safetensors", header, seed);
    return adapter_open(scratch_folder());
}

bool fuzz_model(const struct input *input)
{
    json_t *options = section_json(input->sections[2]);
    struct model_source source = {scratch_folder(), input->sections[1].size == 0,
                                  json_text(options, "quantize"), .exceptions = json_text(options, "except")};
    scratch_put("config.json", input->sections[0]);
    if (!source.random)
        put_weights("model.safetensors", input->sections[1], input->seed);
    struct model *model = NULL;
    bool opened =
        (input->count <= 3 ||
         attempt(source.adapter = open_adapter(input->sections[3], input->sections[4], input->seed))) &&
        attempt(model = model_open(&source));
    if (opened && model->graph->count < MOST_WALKED)
        plan_and_run(model, options, input->seed);
    model_close(model);
    adapter_close(source.adapter);
    json_decref(options);
    return opened;
}
