/* Fills the next step: with sequences that decode and their draft tokens, and then with prefill chunks. */
#include "base/system.h"
#include "engine/multimodal.h"
#include "engine/sequences.h"
#include "engine/speculative/proposer.h"
#include "engine/speculative/speculation.h"
#include "engine/steps.h"

size_t tokens_waiting(const struct scheduler *scheduler)
{
    size_t waiting = 0;
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        waiting += waiting_in(&scheduler->sequences[i]);
    return waiting;
}

static bool prefills_wait(const struct scheduler *scheduler)
{
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        if (waiting_in(&scheduler->sequences[i]) > 1)
            return true;
    return false;
}

/* Takes slots for the states at the ends of a chunk's pages, the last one first in case they run out. */
static struct page_table plan_snapshots(struct scheduler *scheduler, size_t position, size_t end)
{
    uint32_t *slots = scheduler->snapshots.pages + scheduler->snapshots.count;
    size_t first = position / PAGE_TOKENS;
    size_t count = scheduler->prefix_cache.most[POOL_SLOTS] ? end / PAGE_TOKENS - first : 0;
    for (size_t i = count; i-- > 0;)
        slots[i] = prefix_cache_take_slot(&scheduler->prefix_cache);
    scheduler->snapshots.count += count;
    return (struct page_table){first, count, slots};
}

static struct seq_chunk *add_seq_chunk(struct scheduler *scheduler, struct step *step,
                                       struct sequence *sequence, size_t end)
{
    if (!sequence_cover(scheduler, sequence, end))
        return NULL;
    struct seq_chunk *seq = inflight_at(scheduler, scheduler->in_flight)->chunks + step->chunk_count++;
    *seq = sequence_chunk(scheduler, sequence, sequence->sent, end);
    seq->restored = sequence->restored;
    seq->wanted = speculator_needs_states(scheduler)
                      ? seq->count
                      : end - smaller(larger(sequence->first_wanted, seq->position), end);
    memcpy(scheduler->tokens + step->rows, sequence->tokens.ids + seq->position,
           seq->count * sizeof *scheduler->tokens);
    step->rows += seq->count;
    scheduler->slots_touched = larger(scheduler->slots_touched, seq->slot + 1);
    return seq;
}

/* Sequences that decode are spread over a step for each stage. With fewer of them than stages and none
 * waiting, one may go ahead. */
static void gather(struct scheduler *scheduler, struct decode_batch *batch)
{
    size_t count = scheduler->sequence_count, stages = scheduler->info->plan.stages, decoding = 0;
    for (size_t i = 0; i < count; i++)
        decoding += scheduler->sequences[i].tokens.count > 0 && waiting_in(&scheduler->sequences[i]) <= 1;
    size_t most = smaller(divide_up(decoding, stages), scheduler->info->budget.capacity.rows);
    bool ahead = tokens_waiting(scheduler) == 0;
    batch->count = 0;
    batch->stages = decoding && decoding < stages ? divide_up(stages, decoding) : 1;
    for (size_t i = 0; i < count && batch->count < most; i++) {
        struct sequence *sequence = &scheduler->sequences[scheduler->decode_turn++ % count];
        if (ahead ? batch->stages > 1 && speculation_may_lead(scheduler, sequence)
                  : waiting_in(sequence) == 1) {
            batch->ends[batch->count] = sequence->tokens.count;
            batch->sequences[batch->count++] = sequence;
        }
    }
}

static bool add_decode_chunk(struct scheduler *scheduler, struct step *step, struct sequence *sequence,
                             size_t end)
{
    size_t page_end = end - end % PAGE_TOKENS;
    if (scheduler->prefix_cache.most[POOL_SLOTS] && page_end > sequence->sent)
        sequence_checkpoint_state(scheduler, sequence, page_end - 1);
    return add_seq_chunk(scheduler, step, sequence, end);
}

/* Whether a step can take its tokens from the one before, on the device. */
static bool can_queue_ahead(const struct scheduler *scheduler)
{
    return scheduler->info->asynchronous && scheduler->info->plan.stages == 1 && !has_speculator(scheduler);
}

