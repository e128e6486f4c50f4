#include "device/host_queue.h"

#include <stdlib.h>

#include "base/system.h"
#include "device/comm_thread.h"
#include "device/sampler.h"
#include "graph/cost.h"

struct host_queue {
    struct program program;
    struct host_program *halves[2]; /* the first also runs whole steps */
    struct comm_thread *comm_thread;
    struct gather gather; /* this rank's place in the part's gathers */
    bool nonfinite;       /* was seen in this submission */
    struct region gathered_logits;
    struct sampler sampler;
    int32_t *tokens;           /* [rows] */
    struct seq_chunk chunks[]; /* [rows + 1] */
};

size_t half_capacity(const struct subgraph *part, size_t rows)
{
    struct cost cost = subgraphs_cost(part, 1);
    return rows >= 2 * HALF_UNIT && cost.exchanges && !cost.whole_runs ? rows / 2 + HALF_UNIT / 2 : 0;
}

static void inspect(struct host_queue *self, const float *items, size_t count, bool own)
{
    const struct collectives *collectives = &self->program.settings.collectives;
    if (!collectives->on_nonfinite || self->nonfinite || all_finite(items, count))
        return;
    self->nonfinite = true;
    if (own)
        collectives->on_nonfinite(collectives->context);
}

static bool run_collective(const struct host_queue *self, struct collective collective)
{
    const struct collectives *collectives = &self->program.settings.collectives;
    return collectives->run(collectives->context, &collective);
}

static bool run_exchange(void *context, struct pending_collective exchange)
{
    struct host_queue *self = context;
    enum collective_kind kind = exchange.gathers ? COLLECTIVE_ALL_GATHER : COLLECTIVE_ALL_REDUCE;
    inspect(self, exchange.items + (exchange.gathers ? self->gather.rank * exchange.count : 0),
            exchange.count, true);
    bool ok = run_collective(self, (struct collective){kind, exchange.items, .count = exchange.count});
    inspect(self, exchange.items, exchange.count * (exchange.gathers ? self->gather.ranks : 1), false);
    return ok;
}

static void free_queue(struct program *program)
{
    struct host_queue *self = (struct host_queue *)program;
    comm_thread_stop(self->comm_thread);
    host_program_free(self->halves[1]);
    host_program_free(self->halves[0]);
    region_unmap(&self->gathered_logits);
    sampler_free(&self->sampler);
    free(self->tokens);
    free(self);
}

static bool prepare(struct host_queue *self)
{
    struct program *program = &self->program;
    const struct program_settings *settings = &program->settings;
    struct capacity half = settings->capacity;
    size_t rows = half.rows;
    if (!(self->tokens = allocate(rows, sizeof *self->tokens)) ||
        !(self->halves[0] = host_program_create(program->device, program->part, &settings->capacity, NULL)))
        return false;
    program->output = self->halves[0]->output;
    if (settings->gathers_logits && settings->vocabulary) {
        if (!region_map(&self->gathered_logits, rows * settings->vocabulary * sizeof(float), false))
            return false;
        program->output = self->gathered_logits.data;
    }
    half.rows = half_capacity(program->part, rows);
    return half.rows == 0 ||
           ((self->halves[1] = host_program_create(program->device, program->part, &half, self->halves[0])) &&
            (self->comm_thread = comm_thread_start(run_exchange, self)));
}

static struct program *create(struct device *device, const struct subgraph *part,
                              const struct program_settings *settings)
{
    struct host_queue *self =
        allocate(1, sizeof *self + (settings->capacity.rows + 1) * sizeof *self->chunks);
    if (!self)
        return NULL;
    self->program = (struct program){device, part, .settings = *settings};
    for (size_t i = 0; i < part->count; i++)
        if (part->arrays[i]->operation == OP_ALL_GATHER)
            self->gather = part->arrays[i]->gather;
    if (prepare(self))
        return &self->program;
    free_queue(&self->program);
    return NULL;
}

/* The rows of a step from `first` up to `end`, with their chunks in `chunks`. */
static struct step rows_of(const struct step *step, size_t first, size_t end, struct seq_chunk *chunks)
{
    struct step some = {.rows = end - first,
                        .tokens = step->tokens ? step->tokens + first : NULL,
                        .chunks = chunks,
                        .multimodal = step->multimodal ? step->multimodal + first : NULL,
                        .embeddings = step->embeddings};
    for (size_t i = 0, row = 0; i < step->chunk_count; row += step->chunks[i++].count) {
        size_t from = larger(row, first), to = smaller(row + step->chunks[i].count, end);
        if (from >= to)
            continue;
        struct seq_chunk *run = &chunks[some.chunk_count++];
        *run = step->chunks[i];
        run->position += from - row;
        run->count = to - from;
        run->restored = from == row ? run->restored : 0;
    }
    return some;
}

