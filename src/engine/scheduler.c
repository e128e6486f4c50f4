#include "engine/scheduler.h"

#include <stdlib.h>

#include "base/system.h"

/* Shorter chunks read the weights too often. */
enum { SHORTEST_CHUNK = 32 };

bool scheduler_create(struct scheduler *scheduler, struct leader *leader)
{
    const struct capacity *capacity = &leader->stage.capacity;
    size_t stages = leader->stage.plan.stages, depth = stages == 1 ? 1 : stages + 1;
    *scheduler = (struct scheduler){
        .leader = leader,
        .sequences = allocate(capacity->slots, sizeof *scheduler->sequences),
        .pools = {{.limit = capacity->pages[REACH_ALL]}, {.limit = capacity->pages[REACH_WINDOW]}},
        .flights = allocate(depth * capacity->slots, sizeof *scheduler->flights),
        .depth = depth,
        .tokens = allocate(capacity->rows, sizeof *scheduler->tokens),
        .logits = allocate(leader->stage.model->decoder.vocabulary, sizeof *scheduler->logits),
    };
    scheduler->sequence_count = scheduler->sequences ? capacity->slots : 0;
    return scheduler->sequences && scheduler->flights && scheduler->tokens && scheduler->logits;
}

void scheduler_free(struct scheduler *scheduler)
{
    for (size_t i = 0; i < scheduler->sequence_count; i++) {
        tokens_free(&scheduler->sequences[i].tokens);
        for (size_t reach = 0; reach < REACHES; reach++)
            free(scheduler->sequences[i].lists[reach].pages);
    }
    for (size_t reach = 0; reach < REACHES; reach++)
        free(scheduler->pools[reach].returned);
    free(scheduler->sequences);
    free(scheduler->flights);
    free(scheduler->tokens);
    free(scheduler->logits);
}

/* Gives the sequence the pages with which to compute from what was sent up to `end`. */
static bool cover(struct scheduler *scheduler, struct sequence *sequence, size_t end)
{
    const struct cost *cost = &scheduler->leader->cost;
    return (!cost->sees_all ||
            pages_cover(&scheduler->pools[REACH_ALL], &sequence->lists[REACH_ALL], 0, end)) &&
           (!cost->window || pages_cover(&scheduler->pools[REACH_WINDOW], &sequence->lists[REACH_WINDOW],
                                         window_start(sequence->sent, cost->window), end));
}

bool scheduler_check(const struct scheduler *scheduler)
{
    return !scheduler->broken || failure("a rank was lost earlier; load the model again");
}

size_t scheduler_reusable(const struct scheduler *scheduler, const struct sequence *sequence,
                          const int32_t *tokens, size_t count)
{
    const struct cost *cost = &scheduler->leader->cost;
    size_t kept = 0, most = smaller(count, sequence->sent);
    while (kept < most && sequence->tokens.ids[kept] == tokens[kept])
        kept++;
    /* A recurrent state cannot go back, nor a window to keys that it gave up or never had. */
    bool lost = (cost->recurrent && kept < sequence->sent) || (cost->window && kept < sequence->assumed) ||
                window_start(kept, cost->window) / PAGE_TOKENS < sequence->lists[REACH_WINDOW].first;
    return lost ? 0 : kept;
}

bool scheduler_submit(struct scheduler *scheduler, struct sequence *sequence, const int32_t *tokens,
                      size_t count, size_t first_wanted)
{
    const struct leader *leader = scheduler->leader;
    const struct decoder *decoder = &leader->stage.model->decoder;
    if (!model_check_tokens(leader->stage.model, tokens, count))
        return false;
    if (count > leader->context)
        return failure(
            "%zu tokens are within the model's context of %zu, but memory holds the cache of only %zu", count,
            decoder->context, leader->context);
    size_t kept = scheduler_reusable(scheduler, sequence, tokens, smaller(count, first_wanted));
    sequence->assumed = smaller(sequence->assumed, kept);
    sequence->sent = sequence->tokens.count = kept;
    sequence->first_wanted = first_wanted;
    return cover(scheduler, sequence, kept) && tokens_append(&sequence->tokens, tokens + kept, count - kept);
}

bool scheduler_assume(struct scheduler *scheduler, struct sequence *sequence, const int32_t *tokens,
                      size_t count)
{
    if (!scheduler_submit(scheduler, sequence, tokens, count, 0))
        return false;
    sequence->sent = sequence->assumed = sequence->first_wanted = count;
    scheduler->slots_touched = larger(scheduler->slots_touched, sequence - scheduler->sequences + 1);
    return cover(scheduler, sequence, count);
}

static size_t tokens_waiting(const struct scheduler *scheduler)
{
    size_t waiting = 0;
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        waiting += scheduler->sequences[i].tokens.count - scheduler->sequences[i].sent;
    return waiting;
}

/* While a pipeline fills and drains, stages idle for its longest chunk each. So a prompt goes in many more
 * chunks than there are stages, all of one size, and sequences that decode are spread over a step for each
 * stage. */
