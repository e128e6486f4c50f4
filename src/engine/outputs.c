/* Ends the oldest step: gives consumers their logits, and keeps what has proved right. */
#include "base/system.h"
#include "engine/disk_cache.h"
#include "engine/sequences.h"
#include "engine/speculative/proposer.h"
#include "engine/speculative/speculation.h"
#include "engine/steps.h"

/* A wrong draft token takes back all that was sent after it. */
static bool is_awaited(const struct logits_row *row)
{
    const struct sequence *sequence = row->sequence;
    return sequence && (sequence->read || sequence->consumer) && row->position >= sequence->unread &&
           row->position < sequence->sent;
}

static size_t logits_width(const struct scheduler *scheduler)
{
    return scheduler->info->model->decoder.output_width;
}

/* Gives a row's sample, or if that is NULL the scheduler's logits. The prefix cache may have what caused a
 * NaN. */
static bool deliver(struct scheduler *scheduler, const struct logits_row *row, const struct sample *sample)
{
    struct sequence *sequence = row->sequence;
    size_t known = sequence->tokens.count;
    sequence->unread = row->position + 1;
    sequence->retries = 0;
    if (sample ? sample->status == SAMPLE_NONFINITE
               : !all_finite(scheduler->logits, logits_width(scheduler))) {
        prefix_cache_prune(&scheduler->prefix_cache, 0);
        if (scheduler->disk_cache)
            disk_cache_forget(scheduler->disk_cache, sequence);
        scheduler->executor->backend->explain_nonfinite(scheduler->executor);
        return sequence_fail(scheduler, sequence, false);
    }
    bool ok = sample ? sequence->consumer->take(sequence, row->position, sample)
                     : sequence->read(sequence, row->position, scheduler->logits);
    if (row->position + 1 == known)
        speculation_verify(scheduler, sequence, known);
    return ok;
}

static bool deliver_logits(struct scheduler *scheduler, const struct logits_batch *batch)
{
    size_t width = logits_width(scheduler);
    if (!await_part(scheduler, PART_HEAD))
        return false;
    const float *logits = scheduler->executor->backend->output(scheduler->executor, PART_HEAD);
    for (size_t i = 0; i < batch->count; i++) {
        if (!batch->rows[i].sequence->read || !is_awaited(&batch->rows[i]))
            continue;
        memcpy(scheduler->logits, logits + i * width, width * sizeof *logits);
        if (!deliver(scheduler, &batch->rows[i], NULL))
            return false;
    }
    return true;
}

/* Makes a request for each awaited row, but only for the first of a sequence that is sequential. */
static bool describe_rows(const struct scheduler *scheduler, const struct logits_batch *batch,
                          struct sample_request *requests, size_t *count)
{
    static const struct sampling greedy = {0};
    const struct sequence *sequential = NULL; /* the latest that has a request */
    *count = 0;
    for (size_t i = 0; i < batch->count; i++) {
        const struct logits_row *row = &batch->rows[i];
        struct sequence *sequence = row->sequence;
        if (!is_awaited(row) || (sequential && sequence == sequential))
            continue;
        struct sample_request *request = &requests[(*count)++];
        *request = (struct sample_request){i, logits_width(scheduler), &greedy, sequence->tokens.ids,
                                           .history_count = row->position + 1};
        if (sequence->consumer->describe && !sequence->consumer->describe(sequence, row->position, request))
            return false;
        sequential = sequence->sequential ? sequence : NULL;
    }
    return true;
}

/* If the batch is `all` that the step wants, the next may be queued before the host waits. */
static bool deliver_samples(struct scheduler *scheduler, const struct logits_batch *batch, bool all)
{
    struct sample_request requests[HEAD_ROWS];
    for (size_t count; describe_rows(scheduler, batch, requests, &count);) {
        if (count == 0)
            return true;
        if (!executed(scheduler,
                      scheduler->executor->backend->sample(scheduler->executor, PART_HEAD, requests, &count)))
            break;
        if ((all && count == batch->count && !schedule_step_ahead(scheduler, batch)) ||
            !await_part(scheduler, PART_HEAD))
            break;
        const struct sample *samples = scheduler->executor->backend->samples(scheduler->executor, PART_HEAD);
        for (size_t i = 0; i < count; i++) {
            const struct logits_row *row = &batch->rows[requests[i].row];
            if (is_awaited(row) && !deliver(scheduler, row, &samples[i]))
                return false;
        }
    }
    return false;
}