static bool start(struct host_queue *self, size_t half, const struct step *step,
                  const struct submission *submission, size_t first_row)
{
    struct host_program *target = self->halves[half];
    const yoke_array *input = self->program.part->input;
    size_t width = input ? shape_items(&input->shape) : 0;
    for (size_t row = first_row; input && row < first_row + step->rows; row++) {
        const float *given = submission->source
                                 ? submission->source->output + submission->source_rows[row] * width
                                 : submission->input + row * width;
        memcpy(target->input + (row - first_row) * width, given, width * sizeof *given);
    }
    inspect(self, target->input, step->rows * width, false);
    target->observer = self->program.observer;
    target->context = self->program.context;
    return host_program_start(target, step);
}

static void report_collective(const struct program *program, double start)
{
    if (program->observer)
        program->observer(program->context,
                          &(struct program_event){EVENT_COLLECTIVE, .start = start, .end = clock_now()});
}

/* The first half is always a turn ahead, so the second finds its keys and states in the cache. */
static bool run_halves(struct host_queue *self, const struct step *step, const struct submission *submission)
{
    const struct program *program = &self->program;
    size_t middle = (step->rows + HALF_UNIT) / 2 / HALF_UNIT * HALF_UNIT;
    struct step first = rows_of(step, 0, middle, self->chunks);
    struct step second = rows_of(step, middle, step->rows, self->chunks + first.chunk_count);
    if (!start(self, 0, &first, submission, 0) || !start(self, 1, &second, submission, middle))
        return false;
    for (size_t half = 0, finished = 0; finished < 2; half ^= 1) {
        struct pending_collective exchange;
        struct program_event last;
        bool advanced = host_program_advance(self->halves[half], &exchange);
        double began = clock_now();
        if (!comm_thread_hand_over(self->comm_thread, advanced ? exchange : (struct pending_collective){0},
                                   &last) ||
            !advanced)
            return false;
        if (last.end && program->observer) {
            program->observer(program->context, &last);
            report_collective(program, began);
        }
        finished += !exchange.items;
    }
    size_t width = shape_items(&program->part->output->shape);
    memcpy(self->halves[0]->output + middle * width, self->halves[1]->output,
           second.rows * width * sizeof(float));
    return true;
}

static bool run_whole(struct host_queue *self, const struct step *step, const struct submission *submission)
{
    if (!start(self, 0, step, submission, 0))
        return false;
    for (struct pending_collective exchange; host_program_advance(self->halves[0], &exchange);) {
        if (!exchange.items)
            return true;
        double began = self->program.observer ? clock_now() : 0;
        if (!run_exchange(self, exchange))
            break;
        report_collective(&self->program, began);
    }
    return false;
}

static bool resolve_tokens(struct host_queue *self, struct step *step)
{
    int32_t *sampled = self->program.device->sampled;
    if (self->program.settings.shares_tokens &&
        !run_collective(self,
                        (struct collective){COLLECTIVE_BROADCAST, (float *)sampled, .count = HEAD_ROWS}))
        return false;
    for (size_t row = 0; row < step->rows; row++) {
        int32_t token = step->tokens[row];
        self->tokens[row] = token < 0 ? sampled[pending_token(token) % HEAD_ROWS] : token;
    }
    step->tokens = self->tokens;
    return true;
}

static bool submit(struct program *program, const struct submission *submission)
{
    struct host_queue *self = (struct host_queue *)program;
    struct step step = *submission->step;
    if (has_pending_tokens(&step) && !resolve_tokens(self, &step))
        return false;
    self->nonfinite = false;
    bool halved = self->halves[1] && step.rows >= 2 * HALF_UNIT && !has_lookahead(&step);
    if (!(halved ? run_halves : run_whole)(self, &step, submission))
        return false;
    float *output = self->halves[0]->output;
    size_t width = shape_items(&program->part->output->shape);
    inspect(self, output, step.rows * width, true);
    return !program->settings.gathers_logits ||
           run_collective(self, (struct collective){COLLECTIVE_GATHER_LOGITS, output, width, step.rows,
                                                    .gathered = self->gathered_logits.data});
}

/* One row at a time: a rejected draft token makes the rows after it needless. */
static bool sample(struct program *program, const struct sample_request *requests, size_t *count)
{
    struct host_queue *self = (struct host_queue *)program;
    size_t width = program->settings.vocabulary;
    *count = 1;
    if (!sampler_serve(&self->sampler, requests, program->output + requests->row * width, width,
                       program->samples))
        return false;
    program->device->sampled[requests->row] = program->samples->token;
    return true;
}

static bool move_cache(struct program *program, const yoke_array *array, const struct seq_chunk *run,
                       void *records, bool inwards)
{
    struct host_program *holder = ((struct host_queue *)program)->halves[0];
    return holder->calls->move_cache(holder, array, run, records, inwards);
}

const struct program_backend HOST_QUEUE_BACKEND = {create, free_queue, submit, sample, NULL, move_cache};
