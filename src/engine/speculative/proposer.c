#include "engine/speculative/proposer.h"

#include <math.h>

#include "base/system.h"
#include "engine/sequences.h"
#include "engine/steps.h"

static size_t state_bytes(const struct scheduler *scheduler)
{
    return scheduler->info->speculator.hidden * sizeof(float);
}

/* The position after the last of the model's states that the MTP layer has had. */
static size_t heard_end(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->proposer.done + sequence->proposer.states.size / state_bytes(scheduler);
}

static struct step empty_step(struct scheduler *scheduler)
{
    buffer_truncate(&scheduler->draft_batch.input, 0);
    return (struct step){.tokens = scheduler->draft_batch.tokens, .chunks = scheduler->draft_batch.chunks};
}

/* A token that a draft model lacks is one that it could never propose either. */
static void add_seq_chunk(struct scheduler *scheduler, struct step *step, struct sequence *sequence,
                          struct seq_chunk chunk)
{
    const int32_t *tokens = sequence->tokens.ids + chunk.position + speculator_needs_states(scheduler);
    chunk.restored = sequence->proposer.restored;
    scheduler->draft_batch.chunks[step->chunk_count++] = chunk;
    for (size_t i = 0; i < chunk.count; i++)
        scheduler->draft_batch.tokens[step->rows++] =
            (size_t)tokens[i] < scheduler->info->speculator.vocabulary ? tokens[i] : 0;
}

/* Each state goes into one `half` of its row. */
static bool add_input(struct scheduler *scheduler, const char *states, size_t rows, size_t half)
{
    size_t bytes = state_bytes(scheduler);
    char *input = buffer_extend(&scheduler->draft_batch.input, 2 * rows * bytes);
    if (!input)
        return false;
    memset(input, 0, 2 * rows * bytes);
    for (size_t row = 0; row < rows; row++)
        memcpy(input + (2 * row + half) * bytes, states + row * bytes, bytes);
    return true;
}

/* Adds the positions from those that are done up to `end`. The buffer is made anew, so that it does not keep
 * the size of a prompt's step. */
static bool add_known(struct scheduler *scheduler, struct step *step, struct sequence *sequence, size_t end)
{
    struct proposer *proposer = &sequence->proposer;
    size_t count = end - proposer->done, used = count * state_bytes(scheduler);
    if (speculator_needs_states(scheduler)) {
        struct buffer *states = &proposer->states, rest = {0};
        if (!add_input(scheduler, states->data, count, 0) ||
            !buffer_append(&rest, states->data + used, states->size - used))
            return false;
        buffer_free(states);
        *states = rest;
    }
    add_seq_chunk(scheduler, step, sequence, sequence_chunk(scheduler, sequence, proposer->done, end));
    proposer->done = end;
    return true;
}

static const float *compute(struct scheduler *scheduler, const struct step *step)
{
    const float *input =
        speculator_needs_states(scheduler) ? (const float *)scheduler->draft_batch.input.data : NULL;
    const float *states = scheduler->executor->backend->draft(scheduler->executor, step, input);
    for (size_t i = 0; i < step->chunk_count; i++)
        replace_slot(scheduler, &scheduler->sequences[step->chunks[i].slot].proposer.restored, 0);
    return executed(scheduler, states) ? states : NULL;
}

static bool advance_to(struct scheduler *scheduler, struct sequence *sequence, size_t end)
{
    size_t rows = scheduler->info->budget.capacity.rows;
    while (sequence->proposer.done < end) {
        struct step step = empty_step(scheduler);
        if (!add_known(scheduler, &step, sequence, smaller(end, sequence->proposer.done + rows)) ||
            !compute(scheduler, &step))
            return false;
    }
    return true;
}

static bool has_draft_model(const struct scheduler *scheduler)
{
    return scheduler->info->speculator.is_draft_model;
}

bool proposer_catch_up(struct scheduler *scheduler, struct sequence *sequence)
{
    return !has_draft_model(scheduler) || advance_to(scheduler, sequence, sequence->sent);
}

bool proposer_follow(struct scheduler *scheduler, const struct step *step)
{
    struct step own = empty_step(scheduler);
    for (const struct seq_chunk *chunk = step->chunks;
         has_draft_model(scheduler) && chunk < step->chunks + step->chunk_count; chunk++) {
        struct sequence *sequence = &scheduler->sequences[chunk->slot];
        if (chunk->by_token)
            continue;
        add_seq_chunk(scheduler, &own, sequence, *chunk);
        sequence->proposer.done = chunk->position + chunk->count;
    }
    return own.rows == 0 || compute(scheduler, &own);
}

bool proposer_take_states(struct scheduler *scheduler, struct sequence *sequence, size_t position, size_t end,
                          const float *states)
{
    struct proposer *proposer = &sequence->proposer;
    if (!has_speculator(scheduler))
        return true;
    bool page_ends = has_prefix_cache(scheduler) && end / PAGE_TOKENS > position / PAGE_TOKENS;
    bool due = page_ends || end >= proposer->done + unverified_limit(scheduler);
    if (!speculator_needs_states(scheduler))
        return !due || advance_to(scheduler, sequence, end);
    if (position != heard_end(scheduler, sequence)) {
        buffer_truncate(&proposer->states, 0);
        proposer->done = position;
    }
    /* The state before the last token stays, since the next draft token comes of it. */
    return buffer_append(&proposer->states, states, (end - position) * state_bytes(scheduler)) &&
           (!due || advance_to(scheduler, sequence, smaller(end, larger(sequence->tokens.count, 2) - 2)));
}

