/* Ends the oldest step: gives readers their logits, and keeps what has proved right. */
#include "base/system.h"
#include "engine/sequences.h"
#include "engine/speculative/proposer.h"
#include "engine/speculative/speculation.h"
#include "engine/steps.h"

/* A wrong guess takes back all that was sent after it. */
static bool is_awaited(const struct logits_row *row)
{
    const struct sequence *sequence = row->sequence;
    return sequence && (sequence->read || sequence->consumer) && row->position >= sequence->unread &&
           row->position < sequence->sent;
}

static struct runner *head_of(const struct scheduler *scheduler)
{
    return scheduler->leader->stage.runners[PART_HEAD];
}

static size_t vocabulary_of(const struct scheduler *scheduler)
{
    return scheduler->leader->stage.model->decoder.vocabulary;
}

/* Gives a row's sample, or if that is NULL the scheduler's logits. The kept prefixes may have what spoiled
 * them. */
static bool deliver(struct scheduler *scheduler, const struct logits_row *row, const struct sample *sample)
{
    struct sequence *sequence = row->sequence;
    size_t known = sequence->tokens.count;
    sequence->unread = row->position + 1;
    sequence->setbacks = 0;
    if (sample ? sample->status == SAMPLE_NONFINITE
               : !all_finite(scheduler->logits, vocabulary_of(scheduler))) {
        prefixes_prune(&scheduler->prefixes, 0);
        pulse_blame_numbers(scheduler->leader->stage.settings->pulse);
        return sequence_fail(scheduler, sequence, false);
    }
    bool ok = sample ? sequence->consumer->take(sequence, row->position, sample)
                     : sequence->read(sequence, row->position, scheduler->logits);
    if (row->position + 1 == known)
        speculation_settle(scheduler, sequence, known);
    return ok;
}

static bool await_head(struct scheduler *scheduler)
{
    engage(scheduler);
    return disengage(scheduler, runner_wait(head_of(scheduler)));
}

static bool deliver_logits(struct scheduler *scheduler, const struct logits_batch *batch)
{
    size_t vocabulary = vocabulary_of(scheduler);
    if (!await_head(scheduler))
        return false;
    const float *logits = program_output(runner_program(head_of(scheduler)));
    for (size_t i = 0; i < batch->count; i++) {
        if (!batch->rows[i].sequence->read || !is_awaited(&batch->rows[i]))
            continue;
        memcpy(scheduler->logits, logits + i * vocabulary, vocabulary * sizeof *logits);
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
        *request = (struct sample_request){i, vocabulary_of(scheduler), &greedy, sequence->tokens.ids,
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
        engage(scheduler);
        if (!disengage(scheduler, runner_sample(head_of(scheduler), requests, &count)))
            break;
        if ((all && count == batch->count && !send_step_ahead(scheduler, batch)) || !await_head(scheduler))
            break;
        const struct sample *samples = program_samples(runner_program(head_of(scheduler)));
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
    engage(scheduler);
    if (!disengage(scheduler, leader_head(scheduler->leader, PART_HEAD, states, batch->step_rows,
                                          batch->count, downloads)))
        return false;
    return (!downloads || deliver_logits(scheduler, batch)) && deliver_samples(scheduler, batch, all);
}

/* `states` has the wanted rows, or is NULL where they are still on the device. */
static bool read_logits(struct scheduler *scheduler, const struct inflight_batch *flight, const float *states)
{
    size_t hidden = scheduler->leader->stage.model->decoder.hidden, wanted = 0;
    float *gathered = states ? scheduler->states : NULL;
    struct logits_batch batch = {0};
    bool all = true;
    for (size_t r = 0; r < flight->run_count; r++) {
        const struct seq_chunk *run = &flight->runs[r];
        for (size_t left = run->wanted; left > 0; left--, wanted++) {
            if (batch.count == HEAD_ROWS) {
                if (!deliver_batch(scheduler, &batch, gathered, all = false))
                    return false;
                batch.count = 0;
            }
            struct logits_row row = {&scheduler->sequences[run->slot], run->position + run->count - left};
            if (run->count == 0 || !is_awaited(&row))
                continue;
            if (states)
                memcpy(gathered + batch.count * hidden, states + wanted * hidden, hidden * sizeof *states);
            batch.step_rows[batch.count] = flight->run_ends[r] - left;
            batch.rows[batch.count++] = row;
        }
    }
    return batch.count == 0 || deliver_batch(scheduler, &batch, gathered, all);
}

static bool conclude(struct scheduler *scheduler, const struct seq_chunk *run, const float *states)
{
    struct sequence *sequence = &scheduler->sequences[run->slot];
    size_t end = smaller(run->position + run->count, sequence->sent), page = end / PAGE_TOKENS;
    if (end <= run->position)
        return true;
    if (!drafter_hear(scheduler, sequence, run->position, end, states))
        return false;
    if (run->by_token && page > 0) {
        uint32_t snapshot = trail_slot(&sequence->trail, page * PAGE_TOKENS - 1);
        sequence_keep_pages(scheduler, sequence, run->position, end,
                            &(struct page_table){page - 1, 1, &snapshot});
    }
    sequence_trim_trail(scheduler, sequence, end);
    return true;
}

void tell_progress(struct scheduler *scheduler, size_t rows)
{
    struct forecast *forecast = &scheduler->forecast;
    size_t total = scheduler->awaited;
    if (!scheduler->on_progress || forecast->done == total)
        return;
    if (rows)
        forecast_note(forecast, smaller(forecast->done + rows, total), clock_now());
    scheduler->on_progress(scheduler->progress_context, forecast->done, total,
                           forecast_seconds(forecast, total));
}

bool finish_step(struct scheduler *scheduler, bool wait, bool read)
{
    const struct inflight_batch *flight = flight_at(scheduler, 0);
    const struct seq_chunk *end = flight->runs + flight->run_count;
    const struct worker *stage = &scheduler->leader->stage;
    const float *states = NULL;
    size_t wanted = 0;
    for (const struct seq_chunk *run = flight->runs; run < end; run++)
        wanted += run->wanted;
    if (stage->plan.stages > 1) {
        engage(scheduler);
        if (!disengage(scheduler, leader_receive(scheduler->leader, wanted, wait, &states)) || !states)
            return !scheduler->broken;
    }
    scheduler->oldest++;
    scheduler->in_flight--;
    bool timed = read && flight->decodes && !flight->hindered;
    for (const struct seq_chunk *run = flight->runs; run < end; run++) {
        scheduler->sequences[run->slot].flights -= run->count > 0;
        timed &= run->count > 0;
    }
    tell_progress(scheduler, flight->rows);
    if (read && !read_logits(scheduler, flight, states))
        return false;
    if (stage->plan.stages == 1 && !scheduler->in_flight) { /* unless a head has run, the layers still may */
        engage(scheduler);
        if (!disengage(scheduler, runner_wait(stage->runners[PART_LAYERS])))
            return false;
        states =
            guesser_hears(scheduler) ? program_output(runner_program(stage->runners[PART_LAYERS])) : NULL;
    }
    if (timed)
        odds_note_step(&scheduler->odds, flight->rows, clock_now() - flight->sent_at);
    for (const struct seq_chunk *run = flight->runs; run < end; run++) {
        if (!conclude(scheduler, run, states))
            return false;
        if (states)
            states += run->wanted * stage->model->decoder.hidden;
    }
    return true;
}
