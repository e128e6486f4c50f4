/* The CPU as a device: it turns a part into a list of instructions, and runs them in order. */
#include "device/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "device/cpu/instruction.h"
#include "device/host_collective.h"
#include "device/host_queue.h"
#include "graph/memory.h"

/* The matrices of one call of device_load, in the order of their use. */
struct cpu_weight_table {
    struct cpu_weight_table *next;
    struct region memory;
    size_t count;
    struct matrix matrices[];
};

struct cpu {
    struct device device;
    struct cpu_context machine;
    struct cpu_weight_table *weight_tables;
    struct region scratch; /* for cpu_compute */
};

struct cpu_program {
    struct host_program program;
    struct cpu_context machine;
    struct region scratch, cache;
    size_t count, next;
    struct instruction instructions[];
};

static struct cpu_context machine_of(const struct device_traits *traits)
{
    return (struct cpu_context){
        .threads = traits->threads, .precise = traits->precise, .cache_bits = traits->cache_bits};
}

static void free_cpu(struct device *device)
{
    struct cpu *cpu = (struct cpu *)device;
    for (struct cpu_weight_table *weight_table; (weight_table = cpu->weight_tables); free(weight_table)) {
        cpu->weight_tables = weight_table->next;
        region_unmap(&weight_table->memory);
    }
    region_unmap(&cpu->scratch);
    pool_free(cpu->machine.pool);
    free(cpu);
}

static const struct matrix *find_matrix(const struct cpu *cpu, const struct weight *weight)
{
    for (const struct cpu_weight_table *weight_table = cpu->weight_tables; weight_table;
         weight_table = weight_table->next)
        for (size_t i = 0; i < weight_table->count; i++)
            if (weight_table->matrices[i].weight == weight)
                return &weight_table->matrices[i];
    return NULL;
}

static bool is_computed(const struct subgraph *part, const yoke_array *array)
{
    return array != part->input && array->operation != OP_RESHAPE;
}

static bool load(struct device *device, const struct subgraph *part)
{
    struct cpu *cpu = (struct cpu *)device;
    struct cpu_weight_table *weight_table =
        allocate(1, sizeof *weight_table + part->count * sizeof *weight_table->matrices);
    if (!weight_table)
        return false;
    weight_table->next = cpu->weight_tables;
    cpu->weight_tables = weight_table;
    size_t size = 0;
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (is_computed(part, array) && array->weight && !find_matrix(cpu, array->weight))
            size += matrix_describe(&weight_table->matrices[weight_table->count++], array->weight);
    }
    if (weight_table->count == 0) {
        cpu->weight_tables = weight_table->next;
        free(weight_table);
        return true;
    }
    return pool_map(cpu->machine.pool, &weight_table->memory, size) &&
           matrices_load(weight_table->matrices, weight_table->count, weight_table->memory.data,
                         cpu->machine.pool, cpu->machine.watchdog);
}

static bool refresh(struct device *device)
{
    struct cpu *cpu = (struct cpu *)device;
    for (struct cpu_weight_table *weight_table = cpu->weight_tables; weight_table;
         weight_table = weight_table->next)
        if (!matrices_refresh(weight_table->matrices, weight_table->count, cpu->machine.pool,
                              cpu->machine.watchdog))
            return false;
    return true;
}

static struct roofline measure(struct device *device)
{
    const struct cpu *cpu = (const struct cpu *)device;
    struct region largest = {0};
    size_t bytes[FORMS] = {0};
    for (const struct cpu_weight_table *weight_table = cpu->weight_tables; weight_table;
         weight_table = weight_table->next) {
        largest = weight_table->memory.size > largest.size ? weight_table->memory : largest;
        for (const struct matrix *matrix = weight_table->matrices;
             matrix < weight_table->matrices + weight_table->count; matrix++)
            bytes[form_for(&matrix->layout.format)] += matrix->panels * matrix->panel_bytes;
    }
    enum form form = bytes[FORM_ROUNDED] > bytes[FORM_BLOCKS] ? FORM_ROUNDED : FORM_BLOCKS;
    return measure_roofline(&cpu->machine, &largest, cpu->machine.precise ? FORM_FLOATS : form);
}

struct program_survey {
    struct placement placement;
    struct footprint footprint;
    size_t shared, own;
};

/* The caller frees the placement's offsets, also after a failure. */
static bool survey_part(const struct cpu_context *machine, const struct subgraph *part, size_t rows,
                        struct program_survey *survey)
{
    *survey = (struct program_survey){0};
    if (!place_arrays(part, rows, &survey->placement))
        return false;
    struct footprint *footprint = &survey->footprint;
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (!is_computed(part, array))
            continue;
        struct needs needs = needs_of(machine, array, rows);
        survey->shared = larger(survey->shared, round_up(needs.shared, LINE));
        survey->own = larger(survey->own, round_up(needs.own, LINE));
        *cache_share(footprint, array) += needs.cache;
        footprint->padding +=
            array->weight ? growth_of(array->weight, matrix_describe(&(struct matrix){0}, array->weight)) : 0;
    }
    footprint->scratch =
        survey->placement.size * sizeof(float) + survey->shared + survey->own * machine->threads;
    return true;
}

