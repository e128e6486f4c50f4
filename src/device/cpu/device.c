/* The CPU as a device: it turns a part into a list of instructions, and runs them in order. */
#include "device/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "device/cpu/instruction.h"
#include "graph/memory.h"

/* The matrices of one call of device_load, in the order of their use. */
struct shelf {
    struct shelf *next;
    struct region memory;
    size_t count;
    struct matrix matrices[];
};

struct device {
    struct machine machine;
    struct shelf *shelves;
    char name[32];
};

struct program {
    struct machine machine;
    struct region scratch, cache;
    float *input, *output;
    program_observer *observer;
    void *context;
    size_t count, next;
    struct instruction instructions[];
};

struct device *device_create(const struct device_settings *settings)
{
    size_t bits = settings->kv_bits;
    if (bits && bits != 16 && bits != 8 && bits != 4) {
        error_set("keys and values can have 16, 8 or 4 bits, not %zu", bits);
        return NULL;
    }
    struct machine machine = {
        .kernels = kernels_choose(), .vigil = settings->vigil, .precise = settings->precise};
    machine.cache_bits = bits ? bits : settings->precise ? 32 : 16;
    struct device *device = machine.kernels ? allocate(1, sizeof *device) : NULL;
    if (!device || !(machine.pool = pool_create_seated(settings->threads, settings->seating))) {
        free(device);
        return NULL;
    }
    device->machine = machine;
    snprintf(device->name, sizeof device->name, "cpu, %s", machine.kernels->name);
    return device;
}

void device_free(struct device *device)
{
    if (!device)
        return;
    for (struct shelf *shelf; (shelf = device->shelves); free(shelf)) {
        device->shelves = shelf->next;
        region_unmap(&shelf->memory);
    }
    pool_free(device->machine.pool);
    free(device);
}

const char *device_name(const struct device *device)
{
    return device->name;
}

static const struct matrix *find_matrix(const struct device *device, const struct weight *weight)
{
    for (const struct shelf *shelf = device->shelves; shelf; shelf = shelf->next)
        for (size_t i = 0; i < shelf->count; i++)
            if (shelf->matrices[i].weight == weight)
                return &shelf->matrices[i];
    return NULL;
}

static bool is_computed(const struct part *part, const yoke_array *array)
{
    return array != part->input && array->operation != OP_RESHAPE;
}

bool device_load(struct device *device, const struct part *part)
{
    struct shelf *shelf = allocate(1, sizeof *shelf + part->count * sizeof *shelf->matrices);
    if (!shelf)
        return false;
    shelf->next = device->shelves;
    device->shelves = shelf;
    size_t size = 0;
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (is_computed(part, array) && array->weight && !find_matrix(device, array->weight))
            size += matrix_describe(&shelf->matrices[shelf->count++], array->weight);
    }
    if (shelf->count == 0) {
        device->shelves = shelf->next;
        free(shelf);
        return true;
    }
    return pool_map(device->machine.pool, &shelf->memory, size) &&
           matrices_load(shelf->matrices, shelf->count, shelf->memory.data, device->machine.pool,
                         device->machine.vigil);
}

struct limits device_measure(const struct device *device)
{
    struct region largest = {0};
    size_t bytes[FORMS] = {0};
    for (const struct shelf *shelf = device->shelves; shelf; shelf = shelf->next) {
        largest = shelf->memory.size > largest.size ? shelf->memory : largest;
        for (const struct matrix *matrix = shelf->matrices; matrix < shelf->matrices + shelf->count; matrix++)
            bytes[form_for(&matrix->layout.format)] += matrix->strips * matrix->strip_bytes;
    }
    enum form form = bytes[FORM_ROUNDED] > bytes[FORM_BLOCKS] ? FORM_ROUNDED : FORM_BLOCKS;
    return measure_limits(&device->machine, &largest, device->machine.precise ? FORM_FLOATS : form);
}

static struct needs needs_of(const struct machine *machine, const yoke_array *array, size_t rows)
{
    switch (array->operation) {
    case OP_MATMUL:
        return matmul_needs(machine, array, rows);
    case OP_ATTENTION:
        return attention_needs(machine, array, rows);
    case OP_CONVOLVE:
    case OP_DELTA_RULE:
        return recurrent_needs(array);
    case OP_ALL_SUM:
    case OP_ALL_GATHER:
        return exchange_needs(array, rows);
    default:
        return rowwise_needs(array);
    }
}