/* While prompts wait, a draft token would only take the place of a token that is sure to be needed. */
static bool add_decodes(struct scheduler *scheduler, struct step *step)
{
    struct decode_batch batch;
    gather(scheduler, &batch);
    bool drafts = !prefills_wait(scheduler) || scheduler->info->always_speculates;
    if (drafts && !speculation_plan(scheduler, &batch))
        return false;
    for (size_t i = 0; i < batch.count; i++) {
        struct sequence *sequence = batch.sequences[i];
        size_t end = batch.ends[i];
        if (can_queue_ahead(scheduler) && end == sequence->tokens.count)
            sequence_checkpoint_states(scheduler, sequence, end);
        if (end > sequence->sent && !add_decode_chunk(scheduler, step, sequence, end))
            return false;
    }
    return true;
}

/* A prompt looks for a cached prefix before each of its chunks, and ends those with a page if it can. So
 * prompts that start alike take turns at their common part. */
static bool add_prefill_chunk(struct scheduler *scheduler, struct step *step, struct sequence *sequence,
                              size_t most, size_t *end)
{
    if (!sequence_resume(scheduler, sequence) || !proposer_catch_up(scheduler, sequence))
        return false;
    size_t position = sequence->sent;
    *end = position + smaller(waiting_in(sequence), most);
    if (has_prefix_cache(scheduler) &&
        *end<sequence->tokens.count && * end / PAGE_TOKENS> position / PAGE_TOKENS)
        *end -= *end % PAGE_TOKENS;
    size_t furthest = position + scheduler->info->budget.capacity.rows - step->rows;
    if (scheduler->info->model->family->is_encoder)
        *end = sequence->tokens.count <= furthest ? sequence->tokens.count : position;
    else
        *end = multimodal_chunk_end(scheduler, sequence, *end, furthest);
    if (*end == position)
        return true;
    struct seq_chunk *seq = add_seq_chunk(scheduler, step, sequence, *end);
    if (seq) {
        seq->snapshots = plan_snapshots(scheduler, position, *end);
        seq->by_token = false;
    }
    return seq;
}

/* Chunks keep their size while any are in flight. */
static bool add_prefills(struct scheduler *scheduler, struct step *step)
{
    size_t count = scheduler->sequence_count, stages = scheduler->info->plan.stages,
           most = scheduler->info->budget.capacity.rows;
    if (stages > 1) {
        size_t chunk = plan_chunk(&scheduler->info->plan, tokens_waiting(scheduler));
        scheduler->chunk = larger(scheduler->in_flight ? scheduler->chunk : 0, chunk);
        most = smaller(most, step->rows + scheduler->chunk);
    }
    for (size_t i = 0; i < count && step->rows < most; i++) {
        struct sequence *sequence = &scheduler->sequences[scheduler->prefill_turn++ % count];
        if (waiting_in(sequence) <= 1 || (scheduler->disk_cache && sequence->disk_stage != DISK_DONE))
            continue;
        size_t end;
        if (!add_prefill_chunk(scheduler, step, sequence, most - step->rows, &end))
            return false;
        if (end == sequence->sent && sequence->awaits_image)
            continue;
        if (end == sequence->sent) /* what must be whole comes first in the next step */
            scheduler->prefill_turn--;
        if (end < sequence->tokens.count)
            break;
    }
    return true;
}

/* A prompt's pages are kept at once. Those of a reply wait until its draft tokens are settled. */
static void mark_scheduled(struct scheduler *scheduler, struct inflight_batch *inflight,
                           const struct seq_chunk *seq)
{
    struct sequence *sequence = &scheduler->sequences[seq->slot];
    sequence->sent += seq->count;
    sequence->inflight_batches++;
    if (sequence->drafts.count)
        sequence->drafts.counts.drafted +=
            sequence->sent - smaller(larger(sequence->tokens.count, seq->position), sequence->sent);
    replace_slot(scheduler, &sequence->restored, 0);
    inflight->decodes &= seq->by_token;
    if (!seq->by_token)
        sequence_keep_pages(scheduler, sequence, seq->position, sequence->sent, &seq->snapshots);
}

