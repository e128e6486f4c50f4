#include "server/batcher.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "server/admission.h"

static const double RATE_SECONDS = 2;
static const double WATCH_SECONDS = 0.05; /* how often the ranks are looked at */
static const double MASK_SECONDS = 0.05;  /* how long a step waits for all of its masks */

static void meter_add(struct meter *meter, size_t count, double now)
{
    meter->rate = meter->rate * exp((meter->time - now) / RATE_SECONDS) + (double)count / RATE_SECONDS;
    meter->total += count;
    meter->time = now;
}

void engine_create(struct engine *engine, const struct server_settings *settings,
                   const struct text_processor *text_processor)
{
    *engine = (struct engine){settings, text_processor, .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER, .vacated = PTHREAD_COND_INITIALIZER};
}

void engine_free(struct engine *engine)
{
    deallocate(engine->choices);
    pthread_cond_destroy(&engine->changed);
    pthread_cond_destroy(&engine->vacated);
    pthread_mutex_destroy(&engine->lock);
}

/* An engine never goes back to an earlier state. */
static void cache_group(struct engine *engine, enum engine_state state)
{
    if (engine->figures.state < state)
        engine->figures.state = state;
    pthread_cond_broadcast(&engine->changed);
}

static void note_plan(struct engine *engine)
{
    const struct leader *leader = engine->scheduler->leader;
    engine->figures.context = leader->budget.context;
    engine->figures.sequences = leader->budget.sequences;
    engine->figures.stages = leader->worker.plan.stages;
    engine->figures.restarts = engine->scheduler->plans - 1;
    engine->request_memory.limit = leader->worker.request_bytes;
}

bool engine_open(struct engine *engine, struct scheduler *scheduler)
{
    if (!(engine->choices = allocate(scheduler->sequence_capacity, sizeof(struct choice *))))
        return false;
    pthread_mutex_lock(&engine->lock);
    engine->scheduler = scheduler;
    note_plan(engine);
    cache_group(engine, ENGINE_READY);
    pthread_mutex_unlock(&engine->lock);
    return true;
}

bool engine_await(struct engine *engine, double seconds)
{
    double deadline = clock_now() + seconds;
    pthread_mutex_lock(&engine->lock);
    while (engine->figures.state == ENGINE_LOADING && clock_now() < deadline)
        clock_await(&engine->changed, &engine->lock, deadline);
    bool opened = engine->scheduler;
    pthread_mutex_unlock(&engine->lock);
    return opened;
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
    while (*link != request)
        link = &(*link)->next;
    return link;
}

