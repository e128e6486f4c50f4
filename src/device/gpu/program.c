#include "device/gpu/program.h"

#include <stdlib.h>

#include "base/system.h"
#include "device/cpu/cpu.h"
#include "device/gpu/queue.h"
#include "device/gpu/sampler.h"

/* Room for the page tables of four million tokens. It grows if a step has more. */
enum { FIRST_TABLE_BYTES = 256 << 10 };

static void forget_shapes(struct gpu_program *self)
{
    for (size_t i = 0; i < CACHED_SHAPES; i++)
        command_list_release(self->shapes[i].list, self->gpu);
    memset(self->shapes, 0, sizeof self->shapes);
}

static void free_program(struct program *program)
{
    struct gpu_program *self = (struct gpu_program *)program;
    struct gpu *gpu = self->gpu;
    if (self->submissions)
        gpu_queue_cancel(gpu->queue);
    forget_shapes(self);
    struct gpu_buffer *buffers[] = {self->scratch, self->constants,  self->step,
                                    self->output,  self->collective, self->gathered_logits};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        gpu_release(gpu, buffers[i]);
    for (size_t i = 0; i < STAGING_SLOTS; i++) {
        gpu_release(gpu, self->staging[i].step);
        gpu_release(gpu, self->staging[i].input);
    }
    gpu_sampler_free(self->sampler);
    cache_pools_free(&self->pools, gpu);
    buffer_free(&self->step_words);
    lowering_free(&self->lowering);
    free(self);
}

/* Replaces a buffer. The queue must be idle. */
static bool renew(const struct gpu *gpu, struct gpu_buffer **buffer, enum gpu_memory memory, size_t size,
                  const char *purpose)
{
    struct gpu_buffer *fresh = gpu_allocate(gpu, memory, size, purpose);
    if (fresh) {
        gpu_release(gpu, *buffer);
        *buffer = fresh;
    }
    return fresh;
}

static bool reserve_step(struct gpu_program *self, size_t size)
{
    if (self->step && size <= self->step->size)
        return true;
    if (!gpu_queue_drain(self->gpu->queue))
        return false;
    forget_shapes(self);
    size += larger(size, FIRST_TABLE_BYTES);
    for (size_t i = 0; i < STAGING_SLOTS; i++)
        if (!renew(self->gpu, &self->staging[i].step, GPU_MEMORY_HOST, size, "page tables"))
            return false;
    return renew(self->gpu, &self->step, GPU_MEMORY_DEVICE, size, "page tables");
}

static bool allocate_buffers(struct gpu_program *self)
{
    const struct gpu *gpu = self->gpu;
    const struct lowering *l = &self->lowering;
    const struct program_settings *settings = &self->program.settings;
    size_t output = value_bytes(l->output, l->rows), logits = l->rows * settings->vocabulary * sizeof(float);
    size_t collective =
        larger(l->collective_bytes, settings->gathers_logits ? output : HEAD_ROWS * sizeof(int32_t));
    for (size_t i = 0; l->input && i < STAGING_SLOTS; i++)
        if (!renew(gpu, &self->staging[i].input, GPU_MEMORY_HOST, value_bytes(l->input, l->rows),
                   "hidden states"))
            return false;
    if (settings->gathers_logits && logits &&
        !renew(gpu, &self->gathered_logits, GPU_MEMORY_DEVICE, logits, "logits"))
        return false;
    return renew(gpu, &self->scratch, GPU_MEMORY_DEVICE, l->scratch_bytes, "activations") &&
           renew(gpu, &self->constants, GPU_MEMORY_DEVICE, l->constant_bytes, "norms and biases") &&
           renew(gpu, &self->output, GPU_MEMORY_HOST, settings->gathers_logits ? logits : output,
                 "results") &&
           renew(gpu, &self->collective, GPU_MEMORY_HOST, collective, "collectives") &&
           reserve_step(self, l->rows * sizeof(struct step_row)) &&
           cache_pools_create(&self->pools, gpu, &l->footprint, &settings->capacity);
}