bool cpu_footprint(const struct device_traits *traits, const struct subgraph *part, size_t rows,
                   struct footprint *footprint)
{
    struct program_survey survey;
    struct cpu_context machine = machine_of(traits);
    bool ok = survey_part(&machine, part, rows, &survey);
    *footprint = survey.footprint;
    free(survey.placement.offsets);
    return ok;
}

static bool compute_once(const struct cpu_context *machine, const struct instruction *instruction)
{
    const yoke_array *array = instruction->array;
    if (array->operation == OP_VECTOR)
        return vector_read(array->vector, instruction->out);
    if (array->operation == OP_CONSTANT)
        memcpy(instruction->out, array->numbers, shape_items(&array->shape) * sizeof(float));
    else
        run_instruction(machine, instruction, NULL);
    return true;
}

float *cpu_constant(const yoke_array *array, struct pool *pool)
{
    if (array->operation == OP_RESHAPE)
        return cpu_constant(array->inputs[0], pool);
    struct cpu_context machine = {
        .kernels = kernels_choose(), .pool = pool, .own = allocate(rowwise_needs(array).own, 1)};
    struct instruction instruction = {array, .out = allocate(shape_items(&array->shape), sizeof(float))};
    bool ok = machine.kernels && machine.own && instruction.out;
    for (size_t i = 0; ok && i < MOST_INPUTS; i++)
        ok = !array->inputs[i] || (instruction.inputs[i] = cpu_constant(array->inputs[i], pool));
    ok = ok && compute_once(&machine, &instruction);
    for (size_t i = 0; i < MOST_INPUTS; i++)
        free((void *)instruction.inputs[i]);
    free(machine.own);
    if (!ok)
        free(instruction.out);
    return ok ? instruction.out : NULL;
}

bool cpu_compute(struct device *device, const struct lone_operation *operation)
{
    struct cpu *cpu = (struct cpu *)device;
    const yoke_array *array = operation->array;
    struct cpu_context machine = cpu->machine;
    struct instruction instruction = {array, .out = operation->out};
    memcpy(instruction.inputs, operation->inputs, sizeof instruction.inputs);
    memcpy(instruction.written, operation->written, sizeof instruction.written);
    if (has_flag(array, FIXED))
        return run_fixed(&machine, &instruction);
    if (array->weight) {
        machine.precise = false;
        instruction.matrix = find_matrix(cpu, array->weight);
        instruction.form = matmul_form(&machine, array);
    }
    struct needs needs = needs_of(&machine, array, operation->rows);
    if (array->operation == OP_ATTENTION)
        needs.cache = needs_of(&machine, array->inputs[ATTENTION_CACHE], operation->rows).cache;
    size_t chunks = operation->rows / operation->length, each = divide_up(operation->length, PAGE_TOKENS);
    size_t cache = round_up(needs.cache * (array->operation == OP_ATTENTION ? chunks * each : 1), LINE),
           shared = round_up(needs.shared, LINE), own = round_up(needs.own, LINE);
    size_t lists = cache + shared + own * machine.threads,
           size = lists + chunks * (sizeof(struct seq_chunk) + each * sizeof(uint32_t));
    if (size > cpu->scratch.size) {
        region_unmap(&cpu->scratch);
        if (!region_map(&cpu->scratch, size, false))
            return false;
    }
    instruction.cache = memset(cpu->scratch.data, 0, cache);
    instruction.cache_stride = needs.cache;
    struct seq_chunk *chunk = (struct seq_chunk *)(instruction.cache + lists);
    uint32_t *pages = (uint32_t *)(chunk + chunks);
    for (size_t i = 0; i < chunks * each; i++)
        pages[i] = (uint32_t)i;
    for (size_t i = 0; i < chunks; i++, pages += each)
        chunk[i] =
            (struct seq_chunk){.count = operation->length, .tables = {{0, each, pages}, {0, each, pages}}};
    machine.step = &(struct step){operation->rows, NULL, chunks, .chunks = chunk};
    machine.shared = instruction.cache + cache;
    machine.own = machine.shared + shared;
    machine.own_bytes = own;
    run_instruction(&machine, &instruction, NULL);
    return true;
}

static struct instruction *find_instruction(struct cpu_program *cpu_program, const yoke_array *array)
{
    struct instruction *instruction = cpu_program->instructions;
    while (instruction->array != array)
        instruction++;
    return instruction;
}