static void wake(void *context)
{
    struct engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

static bool equip(struct engine *engine, struct yoke_request *request)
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
bool engine_join(struct engine *engine, struct yoke_request *request, int *status)
{
    if (!equip(engine, request)) {
        *status = 503;
        return false;
    }
    pthread_mutex_lock(&engine->lock);
    const struct engine_figures *figures = &engine->figures;
    size_t vacant = engine->blocked ? 0 : figures->sequences - smaller(figures->running, figures->sequences);
    bool ready = (figures->state == ENGINE_READY || failure("the server is shutting down")) &&
                 (!*engine->outage || failure("%s", engine->outage));
    bool ok = ready &&
              (count_waiting(engine) < engine->settings->queue + vacant ||
               failure("the server is busy, and its queue of %zu requests is full", engine->settings->queue));
    if (ok) {
        request->queued_at = clock_now();
        *link_to(engine, NULL) = request;
        pthread_cond_broadcast(&engine->changed);
    }
    pthread_mutex_unlock(&engine->lock);
    if (!ok)
        *status = ready ? 429 : 503;
    return ok;
}

void engine_leave(struct engine *engine, struct yoke_request *request)
{
    pthread_mutex_lock(&engine->lock);
    request->over = true;
    *link_to(engine, request) = request->next;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

void engine_await_request(struct engine *engine, struct yoke_request *request)
{
    pthread_mutex_lock(&engine->lock);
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
static void count_computed(struct engine_figures *figures, struct choice *choice)
{
    const struct sequence *sequence = choice->sequence;
    size_t done = smaller(sequence->sent, choice->prompt_tokens), cached = smaller(sequence->skipped, done),
           computed = done - cached;
    double now = clock_now();
    meter_add(&figures->computed, growth(choice->counted.computed, computed), now);
    figures->cached += growth(choice->counted.cached, cached);
    figures->drafted += sequence->guesses.tally.drafted - choice->counted.guesses.drafted;
    figures->accepted += sequence->guesses.tally.accepted - choice->counted.guesses.accepted;
    if (choice->prompted && !choice->counted.prompted) {
        figures->first_tokens++;
        figures->first_token_seconds += now - choice->request->queued_at;
    }
    choice->counted.computed = computed;
    choice->counted.cached = cached;
    choice->counted.guesses = sequence->guesses.tally;
    choice->counted.prompted = choice->prompted;
    if (choice->index == 0)
        choice->request->progress = done;
}

static void count_generated(struct engine_figures *figures, struct choice *choice)
{
    if (choice->generation.sampled > choice->counted.generated)
        meter_add(&figures->generated, choice->generation.sampled - choice->counted.generated, clock_now());
    choice->counted.generated = choice->generation.sampled;
}

static void run_choice(struct engine *engine, struct choice *choice)
{
    size_t vacancy = 0;
    while (engine->choices[vacancy])
        vacancy++;
    engine->choices[vacancy] = choice;
    engine->figures.running++;
    choice->request->running++;
    choice->counted.computed = choice->counted.cached = 0;
    choice->counted.guesses = engine->scheduler->sequences[vacancy].guesses.tally = (struct draft_counts){0};
    choice_run(choice, engine->scheduler, &engine->scheduler->sequences[vacancy]);
}

static void vacate(struct engine *engine, struct choice *choice)
{
    engine->choices[choice->sequence - engine->scheduler->sequences] = NULL;
    engine->figures.running--;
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
        count_generated(&engine->figures, choice);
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
        count_computed(&engine->figures, choice);
        count_generated(&engine->figures, choice);
        if (choice->finished || choice->request->over)
            vacate(engine, choice);
    }
}

/* Nothing starts while a host waits, so that it is taken back between requests. */
static void admit(struct engine *engine)
{
    const struct scheduler *scheduler = engine->scheduler;
    bool host_waits = scheduler->recovery->returned_at && engine->figures.state == ENGINE_READY;
    const struct admission_limits limits = {
        scheduler->sequence_count, engine->figures.context,
        scheduler->leader->cache_spec.sees_all ? scheduler->pools[CACHE_GROUP_FULL].limit : SIZE_MAX,
        host_waits ? 0 : engine->settings->prompts};
    engine->blocked = !admission_decide(engine->requests, limits) || host_waits;
    for (size_t i = 0; i < scheduler->sequence_capacity; i++) {
        struct choice *choice = engine->choices[i];
        if (choice && !choice->admitted) {
            engine->figures.preemptions += !choice->request->over;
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
            engine->choices[i]->mask_seconds = MASK_SECONDS / (double)engine->figures.running;
}

/* Choices that run or were preempted have prefixes too, which do not count as kept conversations. */
static void note_cache(struct engine *engine)
{
    struct scheduler *scheduler = engine->scheduler;
    struct engine_figures *figures = &engine->figures;
    size_t started = 0;
    for (const struct yoke_request *request = engine->requests; request; request = request->next)
        for (size_t i = 0; i < params_choices(&request->params); i++)
            started += request->choices[i].parser != NULL;
    prefix_cache_prune(&scheduler->prefix_cache, engine->settings->kept_prompts + started);
    figures->kept_tokens = scheduler->prefix_cache.held[CACHE_GROUP_FULL] * PAGE_TOKENS;
    figures->kept_prompts = scheduler->prefix_cache.leaves;
    figures->used.slots =
        pages_held(&scheduler->pools[POOL_SLOTS]) - scheduler->sequence_count + figures->running;
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++)
        figures->used.pages[cache_group] = pages_held(&scheduler->pools[cache_group]);
}

static void fail_requests(struct engine *engine, const char *message)
{
    for (struct yoke_request *request = engine->requests; request; request = request->next)
        request_fail(request, 503, message);
}

/* Computes a step, or else looks after the ranks. It needs the lock, but lets go of it meanwhile. */
static bool take_turn(struct engine *engine, bool computes)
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
    return ok || (scheduler->broken && recovery_possible(scheduler->recovery));
}

bool engine_run(struct engine *engine)
{
    bool ok = true;
    pthread_mutex_lock(&engine->lock);
    for (double due = 0; ok;) {
        sweep(engine);
        note_cache(engine);
        if (!*engine->outage)
            admit(engine);
        bool busy = !*engine->outage && scheduler_busy(engine->scheduler);
        if (!busy && !engine->figures.running && !count_waiting(engine) &&
            engine->figures.state == ENGINE_DRAINING)
            break;
        if (clock_now() >= due) {
            ok = take_turn(engine, false);
            due = clock_now() + WATCH_SECONDS;
        } else if (busy) {
            ok = take_turn(engine, true);
        } else {
            clock_await(&engine->changed, &engine->lock, due);
        }
    }
    pthread_mutex_unlock(&engine->lock);
    return ok || failure("%s", engine->outage);
}

void engine_close(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    for (size_t i = 0; engine->scheduler && i < engine->scheduler->sequence_capacity; i++)
        if (engine->choices[i])
            vacate(engine, engine->choices[i]);
    pthread_mutex_unlock(&engine->lock);
}

/* Once nobody waits for them, the ranks need not come back. */
static void lose_interest(struct engine *engine)
{
    bool wanted = false;
    for (const struct yoke_request *request = engine->requests; request; request = request->next)
        wanted |= !request->over;
    if (!wanted && engine->scheduler && engine->figures.state == ENGINE_DRAINING)
        engine->scheduler->interrupted = true;
}

void engine_drain(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    cache_group(engine, ENGINE_DRAINING);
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

struct engine_figures engine_figures(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    struct engine_figures figures = engine->figures;
    figures.waiting = count_waiting(engine);
    pthread_mutex_unlock(&engine->lock);
    meter_add(&figures.computed, 0, clock_now());
    meter_add(&figures.generated, 0, clock_now());
    return figures;
}
