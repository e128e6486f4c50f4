#include "engine/scheduler.h"

#include <stdlib.h>

#include "engine/sequences.h"
#include "engine/steps.h"

static void free_accounts(struct scheduler *scheduler)
{
    for (size_t pool = 0; pool < POOLS; pool++) {
        page_pool_free(&scheduler->pools[pool]);
        scheduler->pools[pool] = (struct page_pool){0};
    }
    free(scheduler->flights);
    free(scheduler->runs);
    free(scheduler->run_ends);
    scheduler->flights = NULL;
    scheduler->runs = NULL;
    scheduler->run_ends = NULL;
}

/* Sets up what follows from the leader's plan and budget. No page may be held. */
static bool open_accounts(struct scheduler *scheduler)
{
    const struct leader *leader = scheduler->leader;
    const struct kv_budget *budget = &leader->budget;
    const struct capacity *capacity = &budget->capacity;
    free_accounts(scheduler);
    scheduler->depth = plan_depth(&leader->stage.plan) + 1; /* a step may be sent while one is being read */
    scheduler->sequence_count = budget->sequences;
    scheduler->slots_touched = 0;
    scheduler->plans++;
    scheduler->prefixes = (struct prefixes){.pools = scheduler->pools, .keeping = leader->keeping};
    memcpy(scheduler->prefixes.most, budget->kept, sizeof budget->kept);
    odds_start(&scheduler->odds);
    bool ok =
        (scheduler->flights = allocate(scheduler->depth, sizeof *scheduler->flights)) &&
        (scheduler->runs = allocate(scheduler->depth * budget->sequences, sizeof *scheduler->runs)) &&
        (scheduler->run_ends = allocate(scheduler->depth * budget->sequences, sizeof *scheduler->run_ends));
    for (size_t i = 0; ok && i < scheduler->depth; i++) {
        scheduler->flights[i].runs = scheduler->runs + i * budget->sequences;
        scheduler->flights[i].run_ends = scheduler->run_ends + i * budget->sequences;
    }
    for (size_t pool = 0; ok && pool < POOLS; pool++)
        ok = page_pool_create(&scheduler->pools[pool],
                              pool < REACHES ? capacity->pages[pool] : capacity->slots);
    for (size_t i = 0; ok && i < scheduler->sequence_count; i++)
        page_take(&scheduler->pools[POOL_SLOTS]);
    return ok;
}

bool scheduler_create(struct scheduler *scheduler, struct recovery *recovery)
{
    const struct kv_request *demand = &recovery->demand;
    const struct model *model = recovery->leader->stage.model;
    *scheduler = (struct scheduler){
        .recovery = recovery,
        .leader = recovery->leader,
        .sequences = allocate(demand->sequences, sizeof *scheduler->sequences),
        .tokens = allocate(demand->rows, sizeof *scheduler->tokens),
        .states = allocate(HEAD_ROWS * model->decoder.hidden, sizeof *scheduler->states),
        .logits = allocate(model->decoder.vocabulary, sizeof *scheduler->logits),
        .workbench.runs = allocate(demand->sequences, sizeof *scheduler->workbench.runs),
        .workbench.tokens = allocate(demand->rows, sizeof *scheduler->workbench.tokens),
    };
    scheduler->sequence_capacity = scheduler->sequences ? demand->sequences : 0;
    struct page_list *snapshots = &scheduler->snapshots;
    return scheduler->sequences && scheduler->tokens && scheduler->states && scheduler->logits &&
           scheduler->workbench.runs && scheduler->workbench.tokens &&
           reserve(&snapshots->pages, &snapshots->capacity, demand->rows, sizeof *snapshots->pages) &&
           open_accounts(scheduler);
}

void scheduler_free(struct scheduler *scheduler)
{
    prefixes_prune(&scheduler->prefixes, 0);
    for (size_t i = 0; i < scheduler->sequence_capacity; i++) {
        tokens_free(&scheduler->sequences[i].tokens);
        buffer_free(&scheduler->sequences[i].drafting.states);
        buffer_free(&scheduler->sequences[i].drafting.link);
        for (size_t reach = 0; reach < REACHES; reach++)
            free(scheduler->sequences[i].lists[reach].pages);
    }
    free_accounts(scheduler);
    free(scheduler->snapshots.pages);
    free(scheduler->sequences);
    free(scheduler->tokens);
    free(scheduler->states);
    free(scheduler->logits);
    free(scheduler->workbench.runs);
    free(scheduler->workbench.tokens);
    buffer_free(&scheduler->workbench.input);
}

bool scheduler_check(const struct scheduler *scheduler)
{
    return !scheduler->broken || failure("%s", scheduler->recovery->cause);
}

static bool wind_down(struct scheduler *scheduler, bool ok)
{
    char message[ERROR_CAPACITY];
    error_copy(message);
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        sequence_retract(scheduler, &scheduler->sequences[i], scheduler->sequences[i].tokens.count);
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
        if (!sequence->held && !sequence->flights && !waiting_in(sequence) &&
            sequence->unread >= sequence->tokens.count)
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
    size_t before = scheduler->in_flight;
    bool ok = send_step(scheduler) &&
              (!scheduler->in_flight || finish_step(scheduler, scheduler->in_flight == before, true));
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
