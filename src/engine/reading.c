/* Ends the oldest step: gives readers their logits, and keeps what has proved right. */
#include "base/system.h"
#include "engine/drafter.h"
#include "engine/sequences.h"
#include "engine/speculation.h"
#include "engine/steps.h"

/* Rows whose logits are computed together. */
struct heading {
    size_t count;
    struct {
        struct sequence *sequence;
        size_t position;
    } rows[HEAD_ROWS];
};

/* A wrong guess takes back all that was sent after it. */
static bool is_awaited(const struct sequence *sequence, size_t position)
{
    return sequence->read && position >= sequence->unread && position < sequence->sent;
}

/* The kept prefixes may have what spoiled the logits. */
static bool give_logits(struct scheduler *scheduler, struct sequence *sequence, size_t position)
{
    const struct stage *stage = &scheduler->leader->stage;
    size_t known = sequence->tokens.count;
    sequence->unread = position + 1;
    sequence->setbacks = 0;
    if (!all_finite(scheduler->logits, stage->model->decoder.vocabulary)) {
        prefixes_prune(&scheduler->prefixes, 0);
        pulse_blame_numbers(stage->settings->pulse);
        return sequence_fail(scheduler, sequence, false);
    }
    bool ok = sequence->read(sequence, position, scheduler->logits);
    if (position + 1 == known)
        speculation_settle(scheduler, sequence, known);
    return ok;
}

static bool give_heading(struct scheduler *scheduler, struct heading *heading)
{
    engage(scheduler);
    bool ok =
        disengage(scheduler, leader_head(scheduler->leader, PART_HEAD, scheduler->states, heading->count));
    for (size_t row = 0; ok && row < heading->count; row++) {
        if (!is_awaited(heading->rows[row].sequence, heading->rows[row].position))
            continue;
        leader_logits(scheduler->leader, row, scheduler->logits);
        ok = give_logits(scheduler, heading->rows[row].sequence, heading->rows[row].position);
    }
    heading->count = 0;
    return ok;
}

static bool read_logits(struct scheduler *scheduler, const struct flight *flight, const float *states)
{
    size_t hidden = scheduler->leader->stage.model->decoder.hidden;
    struct heading heading = {0};
    for (const struct run *run = flight->runs; run < flight->runs + flight->run_count; run++) {
        struct sequence *sequence = &scheduler->sequences[run->slot];
        for (size_t i = 0; i < run->wanted; i++, states += hidden) {
            size_t position = run->position + run->count - run->wanted + i;
            if (run->count == 0 || !is_awaited(sequence, position))
                continue;
            memcpy(scheduler->states + heading.count * hidden, states, hidden * sizeof *states);
            heading.rows[heading.count].sequence = sequence;
            heading.rows[heading.count++].position = position;
            if (heading.count == HEAD_ROWS && !give_heading(scheduler, &heading))
                return false;
        }
    }
    return heading.count == 0 || give_heading(scheduler, &heading);
}

static bool conclude(struct scheduler *scheduler, const struct run *run, const float *states)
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
    const struct flight *flight = flight_at(scheduler, 0);
    const struct run *end = flight->runs + flight->run_count;
    const float *states;
    size_t wanted = 0;
    for (const struct run *run = flight->runs; run < end; run++)
        wanted += run->wanted;
    engage(scheduler);
    if (!disengage(scheduler, leader_receive(scheduler->leader, wanted, wait, &states)) || !states)
        return !scheduler->broken;
    scheduler->oldest++;
    scheduler->in_flight--;
    bool timed = read && flight->decodes && !flight->hindered;
    for (const struct run *run = flight->runs; run < end; run++) {
        scheduler->sequences[run->slot].flights -= run->count > 0;
        timed &= run->count > 0;
    }
    tell_progress(scheduler, flight->rows);
    if (read && !read_logits(scheduler, flight, states))
        return false;
    if (timed)
        odds_note_step(&scheduler->odds, flight->rows, clock_now() - flight->sent_at);
    for (const struct run *run = flight->runs; run < end; run++) {
        if (!conclude(scheduler, run, states))
            return false;
        states += run->wanted * scheduler->leader->stage.model->decoder.hidden;
    }
    return true;
}
