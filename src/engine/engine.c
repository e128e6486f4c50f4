#include "engine/engine.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "engine/admission.h"
#include "engine/disk_cache.h"

static const double RATE_SECONDS = 2;
static const double WATCH_SECONDS = 0.05; /* how often the ranks are looked at */
static const double FLUSH_SECONDS = 2;    /* how long an engine that has drained goes on saving pages */
static const double MASK_SECONDS = 0.05;  /* how long a step waits for all of its masks */

static void meter_add(struct meter *meter, size_t count, double now)
{
    meter->rate = meter->rate * exp((meter->time - now) / RATE_SECONDS) + (double)count / RATE_SECONDS;
    meter->total += count;
    meter->time = now;
}

void engine_create(struct engine *engine, struct engine_settings settings,
                   const struct text_processor *text_processor, struct recovery *recovery)
{
    const struct worker *worker = &recovery->leader->worker;
    *engine = (struct engine){settings,
                              text_processor,
                              tool_format_of(text_processor->chat),
                              worker->model,
                              worker->settings,
                              recovery,
                              .token_trie_lock = PTHREAD_MUTEX_INITIALIZER,
                              .token_trie_memory.pool = &engine->request_memory,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER,
                              .vacated = PTHREAD_COND_INITIALIZER};
}

void engine_free(struct engine *engine)
{
    deallocate(engine->choices);
    json_decref(engine->settings.template_variables);
    token_trie_free(engine->token_trie);
    pthread_mutex_destroy(&engine->token_trie_lock);
    pthread_cond_destroy(&engine->changed);
    pthread_cond_destroy(&engine->vacated);
    pthread_mutex_destroy(&engine->lock);
}

/* An engine never goes back to an earlier state. */
static void enter_state(struct engine *engine, enum engine_state state)
{
    if (engine->stats.state < state)
        engine->stats.state = state;
    pthread_cond_broadcast(&engine->changed);
}

static void note_plan(struct engine *engine)
{
    const struct leader *leader = engine->recovery->leader;
    engine->stats.context = leader->budget.context;
    engine->stats.sequences = leader->budget.sequences;
    engine->stats.stages = leader->worker.plan.stages;
    engine->stats.restarts = engine->scheduler->plans - 1;
    engine->request_memory.limit = leader->worker.request_bytes;
}

bool engine_open(struct engine *engine, struct scheduler *scheduler)
{
    if (!(engine->choices = allocate(scheduler->sequence_capacity, sizeof(struct choice *))))
        return false;
    if (engine->settings.disk_cache_bytes) /* a failure only makes every lookup a miss */
        scheduler->disk_cache = disk_cache_open(scheduler, engine->settings.disk_cache_bytes);
    pthread_mutex_lock(&engine->lock);
    engine->scheduler = scheduler;
    note_plan(engine);
    enter_state(engine, ENGINE_READY);
    pthread_mutex_unlock(&engine->lock);
    return true;
}

const struct token_trie *engine_token_trie(struct engine *engine)
{
    pthread_mutex_lock(&engine->token_trie_lock);
    if (!engine->token_trie) {
        struct memory_tracker *request = memory_tracker_enter(&engine->token_trie_memory);
        engine->token_trie = text_processor_token_trie(engine->text_processor);
        memory_tracker_enter(request);
        memory_tracker_shrink(&engine->token_trie_memory);
        if (!engine->token_trie)
            request->refusal = engine->token_trie_memory.refusal;
    }
    const struct token_trie *token_trie = engine->token_trie;
    pthread_mutex_unlock(&engine->token_trie_lock);
    return token_trie;
}

static bool is_waiting(const struct yoke_request *request)
{
    return !request->over && request->running < request->unfinished;
}

static size_t count_waiting(const struct engine *engine)
{
    size_t waiting = 0;
    for (const struct yoke_request *request = engine->requests; request; request = request->next)
        waiting += is_waiting(request);
    return waiting;
}

static struct yoke_request **link_to(struct engine *engine, const struct yoke_request *request)
{
    struct yoke_request **link = &engine->requests;
    while (*link && *link != request)
        link = &(*link)->next;
    return link;
}

