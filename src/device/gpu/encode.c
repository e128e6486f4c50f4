/* Turns a submission into commands, and its step into the data that they read. */
#include "device/gpu/program.h"
#include "device/gpu/weights.h"
#include "device/host_collective.h"

struct gpu_view program_view(const struct gpu_program *self, const struct gpu_value *value, size_t rows)
{
    if (!value)
        return (struct gpu_view){0};
    struct gpu_view pool = view_of(self->pools.buffers[value->pool]);
    switch (value->kind) {
    case VALUE_SCRATCH:
        return (struct gpu_view){self->scratch, value->offset, value_bytes(value, rows)};
    case VALUE_CONSTANT:
        return (struct gpu_view){self->constants, value->offset, value->least_bytes};
    case VALUE_WEIGHT:
        return gpu_weights_find(self->gpu, value->array->weight);
    case VALUE_CACHE: /* up to the end of its part of the last page or slot */
        return view_within(pool, value->offset,
                           pool.size - self->pools.strides[value->pool] + value->least_bytes);
    case VALUE_STEP:
        return view_of(self->step);
    case VALUE_SAMPLED:
        break;
    }
    return view_of(self->gpu->sampled);
}

static bool checks_numbers(const struct gpu_program *self)
{
    return self->program.settings.collectives.on_nonfinite;
}

static enum blame blame_for(const struct gpu_program *self, enum blame blame)
{
    return checks_numbers(self) ? blame : BLAME_NONE;
}

static void receive(const struct gpu_program *self, struct copy copy, struct command_list *list)
{
    copy.of_collective = true;
    command_list_copy(list, self->gpu, &copy);
}

static void encode_collective(const struct gpu_program *self, const struct gpu_node *node, size_t rows,
                              struct command_list *list)
{
    const yoke_array *array = node->array;
    struct gpu_view out = program_view(self, node->buffers[0], rows),
                    in = program_view(self, node->buffers[1], rows);
    struct gpu_view host = view_of(self->collective);
    struct collective collective = {COLLECTIVE_ALL_REDUCE, self->collective->host,
                                    .count = out.size / sizeof(float)};
    struct copy back = copy_of(out, view_within(host, 0, out.size), blame_for(self, BLAME_ELSEWHERE));
    if (array->operation == OP_NGRAM_LOOKUP) {
        collective.lookup = &array->lookup;
        collective.rows = rows;
        host = view_within(host, 0, in.size);
        back.arguments.blame = blame_for(self, BLAME_THIS_RANK);
    } else if (array->operation == OP_ALL_GATHER) {
        size_t widest = host_collective_widest_range(&array->gather);
        collective.kind = COLLECTIVE_ALL_GATHER;
        collective.count = rows * widest;
        back = (struct copy){out,
                             host,
                             program_view(self, node->buffers[2], rows),
                             rows,
                             array->gather.ranks,
                             .arguments = {widest, shape_items(&array->shape), .rank_words = collective.count,
                                           .blame = back.arguments.blame}};
        host = view_within(host, array->gather.rank * collective.count * sizeof(float), in.size);
    }
    command_list_send(list, self->gpu, in, host, checks_numbers(self), collective);
    receive(self, back, list);
}

void encode_nodes(const struct gpu_program *self, const struct step_shape *shape, struct command_list *list)
{
    for (const struct gpu_node *node = self->lowering.nodes; node; node = node->next) {
        if (!node->configure) {
            encode_collective(self, node, shape->rows, list);
            continue;
        }
        struct gpu_command command = {.launch = node->launch};
        size_t variant = node->configure(&self->lowering, node, shape, &command.launch);
        if (variant == NO_LAUNCH)
            continue;
        const struct kernel_entry *entry = node->variants[variant];
        command.launch.kernel = entry->kernel;
        command.event = (struct program_event){EVENT_OPERATION, node->array, .kernel = entry->name};
        for (size_t i = 0; i < MOST_KERNEL_BUFFERS; i++)
            command.launch.buffers[i] = program_view(self, node->buffers[i], shape->rows);
        command_list_add(list, &command);
    }
}

static void encode_token_broadcast(const struct gpu_program *self, struct command_list *list)
{
    struct gpu_view tokens = view_of(self->gpu->sampled),
                    host = view_within(view_of(self->collective), 0, tokens.size);
    command_list_send(list, self->gpu, tokens, host, false,
                      (struct collective){COLLECTIVE_BROADCAST, self->collective->host, .count = HEAD_ROWS});
    receive(self, copy_of(tokens, host, BLAME_NONE), list);
}