static bool upload_constants(const struct gpu_program *self)
{
    struct gpu_runtime *runtime = self->gpu->runtime;
    bool ok = true;
    for (const struct gpu_value *value = self->lowering.values; ok && value; value = value->next) {
        if (value->kind == VALUE_WEIGHT && !program_view(self, value, 0).buffer)
            return failure("%s is not loaded", value->array->weight->name);
        if (value->kind != VALUE_CONSTANT)
            continue;
        float *items = value->data ? NULL : cpu_constant(value->array, self->gpu->pool);
        ok = (value->data || items) &&
             runtime->calls->write(runtime, program_view(self, value, 0), items ? items : value->data);
        free(items);
    }
    return ok;
}

/* Every kernel is compiled and loaded here, since doing so within a step could wait for a queue that waits
 * for us. */
static bool prepare(struct gpu_program *self)
{
    struct gpu *gpu = self->gpu;
    const struct program_settings *settings = &self->program.settings;
    if (!lower_to_nodes(&self->lowering, &gpu->device.info.traits, self->program.part,
                        settings->capacity.rows, &gpu->kernels) ||
        !gpu_queue_drain(gpu->queue) || !allocate_buffers(self) || !upload_constants(self))
        return false;
    self->program.output = self->output->host;
    if (settings->vocabulary && !(self->sampler = gpu_sampler_create(gpu, settings->vocabulary)))
        return false;
    bool communicates =
        self->lowering.collective_bytes || settings->shares_tokens || settings->gathers_logits;
    return gpu_compile(gpu) && (!communicates || gpu_queue_start_proxy(gpu->queue));
}

static struct program *create_program(struct device *device, const struct subgraph *part,
                                      const struct program_settings *settings)
{
    struct gpu_program *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    self->program = (struct program){device, part, .settings = *settings};
    self->gpu = (struct gpu *)device;
    if (prepare(self))
        return &self->program;
    free_program(&self->program);
    return NULL;
}

/* The commands for a step's nodes, which are made once for each shape. */
static struct command_list *list_for(struct gpu_program *self, const struct step *step)
{
    size_t context = 0, longest = 0;
    for (size_t i = 0; i < step->chunk_count; i++) {
        context = larger(context, step->chunks[i].position + step->chunks[i].count);
        longest = larger(longest, step->chunks[i].count);
    }
    struct step_shape shape = {step->rows, attention_spans(context), longest > MOST_DECODE_CHUNK};
    struct cached_shape *cached = self->shapes, *end = self->shapes + CACHED_SHAPES, *oldest = cached;
    for (; cached < end && !(cached->list && memcmp(&cached->shape, &shape, sizeof shape) == 0); cached++)
        oldest = cached->used < oldest->used ? cached : oldest;
    if (cached == end || cached->list->failed) {
        cached = cached == end ? oldest : cached;
        command_list_release(cached->list, self->gpu);
        *cached =
            (struct cached_shape){shape, .list = command_list_create(&self->program.settings.collectives)};
        if (cached->list)
            encode_nodes(self, &shape, cached->list);
    }
    cached->used = self->submissions;
    return cached->list;
}

/* Copies that move a step's own data have no array, and count as time between operations. */
static bool report_commands(const struct gpu_program *self, struct command_list *const *lists, size_t count,
                            double start)
{
    struct gpu_runtime *runtime = self->gpu->runtime;
    double before = 0, after;
    for (size_t list = 0, index = 1; list < count; list++)
        for (size_t i = 0; i < lists[list]->count; i++, before = after) {
            struct program_event event = lists[list]->commands[i].event;
            if (!runtime->calls->elapsed(runtime, index++, &after))
                return false;
            event.start = start + before;
            event.end = start + after;
            if (event.array || event.kind == EVENT_COLLECTIVE)
                self->program.observer(self->program.context, &event);
        }
    return true;
}