static void size_step(struct scheduler *scheduler, size_t *rows, size_t *runs)
{
    size_t stages = scheduler->leader->stage.plan.stages, waiting = tokens_waiting(scheduler), busy = 0;
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        busy += scheduler->sequences[i].tokens.count > 0;
    *rows = waiting ? scheduler->leader->stage.capacity.rows : 0;
    if (stages > 1) {
        size_t chunk = round_up(divide_up(waiting, 16 * (stages - 1)), SHORTEST_CHUNK);
        scheduler->chunk = larger(scheduler->in_flight ? scheduler->chunk : 0, chunk);
        *rows = smaller(*rows, scheduler->chunk);
    }
    *runs = divide_up(busy, stages);
}

static struct run *flight(const struct scheduler *scheduler, size_t age)
{
    return scheduler->flights + (scheduler->oldest + age) % scheduler->depth * scheduler->sequence_count;
}

static bool send_step(struct scheduler *scheduler, size_t most_rows, size_t most_runs)
{
    struct run *runs = flight(scheduler, scheduler->in_flight);
    struct step step = {.tokens = scheduler->tokens, .runs = runs};
    for (size_t i = 0; i < scheduler->sequence_count && step.rows < most_rows && step.run_count < most_runs;
         i++) {
        size_t slot = scheduler->turn++ % scheduler->sequence_count;
        struct sequence *sequence = &scheduler->sequences[slot];
        size_t count = smaller(sequence->tokens.count - sequence->sent, most_rows - step.rows),
               end = sequence->sent + count;
        if (count == 0)
            continue;
        if (!cover(scheduler, sequence, end))
            return false;
        struct run *run = &runs[step.run_count++];
        *run = (struct run){.position = sequence->sent, .count = count, .slot = slot};
        run->wanted = end - smaller(larger(sequence->first_wanted, sequence->sent), end);
        for (size_t reach = 0; reach < REACHES; reach++) {
            const struct page_list *list = &sequence->lists[reach];
            run->tables[reach] = (struct page_table){list->first, list->count, list->pages};
        }
        memcpy(scheduler->tokens + step.rows, sequence->tokens.ids + sequence->sent,
               count * sizeof *scheduler->tokens);
        step.rows += count;
        scheduler->slots_touched = larger(scheduler->slots_touched, slot + 1);
    }
    for (size_t i = 0; i < step.run_count; i++)
        scheduler->sequences[runs[i].slot].sent += runs[i].count;
    if (step.run_count < scheduler->sequence_count)
        runs[step.run_count] = (struct run){0};
    scheduler->in_flight++;
    scheduler->broken = !leader_send(scheduler->leader, &step);
    return !scheduler->broken;
}

static bool read_logits(struct scheduler *scheduler, const struct run *run, const float *states, size_t rows)
{
    size_t hidden = scheduler->leader->stage.model->decoder.hidden;
    for (size_t row = 0, done = 0; row < rows; row++, done++) {
        if (row % HEAD_ROWS == 0)
            scheduler->broken =
                !leader_head(scheduler->leader, states + row * hidden, smaller(HEAD_ROWS, rows - row));
        if (scheduler->broken)
            return false;
        for (; done == run->wanted; done = 0)
            run++;
        struct sequence *sequence = &scheduler->sequences[run->slot];
        leader_logits(scheduler->leader, row % HEAD_ROWS, scheduler->logits);
        if (!sequence->read(sequence, run->position + run->count - run->wanted + done, scheduler->logits))
            return false;
    }
    return true;
}

static void tell_progress(struct scheduler *scheduler, size_t rows)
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

static bool finish_step(struct scheduler *scheduler, bool wait, bool read)
{
    const struct run *runs = flight(scheduler, 0);
    const float *states;
    size_t rows = 0, wanted = 0;
    for (size_t i = 0; i < scheduler->sequence_count && runs[i].count; i++) {
        rows += runs[i].count;
        wanted += runs[i].wanted;
    }
    scheduler->broken = !leader_receive(scheduler->leader, wanted, wait, &states);
    if (!states)
        return !scheduler->broken;
    scheduler->oldest++;
    scheduler->in_flight--;
    tell_progress(scheduler, rows);
    return !read || read_logits(scheduler, runs, states, wanted);
}

static bool wind_down(struct scheduler *scheduler, bool ok)
{
    char message[ERROR_CAPACITY];
    error_copy(message);
    while (scheduler->in_flight && !scheduler->broken)
        finish_step(scheduler, true, false);
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        scheduler->sequences[i].tokens.count = scheduler->sequences[i].sent;
    return ok ? !scheduler->broken : failure("%s", message);
}

bool scheduler_run(struct scheduler *scheduler)
{
    bool ok = scheduler_check(scheduler);
    scheduler->awaited = tokens_waiting(scheduler);
    scheduler->forecast = (struct forecast){0};
    tell_progress(scheduler, 0);
    while (ok && !atomic_load(&scheduler->interrupted)) {
        size_t rows, runs;
        size_step(scheduler, &rows, &runs);
        if (rows && scheduler->in_flight < scheduler->depth)
            ok = send_step(scheduler, rows, runs) && finish_step(scheduler, false, true);
        else if (scheduler->in_flight)
            ok = finish_step(scheduler, true, true);
        else
            break;
    }
    return wind_down(scheduler, ok);
}

json_t *scheduler_report(struct scheduler *scheduler)
{
    struct capacity used = {.slots = scheduler->slots_touched};
    for (size_t reach = 0; reach < REACHES; reach++)
        used.pages[reach] = scheduler->pools[reach].touched;
    return leader_report(scheduler->leader, &used);
}
