#include "engine/scheduler.h"

#include <stdlib.h>

#include "base/system.h"
#include "engine/sequences.h"

static void free_accounts(struct scheduler *scheduler)
{
    for (size_t pool = 0; pool < POOLS; pool++) {
        page_pool_free(&scheduler->pools[pool]);
        scheduler->pools[pool] = (struct page_pool){0};
    }
    free(scheduler->flights);
    scheduler->flights = NULL;
}

/* Sets up what follows from the leader's plan and budget. No page may be held. */
static bool open_accounts(struct scheduler *scheduler)
{
    const struct leader *leader = scheduler->leader;
    const struct budget *budget = &leader->budget;
    const struct capacity *capacity = &budget->capacity;
    free_accounts(scheduler);
    scheduler->depth = plan_depth(&leader->stage.plan);
    scheduler->sequence_count = budget->sequences;
    scheduler->slots_touched = 0;
    scheduler->plans++;
    scheduler->prefixes = (struct prefixes){.pools = scheduler->pools, .keeping = leader->keeping};
    memcpy(scheduler->prefixes.most, budget->kept, sizeof budget->kept);
    bool ok =
        (scheduler->flights = allocate(scheduler->depth * budget->sequences, sizeof *scheduler->flights));
    for (size_t pool = 0; ok && pool < POOLS; pool++)
        ok = page_pool_create(&scheduler->pools[pool],
                              pool < REACHES ? capacity->pages[pool] : capacity->slots);
    for (size_t i = 0; ok && i < scheduler->sequence_count; i++)
        page_take(&scheduler->pools[POOL_SLOTS]);
    return ok;
}

bool scheduler_create(struct scheduler *scheduler, struct recovery *recovery)
{
    const struct demand *demand = &recovery->demand;
    *scheduler = (struct scheduler){
        .recovery = recovery,
        .leader = recovery->leader,
        .sequences = allocate(demand->sequences, sizeof *scheduler->sequences),
        .tokens = allocate(demand->rows, sizeof *scheduler->tokens),
        .logits = allocate(recovery->leader->stage.model->decoder.vocabulary, sizeof *scheduler->logits),
    };
    scheduler->sequence_capacity = scheduler->sequences ? demand->sequences : 0;
    struct page_list *snapshots = &scheduler->snapshots;
    return scheduler->sequences && scheduler->tokens && scheduler->logits &&
           reserve(&snapshots->pages, &snapshots->capacity, 2 * demand->rows, sizeof *snapshots->pages) &&
           open_accounts(scheduler);
}

void scheduler_free(struct scheduler *scheduler)
{
    prefixes_prune(&scheduler->prefixes, 0);
    for (size_t i = 0; i < scheduler->sequence_capacity; i++) {
        tokens_free(&scheduler->sequences[i].tokens);
        for (size_t reach = 0; reach < REACHES; reach++)
            free(scheduler->sequences[i].lists[reach].pages);
    }
    free_accounts(scheduler);
    free(scheduler->snapshots.pages);
    free(scheduler->sequences);
    free(scheduler->tokens);
    free(scheduler->logits);
}

bool scheduler_check(const struct scheduler *scheduler)
{
    return !scheduler->broken || failure("%s", scheduler->recovery->cause);
}

static size_t tokens_waiting(const struct scheduler *scheduler)
{
    size_t waiting = 0;
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        waiting += waiting_in(&scheduler->sequences[i]);
    return waiting;
}

static struct run *flight(const struct scheduler *scheduler, size_t age)
{
    return scheduler->flights + (scheduler->oldest + age) % scheduler->depth * scheduler->sequence_count;
}

static void hold_for_step(struct scheduler *scheduler, uint32_t slot)
{
    scheduler->snapshots.pages[scheduler->snapshots.count++] = slot;
}