/* Attention stores the keys and values itself if it follows at once and reads all heads. It always does so
 * for a transient cache, which is in its scratch, and never for a sparse one. */
static void attach_cache(struct cpu_program *cpu_program, struct instruction *attention)
{
    const yoke_array *cache = attention->array->inputs[ATTENTION_CACHE];
    struct instruction *writer = find_instruction(cpu_program, cache);
    bool follows = writer == &cpu_program->instructions[cpu_program->count - 1];
    attention->cache = writer->cache;
    attention->cache_stride = writer->cache_stride;
    if (cache->kv_cache.stride)
        return;
    if (cache->kv_cache.transient ||
        (follows && attention->array->attention.kv_heads == cache_heads(cache))) {
        memcpy(attention->written, writer->inputs, sizeof attention->written);
        writer->written[0] = NULL;
    }
}

/* Returns the instruction that the new one runs with, which may be itself. */
static struct instruction *append(struct cpu_program *cpu_program, struct instruction *fused_leader,
                                  struct instruction instruction)
{
    bool in_chain = fused_leader && is_rowwise(fused_leader->array);
    struct instruction *added = &cpu_program->instructions[cpu_program->count++];
    *added = instruction;
    added->prepared = in_chain && added->form != FORM_FLOATS;
    if (in_chain ? !is_rowwise(added->array) : !fused_leader || !matmuls_are_fuseds(fused_leader, added))
        return added;
    fused_leader->fuseds++;
    return fused_leader;
}

static void link_matmuls(struct cpu_program *cpu_program)
{
    struct instruction *earlier = NULL, *end = cpu_program->instructions + cpu_program->count;
    for (struct instruction *next = cpu_program->instructions; next < end; next += 1 + next->fuseds) {
        if (next->array->operation != OP_MATMUL)
            continue;
        if (earlier)
            earlier->later = next;
        earlier = next;
    }
}

/* A page holds all layers, and so does a slot. So each kind of cache fills from its start, in huge pages. */
static bool assemble(struct cpu_program *cpu_program, const struct cpu *cpu, const struct subgraph *part,
                     const struct capacity *capacity, struct program_survey *survey, uint8_t *cache)
{
    const size_t *offsets = survey->placement.offsets;
    float *floats = cpu_program->scratch.data;
    struct footprint starts = {.page[CACHE_GROUP_WINDOW] = survey->footprint.page[CACHE_GROUP_FULL] *
                                                           capacity->pages[CACHE_GROUP_FULL]};
    starts.slot = starts.page[CACHE_GROUP_WINDOW] +
                  survey->footprint.page[CACHE_GROUP_WINDOW] * capacity->pages[CACHE_GROUP_WINDOW];
    struct instruction *fused_leader = NULL;
    cpu_program->program.input = part->input ? floats + offsets[part->input->index] : NULL;
    cpu_program->program.output = floats + offsets[part->output->index];
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (!is_computed(part, array))
            continue;
        struct instruction instruction = {
            .array = array,
            .out = floats + offsets[array->index],
            .matrix = array->weight ? find_matrix(cpu, array->weight) : NULL,
            .form = array->operation == OP_MATMUL ? matmul_form(&cpu->machine, array) : FORM_FLOATS,
            .cache = cache + *cache_share(&starts, array),
            .cache_stride = *cache_share(&survey->footprint, array),
        };
        for (size_t j = 0; j < MOST_INPUTS; j++)
            instruction.inputs[j] = array->inputs[j] ? floats + offsets[array->inputs[j]->index] : NULL;
        if (array->operation == OP_KV_WRITE)
            memcpy(instruction.written, instruction.inputs, sizeof instruction.written);
        if (reads_kv_cache(array))
            attach_cache(cpu_program, &instruction);
        *cache_share(&starts, array) += needs_of(&cpu->machine, array, capacity->rows).cache;
        if (shape_varies(&array->shape))
            fused_leader = append(cpu_program, fused_leader, instruction);
        else if (!compute_once(&cpu_program->machine, &instruction))
            return false;
    }
    link_matmuls(cpu_program);
    return true;
}

static void free_program(struct host_program *program)
{
    struct cpu_program *cpu_program = (struct cpu_program *)program;
    region_unmap(&cpu_program->scratch);
    region_unmap(&cpu_program->cache);
    free(cpu_program);
}

