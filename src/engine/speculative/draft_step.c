#include "engine/speculative/draft_step.h"

#include <math.h>

#include "engine/sequences.h"
#include "engine/steps.h"

struct step draft_step_begin(struct scheduler *scheduler)
{
    buffer_truncate(&scheduler->draft_batch.input, 0);
    return (struct step){.tokens = scheduler->draft_batch.tokens, .chunks = scheduler->draft_batch.chunks};
}

/* A token that a draft model lacks is one that it could never propose either. */
void draft_step_add(struct scheduler *scheduler, struct step *step, struct sequence *sequence,
                    struct seq_chunk chunk)
{
    const int32_t *tokens = sequence->tokens.ids + chunk.position + draft_lookahead(scheduler);
    chunk.restored = sequence->proposer.restored;
    scheduler->draft_batch.chunks[step->chunk_count++] = chunk;
    for (size_t i = 0; i < chunk.count; i++)
        scheduler->draft_batch.tokens[step->rows++] =
            (size_t)tokens[i] < scheduler->info->speculator.vocabulary ? tokens[i] : 0;
}

bool draft_step_add_input(struct scheduler *scheduler, struct input_rows rows)
{
    size_t width = scheduler->info->speculator.input_width * sizeof(float);
    char *input = buffer_extend(&scheduler->draft_batch.input, rows.count * width);
    if (!input)
        return false;
    memset(input, 0, rows.count * width);
    for (size_t row = 0; row < rows.count; row++)
        memcpy(input + row * width + rows.offset, (const char *)rows.bytes + row * rows.stride, rows.size);
    return true;
}

/* The buffer is made anew, so that it does not keep the size of a prompt's step. */
bool draft_step_add_known(struct scheduler *scheduler, struct step *step, struct sequence *sequence,
                          size_t end)
{
    struct proposer *proposer = &sequence->proposer;
    size_t count = end - proposer->done, bytes = model_state_bytes(scheduler), used = count * bytes;
    if (speculator_needs_states(scheduler) && count) {
        struct buffer *states = &proposer->states, rest = {0};
        if (!draft_step_add_input(scheduler, (struct input_rows){states->data, count, 0, bytes, bytes}) ||
            !buffer_append(&rest, states->data + used, states->size - used))
            return false;
        buffer_free(states);
        *states = rest;
    }
    draft_step_add(scheduler, step, sequence, sequence_chunk(scheduler, sequence, proposer->done, end));
    proposer->done = end;
    return true;
}

const float *draft_step_run(struct scheduler *scheduler, const struct step *step)
{
    const float *input =
        speculator_needs_states(scheduler) ? (const float *)scheduler->draft_batch.input.data : NULL;
    const float *states = scheduler->executor->backend->draft(scheduler->executor, step, input);
    for (size_t i = 0; i < step->chunk_count; i++)
        replace_slot(scheduler, &scheduler->sequences[step->chunks[i].slot].proposer.restored, 0);
    return executed(scheduler, states) ? states : NULL;
}

bool draft_step_sample(struct scheduler *scheduler, const float *states,
                       const struct sample_request *requests, size_t count, struct sample *samples)
{
    struct executor *executor = scheduler->executor;
    bool ok = executor->backend->submit_head(executor, PART_DRAFT_HEAD, states, NULL, count, false);
    for (size_t first = 0, taken; ok && first < count; first += taken) {
        taken = count - first;
        ok = executor->backend->sample(executor, PART_DRAFT_HEAD, requests + first, &taken) &&
             executor->backend->wait(executor, PART_DRAFT_HEAD);
        if (ok)
            memcpy(samples + first, executor->backend->samples(executor, PART_DRAFT_HEAD),
                   taken * sizeof *samples);
    }
    return executed(scheduler, ok);
}

struct sample_request draft_request(const struct scheduler *scheduler, const struct sequence *sequence,
                                    size_t row, size_t position)
{
    static const struct sampling greedy = {0};
    const struct sampling *sampling = sequence ? sequence->drafts.draft_limit.sampling : NULL;
    return (struct sample_request){row,
                                   scheduler->info->model->decoder.vocabulary,
                                   sampling ? sampling : &greedy,
                                   sequence ? sequence->tokens.ids : NULL,
                                   position,
                                   .scored = true};
}

struct draft_token draft_of_sample(const struct sample *sample)
{
    float probability = sample->status == SAMPLE_OK ? expf(sample->scores[0].value) : 0;
    return (struct draft_token){sample->token, .grade = grade_of_probability(probability)};
}