/* Takes slots for the states at the ends of a run's pages, the last one first in case they run out. */
static struct page_table plan_snapshots(struct scheduler *scheduler, size_t position, size_t end)
{
    uint32_t *slots = scheduler->snapshots.pages + scheduler->snapshots.count;
    size_t first = position / PAGE_TOKENS;
    size_t count = scheduler->prefixes.most[POOL_SLOTS] ? end / PAGE_TOKENS - first : 0;
    for (size_t i = count; i-- > 0;)
        slots[i] = prefixes_take_slot(&scheduler->prefixes);
    scheduler->snapshots.count += count;
    return (struct page_table){first, count, slots};
}

/* A prompt looks for a kept prefix before each of its chunks, and ends those with a page if it can. So
 * prompts that start alike take turns at their common part. */
static bool add_run(struct scheduler *scheduler, struct step *step, struct sequence *sequence, size_t most)
{
    size_t position = sequence->sent, slot = sequence - scheduler->sequences;
    uint32_t restored = 0;
    if (keeps_prefixes(scheduler) && position < sequence->first_wanted &&
        !prefixes_resume(&scheduler->prefixes, cached_of(sequence, sequence->first_wanted), &position,
                         &restored))
        return false;
    if (restored)
        hold_for_step(scheduler, restored);
    sequence->skipped += position - sequence->sent;
    sequence->sent = position;
    size_t end = position + smaller(waiting_in(sequence), most);
    if (keeps_prefixes(scheduler) && end < sequence->tokens.count &&
        end / PAGE_TOKENS > position / PAGE_TOKENS)
        end -= end % PAGE_TOKENS;
    if (!sequence_cover(scheduler, sequence, end))
        return false;

    struct run *run = flight(scheduler, scheduler->in_flight) + step->run_count++;
    *run = (struct run){.position = position,
                        .count = end - position,
                        .wanted = end - smaller(larger(sequence->first_wanted, position), end),
                        .slot = slot,
                        .restored = restored,
                        .snapshots = plan_snapshots(scheduler, position, end)};
    for (size_t reach = 0; reach < REACHES; reach++) {
        const struct page_list *list = &sequence->lists[reach];
        run->tables[reach] = (struct page_table){list->first, list->count, list->pages};
    }
    memcpy(scheduler->tokens + step->rows, sequence->tokens.ids + position,
           run->count * sizeof *scheduler->tokens);
    step->rows += run->count;
    scheduler->slots_touched = larger(scheduler->slots_touched, slot + 1);
    return true;
}

/* Sequences that decode go first, spread over a step for each stage. */
static bool add_decoding(struct scheduler *scheduler, struct step *step)
{
    const struct stage *stage = &scheduler->leader->stage;
    size_t count = scheduler->sequence_count, decoding = 0;
    for (const struct sequence *sequence = scheduler->sequences; sequence < scheduler->sequences + count;
         sequence++)
        decoding += sequence->tokens.count > 0 && waiting_in(sequence) <= 1;
    size_t most = smaller(divide_up(decoding, stage->plan.stages), stage->capacity.rows);
    for (size_t i = 0; i < count && step->rows < most; i++) {
        struct sequence *sequence = &scheduler->sequences[scheduler->decode_turn++ % count];
        if (waiting_in(sequence) == 1 && !add_run(scheduler, step, sequence, 1))
            return false;
    }
    return true;
}

/* Chunks keep their size while any are in flight. */
static bool add_prompts(struct scheduler *scheduler, struct step *step)
{
    const struct stage *stage = &scheduler->leader->stage;
    size_t count = scheduler->sequence_count, stages = stage->plan.stages, most = stage->capacity.rows;
    if (stages > 1) {
        size_t chunk = plan_chunk(&stage->plan, tokens_waiting(scheduler));
        scheduler->chunk = larger(scheduler->in_flight ? scheduler->chunk : 0, chunk);
        most = smaller(most, step->rows + scheduler->chunk);
    }
    for (size_t i = 0; i < count && step->rows < most; i++) {
        struct sequence *sequence = &scheduler->sequences[scheduler->prompt_turn++ % count];
        if (waiting_in(sequence) <= 1)
            continue;
        if (!add_run(scheduler, step, sequence, most - step->rows))
            return false;
        const struct run *run = &step->runs[step->run_count - 1];
        if (run->position + run->count < sequence->tokens.count)
            break;
    }
    return true;
}

