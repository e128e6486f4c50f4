#include "engine/speculative/proposer.h"

#include "base/system.h"
#include "engine/sequences.h"
#include "engine/speculative/block_proposer.h"
#include "engine/speculative/draft_step.h"
#include "engine/steps.h"

/* The position after the last of the model's states that the speculator has had. */
static size_t heard_end(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->proposer.done + sequence->proposer.states.size / model_state_bytes(scheduler);
}

static bool advance_to(struct scheduler *scheduler, struct sequence *sequence, size_t end)
{
    size_t rows = scheduler->info->budget.capacity.rows;
    while (sequence->proposer.done < end) {
        struct step step = draft_step_begin(scheduler);
        if (!draft_step_add_known(scheduler, &step, sequence, smaller(end, sequence->proposer.done + rows)) ||
            !draft_step_run(scheduler, &step))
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
    struct step own = draft_step_begin(scheduler);
    for (const struct seq_chunk *chunk = step->chunks;
         has_draft_model(scheduler) && chunk < step->chunks + step->chunk_count; chunk++) {
        struct sequence *sequence = &scheduler->sequences[chunk->slot];
        if (chunk->by_token)
            continue;
        draft_step_add(scheduler, &own, sequence, *chunk);
        sequence->proposer.done = chunk->position + chunk->count;
    }
    return own.rows == 0 || draft_step_run(scheduler, &own);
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
    /* For an MTP layer, the state before the last token stays, since the next draft token comes of it. */
    size_t settled = draft_lookahead(scheduler) ? smaller(end, larger(sequence->tokens.count, 2) - 2) : end;
    return buffer_append(&proposer->states, states, (end - position) * model_state_bytes(scheduler)) &&
           (!due || advance_to(scheduler, sequence, settled));
}

/* Whether the MTP layer has the model's own state for its next draft token. */
static bool has_state(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->proposer.states.size && heard_end(scheduler, sequence) + 1 == drafted_end(sequence);
}

bool proposer_ready(struct scheduler *scheduler, struct sequence *sequence)
{
    size_t end = drafted_end(sequence);
    if (scheduler->info->speculator.block)
        return !sequence->drafts.count && heard_end(scheduler, sequence) + 1 == end &&
               unverified_limit(scheduler) > 1;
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
        return draft_step_add_known(scheduler, step, sequence, end);
    draft_step_add(scheduler, step, sequence, sequence_chunk(scheduler, sequence, end - 1, end));
    const struct buffer *link = &sequence->proposer.link;
    return draft_step_add_input(scheduler, (struct input_rows){link->data, 1, link->size, link->size, 0});
}

static bool draft_from(struct scheduler *scheduler, const struct step *step)
{
    struct buffer *lasts = &scheduler->draft_batch.input;
    size_t bytes = scheduler->info->speculator.output_width * sizeof(float);
    struct sample_request requests[HEAD_ROWS];
    const char *states = (const char *)draft_step_run(scheduler, step);
    if (!states)
        return false;
    buffer_truncate(lasts, 0);
    for (size_t i = 0, rows = 0; i < step->chunk_count; i++) {
        const struct sequence *sequence = &scheduler->sequences[step->chunks[i].slot];
        requests[i] = draft_request(scheduler, sequence, i, drafted_end(sequence));
        rows += step->chunks[i].count;
        if (!buffer_append(lasts, states + (rows - 1) * bytes, bytes))
            return false;
    }
    struct sample samples[HEAD_ROWS];
    bool ok = draft_step_sample(scheduler, (const float *)lasts->data, requests, step->chunk_count, samples);
    for (size_t i = 0; ok && i < step->chunk_count; i++) {
        struct sequence *sequence = &scheduler->sequences[step->chunks[i].slot];
        struct proposer *proposer = &sequence->proposer;
        buffer_truncate(&proposer->link, 0);
        ok = buffer_append(&proposer->link, lasts->data + i * bytes, bytes) &&
             sequence_add_draft(sequence, draft_of_sample(&samples[i]));
        proposer->linked = drafted_end(sequence);
    }
    return ok;
}

/* Catching up is no cost of a round: it would have to be done anyway. */
bool proposer_propose(struct scheduler *scheduler, struct sequence *const *sequences, const size_t *limits,
                      size_t count)
{
    if (scheduler->info->speculator.block)
        return block_propose(scheduler, sequences, limits, count);
    size_t most = scheduler->info->budget.capacity.rows, rows = 0;
    double start = clock_now();
    for (size_t i = 0; i < count;) {
        struct step step = draft_step_begin(scheduler);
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