static struct host_program *create_program(struct device *device, const struct subgraph *part,
                                           const struct capacity *capacity, const struct host_program *twin)
{
    const struct cpu *cpu = (struct cpu *)device;
    struct cpu_program *cpu_program =
        allocate(1, sizeof *cpu_program + part->count * sizeof *cpu_program->instructions);
    if (!cpu_program)
        return NULL;
    struct program_survey survey;
    bool ok = survey_part(&cpu->machine, part, capacity->rows, &survey) &&
              region_map(&cpu_program->scratch, survey.footprint.scratch, false) &&
              (twin || region_map(&cpu_program->cache, cache_bytes(&survey.footprint, capacity), false));
    if (ok) {
        cpu_program->program.calls = device->calls->host_programs;
        cpu_program->machine = cpu->machine;
        cpu_program->machine.shared =
            (uint8_t *)cpu_program->scratch.data + survey.placement.size * sizeof(float);
        cpu_program->machine.own = cpu_program->machine.shared + survey.shared;
        cpu_program->machine.own_bytes = survey.own;
        ok = assemble(cpu_program, cpu, part, capacity, &survey,
                      (twin ? (const struct cpu_program *)twin : cpu_program)->cache.data);
    }
    free(survey.placement.offsets);
    if (!ok)
        free_program(&cpu_program->program);
    return ok ? &cpu_program->program : NULL;
}

static bool move_cache(struct host_program *program, const yoke_array *array, const struct seq_chunk *chunk,
                       void *records, bool inwards)
{
    struct cpu_program *cpu_program = (struct cpu_program *)program;
    const struct instruction *instruction = find_instruction(cpu_program, array);
    if (array->operation == OP_KV_WRITE)
        move_attention_cache(&cpu_program->machine, instruction, chunk, records, inwards);
    else
        move_recurrent_cache(instruction, chunk, records, inwards);
    return true;
}

static bool start(struct host_program *program, const struct step *step)
{
    struct cpu_program *cpu_program = (struct cpu_program *)program;
    cpu_program->machine.step = step;
    cpu_program->next = 0;
    return true;
}

static struct pending_collective begin_exchange(const struct cpu_context *machine,
                                                const struct instruction *instruction)
{
    const yoke_array *array = instruction->array;
    size_t rows = machine->step->rows;
    float *own;
    struct pending_collective exchange =
        host_collective_begin(array, rows, (float *)machine->shared, instruction->out, &own);
    if (instruction->inputs[0] && instruction->inputs[0] != own)
        memcpy(own, instruction->inputs[0], rows * shape_items(&array->inputs[0]->shape) * sizeof *own);
    return exchange;
}

static bool advance(struct host_program *program, struct pending_collective *exchange)
{
    struct cpu_program *cpu_program = (struct cpu_program *)program;
    const struct cpu_context *machine = &cpu_program->machine;
    if (cpu_program->next > 0) {
        const struct instruction *last = &cpu_program->instructions[cpu_program->next - 1];
        host_collective_end(last->array, machine->step->rows, (float *)machine->shared, last->out);
    }
    while (cpu_program->next < cpu_program->count) {
        const struct instruction *instruction = &cpu_program->instructions[cpu_program->next];
        cpu_program->next += 1 + instruction->fuseds;
        if (is_exchange(instruction->array)) {
            *exchange = begin_exchange(machine, instruction);
            return true;
        }
        if (instruction->array->operation == OP_KV_WRITE && !instruction->written[0])
            continue;
        double began = program->observer ? clock_now() : 0;
        if (instruction->array->operation == OP_NGRAM_LOOKUP &&
            !ngram_lookup_read(&instruction->array->lookup, instruction->inputs[0], machine->step->rows,
                               instruction->out))
            return false;
        run_instruction(machine, instruction,
                        cpu_program->next < cpu_program->count ? &cpu_program->instructions[cpu_program->next]
                                                               : NULL);
        watchdog_advance(machine->watchdog);
        if (program->observer)
            program->observer(program->context, &(struct program_event){EVENT_OPERATION, instruction->array,
                                                                        NULL, began, clock_now()});
    }
    cpu_program->next = 0;
    return true;
}

struct device *cpu_create(const struct device_settings *settings, const struct device_traits *traits)
{
    static const struct host_program_backend programs = {create_program, free_program, start, advance,
                                                         move_cache};
    static const struct device_backend calls = {free_cpu, load,     &HOST_QUEUE_BACKEND, measure, refresh,
                                                NULL,     &programs};
    struct cpu_context machine = machine_of(traits);
    machine.kernels = kernels_choose();
    machine.watchdog = settings->watchdog;
    struct cpu *cpu = machine.kernels ? allocate(1, sizeof *cpu) : NULL;
    if (!cpu || !(machine.pool = pool_create_pinned(settings->threads, settings->affinity))) {
        free(cpu);
        return NULL;
    }
    *cpu = (struct cpu){{&calls, .info.traits = *traits}, .machine = machine};
    snprintf(cpu->device.info.name, sizeof cpu->device.info.name, "cpu, %s", machine.kernels->name);
    return &cpu->device;
}