static void note_sent(struct scheduler *scheduler, const struct run *run)
{
    struct sequence *sequence = &scheduler->sequences[run->slot];
    sequence->sent += run->count;
    sequence->flights++;
    size_t before = run->position / PAGE_TOKENS, after = sequence->sent / PAGE_TOKENS;
    bool ends_prompt = after == sequence->first_wanted / PAGE_TOKENS;
    if (keeps_prefixes(scheduler) && after > before)
        prefixes_add(&scheduler->prefixes, cached_of(sequence, sequence->sent), &run->snapshots, ends_prompt);
}

static void engage(const struct scheduler *scheduler, bool engaged)
{
    pulse_vigil(scheduler->leader->stage.settings->pulse)->engaged = engaged;
}

static bool send_step(struct scheduler *scheduler)
{
    struct run *runs = flight(scheduler, scheduler->in_flight);
    struct step step = {.tokens = scheduler->tokens, .runs = runs};
    bool ok = add_decoding(scheduler, &step) && add_prompts(scheduler, &step);
    if (ok) {
        for (size_t i = 0; i < step.run_count; i++)
            note_sent(scheduler, &runs[i]);
        if (step.run_count < scheduler->sequence_count)
            runs[step.run_count] = (struct run){0};
        scheduler->in_flight++;
        engage(scheduler, true);
        ok = leader_send(scheduler->leader, &step);
        engage(scheduler, false);
        scheduler->broken = !ok;
    }
    for (struct page_list *held = &scheduler->snapshots; held->count > 0;)
        if (held->pages[--held->count])
            page_drop(&scheduler->pools[POOL_SLOTS], held->pages[held->count]);
    return ok;
}

/* The kept prefixes may have what spoiled the logits. */
static bool give_logits(struct scheduler *scheduler, struct sequence *sequence, size_t position)
{
    const struct stage *stage = &scheduler->leader->stage;
    sequence->unread = position + 1;
    sequence->setbacks = 0;
    if (all_finite(scheduler->logits, stage->model->decoder.vocabulary))
        return sequence->read(sequence, position, scheduler->logits);
    prefixes_prune(&scheduler->prefixes, 0);
    pulse_blame_numbers(stage->settings->pulse);
    return sequence_fail(scheduler, sequence, false);
}

