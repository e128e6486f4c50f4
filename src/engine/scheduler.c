#include "engine/scheduler.h"

#include <stdlib.h>

#include "engine/disk_cache.h"
#include "engine/sequences.h"
#include "engine/steps.h"

static void free_pools(struct scheduler *scheduler)
{
    for (size_t pool = 0; pool < POOLS; pool++) {
        block_pool_free(&scheduler->pools[pool]);
        scheduler->pools[pool] = (struct block_pool){0};
    }
    free(scheduler->inflight_batches);
    free(scheduler->chunks);
    free(scheduler->chunk_ends);
    scheduler->inflight_batches = NULL;
    scheduler->chunks = NULL;
    scheduler->chunk_ends = NULL;
}

/* Sets up what follows from the executor's plan and budget. No sequence may hold a page. */
static bool create_pools(struct scheduler *scheduler)
{
    const struct kv_budget *budget = &scheduler->info->budget;
    const struct capacity *capacity = &budget->capacity;
    scheduler->plans++;
    if (scheduler->kv_epoch && scheduler->kv_epoch == scheduler->info->kv_epoch)
        return true;
    prefix_cache_prune(&scheduler->prefix_cache, 0);
    free_pools(scheduler);
    scheduler->depth =
        plan_depth(&scheduler->info->plan) + 1; /* a step may be sent while one is being read */
    scheduler->sequence_count = budget->sequences;
    scheduler->slots_touched = 0;
    scheduler->prefix_cache =
        (struct prefix_cache){.pools = scheduler->pools, .cache_spec = scheduler->info->cache_spec};
    memcpy(scheduler->prefix_cache.most, budget->kept, sizeof budget->kept);
    draft_policy_start(&scheduler->draft_policy);
    bool ok =
        (scheduler->inflight_batches = allocate(scheduler->depth, sizeof *scheduler->inflight_batches)) &&
        (scheduler->chunks = allocate(scheduler->depth * budget->sequences, sizeof *scheduler->chunks)) &&
        (scheduler->chunk_ends =
             allocate(scheduler->depth * budget->sequences, sizeof *scheduler->chunk_ends));
    for (size_t i = 0; ok && i < scheduler->depth; i++) {
        scheduler->inflight_batches[i].chunks = scheduler->chunks + i * budget->sequences;
        scheduler->inflight_batches[i].chunk_ends = scheduler->chunk_ends + i * budget->sequences;
    }
    for (size_t pool = 0; ok && pool < POOLS; pool++)
        ok = block_pool_create(&scheduler->pools[pool],
                               pool < CACHE_GROUPS ? capacity->pages[pool] : capacity->slots);
    for (size_t i = 0; ok && i < scheduler->sequence_count; i++)
        page_take(&scheduler->pools[POOL_SLOTS]);
    scheduler->kv_epoch = ok ? scheduler->info->kv_epoch : 0;
    return ok;
}

bool scheduler_create(struct scheduler *scheduler, struct executor *executor)
{
    const struct executor_info *info = &executor->info;
    const struct model *model = info->model;
    size_t rows = info->budget.capacity.rows;
    *scheduler = (struct scheduler){
        .executor = executor,
        .info = info,
        .sequences = allocate(info->max_sequences, sizeof *scheduler->sequences),
        .tokens = allocate(rows, sizeof *scheduler->tokens),
        .states = allocate(HEAD_ROWS * model->decoder.state_width, sizeof *scheduler->states),
        .logits = allocate(model->decoder.output_width, sizeof *scheduler->logits),
        .draft_batch.chunks = allocate(info->max_sequences, sizeof *scheduler->draft_batch.chunks),
        .draft_batch.tokens = allocate(rows, sizeof *scheduler->draft_batch.tokens),
        .multimodal = allocate(rows, sizeof *scheduler->multimodal),
    };
    scheduler->sequence_capacity = scheduler->sequences ? info->max_sequences : 0;
    struct page_list *snapshots = &scheduler->snapshots;
    return scheduler->sequences && scheduler->tokens && scheduler->states && scheduler->logits &&
           scheduler->draft_batch.chunks && scheduler->draft_batch.tokens && scheduler->multimodal &&
           reserve(&snapshots->pages, &snapshots->capacity, rows, sizeof *snapshots->pages) &&
           create_pools(scheduler);
}