static bool run_lists(struct gpu_program *self, struct command_list *const *lists, size_t count)
{
    struct gpu_queue *queue = self->gpu->queue;
    struct gpu_runtime *runtime = self->gpu->runtime;
    bool observed = self->program.observer;
    size_t timestamps = 1;
    if (observed && (!gpu_queue_drain(queue) || !runtime->calls->timestamp(runtime, 0)))
        return false;
    double start = clock_now();
    for (size_t i = 0; i < count; i++)
        if (!gpu_queue_submit(queue, lists[i], observed ? &timestamps : NULL))
            return false;
    return gpu_queue_mark(queue, &self->ticket) &&
           (!observed || (gpu_queue_drain(queue) && report_commands(self, lists, count, start)));
}

static bool stage_submission(struct gpu_program *self, const struct submission *submission,
                             const struct staging *slot)
{
    const struct step *step = submission->step;
    if (!encode_step(submission, &self->step_words) || !reserve_step(self, self->step_words.size) ||
        !cache_pools_cover(&self->pools, self->gpu, step->chunks, step->chunk_count) ||
        !gpu_queue_finish(self->gpu->queue, slot->ticket))
        return false;
    memcpy(slot->step->host, self->step_words.data, self->step_words.size);
    if (submission->input && slot->input)
        memcpy(slot->input->host, submission->input, value_bytes(self->lowering.input, step->rows));
    return true;
}

static bool submit(struct program *program, const struct submission *submission)
{
    enum { INPUTS, NODES, OUTPUTS, LISTS };
    struct gpu_program *self = (struct gpu_program *)program;
    if (submission->step->rows == 0)
        return true;
    struct staging *slot = &self->staging[self->submissions++ % STAGING_SLOTS];
    if (!stage_submission(self, submission, slot))
        return false;
    struct command_list *lists[LISTS] = {command_list_create(&program->settings.collectives),
                                         list_for(self, submission->step),
                                         command_list_create(&program->settings.collectives)};
    bool ok = lists[INPUTS] && lists[NODES] && lists[OUTPUTS];
    if (ok) {
        encode_inputs(self, submission, slot, lists[INPUTS]);
        encode_outputs(self, submission, lists[OUTPUTS]);
        ok = run_lists(self, lists, LISTS);
    }
    slot->ticket = self->ticket;
    command_list_release(lists[INPUTS], self->gpu);
    command_list_release(lists[OUTPUTS], self->gpu);
    return ok;
}

static bool sample(struct program *program, const struct sample_request *requests, size_t *count)
{
    struct gpu_program *self = (struct gpu_program *)program;
    struct gpu_view logits = self->gathered_logits
                                 ? view_of(self->gathered_logits)
                                 : program_view(self, self->lowering.output, self->lowering.rows);
    struct command_list *list = command_list_create(NULL);
    bool ok =
        list && gpu_sampler_encode(self->sampler, logits, requests, count, list) && run_lists(self, &list, 1);
    command_list_release(list, self->gpu);
    return ok;
}

static bool wait_for_program(struct program *program, double deadline, bool *done)
{
    struct gpu_program *self = (struct gpu_program *)program;
    if (!gpu_queue_wait(self->gpu->queue, self->ticket, deadline, done))
        return false;
    if (*done && self->sampler)
        gpu_sampler_read(self->sampler, program->samples);
    return true;
}

static bool move_cache(struct program *program, const yoke_array *array, const struct seq_chunk *chunk,
                       void *records, bool inwards)
{
    struct gpu_program *self = (struct gpu_program *)program;
    const struct lowered *lowered = lowered_of(&self->lowering, array);
    size_t offset = (lowered->state ? lowered->state : lowered->value)->offset;
    return cache_pools_move(&self->pools, self->gpu, array, offset, chunk, records, inwards);
}

const struct program_backend GPU_PROGRAM_BACKEND = {create_program, free_program,     submit,
                                                    sample,         wait_for_program, move_cache};