static bool launch(struct scheduler *scheduler, struct step *step, bool ahead)
{
    if (!multimodal_fill(scheduler, step))
        return false;
    struct inflight_batch *inflight = inflight_at(scheduler, scheduler->in_flight);
    bool delayed =
        ahead || (scheduler->in_flight && !inflight_at(scheduler, scheduler->in_flight - 1)->decodes);
    *inflight = (struct inflight_batch){
        inflight->chunks, inflight->chunk_ends,         step->chunk_count, step->rows, clock_now(), true,
        delayed,          scheduler->prefix_cache.clock};
    for (size_t i = 0, rows = 0; i < step->chunk_count; i++) {
        mark_scheduled(scheduler, inflight, &step->chunks[i]);
        inflight->chunk_ends[i] = rows += step->chunks[i].count;
    }
    scheduler->in_flight++;
    return executed(scheduler, scheduler->executor->backend->submit(scheduler->executor, step,
                                                                    speculator_needs_states(scheduler))) &&
           proposer_follow(scheduler, step);
}

/* One step more than there are stages keeps them busy with prompts. For decoding it would only split the
 * sequences further, and each step reads all weights. */
bool schedule_step(struct scheduler *scheduler)
{
    const struct plan *plan = &scheduler->info->plan;
    if (scheduler->in_flight >= (prefills_wait(scheduler) ? plan_depth(plan) : plan->stages))
        return true;
    struct step step = {.tokens = scheduler->tokens,
                        .chunks = inflight_at(scheduler, scheduler->in_flight)->chunks};
    bool ok = multimodal_encode(scheduler) && add_decodes(scheduler, &step) &&
              add_prefills(scheduler, &step) && (step.rows == 0 || launch(scheduler, &step, false));
    for (struct page_list *held = &scheduler->snapshots; held->count > 0;)
        replace_slot(scheduler, &held->pages[--held->count], 0);
    return ok;
}

/* A completion's last token is never computed. */
static bool goes_on(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->tokens.count + 1 <
           smaller(sequence->drafts.draft_limit.longest, scheduler->info->budget.context);
}

/* The step is taken back if the reply turns out to end, so a recurrent state must have been saved. */
static bool may_queue_ahead(struct scheduler *scheduler, const struct logits_row *row)
{
    struct sequence *sequence = row->sequence;
    size_t count = sequence->tokens.count;
    return row->position + 1 == count && sequence->sent == count &&
           !speculation_is_promising(scheduler, sequence) &&
           sequence_checkpoint_states(scheduler, sequence, count) == count;
}

bool schedule_step_ahead(struct scheduler *scheduler, const struct logits_batch *batch)
{
    if (!can_queue_ahead(scheduler) || scheduler->paused || tokens_waiting(scheduler) ||
        atomic_load(&scheduler->interrupted))
        return true;
    for (const struct logits_row *row = batch->rows; row < batch->rows + batch->count; row++)
        if (goes_on(scheduler, row->sequence) && !may_queue_ahead(scheduler, row))
            return true;
    struct step step = {.tokens = scheduler->tokens, .chunks = inflight_at(scheduler, 0)->chunks};
    for (size_t i = 0; i < batch->count; i++) {
        struct sequence *sequence = batch->rows[i].sequence;
        struct tokens *tokens = &sequence->tokens;
        if (!goes_on(scheduler, sequence))
            continue;
        if (!reserve(&tokens->ids, &tokens->capacity, tokens->count + 1, sizeof *tokens->ids))
            return false;
        tokens->ids[tokens->count] = pending_token((int32_t)i);
        sequence->drafts.count = 0;
        sequence_checkpoint_states(scheduler, sequence, tokens->count + 1);
        if (!add_decode_chunk(scheduler, &step, sequence, tokens->count + 1))
            return false;
    }
    return step.rows == 0 || launch(scheduler, &step, true);
}
