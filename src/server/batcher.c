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

void batcher_create(struct batcher *batcher, const struct server_settings *settings,
                    const struct text_processor *language)
{
    *batcher = (struct batcher){settings, language, .lock = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER, .vacated = PTHREAD_COND_INITIALIZER};
}

void batcher_free(struct batcher *batcher)
{
    deallocate(batcher->seats);
    pthread_cond_destroy(&batcher->changed);
    pthread_cond_destroy(&batcher->vacated);
    pthread_mutex_destroy(&batcher->lock);
}

/* A batcher never goes back to an earlier state. */
static void reach(struct batcher *batcher, enum batcher_state state)
{
    if (batcher->figures.state < state)
        batcher->figures.state = state;
    pthread_cond_broadcast(&batcher->changed);
}

static void note_plan(struct batcher *batcher)
{
    const struct leader *leader = batcher->scheduler->leader;
    batcher->figures.context = leader->budget.context;
    batcher->figures.sequences = leader->budget.sequences;
    batcher->figures.stages = leader->stage.plan.stages;
    batcher->figures.restarts = batcher->scheduler->plans - 1;
    batcher->request_memory.limit = leader->stage.request_bytes;
}

bool batcher_open(struct batcher *batcher, struct scheduler *scheduler)
{
    if (!(batcher->seats = allocate(scheduler->sequence_capacity, sizeof(struct choice *))))
        return false;
    pthread_mutex_lock(&batcher->lock);
    batcher->scheduler = scheduler;
    note_plan(batcher);
    reach(batcher, BATCHER_READY);
    pthread_mutex_unlock(&batcher->lock);
    return true;
}

bool batcher_await(struct batcher *batcher, double seconds)
{
    double deadline = clock_now() + seconds;
    pthread_mutex_lock(&batcher->lock);
    while (batcher->figures.state == BATCHER_LOADING && clock_now() < deadline)
        clock_await(&batcher->changed, &batcher->lock, deadline);
    bool opened = batcher->scheduler;
    pthread_mutex_unlock(&batcher->lock);
    return opened;
}

static bool is_waiting(const struct yoke_request *task)
{
    return !task->over && task->running < task->unfinished;
}

static size_t count_waiting(const struct batcher *batcher)
{
    size_t waiting = 0;
    for (const struct yoke_request *task = batcher->tasks; task; task = task->next)
        waiting += is_waiting(task);
    return waiting;
}

static struct yoke_request **link_to(struct batcher *batcher, const struct yoke_request *task)
{
    struct yoke_request **link = &batcher->tasks;
    while (*link != task)
        link = &(*link)->next;
    return link;
}

static void wake(void *context)
{
    struct batcher *batcher = context;
    pthread_mutex_lock(&batcher->lock);
    pthread_cond_broadcast(&batcher->changed);
    pthread_mutex_unlock(&batcher->lock);
}

static bool equip(struct batcher *batcher, struct yoke_request *task)
{
    size_t choices = order_choices(&task->order);
    if (!(task->seats = allocate(choices, sizeof *task->seats)))
        return false;
    for (; task->unfinished < choices; task->unfinished++)
        seat_create(&task->seats[task->unfinished], task, task->unfinished, batcher->language);
    return !task->order.grammar || (task->masks = mask_worker_start(task, wake, batcher));
}

/* Tasks that only wait for the current step to end are not in the queue. */
bool batcher_join(struct batcher *batcher, struct yoke_request *task, int *status)
{
    if (!equip(batcher, task)) {
        *status = 503;
        return false;
    }
    pthread_mutex_lock(&batcher->lock);
    const struct batcher_figures *figures = &batcher->figures;
    size_t vacant = batcher->blocked ? 0 : figures->sequences - smaller(figures->running, figures->sequences);
    bool ready = (figures->state == BATCHER_READY || failure("the server is shutting down")) &&
                 (!*batcher->outage || failure("%s", batcher->outage));
    bool ok = ready && (count_waiting(batcher) < batcher->settings->queue + vacant ||
                        failure("the server is busy, and its queue of %zu requests is full",
                                batcher->settings->queue));
    if (ok) {
        task->queued_at = clock_now();
        *link_to(batcher, NULL) = task;
        pthread_cond_broadcast(&batcher->changed);
    }
    pthread_mutex_unlock(&batcher->lock);
    if (!ok)
        *status = ready ? 429 : 503;
    return ok;
}

void batcher_leave(struct batcher *batcher, struct yoke_request *task)
{
    pthread_mutex_lock(&batcher->lock);
    task->over = true;
    *link_to(batcher, task) = task->next;
    pthread_cond_broadcast(&batcher->changed);
    pthread_mutex_unlock(&batcher->lock);
}

void batcher_await_task(struct batcher *batcher, struct yoke_request *task)
{
    pthread_mutex_lock(&batcher->lock);
    while (task->running)
        pthread_cond_wait(&batcher->vacated, &batcher->lock);
    pthread_mutex_unlock(&batcher->lock);
    mask_worker_stop(task->masks);
    for (size_t i = 0; task->seats && i < order_choices(&task->order); i++)
        seat_free(&task->seats[i]);
    deallocate(task->seats);
}