void encode_inputs(const struct gpu_program *self, const struct submission *submission,
                   const struct staging *slot, struct command_list *list)
{
    size_t rows = submission->step->rows;
    struct copy copy =
        copy_of(view_of(self->step), view_within(view_of(slot->step), 0, self->step_words.size), BLAME_NONE);
    copy.arguments.clears_blame = !submission->source;
    command_list_copy(list, self->gpu, &copy);
    if (self->program.settings.shares_tokens && has_pending_tokens(submission->step))
        encode_token_broadcast(self, list);
    struct gpu_view input = program_view(self, self->lowering.input, rows);
    if (!input.buffer)
        return;
    const struct gpu_program *source = (const struct gpu_program *)submission->source;
    size_t width = shape_items(&self->program.part->input->shape);
    if (source)
        copy = (struct copy){input, program_view(source, source->lowering.output, source->lowering.rows),
                             view_of(self->step), rows,
                             .arguments = {width, width, width, .by_source_row = true}};
    else
        copy = copy_of(input, view_within(view_of(slot->input), 0, input.size),
                       blame_for(self, BLAME_ELSEWHERE));
    command_list_copy(list, self->gpu, &copy);
}

void encode_outputs(const struct gpu_program *self, const struct submission *submission,
                    struct command_list *list)
{
    const struct program_settings *settings = &self->program.settings;
    size_t rows = submission->step->rows;
    struct gpu_view output = program_view(self, self->lowering.output, rows);
    if (!settings->gathers_logits) {
        struct copy copy = copy_of(view_of(self->output), output, blame_for(self, BLAME_THIS_RANK));
        if (submission->downloads)
            command_list_copy(list, self->gpu, &copy);
        return;
    }
    struct collective gather = {COLLECTIVE_GATHER_LOGITS, self->collective->host,
                                shape_items(&self->program.part->output->shape), rows,
                                .gathered = self->output->host};
    command_list_send(list, self->gpu, output, view_of(self->collective), checks_numbers(self), gather);
    struct gpu_view all = view_within(view_of(self->output), 0, rows * settings->vocabulary * sizeof(float));
    if (settings->vocabulary)
        receive(self, copy_of(view_of(self->gathered_logits), all, BLAME_NONE), list);
}

/* The embeddings start at word `start` of the step. */
static void encode_multimodal(const struct step *step, size_t index, size_t start, struct step_row *row)
{
    const struct multimodal_row *given = step->multimodal ? &step->multimodal[index] : NULL;
    for (size_t axis = 0; axis < POSITION_AXES; axis++)
        row->position_ids[axis] = given ? given->position_ids[axis] : row->position;
    row->lookahead = given ? given->lookahead : 0;
    if (given && given->embedding && step->embeddings.count)
        row->embedding =
            start + (given->embedding - 1) * step->embeddings.width - index * sizeof *row / sizeof(uint32_t);
}

bool encode_step(const struct submission *submission, struct buffer *words)
{
    const struct step *step = submission->step;
    size_t size = step->rows * sizeof(struct step_row), table = size / sizeof(uint32_t);
    buffer_truncate(words, 0);
    struct step_row *rows = buffer_extend(words, size), *row = rows;
    if (!rows)
        return false;
    memset(rows, 0, size);
    for (const struct seq_chunk *chunk = step->chunks; chunk && chunk < step->chunks + step->chunk_count;
         chunk++) {
        struct step_row common = {.count = chunk->count, .slot = chunk->slot, .restored = chunk->restored};
        for (size_t group = 0; group < CACHE_GROUPS; table += chunk->tables[group++].count)
            common.tables[group] = table - chunk->tables[group].first;
        for (size_t i = 0; i < chunk->count; i++, row++) {
            *row = common;
            row->position = chunk->position + i;
            row->offset = i;
            row->snapshot = snapshot_after(chunk, chunk->position + i);
        }
    }
    for (size_t i = 0; i < step->rows; i++) {
        rows[i].token = step->tokens ? step->tokens[i] : 0;
        rows[i].source_row = submission->source ? submission->source_rows[i] : 0;
        encode_multimodal(step, i, table, &rows[i]);
    }
    for (size_t i = 0; i < step->chunk_count; i++)
        for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++) {
            const struct page_table *pages = &step->chunks[i].tables[cache_group];
            if (pages->count) // NOLINT(clang-analyzer-core.NullDereference): there are chunk_count runs
                buffer_append(words, pages->pages, pages->count * sizeof *pages->pages);
        }
    if (step->embeddings.count)
        buffer_append(words, step->embeddings.rows,
                      step->embeddings.count * step->embeddings.width * sizeof(float));
    return !words->failed;
}