/* Unless the scheduler has the rows' `states`, they are on the device. */
static bool deliver_batch(struct scheduler *scheduler, const struct logits_batch *batch, const float *states,
                          bool all)
{
    bool downloads = false;
    for (size_t i = 0; i < batch->count; i++)
        downloads |= batch->rows[i].sequence->read != NULL;
    if (!executed(scheduler,
                  scheduler->executor->backend->submit_head(scheduler->executor, PART_HEAD, states,
                                                            batch->step_rows, batch->count, downloads)))
        return false;
    return (!downloads || deliver_logits(scheduler, batch)) && deliver_samples(scheduler, batch, all);
}

/* `states` has the wanted rows, or is NULL where they are still on the device. */
static bool read_logits(struct scheduler *scheduler, const struct inflight_batch *inflight,
                        const float *states)
{
    size_t hidden = scheduler->info->model->decoder.state_width, wanted = 0;
    float *gathered = states ? scheduler->states : NULL;
    struct logits_batch batch = {0};
    bool all = true;
    for (size_t r = 0; r < inflight->chunk_count; r++) {
        const struct seq_chunk *chunk = &inflight->chunks[r];
        for (size_t left = chunk->wanted; left > 0; left--, wanted++) {
            if (batch.count == HEAD_ROWS) {
                if (!deliver_batch(scheduler, &batch, gathered, all = false))
                    return false;
                batch.count = 0;
            }
            struct logits_row row = {&scheduler->sequences[chunk->slot],
                                     chunk->position + chunk->count - left};
            if (chunk->count == 0 || !is_awaited(&row))
                continue;
            if (states)
                memcpy(gathered + batch.count * hidden, states + wanted * hidden, hidden * sizeof *states);
            batch.step_rows[batch.count] = inflight->chunk_ends[r] - left;
            batch.rows[batch.count++] = row;
        }
    }
    return batch.count == 0 || deliver_batch(scheduler, &batch, gathered, all);
}

static bool conclude(struct scheduler *scheduler, const struct seq_chunk *chunk, const float *states)
{
    struct sequence *sequence = &scheduler->sequences[chunk->slot];
    size_t end = smaller(chunk->position + chunk->count, sequence->sent), page = end / PAGE_TOKENS;
    if (end <= chunk->position)
        return true;
    if (!proposer_take_states(scheduler, sequence, chunk->position, end, states))
        return false;
    if (chunk->by_token && page > 0) {
        uint32_t snapshot = checkpoint_slot(&sequence->checkpoints, page * PAGE_TOKENS - 1);
        sequence_keep_pages(scheduler, sequence, chunk->position, end,
                            &(struct page_table){page - 1, 1, &snapshot});
    }
    sequence_trim_checkpoints(scheduler, sequence, end);
    return true;
}

void report_progress(struct scheduler *scheduler, size_t rows)
{
    struct eta *eta = &scheduler->eta;
    size_t total = scheduler->awaited;
    if (!scheduler->on_progress || eta->done == total)
        return;
    if (rows)
        eta_note(eta, smaller(eta->done + rows, total), clock_now());
    scheduler->on_progress(scheduler->progress_context, eta->done, total, eta_seconds(eta, total));
}

bool process_step_outputs(struct scheduler *scheduler, bool wait, bool read)
{
    const struct inflight_batch *inflight = inflight_at(scheduler, 0);
    const struct seq_chunk *end = inflight->chunks + inflight->chunk_count;
    const float *states = NULL;
    size_t wanted = 0;
    for (const struct seq_chunk *chunk = inflight->chunks; chunk < end; chunk++)
        wanted += chunk->wanted;
    if (scheduler->info->plan.stages > 1) {
        if (!executed(scheduler,
                      scheduler->executor->backend->receive(scheduler->executor, wanted, wait, &states)) ||
            !states)
            return !scheduler->broken;
    }
    scheduler->oldest++;
    scheduler->in_flight--;
    bool timed = read && inflight->decodes && !inflight->delayed;
    for (const struct seq_chunk *chunk = inflight->chunks; chunk < end; chunk++) {
        scheduler->sequences[chunk->slot].inflight_batches -= chunk->count > 0;
        timed &= chunk->count > 0;
    }
    report_progress(scheduler, inflight->rows);
    if (read && !read_logits(scheduler, inflight, states))
        return false;
    if (scheduler->info->plan.stages == 1 &&
        !scheduler->in_flight) { /* unless a head has run, the layers still may */
        if (!await_part(scheduler, PART_LAYERS))
            return false;
        states = speculator_needs_states(scheduler)
                     ? scheduler->executor->backend->output(scheduler->executor, PART_LAYERS)
                     : NULL;
    }
    if (timed)
        draft_policy_note_step(&scheduler->draft_policy, inflight->rows, clock_now() - inflight->sent_at);
    for (const struct seq_chunk *chunk = inflight->chunks; chunk < end; chunk++) {
        if (!conclude(scheduler, chunk, states))
            return false;
        if (states)
            states += chunk->wanted * scheduler->info->model->decoder.state_width;
    }
    return true;
}