/* `next` is the instruction after its siblings, or NULL. */
static void run_instruction(const struct machine *machine, const struct instruction *instruction,
                            const struct instruction *next)
{
    switch (instruction->array->operation) {
    case OP_MATMUL:
        run_matmul(machine, instruction);
        break;
    case OP_ATTENTION:
        run_attention(machine, instruction);
        break;
    case OP_CONVOLVE:
    case OP_DELTA_RULE:
        run_recurrent(machine, instruction);
        break;
    default:
        run_rowwise(machine, instruction, next && next->prepared ? next : NULL);
    }
}

struct survey {
    struct placement placement;
    struct footprint footprint;
    size_t shared, own;
};

static size_t *cache_share(struct footprint *footprint, const yoke_array *array)
{
    return array->operation == OP_ATTENTION ? &footprint->page[reach_of(array)] : &footprint->slot;
}

static size_t padding_of(const struct weight *weight)
{
    size_t stored = weight_matrices(weight) * weight_matrix_bytes(weight);
    return larger(matrix_describe(&(struct matrix){0}, weight), stored) - stored;
}

/* The caller frees the placement's offsets, also after a failure. */
static bool survey_part(const struct device *device, const struct part *part, size_t rows,
                        struct survey *survey)
{
    *survey = (struct survey){0};
    if (!place_arrays(part, rows, &survey->placement))
        return false;
    struct footprint *footprint = &survey->footprint;
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (!is_computed(part, array))
            continue;
        struct needs needs = needs_of(&device->machine, array, rows);
        survey->shared = larger(survey->shared, round_up(needs.shared, LINE));
        survey->own = larger(survey->own, round_up(needs.own, LINE));
        *cache_share(footprint, array) += needs.cache;
        footprint->padding += array->weight ? padding_of(array->weight) : 0;
    }
    footprint->scratch = survey->placement.size * sizeof(float) + survey->shared +
                         survey->own * pool_threads(device->machine.pool);
    return true;
}

bool device_footprint(const struct device *device, const struct part *part, size_t rows,
                      struct footprint *footprint)
{
    struct survey survey;
    bool ok = survey_part(device, part, rows, &survey);
    *footprint = survey.footprint;
    free(survey.placement.offsets);
    return ok;
}

static bool compute_once(const struct machine *machine, const struct instruction *instruction)
{
    const yoke_array *array = instruction->array;
    if (array->operation == OP_VECTOR)
        return vector_read(array->vector, instruction->out);
    if (array->operation == OP_NUMBERS)
        memcpy(instruction->out, array->numbers, shape_items(&array->shape) * sizeof(float));
    else
        run_instruction(machine, instruction, NULL);
    return true;
}

/* Returns the instruction that the new one runs with, which may be itself. */
static struct instruction *append(struct program *program, struct instruction *eldest,
                                  struct instruction instruction)
{
    bool in_chain = eldest && is_rowwise(eldest->array);
    struct instruction *added = &program->instructions[program->count++];
    *added = instruction;
    added->prepared = in_chain && added->form != FORM_FLOATS;
    if (in_chain ? !is_rowwise(added->array) : !eldest || !matmuls_are_siblings(eldest, added))
        return added;
    eldest->siblings++;
    return eldest;
}

static void link_matmuls(struct program *program)
{
    struct instruction *earlier = NULL, *end = program->instructions + program->count;
    for (struct instruction *next = program->instructions; next < end; next += 1 + next->siblings) {
        if (next->array->operation != OP_MATMUL)
            continue;
        if (earlier)
            earlier->later = next;
        earlier = next;
    }
}