void engine_wake(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

static void wake(void *engine)
{
    engine_wake(engine);
}

static bool create_choices(struct engine *engine, struct yoke_request *request)
{
    size_t choice_count = params_choices(&request->params);
    if (!(request->choices = allocate(choice_count, sizeof *request->choices)))
        return false;
    for (; request->unfinished < choice_count; request->unfinished++)
        choice_create(&request->choices[request->unfinished], request, request->unfinished,
                      engine->text_processor);
    return !request->params.grammar || (request->masks = mask_worker_start(request, wake, engine));
}

/* Requests that only wait for the current step to end are not in the queue. */
static bool check_queue(const struct engine *engine)
{
    const struct engine_stats *stats = &engine->stats;
    size_t vacant = engine->blocked ? 0 : stats->sequences - smaller(stats->running, stats->sequences);
    if (stats->state != ENGINE_READY)
        return failure_as(YOKE_UNAVAILABLE, SHUTTING_DOWN);
    if (*engine->outage)
        return failure_as(YOKE_UNAVAILABLE, "%s", engine->outage);
    return count_waiting(engine) < engine->settings.max_queue + vacant ||
           failure_as(YOKE_BUSY, "the engine is busy, and its queue of %zu requests is full",
                      engine->settings.max_queue);
}

bool engine_join(struct engine *engine, struct yoke_request *request)
{
    if (!create_choices(engine, request)) {
        error_set_code(YOKE_UNAVAILABLE);
        return false;
    }
    pthread_mutex_lock(&engine->lock);
    bool ok = check_queue(engine);
    if (ok) {
        request->queued_at = clock_now();
        *link_to(engine, NULL) = request;
        pthread_cond_broadcast(&engine->changed);
    }
    pthread_mutex_unlock(&engine->lock);
    return ok;
}

void engine_leave(struct engine *engine, struct yoke_request *request)
{
    pthread_mutex_lock(&engine->lock);
    request->over = true;
    struct yoke_request **link = link_to(engine, request);
    if (*link)
        *link = request->next;
    pthread_cond_broadcast(&engine->changed);
    while (request->running)
        pthread_cond_wait(&engine->vacated, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
    mask_worker_stop(request->masks);
    for (size_t i = 0; request->choices && i < params_choices(&request->params); i++)
        choice_free(&request->choices[i]);
    deallocate(request->choices);
}

/* A count starts again after a fault. */
static size_t growth(size_t before, size_t now)
{
    return now - smaller(before, now);
}

/* Of a choice that runs. */
static void count_computed(struct engine_stats *stats, struct choice *choice)
{
    const struct sequence *sequence = choice->sequence;
    size_t done = smaller(sequence->sent, choice->prompt_tokens), cached = smaller(sequence->skipped, done),
           computed = done - cached;
    double now = clock_now();
    meter_add(&stats->computed, growth(choice->counted.computed, computed), now);
    stats->cached += growth(choice->counted.cached, cached);
    stats->drafted += sequence->drafts.counts.drafted - choice->counted.drafts.drafted;
    stats->accepted += sequence->drafts.counts.accepted - choice->counted.drafts.accepted;
    if (choice->prompted && !choice->counted.prompted) {
        stats->first_tokens++;
        stats->first_token_seconds += choice->first_token_at - choice->request->queued_at;
    }
    choice->counted.computed = computed;
    choice->counted.cached = cached;
    choice->counted.drafts = sequence->drafts.counts;
    choice->counted.prompted = choice->prompted;
    if (choice->index == 0)
        choice->request->progress = done;
}

static void count_generated(struct engine_stats *stats, struct choice *choice)
{
    if (choice->generation.sampled > choice->counted.generated)
        meter_add(&stats->generated, choice->generation.sampled - choice->counted.generated, clock_now());
    choice->counted.generated = choice->generation.sampled;
}

static void run_choice(struct engine *engine, struct choice *choice)
{
    size_t vacancy = 0;
    while (engine->choices[vacancy])
        vacancy++;
    engine->choices[vacancy] = choice;
    engine->stats.running++;
    choice->request->running++;
    choice->counted.computed = choice->counted.cached = 0;
    choice->counted.drafts = engine->scheduler->sequences[vacancy].drafts.counts = (struct draft_counts){0};
    choice_run(choice, engine->scheduler, &engine->scheduler->sequences[vacancy]);
}

static void vacate(struct engine *engine, struct choice *choice)
{
    engine->choices[choice->sequence - engine->scheduler->sequences] = NULL;
    engine->stats.running--;
    choice_vacate(choice, engine->scheduler);
    if (--choice->request->running == 0)
        pthread_cond_broadcast(&engine->vacated);
}

/* Returns whether one of its choices has finished since the last time. */
static bool poll_request(struct engine *engine, struct yoke_request *request)
{
    size_t before = request->unfinished;
    request->unfinished = 0;
    for (struct choice *choice = request->choices;
         choice < request->choices + params_choices(&request->params); choice++) {
        choice_poll(choice);
        count_generated(&engine->stats, choice);
        request->unfinished += !choice->finished;
        if (choice->finished && choice->parser)
            choice_free(choice);
    }
    return request->unfinished < before;
}

/* A request that has finished a choice has had its turn, and goes to the end of the queue. */
static void poll_requests(struct engine *engine)
{
    struct yoke_request *served = NULL, **last_served = &served, **link = &engine->requests;
    for (struct yoke_request *request; (request = *link);) {
        if (!poll_request(engine, request)) {
            link = &request->next;
            continue;
        }
        *link = request->next;
        *last_served = request;
        last_served = &request->next;
    }
    *last_served = NULL;
    *link = served;
}

/* Counts what the last step did, and takes the sequences of the choices that are done. */
static void sweep(struct engine *engine)
{
    poll_requests(engine);
    for (size_t i = 0; i < engine->scheduler->sequence_capacity; i++) {
        struct choice *choice = engine->choices[i];
        if (!choice)
            continue;
        count_computed(&engine->stats, choice);
        count_generated(&engine->stats, choice);
        if (choice->finished || choice->request->over)
            vacate(engine, choice);
    }
}

/* Nothing starts while a host waits, so that it is taken back between requests. */
static void admit(struct engine *engine)
{
    const struct scheduler *scheduler = engine->scheduler;
    bool host_waits = engine->recovery->returned_at && engine->stats.state == ENGINE_READY;
    const struct admission_limits limits = {
        scheduler->sequence_count, engine->stats.context,
        scheduler->info->cache_spec.sees_all ? scheduler->pools[CACHE_GROUP_FULL].limit : SIZE_MAX,
        host_waits ? 0 : engine->settings.max_prefills};
    engine->blocked = !admission_decide(engine->requests, limits) || host_waits;
    for (size_t i = 0; i < scheduler->sequence_capacity; i++) {
        struct choice *choice = engine->choices[i];
        if (choice && !choice->admitted) {
            engine->stats.preemptions += !choice->request->over;
            vacate(engine, choice);
        }
    }
    for (struct yoke_request *request = engine->requests; request; request = request->next)
        for (struct choice *choice = request->choices;
             choice < request->choices + params_choices(&request->params); choice++)
            if (choice->admitted && !choice->sequence && !choice->finished && !request->over)
                run_choice(engine, choice);
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        if (engine->choices[i])
            engine->choices[i]->mask_seconds = MASK_SECONDS / (double)engine->stats.running;
}

/* Choices that run or were preempted have prefixes too, which do not count as kept conversations. */
static void note_cache(struct engine *engine)
{
    struct scheduler *scheduler = engine->scheduler;
    struct engine_stats *stats = &engine->stats;
    size_t started = 0;
    for (const struct yoke_request *request = engine->requests; request; request = request->next)
        for (size_t i = 0; i < params_choices(&request->params); i++)
            started += !request->over && request->choices[i].parser != NULL;
    prefix_cache_prune(&scheduler->prefix_cache, engine->settings.cached_prompts + started);
    stats->kept_tokens = scheduler->prefix_cache.held[CACHE_GROUP_FULL] * PAGE_TOKENS;
    stats->kept_prompts = scheduler->prefix_cache.leaves;
    stats->encoded_images = scheduler->encoded_images;
    stats->disk_tokens = disk_cache_tokens_read(scheduler->disk_cache);
    stats->used.slots =
        pages_held(&scheduler->pools[POOL_SLOTS]) - scheduler->sequence_count + stats->running;
    for (size_t enter_state = 0; enter_state < CACHE_GROUPS; enter_state++)
        stats->used.pages[enter_state] = pages_held(&scheduler->pools[enter_state]);
}

static void fail_requests(struct engine *engine, const char *message)
{
    for (struct yoke_request *request = engine->requests; request; request = request->next)
        request_fail(request, YOKE_UNAVAILABLE, message);
}

/* Computes a step, or else looks after the ranks. It needs the lock, but lets go of it meanwhile. */
static bool run_step(struct engine *engine, bool computes)
{
    struct scheduler *scheduler = engine->scheduler;
    size_t plans = scheduler->plans;
    pthread_mutex_unlock(&engine->lock);
    bool ok = computes ? scheduler_advance(scheduler) : scheduler_recover(scheduler);
    pthread_mutex_lock(&engine->lock);
    snprintf(engine->outage, sizeof engine->outage, "%s", ok ? "" : error_message());
    if (!ok)
        fail_requests(engine, engine->outage);
    else if (scheduler->plans != plans)
        note_plan(engine);
    return ok || (scheduler->broken && recovery_possible(engine->recovery));
}

bool engine_run(struct engine *engine)
{
    bool ok = true;
    pthread_mutex_lock(&engine->lock);
    for (double due = 0, flush_end = INFINITY; ok;) {
        sweep(engine);
        note_cache(engine);
        if (!*engine->outage)
            admit(engine);
        bool busy = !*engine->outage && scheduler_busy(engine->scheduler);
        bool saves = !busy && !*engine->outage && disk_cache_has_work(engine->scheduler->disk_cache);
        if (!busy && !engine->stats.running && !count_waiting(engine) &&
            engine->stats.state == ENGINE_DRAINING) {
            flush_end = fmin(flush_end, clock_now() + FLUSH_SECONDS);
            if (!saves || clock_now() >= flush_end)
                break;
        }
        if (clock_now() >= due) {
            ok = run_step(engine, false);
            due = clock_now() + WATCH_SECONDS;
        } else if (busy || saves) {
            ok = run_step(engine, true);
        } else {
            clock_await(&engine->changed, &engine->lock, due);
        }
    }
    for (size_t i = 0; i < engine->scheduler->sequence_capacity; i++)
        if (engine->choices[i])
            vacate(engine, engine->choices[i]);
    pthread_mutex_unlock(&engine->lock);
    return ok || failure("%s", engine->outage);
}

/* Once nobody waits for them, the ranks need not come back. */
static void lose_interest(struct engine *engine)
{
    bool wanted = false;
    for (const struct yoke_request *request = engine->requests; request; request = request->next)
        wanted |= !request->over;
    if (!wanted && engine->scheduler && engine->stats.state == ENGINE_DRAINING)
        engine->scheduler->interrupted = true;
}

void engine_drain(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    enter_state(engine, ENGINE_DRAINING);
    lose_interest(engine);
    pthread_mutex_unlock(&engine->lock);
}

void engine_fail_requests(struct engine *engine, const char *message)
{
    pthread_mutex_lock(&engine->lock);
    fail_requests(engine, message);
    lose_interest(engine);
    pthread_mutex_unlock(&engine->lock);
}

struct engine_stats engine_stats(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    struct engine_stats stats = engine->stats;
    stats.waiting = count_waiting(engine);
    pthread_mutex_unlock(&engine->lock);
    meter_add(&stats.computed, 0, clock_now());
    meter_add(&stats.generated, 0, clock_now());
    return stats;
}