void scheduler_free(struct scheduler *scheduler)
{
    disk_cache_close(scheduler->disk_cache);
    prefix_cache_prune(&scheduler->prefix_cache, 0);
    for (size_t i = 0; i < scheduler->sequence_capacity; i++) {
        tokens_free(&scheduler->sequences[i].tokens);
        image_spans_free_copy(&scheduler->sequences[i].images);
        buffer_free(&scheduler->sequences[i].proposer.states);
        buffer_free(&scheduler->sequences[i].proposer.link);
        for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++)
            free(scheduler->sequences[i].lists[cache_group].pages);
    }
    free_pools(scheduler);
    free(scheduler->snapshots.pages);
    free(scheduler->sequences);
    free(scheduler->tokens);
    free(scheduler->states);
    free(scheduler->logits);
    free(scheduler->draft_batch.chunks);
    free(scheduler->draft_batch.tokens);
    buffer_free(&scheduler->draft_batch.input);
    encoder_cache_free(&scheduler->encoder_cache);
    free(scheduler->multimodal);
    buffer_free(&scheduler->embeddings);
}

bool scheduler_check(const struct scheduler *scheduler)
{
    return !scheduler->broken || failure("%s", scheduler->executor->backend->last_fault(scheduler->executor));
}

static bool drain(struct scheduler *scheduler, bool ok)
{
    char message[ERROR_CAPACITY];
    error_copy(message);
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        sequence_retract(scheduler, &scheduler->sequences[i], scheduler->sequences[i].tokens.count);
    while (scheduler->in_flight && !scheduler->broken)
        process_step_outputs(scheduler, true, false);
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
    scheduler->eta = (struct eta){0};
    report_progress(scheduler, 0);
}

/* Forgets the steps in flight, and the sequences' pages. Doing so again changes nothing. */
static void rewind_sequences(struct scheduler *scheduler)
{
    if (scheduler->in_flight)
        prefix_cache_roll_back(&scheduler->prefix_cache, inflight_at(scheduler, 0)->prefix_clock);
    scheduler->in_flight = 0;
    for (size_t i = 0; i < scheduler->sequence_capacity; i++) {
        struct sequence *sequence = &scheduler->sequences[i];
        if (!sequence->held && !sequence->inflight_batches && !waiting_in(sequence) &&
            sequence->unread >= sequence->tokens.count)
            sequence->tokens.count = 0;
        sequence->retries += sequence->sent > 0;
        sequence->first_wanted = sequence->unread;
        sequence->inflight_batches = 0;
        sequence_forget_cache(scheduler, sequence);
    }
}

/* A request that brings a rank down whenever it runs must not keep all others waiting. */
static bool can_resume(const struct scheduler *scheduler, const struct sequence *sequence)
{
    if (sequence->retries > scheduler->info->max_restarts)
        return failure("ranks were lost %zu times before the next token; last, %s", sequence->retries,
                       scheduler->executor->backend->last_fault(scheduler->executor));
    return (sequence < scheduler->sequences + scheduler->sequence_count &&
            sequence->tokens.count <= scheduler->info->budget.context) ||
           failure(NO_KV_MEMORY_LEFT);
}

bool scheduler_recover(struct scheduler *scheduler)
{
    bool failed = scheduler->broken;
    if (!failed &&
        !scheduler->executor->backend->recovery_due(scheduler->executor, !scheduler_busy(scheduler)))
        return true;
    rewind_sequences(scheduler);
    scheduler->broken =
        !scheduler->executor->backend->recover(scheduler->executor, failed, &scheduler->interrupted) ||
        !create_pools(scheduler);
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
    bool ok =
        (!scheduler->disk_cache || disk_cache_tend(scheduler->disk_cache)) &&
        (scheduler->paused || schedule_step(scheduler)) &&
        (!scheduler->in_flight || process_step_outputs(scheduler, scheduler->in_flight == before, true));
    return ok || (scheduler->broken && scheduler_recover(scheduler));
}

bool scheduler_run(struct scheduler *scheduler)
{
    bool ok = !scheduler->broken || scheduler_recover(scheduler);
    await_tokens(scheduler);
    while (ok && !atomic_load(&scheduler->interrupted) && scheduler_busy(scheduler))
        ok = scheduler_advance(scheduler);
    return drain(scheduler, ok);
}

json_t *scheduler_report(struct scheduler *scheduler)
{
    for (size_t tries = 0; !scheduler->broken || scheduler_recover(scheduler); tries++) {
        struct capacity used = {.slots = scheduler->slots_touched};
        for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++)
            used.pages[cache_group] = scheduler->pools[cache_group].touched;
        json_t *reports = scheduler->executor->backend->report(scheduler->executor, &used);
        scheduler->broken = !reports;
        if (reports || tries > scheduler->info->max_restarts)
            return reports;
    }
    return NULL;
}