/* A page holds all layers, and so does a slot. So each kind of cache fills from its start, in huge pages. */
static bool assemble(struct program *program, const struct device *device, const struct part *part,
                     const struct capacity *capacity, struct survey *survey, uint8_t *cache)
{
    const size_t *offsets = survey->placement.offsets;
    float *floats = program->scratch.data;
    struct footprint starts = {.page[REACH_WINDOW] =
                                   survey->footprint.page[REACH_ALL] * capacity->pages[REACH_ALL]};
    starts.slot =
        starts.page[REACH_WINDOW] + survey->footprint.page[REACH_WINDOW] * capacity->pages[REACH_WINDOW];
    struct instruction *eldest = NULL;
    program->input = part->input ? floats + offsets[part->input->index] : NULL;
    program->output = floats + offsets[part->output->index];
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (!is_computed(part, array))
            continue;
        struct instruction instruction = {
            .array = array,
            .out = floats + offsets[array->index],
            .matrix = array->weight ? find_matrix(device, array->weight) : NULL,
            .form = array->operation == OP_MATMUL ? matmul_form(&device->machine, array) : FORM_FLOATS,
            .cache = cache + *cache_share(&starts, array),
            .cache_stride = *cache_share(&survey->footprint, array),
        };
        for (size_t j = 0; j < MOST_INPUTS; j++)
            instruction.inputs[j] = array->inputs[j] ? floats + offsets[array->inputs[j]->index] : NULL;
        *cache_share(&starts, array) += needs_of(&device->machine, array, capacity->rows).cache;
        if (shape_varies(&array->shape))
            eldest = append(program, eldest, instruction);
        else if (!compute_once(&program->machine, &instruction))
            return false;
    }
    link_matmuls(program);
    return true;
}

struct program *program_create(struct device *device, const struct part *part,
                               const struct capacity *capacity, const struct program *twin)
{
    struct survey survey;
    const struct footprint *footprint = &survey.footprint;
    struct program *program = NULL;
    bool ok = survey_part(device, part, capacity->rows, &survey) &&
              (program = allocate(1, sizeof *program + part->count * sizeof *program->instructions)) &&
              region_map(&program->scratch, footprint->scratch, false) &&
              (twin || region_map(&program->cache, cache_bytes(footprint, capacity), false));
    if (ok) {
        program->machine = device->machine;
        program->machine.shared = (uint8_t *)program->scratch.data + survey.placement.size * sizeof(float);
        program->machine.own = program->machine.shared + survey.shared;
        program->machine.own_bytes = survey.own;
        ok = assemble(program, device, part, capacity, &survey, (twin ? twin : program)->cache.data);
    }
    free(survey.placement.offsets);
    if (!ok)
        program_free(program);
    return ok ? program : NULL;
}

void program_free(struct program *program)
{
    if (!program)
        return;
    region_unmap(&program->scratch);
    region_unmap(&program->cache);
    free(program);
}

float *program_input(struct program *program)
{
    return program->input;
}

float *program_output(const struct program *program)
{
    return program->output;
}

void program_observe(struct program *program, program_observer *observer, void *context)
{
    program->observer = observer;
    program->context = context;
}

size_t device_record_bytes(const struct device *device, const yoke_array *array)
{
    return needs_of(&device->machine, array, 1).record;
}

static void move_cache(struct program *program, const yoke_array *array, const struct run *run, void *records,
                       bool inwards)
{
    const struct instruction *instruction = program->instructions;
    while (instruction->array != array)
        instruction++;
    if (array->operation == OP_ATTENTION)
        move_attention_cache(&program->machine, instruction, run, records, inwards);
    else
        move_recurrent_cache(instruction, run, records, inwards);
}

void program_read_cache(struct program *program, const yoke_array *array, const struct run *run,
                        void *records)
{
    move_cache(program, array, run, records, false);
}

void program_write_cache(struct program *program, const yoke_array *array, const struct run *run,
                         const void *records)
{
    move_cache(program, array, run, (void *)records, true);
}

void program_start(struct program *program, const struct step *step)
{
    program->machine.step = step;
    program->next = 0;
}

struct exchange program_advance(struct program *program)
{
    if (program->next > 0)
        end_exchange(&program->machine, &program->instructions[program->next - 1]);
    while (program->next < program->count) {
        const struct instruction *instruction = &program->instructions[program->next];
        program->next += 1 + instruction->siblings;
        if (is_exchange(instruction->array))
            return begin_exchange(&program->machine, instruction);
        double start = program->observer ? clock_now() : 0;
        run_instruction(&program->machine, instruction,
                        program->next < program->count ? &program->instructions[program->next] : NULL);
        vigil_advance(program->machine.vigil);
        if (program->observer)
            program->observer(program->context, instruction->array, start, clock_now());
    }
    program->next = 0;
    return (struct exchange){0};
}