/* Whether the MTP layer has the model's own state for its next draft token. */
static bool has_state(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->proposer.states.size && heard_end(scheduler, sequence) + 1 == drafted_end(sequence);
}

bool proposer_ready(struct scheduler *scheduler, struct sequence *sequence)
{
    size_t end = drafted_end(sequence);
    if (speculator_needs_states(scheduler))
        return has_state(scheduler, sequence) || sequence->proposer.linked == end;
    return sequence->proposer.done < end && (!scheduler->info->speculator.recurrent ||
                                             sequence_checkpoint_states(scheduler, sequence, end) == end);
}

/* Adds the chunk whose last row gives the next draft token. */
static bool add_drafting(struct scheduler *scheduler, struct step *step, struct sequence *sequence)
{
    size_t end = drafted_end(sequence) - speculator_needs_states(scheduler);
    if (!sequence_cover(scheduler, sequence, drafted_end(sequence)))
        return false;
    if (!speculator_needs_states(scheduler) || has_state(scheduler, sequence))
        return add_known(scheduler, step, sequence, end);
    add_seq_chunk(scheduler, step, sequence, sequence_chunk(scheduler, sequence, end - 1, end));
    return add_input(scheduler, sequence->proposer.link.data, 1, 1);
}

/* Samples a token after each chunk, as the sequence's own sampling would. */
static bool sample_drafts(struct scheduler *scheduler, const struct step *step, struct sample *samples)
{
    static const struct sampling greedy = {0};
    struct executor *executor = scheduler->executor;
    struct sample_request requests[HEAD_ROWS];
    for (size_t i = 0; i < step->chunk_count; i++) {
        const struct sequence *sequence = &scheduler->sequences[step->chunks[i].slot];
        const struct sampling *sampling = sequence->drafts.draft_limit.sampling;
        requests[i] = (struct sample_request){i,
                                              scheduler->info->model->decoder.vocabulary,
                                              sampling ? sampling : &greedy,
                                              sequence->tokens.ids,
                                              drafted_end(sequence),
                                              .scored = true};
    }
    for (size_t first = 0, count; first < step->chunk_count; first += count) {
        count = step->chunk_count - first;
        if (!executor->backend->sample(executor, PART_DRAFT_HEAD, requests + first, &count) ||
            !executor->backend->wait(executor, PART_DRAFT_HEAD))
            return false;
        memcpy(samples + first, executor->backend->samples(executor, PART_DRAFT_HEAD),
               count * sizeof *samples);
    }
    return true;
}

/* Logits that are NaN or Inf make a draft token of the lowest grade. */
static struct draft_token draft_of(const struct sample *sample)
{
    float probability = sample->status == SAMPLE_OK ? expf(sample->scores[0].value) : 0;
    return (struct draft_token){sample->token, .grade = grade_of_probability(probability)};
}

static bool draft_from(struct scheduler *scheduler, const struct step *step)
{
    struct buffer *lasts = &scheduler->draft_batch.input;
    size_t bytes = state_bytes(scheduler);
    const char *states = (const char *)compute(scheduler, step);
    if (!states)
        return false;
    buffer_truncate(lasts, 0);
    for (size_t i = 0, rows = 0; i < step->chunk_count; i++) {
        rows += step->chunks[i].count;
        if (!buffer_append(lasts, states + (rows - 1) * bytes, bytes))
            return false;
    }
    struct sample samples[HEAD_ROWS];
    bool ok = scheduler->executor->backend->submit_head(scheduler->executor, PART_DRAFT_HEAD,
                                                        (const float *)lasts->data, NULL, step->chunk_count,
                                                        false) &&
              sample_drafts(scheduler, step, samples);
    executed(scheduler, ok);
    for (size_t i = 0; ok && i < step->chunk_count; i++) {
        struct sequence *sequence = &scheduler->sequences[step->chunks[i].slot];
        struct proposer *proposer = &sequence->proposer;
        buffer_truncate(&proposer->link, 0);
        ok = buffer_append(&proposer->link, lasts->data + i * bytes, bytes) &&
             sequence_add_draft(sequence, draft_of(&samples[i]));
        proposer->linked = drafted_end(sequence);
    }
    return ok;
}

/* Catching up is no cost of a round: it would have to be done anyway. */
bool proposer_propose(struct scheduler *scheduler, struct sequence *const *sequences, size_t count)
{
    size_t most = scheduler->info->budget.capacity.rows, rows = 0;
    double start = clock_now();
    for (size_t i = 0; i < count;) {
        struct step step = empty_step(scheduler);
        do {
            if (!add_drafting(scheduler, &step, sequences[i++]))
                return false;
        } while (i < count && step.chunk_count < HEAD_ROWS &&
                 step.rows + drafted_end(sequences[i]) - sequences[i]->proposer.done <= most);
        if (!draft_from(scheduler, &step))
            return false;
        rows += step.rows;
    }
    if (count && rows <= 2 * count)
        draft_policy_note_round(&scheduler->draft_policy, clock_now() - start);
    return true;
}