/* A count starts again after a fault. */
static size_t growth(size_t before, size_t now)
{
    return now - smaller(before, now);
}

/* Of a seat that runs. */
static void count_computed(struct batcher_figures *figures, struct choice *seat)
{
    const struct sequence *sequence = seat->sequence;
    size_t done = smaller(sequence->sent, seat->prompt_tokens), cached = smaller(sequence->skipped, done),
           computed = done - cached;
    double now = clock_now();
    meter_add(&figures->computed, growth(seat->counted.computed, computed), now);
    figures->cached += growth(seat->counted.cached, cached);
    figures->guessed += sequence->guesses.tally.guessed - seat->counted.guesses.guessed;
    figures->accepted += sequence->guesses.tally.accepted - seat->counted.guesses.accepted;
    if (seat->prompted && !seat->counted.prompted) {
        figures->first_tokens++;
        figures->first_token_seconds += now - seat->task->queued_at;
    }
    seat->counted.computed = computed;
    seat->counted.cached = cached;
    seat->counted.guesses = sequence->guesses.tally;
    seat->counted.prompted = seat->prompted;
    if (seat->choice == 0)
        seat->task->progress = done;
}

static void count_generated(struct batcher_figures *figures, struct choice *seat)
{
    if (seat->generation.sampled > seat->counted.generated)
        meter_add(&figures->generated, seat->generation.sampled - seat->counted.generated, clock_now());
    seat->counted.generated = seat->generation.sampled;
}

static void run_seat(struct batcher *batcher, struct choice *seat)
{
    size_t vacancy = 0;
    while (batcher->seats[vacancy])
        vacancy++;
    batcher->seats[vacancy] = seat;
    batcher->figures.running++;
    seat->task->running++;
    seat->counted.computed = seat->counted.cached = 0;
    seat->counted.guesses = batcher->scheduler->sequences[vacancy].guesses.tally = (struct guess_tally){0};
    seat_run(seat, batcher->scheduler, &batcher->scheduler->sequences[vacancy]);
}

static void vacate(struct batcher *batcher, struct choice *seat)
{
    batcher->seats[seat->sequence - batcher->scheduler->sequences] = NULL;
    batcher->figures.running--;
    seat_vacate(seat, batcher->scheduler);
    if (--seat->task->running == 0)
        pthread_cond_broadcast(&batcher->vacated);
}

/* Returns whether one of its choices has finished since the last time. */
static bool poll_task(struct batcher *batcher, struct yoke_request *task)
{
    size_t before = task->unfinished;
    task->unfinished = 0;
    for (struct choice *seat = task->seats; seat < task->seats + order_choices(&task->order); seat++) {
        seat_poll(seat);
        count_generated(&batcher->figures, seat);
        task->unfinished += !seat->finished;
        if (seat->finished && seat->parser)
            seat_free(seat);
    }
    return task->unfinished < before;
}

/* A task that has finished a choice has had its turn, and goes to the end of the queue. */
static void poll_tasks(struct batcher *batcher)
{
    struct yoke_request *served = NULL, **last_served = &served, **link = &batcher->tasks;
    for (struct yoke_request *task; (task = *link);) {
        if (!poll_task(batcher, task)) {
            link = &task->next;
            continue;
        }
        *link = task->next;
        *last_served = task;
        last_served = &task->next;
    }
    *last_served = NULL;
    *link = served;
}

/* Counts what the last step did, and takes the sequences of the seats that are done. */
static void sweep(struct batcher *batcher)
{
    poll_tasks(batcher);
    for (size_t i = 0; i < batcher->scheduler->sequence_capacity; i++) {
        struct choice *seat = batcher->seats[i];
        if (!seat)
            continue;
        count_computed(&batcher->figures, seat);
        count_generated(&batcher->figures, seat);
        if (seat->finished || seat->task->over)
            vacate(batcher, seat);
    }
}

/* Nothing starts while a host waits, so that it is taken back between requests. */
static void admit(struct batcher *batcher)
{
    const struct scheduler *scheduler = batcher->scheduler;
    bool host_waits = scheduler->recovery->returned_at && batcher->figures.state == BATCHER_READY;
    const struct admission_limits limits = {
        scheduler->sequence_count, batcher->figures.context,
        scheduler->leader->keeping.sees_all ? scheduler->pools[REACH_ALL].limit : SIZE_MAX,
        host_waits ? 0 : batcher->settings->prompts};
    batcher->blocked = !admission_decide(batcher->tasks, limits) || host_waits;
    for (size_t i = 0; i < scheduler->sequence_capacity; i++) {
        struct choice *seat = batcher->seats[i];
        if (seat && !seat->admitted) {
            batcher->figures.preemptions += !seat->task->over;
            vacate(batcher, seat);
        }
    }
    for (struct yoke_request *task = batcher->tasks; task; task = task->next)
        for (struct choice *seat = task->seats; seat < task->seats + order_choices(&task->order); seat++)
            if (seat->admitted && !seat->sequence && !seat->finished && !task->over)
                run_seat(batcher, seat);
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        if (batcher->seats[i])
            batcher->seats[i]->mask_seconds = MASK_SECONDS / (double)batcher->figures.running;
}