static bool read_logits(struct scheduler *scheduler, const struct run *run, const float *states, size_t rows)
{
    size_t hidden = scheduler->leader->stage.model->decoder.hidden;
    for (size_t row = 0, done = 0; row < rows; row++, done++) {
        if (row % HEAD_ROWS == 0) {
            engage(scheduler, true);
            scheduler->broken =
                !leader_head(scheduler->leader, states + row * hidden, smaller(HEAD_ROWS, rows - row));
            engage(scheduler, false);
        }
        if (scheduler->broken)
            return false;
        for (; done == run->wanted; done = 0)
            run++;
        struct sequence *sequence = &scheduler->sequences[run->slot];
        leader_logits(scheduler->leader, row % HEAD_ROWS, scheduler->logits);
        if (sequence->read &&
            !give_logits(scheduler, sequence, run->position + run->count - run->wanted + done))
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
    engage(scheduler, true);
    scheduler->broken = !leader_receive(scheduler->leader, wanted, wait, &states);
    engage(scheduler, false);
    if (!states)
        return !scheduler->broken;
    scheduler->oldest++;
    scheduler->in_flight--;
    for (size_t i = 0; i < scheduler->sequence_count && runs[i].count; i++)
        scheduler->sequences[runs[i].slot].flights--;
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
        scheduler->sequences[i].tokens.count = scheduler->sequences[i].unread = scheduler->sequences[i].sent;
    return ok || failure("%s", message);
}

bool scheduler_busy(const struct scheduler *scheduler)
{
    return scheduler->in_flight || tokens_waiting(scheduler);
}

/* One step more than there are stages keeps them busy with prompts. For decoding it would only split the
 * sequences further, and each step reads all weights. */
static bool should_send(const struct scheduler *scheduler)
{
    size_t longest = 0;
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        longest = larger(longest, waiting_in(&scheduler->sequences[i]));
    return longest &&
           scheduler->in_flight < (longest > 1 ? scheduler->depth : scheduler->leader->stage.plan.stages);
}

static void await_tokens(struct scheduler *scheduler)
{
    scheduler->awaited = tokens_waiting(scheduler);
    scheduler->forecast = (struct forecast){0};
    tell_progress(scheduler, 0);
}

/* Forgets all that the ranks hold or were sent. Doing so again changes nothing. */
static void rewind_sequences(struct scheduler *scheduler)
{
    prefixes_prune(&scheduler->prefixes, 0);
    scheduler->in_flight = 0;
    for (size_t i = 0; i < scheduler->sequence_capacity; i++) {
        struct sequence *sequence = &scheduler->sequences[i];
        if (!sequence->flights && !waiting_in(sequence) && sequence->unread >= sequence->tokens.count)
            sequence->tokens.count = 0;
        sequence->setbacks += sequence->sent > 0;
        sequence->first_wanted = sequence->unread;
        sequence->flights = 0;
        sequence_forget_cache(scheduler, sequence);
    }
}

/* A request that brings a rank down whenever it runs must not keep all others waiting. */
static bool can_resume(const struct scheduler *scheduler, const struct sequence *sequence)
{
    if (sequence->setbacks > scheduler->recovery->settings.restarts)
        return failure("ranks were lost %zu times before the next token; last, %s", sequence->setbacks,
                       scheduler->recovery->cause);
    return (sequence < scheduler->sequences + scheduler->sequence_count &&
            sequence->tokens.count <= scheduler->leader->budget.context) ||
           failure(NO_ROOM_LEFT);
}

bool scheduler_mend(struct scheduler *scheduler)
{
    bool failed = scheduler->broken;
    if (!failed && !recovery_due(scheduler->recovery, !scheduler_busy(scheduler)))
        return true;
    rewind_sequences(scheduler);
    scheduler->broken =
        !recovery_run(scheduler->recovery, failed, &scheduler->interrupted) || !open_accounts(scheduler);
    bool ok = !scheduler->broken;
    for (size_t i = 0; ok && i < scheduler->sequence_capacity; i++) {
        struct sequence *sequence = &scheduler->sequences[i];
        ok = !sequence->tokens.count || can_resume(scheduler, sequence) ||
             sequence_fail(scheduler, sequence, true);
    }
    if (ok)
        await_tokens(scheduler);
    return ok;
}

bool scheduler_advance(struct scheduler *scheduler)
{
    bool ok = should_send(scheduler) ? send_step(scheduler) && finish_step(scheduler, false, true)
                                     : !scheduler->in_flight || finish_step(scheduler, true, true);
    return ok || (scheduler->broken && scheduler_mend(scheduler));
}

bool scheduler_run(struct scheduler *scheduler)
{
    bool ok = !scheduler->broken || scheduler_mend(scheduler);
    await_tokens(scheduler);
    while (ok && !atomic_load(&scheduler->interrupted) && scheduler_busy(scheduler))
        ok = scheduler_advance(scheduler);
    return wind_down(scheduler, ok);
}

json_t *scheduler_report(struct scheduler *scheduler)
{
    for (size_t tries = 0; !scheduler->broken || scheduler_mend(scheduler); tries++) {
        struct capacity used = {.slots = scheduler->slots_touched};
        for (size_t reach = 0; reach < REACHES; reach++)
            used.pages[reach] = scheduler->pools[reach].touched;
        json_t *reports = leader_report(scheduler->leader, &used);
        scheduler->broken = !reports;
        if (reports || tries > scheduler->recovery->settings.restarts)
            return reports;
    }
    return NULL;
}
