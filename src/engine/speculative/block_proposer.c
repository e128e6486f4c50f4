#include "engine/speculative/block_proposer.h"

#include <math.h>

#include "base/system.h"
#include "engine/sequences.h"
#include "engine/speculative/draft_step.h"

_Static_assert((int)MOST_SELECTOR_CANDIDATES <= (int)MOST_ALTERNATIVES, "sampling finds the candidates");

/* A block has all the rows that its draft was trained with, however few are wanted, unless its sequence has
 * no pages for them. */
static size_t block_rows(const struct scheduler *scheduler, const struct sequence *sequence)
{
    size_t longest = smaller(sequence->drafts.draft_limit.longest, scheduler->info->budget.context);
    return smaller(smaller(scheduler->info->speculator.block->size, unverified_limit(scheduler)),
                   longest + 1 - sequence->tokens.count);
}

static size_t chunk_rows(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->tokens.count - 1 - sequence->proposer.done + block_rows(scheduler, sequence);
}

/* One chunk has the context that is new, and then the block. Mask tokens stand in the sequence's list where
 * its draft tokens will, so that sampling has a history up to each. */
static bool add_block(struct scheduler *scheduler, struct step *step, struct sequence *sequence)
{
    static const float in_block = 1;
    struct tokens *tokens = &sequence->tokens;
    size_t start = sequence->proposer.done, last = tokens->count - 1, rows = block_rows(scheduler, sequence);
    if (!reserve(&tokens->ids, &tokens->capacity, last + rows, sizeof *tokens->ids) ||
        !sequence_cover(scheduler, sequence, last + rows) ||
        !draft_step_add_known(scheduler, step, sequence, last))
        return false;
    for (size_t i = 1; i < rows; i++)
        tokens->ids[last + i] = scheduler->info->speculator.block->mask_token;
    step->rows -= last - start;
    step->chunk_count--;
    draft_step_add(scheduler, step, sequence, sequence_chunk(scheduler, sequence, start, last + rows));
    return draft_step_add_input(
        scheduler, (struct input_rows){&in_block, rows, model_state_bytes(scheduler), sizeof in_block, 0});
}

/* DFlash2's choice among a position's likeliest tokens, given the token before. */
static bool select_candidate(const struct block_draft *block, const struct sample *sample, int32_t before,
                             const float *projection, struct draft_token *draft)
{
    size_t rank = block->predecessors->columns;
    struct arena arena = {0};
    struct rows stored[2];
    float *query = arena_allocate(&arena, 2 * rank, sizeof *query), best = -INFINITY, total = 0;
    bool ok = query && rows_allocate(&stored[0], &arena, &block->predecessors->format, rank) &&
              rows_allocate(&stored[1], &arena, &block->successors->format, rank) &&
              weight_read_row(block->predecessors, before, &stored[0], query);
    for (size_t i = 1; ok && i < sample->score_count; i++) {
        float score = sample->scores[i].value, *key = query + rank;
        ok = weight_read_row(block->successors, sample->scores[i].token, &stored[1], key);
        for (size_t j = 0; j < rank; j++)
            score += query[j] * projection[j] * key[j];
        total = score > best ? total * expf(best - score) + 1 : total + expf(score - best);
        draft->token = score > best ? sample->scores[i].token : draft->token;
        best = fmaxf(best, score);
    }
    draft->grade = grade_of_probability(total >= 1 ? 1 / total : 0);
    arena_free(&arena);
    return ok;
}

/* Rows for the head, whose states are in the draft batch's input. */
struct head_batch {
    size_t count;
    struct sequence *sequences[HEAD_ROWS];
    struct sample_request requests[HEAD_ROWS];
};

static bool draft_batch(struct scheduler *scheduler, struct head_batch *batch)
{
    const struct speculator_info *speculator = &scheduler->info->speculator;
    const struct block_draft *block = speculator->block;
    const float *states = (const float *)scheduler->draft_batch.input.data;
    struct sample samples[HEAD_ROWS];
    bool ok = !batch->count || draft_step_sample(scheduler, states, batch->requests, batch->count, samples);
    for (size_t i = 0; ok && i < batch->count; i++) {
        struct sequence *sequence = batch->sequences[i];
        struct draft_token draft = draft_of_sample(&samples[i]);
        if (block->candidates && samples[i].status == SAMPLE_OK)
            ok = select_candidate(block, &samples[i], sequence->tokens.ids[drafted_end(sequence) - 1],
                                  states + (i + 1) * speculator->output_width - block->predecessors->columns,
                                  &draft);
        ok = ok && sequence_add_draft(sequence, draft);
    }
    buffer_truncate(&scheduler->draft_batch.input, 0);
    batch->count = 0;
    return ok;
}

static bool draft_from(struct scheduler *scheduler, const struct step *step, const size_t *limits)
{
    const struct speculator_info *speculator = &scheduler->info->speculator;
    size_t width = speculator->output_width, candidates = speculator->block->candidates;
    const float *states = draft_step_run(scheduler, step);
    struct head_batch batch = {0};
    buffer_truncate(&scheduler->draft_batch.input, 0);
    for (size_t i = 0; states && i < step->chunk_count; states += step->chunks[i++].count * width) {
        const struct seq_chunk *chunk = &step->chunks[i];
        struct sequence *sequence = &scheduler->sequences[chunk->slot];
        size_t first = sequence->tokens.count,
               end = smaller(chunk->position + chunk->count, first + limits[i]);
        for (size_t position = first; position < end; position++) {
            struct sample_request *request = &batch.requests[batch.count];
            *request = draft_request(scheduler, candidates ? NULL : sequence, batch.count,
                                     candidates ? 0 : position);
            request->alternatives = candidates;
            batch.sequences[batch.count++] = sequence;
            if (!buffer_append(&scheduler->draft_batch.input, states + (position - chunk->position) * width,
                               width * sizeof *states) ||
                (batch.count == HEAD_ROWS && !draft_batch(scheduler, &batch)))
                return false;
        }
    }
    return states && draft_batch(scheduler, &batch);
}

/* A round that catches up with more than a block is not timed. */
bool block_propose(struct scheduler *scheduler, struct sequence *const *sequences, const size_t *limits,
                   size_t count)
{
    size_t most = scheduler->info->budget.capacity.rows, rows = 0;
    double start = clock_now();
    for (size_t i = 0; i < count;) {
        struct step step = draft_step_begin(scheduler);
        size_t first = i;
        do {
            if (!add_block(scheduler, &step, sequences[i++]))
                return false;
        } while (i < count && step.rows + chunk_rows(scheduler, sequences[i]) <= most);
        if (!draft_from(scheduler, &step, limits + first))
            return false;
        rows += step.rows;
    }
    if (count && rows <= 2 * count * scheduler->info->speculator.block->size)
        draft_policy_note_round(&scheduler->draft_policy, clock_now() - start);
    return true;
}
