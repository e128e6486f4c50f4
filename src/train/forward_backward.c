/* Takes a batch through the layers and back. Examples are packed into steps, without padding. A stage runs
 * ahead by a step for each stage after it, and then goes one back for each one forth. */
#include <float.h>
#include <math.h>

#include "train/trainer.h"

/* A batch, as one rank goes through it. */
struct journey {
    struct trainer *trainer;
    const struct example *next, *end;
    size_t dealt[GROUP_MOST_RANKS]; /* tokens so far, by replica */
    float weight;
    double loss;
};

static size_t row_bytes(const struct trainer *trainer)
{
    return trainer->stage.model->decoder.hidden * sizeof(float);
}

/* Each example goes to the replica that has the fewest tokens. Returns whether this one gets another. */
static bool find_own(struct journey *journey)
{
    const struct trainer *trainer = journey->trainer;
    for (; journey->next < journey->end; journey->next++) {
        size_t idlest = 0;
        for (size_t replica = 1; replica < trainer->replicas; replica++)
            idlest = journey->dealt[replica] < journey->dealt[idlest] ? replica : idlest;
        if (idlest == trainer->replica)
            return true;
        journey->dealt[idlest] += journey->next->count;
    }
    return false;
}

/* Runs share one recurrent state, since each starts from zero. */
static void fill_step(struct journey *journey, const int32_t *tokens, struct microbatch *pass)
{
    const struct trainer *trainer = journey->trainer;
    struct step *step = &pass->step;
    *step = (struct step){.tokens = pass->tokens, .runs = pass->runs};
    for (const uint32_t *pages = trainer->pages;
         step->run_count < MOST_RUNS && find_own(journey) &&
         step->rows + journey->next->count - 1 <= trainer->capacity.rows;) {
        const struct example *example = journey->next++;
        struct page_table table = {0, divide_up(example->count - 1, PAGE_TOKENS), pages};
        pass->runs[step->run_count++] = (struct seq_chunk){.count = example->count - 1, .tables = {table, table}};
        for (size_t i = 1; i < example->count; i++, step->rows++) {
            pass->tokens[step->rows] = tokens[example->first + i - 1];
            pass->targets[step->rows] = i < example->first_target ? -1 : tokens[example->first + i];
        }
        journey->dealt[trainer->replica] += example->count;
        pages += table.count;
    }
}

/* The gradient of a token's loss is the probabilities, less one at its target. */
static bool score_rows(struct journey *journey, struct microbatch *pass, const size_t *rows, size_t count)
{
    const struct decoder *decoder = &journey->trainer->stage.model->decoder;
    struct host_program *head = journey->trainer->head;
    struct step step = {.rows = count};
    struct pending_collective turn;
    size_t hidden = decoder->hidden;
    for (size_t i = 0; i < count; i++)
        memcpy(head->input + i * hidden, pass->turn + rows[i] * hidden, hidden * sizeof(float));
    if (!host_program_start(head, &step) || !host_program_advance(head, &turn))
        return false;
    for (size_t i = 0; i < count; i++) {
        float *probability = turn.items + i * decoder->vocabulary + pass->targets[rows[i]];
        journey->loss -= logf(*probability < FLT_MIN ? FLT_MIN : *probability);
        *probability -= 1;
    }
    if (journey->weight == 0)
        return true;
    if (!host_program_advance(head, &turn))
        return false;
    const float *gradient = head->output;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < hidden; j++)
            pass->turn[rows[i] * hidden + j] = journey->weight * gradient[i * hidden + j];
    return true;
}

static bool score(struct journey *journey, struct microbatch *pass)
{
    size_t rows[LOSS_ROWS], count = 0, bytes = row_bytes(journey->trainer);
    for (size_t row = 0; row < pass->step.rows; row++) {
        if (pass->targets[row] < 0)
            memset((char *)pass->turn + row * bytes, 0, bytes);
        else
            rows[count++] = row;
        if (count == LOSS_ROWS || (count && row + 1 == pass->step.rows)) {
            if (!score_rows(journey, pass, rows, count))
                return false;
            count = 0;
        }
    }
    return true;
}

static bool go_forth(struct journey *journey, struct microbatch *pass)
{
    const struct trainer *trainer = journey->trainer;
    int rank = yoke_group_rank(trainer->job);
    size_t bytes = pass->step.rows * row_bytes(trainer);
    struct pending_collective turn;
    if ((trainer->place && !yoke_group_receive(trainer->job, pass->program->input, bytes, rank - 1)) ||
        !host_program_start(pass->program, &pass->step) || !host_program_advance(pass->program, &turn))
        return false;
    pass->turn = turn.items;
    return trainer->section.ends ? score(journey, pass)
                                 : yoke_group_send(trainer->job, pass->turn, bytes, rank + 1);
}

static bool go_back(const struct trainer *trainer, const struct microbatch *pass)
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
    struct journey journey = {trainer, examples, examples + count, .weight = weight};
    bool returns = weight != 0 && trainer->section.learns, ok = true;
    for (size_t begun = 0, ended = 0; ok;) {
        if (begun - ended < trainer->pass_count && find_own(&journey)) {
            struct microbatch *pass = &trainer->passes[begun++ % trainer->pass_count];
            fill_step(&journey, dataset->tokens.ids, pass);
            ok = go_forth(&journey, pass);
            ended += !returns;
        } else if (ended < begun) {
            ok = go_back(trainer, &trainer->passes[ended++ % trainer->pass_count]);
        } else {
            break;
        }
    }
    return ok && yoke_group_all_sum(trainer->job, &journey.loss, loss, 1, YOKE_F64);
}