/* Choices that run or were preempted have prefixes too, which do not count as kept conversations. */
static void note_cache(struct batcher *batcher)
{
    struct scheduler *scheduler = batcher->scheduler;
    struct batcher_figures *figures = &batcher->figures;
    size_t started = 0;
    for (const struct yoke_request *task = batcher->tasks; task; task = task->next)
        for (size_t i = 0; i < order_choices(&task->order); i++)
            started += task->seats[i].parser != NULL;
    prefixes_prune(&scheduler->prefixes, batcher->settings->kept_prompts + started);
    figures->kept_tokens = scheduler->prefixes.held[REACH_ALL] * PAGE_TOKENS;
    figures->kept_prompts = scheduler->prefixes.leaves;
    figures->used.slots =
        pages_held(&scheduler->pools[POOL_SLOTS]) - scheduler->sequence_count + figures->running;
    for (size_t reach = 0; reach < REACHES; reach++)
        figures->used.pages[reach] = pages_held(&scheduler->pools[reach]);
}

static void fail_tasks(struct batcher *batcher, const char *message)
{
    for (struct yoke_request *task = batcher->tasks; task; task = task->next)
        task_fail(task, 503, message);
}

/* Computes a step, or else looks after the ranks. It needs the lock, but lets go of it meanwhile. */
static bool take_turn(struct batcher *batcher, bool computes)
{
    struct scheduler *scheduler = batcher->scheduler;
    size_t plans = scheduler->plans;
    pthread_mutex_unlock(&batcher->lock);
    bool ok = computes ? scheduler_advance(scheduler) : scheduler_mend(scheduler);
    pthread_mutex_lock(&batcher->lock);
    snprintf(batcher->outage, sizeof batcher->outage, "%s", ok ? "" : error_message());
    if (!ok)
        fail_tasks(batcher, batcher->outage);
    else if (scheduler->plans != plans)
        note_plan(batcher);
    return ok || (scheduler->broken && recovery_possible(scheduler->recovery));
}

bool batcher_run(struct batcher *batcher)
{
    bool ok = true;
    pthread_mutex_lock(&batcher->lock);
    for (double due = 0; ok;) {
        sweep(batcher);
        note_cache(batcher);
        if (!*batcher->outage)
            admit(batcher);
        bool busy = !*batcher->outage && scheduler_busy(batcher->scheduler);
        if (!busy && !batcher->figures.running && !count_waiting(batcher) &&
            batcher->figures.state == BATCHER_DRAINING)
            break;
        if (clock_now() >= due) {
            ok = take_turn(batcher, false);
            due = clock_now() + WATCH_SECONDS;
        } else if (busy) {
            ok = take_turn(batcher, true);
        } else {
            clock_await(&batcher->changed, &batcher->lock, due);
        }
    }
    pthread_mutex_unlock(&batcher->lock);
    return ok || failure("%s", batcher->outage);
}

void batcher_close(struct batcher *batcher)
{
    pthread_mutex_lock(&batcher->lock);
    for (size_t i = 0; batcher->scheduler && i < batcher->scheduler->sequence_capacity; i++)
        if (batcher->seats[i])
            vacate(batcher, batcher->seats[i]);
    pthread_mutex_unlock(&batcher->lock);
}

/* Once nobody waits for them, the ranks need not come back. */
static void lose_interest(struct batcher *batcher)
{
    bool wanted = false;
    for (const struct yoke_request *task = batcher->tasks; task; task = task->next)
        wanted |= !task->over;
    if (!wanted && batcher->scheduler && batcher->figures.state == BATCHER_DRAINING)
        batcher->scheduler->interrupted = true;
}

void batcher_drain(struct batcher *batcher)
{
    pthread_mutex_lock(&batcher->lock);
    reach(batcher, BATCHER_DRAINING);
    lose_interest(batcher);
    pthread_mutex_unlock(&batcher->lock);
}

void batcher_fail_tasks(struct batcher *batcher, const char *message)
{
    pthread_mutex_lock(&batcher->lock);
    fail_tasks(batcher, message);
    lose_interest(batcher);
    pthread_mutex_unlock(&batcher->lock);
}

struct batcher_figures batcher_figures(struct batcher *batcher)
{
    pthread_mutex_lock(&batcher->lock);
    struct batcher_figures figures = batcher->figures;
    figures.waiting = count_waiting(batcher);
    pthread_mutex_unlock(&batcher->lock);
    meter_add(&figures.computed, 0, clock_now());
    meter_add(&figures.generated, 0, clock_now());
    return figures;
}
