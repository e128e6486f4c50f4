/* The forward and backward passes of a batch. Examples are packed into microbatches, without padding. A
 * pipeline runs the 1F1B schedule: a stage starts one microbatch for each later stage, and then alternates.
 */
#include <float.h>
#include <math.h>

#include "train/trainer.h"
#include "worker/pipeline.h"

/* A batch, as one rank goes through it. */
struct batch_state {
    struct trainer *trainer;
    const struct example *next, *end;
    size_t dealt[GROUP_MOST_RANKS]; /* tokens so far, by replica */
    float weight;
    double loss;
};

static size_t row_bytes(const struct trainer *trainer)
{
    return trainer->worker.model->decoder.state_width * sizeof(float);
}

/* Each example goes to the replica that has the fewest tokens. Returns whether this one gets another. */
static bool find_own(struct batch_state *batch_state)
{
    const struct trainer *trainer = batch_state->trainer;
    for (; batch_state->next < batch_state->end; batch_state->next++) {
        size_t idlest = 0;
        for (size_t replica = 1; replica < trainer->replicas; replica++)
            idlest = batch_state->dealt[replica] < batch_state->dealt[idlest] ? replica : idlest;
        if (idlest == trainer->replica)
            return true;
        batch_state->dealt[idlest] += batch_state->next->count;
    }
    return false;
}

/* Chunks share one recurrent state, since each starts from zero. */
static void fill_step(struct batch_state *batch_state, const int32_t *tokens, struct microbatch *microbatch)
{
    const struct trainer *trainer = batch_state->trainer;
    struct step *step = &microbatch->step;
    *step = (struct step){.tokens = microbatch->tokens, .chunks = microbatch->chunks};
    for (const uint32_t *pages = trainer->pages;
         step->chunk_count < MOST_RUNS && find_own(batch_state) &&
         step->rows + batch_state->next->count - 1 <= trainer->capacity.rows;) {
        const struct example *example = batch_state->next++;
        struct page_table table = {0, divide_up(example->count - 1, PAGE_TOKENS), pages};
        microbatch->chunks[step->chunk_count++] =
            (struct seq_chunk){.count = example->count - 1, .tables = {table, table}};
        for (size_t i = 1; i < example->count; i++, step->rows++) {
            microbatch->tokens[step->rows] = tokens[example->first + i - 1];
            microbatch->targets[step->rows] = i < example->first_target ? -1 : tokens[example->first + i];
        }
        batch_state->dealt[trainer->replica] += example->count;
        pages += table.count;
    }
}

/* The gradient of a token's loss is the probabilities, less one at its target. */
static bool score_rows(struct batch_state *batch_state, struct microbatch *microbatch, const size_t *rows,
                       size_t count)
{
    const struct decoder *decoder = &batch_state->trainer->worker.model->decoder;
    struct host_program *head = batch_state->trainer->head;
    struct step step = {.rows = count};
    struct pending_collective boundary;
    size_t hidden = decoder->state_width;
    for (size_t i = 0; i < count; i++)
        memcpy(head->input + i * hidden, microbatch->boundary + rows[i] * hidden, hidden * sizeof(float));
    if (!host_program_start(head, &step) || !host_program_advance(head, &boundary))
        return false;
    for (size_t i = 0; i < count; i++) {
        float *probability = boundary.items + i * decoder->vocabulary + microbatch->targets[rows[i]];
        batch_state->loss -= logf(*probability < FLT_MIN ? FLT_MIN : *probability);
        *probability -= 1;
    }
    if (batch_state->weight == 0)
        return true;
    if (!host_program_advance(head, &boundary))
        return false;
    const float *gradient = head->output;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < hidden; j++)
            microbatch->boundary[rows[i] * hidden + j] = batch_state->weight * gradient[i * hidden + j];
    return true;
}

static bool score(struct batch_state *batch_state, struct microbatch *microbatch)
{
    size_t rows[LOSS_ROWS], count = 0, bytes = row_bytes(batch_state->trainer);
    for (size_t row = 0; row < microbatch->step.rows; row++) {
        if (microbatch->targets[row] < 0)
            memset((char *)microbatch->boundary + row * bytes, 0, bytes);
        else
            rows[count++] = row;
        if (count == LOSS_ROWS || (count && row + 1 == microbatch->step.rows)) {
            if (!score_rows(batch_state, microbatch, rows, count))
                return false;
            count = 0;
        }
    }
    return true;
}

static bool receive_rows(struct trainer *trainer, int rank, float *rows, size_t count)
{
    const float *received = pipeline_receive_rows(&trainer->worker, rank, count, INFINITY, &trainer->message);
    return received && memcpy(rows, received, count * row_bytes(trainer));
}

static bool forward(struct batch_state *batch_state, struct microbatch *microbatch)
{
    struct trainer *trainer = batch_state->trainer;
    int rank = yoke_group_rank(trainer->job);
    struct pending_collective boundary;
    if (trainer->place && !receive_rows(trainer, rank - 1, microbatch->program->input, microbatch->step.rows))
        return false;
    if (!host_program_start(microbatch->program, &microbatch->step) ||
        !host_program_advance(microbatch->program, &boundary))
        return false;
    microbatch->boundary = boundary.items;
    if (trainer->stage_graph.ends)
        return score(batch_state, microbatch);
    return pipeline_send_rows(&trainer->worker, rank + 1, microbatch->boundary, microbatch->step.rows,
                              &trainer->message);
}

/* After the forward pass, a stage receives its output's gradient from the next stage. */
static bool backward(struct trainer *trainer, const struct microbatch *microbatch)
{
    int rank = yoke_group_rank(trainer->job);
    if (!trainer->stage_graph.ends &&
        !receive_rows(trainer, rank + 1, microbatch->boundary, microbatch->step.rows))
        return false;
    if (!host_program_advance(microbatch->program, &(struct pending_collective){0}))
        return false;
    return !trainer->stage_graph.sends_gradient ||
           pipeline_send_rows(&trainer->worker, rank - 1, microbatch->program->output, microbatch->step.rows,
                              &trainer->message);
}

bool trainer_forward_backward(struct trainer *trainer, const struct dataset *dataset,
                              const struct example *examples, size_t count, float weight, double *loss)
{
    struct batch_state batch_state = {trainer, examples, examples + count, .weight = weight};
    bool returns = weight != 0 && trainer->stage_graph.learns, ok = true;
    for (size_t begun = 0, ended = 0; ok;) {
        if (begun - ended < trainer->microbatch_count && find_own(&batch_state)) {
            struct microbatch *microbatch = &trainer->passes[begun++ % trainer->microbatch_count];
            fill_step(&batch_state, dataset->tokens.ids, microbatch);
            ok = forward(&batch_state, microbatch);
            ended += !returns;
        } else if (ended < begun) {
            ok = backward(trainer, &trainer->passes[ended++ % trainer->microbatch_count]);
        } else {
            break;
        }
    }
    return ok && yoke_group_all_sum(trainer->job, &batch_state.loss, loss, 1, YOKE_F64);
}
