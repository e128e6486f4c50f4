/* Takes a batch through the layers and back. Examples are packed into steps, without padding. A stage runs
 * ahead by a step for each stage after it, and then goes one back for each one forth. */
#include <float.h>
#include <math.h>

#include "train/trainer.h"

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
    return trainer->worker.model->decoder.hidden * sizeof(float);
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

/* Runs share one recurrent state, since each starts from zero. */
static void fill_step(struct batch_state *batch_state, const int32_t *tokens, struct microbatch *pass)
{
    const struct trainer *trainer = batch_state->trainer;
    struct step *step = &pass->step;
    *step = (struct step){.tokens = pass->tokens, .chunks = pass->chunks};
    for (const uint32_t *pages = trainer->pages;
         step->chunk_count < MOST_RUNS && find_own(batch_state) &&
         step->rows + batch_state->next->count - 1 <= trainer->capacity.rows;) {
        const struct example *example = batch_state->next++;
        struct page_table table = {0, divide_up(example->count - 1, PAGE_TOKENS), pages};
        pass->chunks[step->chunk_count++] =
            (struct seq_chunk){.count = example->count - 1, .tables = {table, table}};
        for (size_t i = 1; i < example->count; i++, step->rows++) {
            pass->tokens[step->rows] = tokens[example->first + i - 1];
            pass->targets[step->rows] = i < example->first_target ? -1 : tokens[example->first + i];
        }
        batch_state->dealt[trainer->replica] += example->count;
        pages += table.count;
    }
}

/* The gradient of a token's loss is the probabilities, less one at its target. */
static bool score_rows(struct batch_state *batch_state, struct microbatch *pass, const size_t *rows,
                       size_t count)
{
    const struct decoder *decoder = &batch_state->trainer->worker.model->decoder;
    struct host_program *head = batch_state->trainer->head;
    struct step step = {.rows = count};
    struct pending_collective turn;
    size_t hidden = decoder->hidden;
    for (size_t i = 0; i < count; i++)
        memcpy(head->input + i * hidden, pass->turn + rows[i] * hidden, hidden * sizeof(float));
    if (!host_program_start(head, &step) || !host_program_advance(head, &turn))
        return false;
    for (size_t i = 0; i < count; i++) {
        float *probability = turn.items + i * decoder->vocabulary + pass->targets[rows[i]];
        batch_state->loss -= logf(*probability < FLT_MIN ? FLT_MIN : *probability);
        *probability -= 1;
    }
    if (batch_state->weight == 0)
        return true;
    if (!host_program_advance(head, &turn))
        return false;
    const float *gradient = head->output;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < hidden; j++)
            pass->turn[rows[i] * hidden + j] = batch_state->weight * gradient[i * hidden + j];
    return true;
}

static bool score(struct batch_state *batch_state, struct microbatch *pass)
{
    size_t rows[LOSS_ROWS], count = 0, bytes = row_bytes(batch_state->trainer);
    for (size_t row = 0; row < pass->step.rows; row++) {
        if (pass->targets[row] < 0)
            memset((char *)pass->turn + row * bytes, 0, bytes);
        else
            rows[count++] = row;
        if (count == LOSS_ROWS || (count && row + 1 == pass->step.rows)) {
            if (!score_rows(batch_state, pass, rows, count))
                return false;
            count = 0;
        }
    }
    return true;
}

static bool forward(struct batch_state *batch_state, struct microbatch *pass)
{
    const struct trainer *trainer = batch_state->trainer;
    int rank = yoke_group_rank(trainer->job);
    size_t bytes = pass->step.rows * row_bytes(trainer);
    struct pending_collective turn;
    if ((trainer->place && !yoke_group_receive(trainer->job, pass->program->input, bytes, rank - 1)) ||
        !host_program_start(pass->program, &pass->step) || !host_program_advance(pass->program, &turn))
        return false;
    pass->turn = turn.items;
    return trainer->section.ends ? score(batch_state, pass)
                                 : yoke_group_send(trainer->job, pass->turn, bytes, rank + 1);
}

static bool backward(const struct trainer *trainer, const struct microbatch *pass)
{
    int rank = yoke_group_rank(trainer->job);
    size_t bytes = pass->step.rows * row_bytes(trainer);
    return (trainer->section.ends || yoke_group_receive(trainer->job, pass->turn, bytes, rank + 1)) &&
           host_program_advance(pass->program, &(struct pending_collective){0}) &&
           (!trainer->section.passes_back ||
            yoke_group_send(trainer->job, pass->program->output, bytes, rank - 1));
}

bool trainer_pass(struct trainer *trainer, const struct dataset *dataset, const struct example *examples,
                  size_t count, float weight, double *loss)
{
    struct batch_state batch_state = {trainer, examples, examples + count, .weight = weight};
    bool returns = weight != 0 && trainer->section.learns, ok = true;
    for (size_t begun = 0, ended = 0; ok;) {
        if (begun - ended < trainer->pass_count && find_own(&batch_state)) {
            struct microbatch *pass = &trainer->passes[begun++ % trainer->pass_count];
            fill_step(&batch_state, dataset->tokens.ids, pass);
            ok = forward(&batch_state, pass);
            ended += !returns;
        } else if (ended < begun) {
            ok = backward(trainer, &trainer->passes[ended++ % trainer->pass_count]);
        } else {
            break;
        }
    }
    return ok && yoke_group_all_sum(trainer->job, &batch_state.loss, loss, 1, YOKE_F64);
}
