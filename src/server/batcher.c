#include "server/batcher.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"

static const double RATE_SECONDS = 2;
static const double WATCH_SECONDS = 0.05; /* how often the ranks are looked at */

struct booking {
    struct seat seat;
    size_t pages; /* all that it may need are promised to it, so that no reply runs out of memory */
    struct {
        size_t computed, cached, generated;
        struct guess_tally guesses;
        bool prompted;
    } counted;
};

static void meter_add(struct meter *meter, size_t count, double now)
{
    meter->rate = meter->rate * exp((meter->time - now) / RATE_SECONDS) + (double)count / RATE_SECONDS;
    meter->total += count;
    meter->time = now;
}

void batcher_create(struct batcher *batcher, const struct server_settings *settings,
                    const struct language *language)
{
    *batcher = (struct batcher){settings, language, .lock = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER};
}

void batcher_free(struct batcher *batcher)
{
    for (size_t i = 0; batcher->bookings && i < batcher->scheduler->sequence_capacity; i++)
        seat_leave(&batcher->bookings[i].seat);
    free(batcher->bookings);
    pthread_cond_destroy(&batcher->changed);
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
}

bool batcher_open(struct batcher *batcher, struct scheduler *scheduler)
{
    if (!(batcher->bookings = allocate(scheduler->sequence_capacity, sizeof *batcher->bookings)))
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

static bool is_waiting(const struct task *task)
{
    return !task->over && task->seated < order_choices(&task->order);
}

static size_t count_waiting(const struct batcher *batcher)
{
    size_t waiting = 0;
    for (const struct task *task = batcher->tasks; task; task = task->next)
        waiting += is_waiting(task);
    return waiting;
}

static struct task **link_to(struct batcher *batcher, const struct task *task)
{
    struct task **link = &batcher->tasks;
    while (*link != task)
        link = &(*link)->next;
    return link;
}

/* Tasks that only wait for the current step to end are not in the queue. */
bool batcher_join(struct batcher *batcher, struct task *task, int *status)
{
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

void batcher_leave(struct batcher *batcher, struct task *task)
{
    pthread_mutex_lock(&batcher->lock);
    task->over = true;
    *link_to(batcher, task) = task->next;
    pthread_mutex_unlock(&batcher->lock);
}

/* A count starts again after a fault. */
static size_t growth(size_t before, size_t now)
{
    return now - smaller(before, now);
}

static void count_tokens(struct batcher_figures *figures, struct booking *booking,
                         const struct sequence *sequence)
{
    const struct seat *seat = &booking->seat;
    size_t done = smaller(sequence->sent, seat->prompt_tokens), cached = smaller(sequence->skipped, done),
           computed = done - cached;
    double now = clock_now();
    meter_add(&figures->computed, growth(booking->counted.computed, computed), now);
    meter_add(&figures->generated, seat->generation.sampled - booking->counted.generated, now);
    figures->cached += growth(booking->counted.cached, cached);
    if (seat->prompted) {
        figures->guessed += sequence->guesses.tally.guessed - booking->counted.guesses.guessed;
        figures->accepted += sequence->guesses.tally.accepted - booking->counted.guesses.accepted;
        booking->counted.guesses = sequence->guesses.tally;
    }
    if (seat->prompted && !booking->counted.prompted) {
        figures->first_tokens++;
        figures->first_token_seconds += now - seat->task->queued_at;
    }
    booking->counted.computed = computed;
    booking->counted.cached = cached;
    booking->counted.generated = seat->generation.sampled;
    booking->counted.prompted = seat->prompted;
    if (seat->choice == 0)
        seat->task->progress = done;
}

/* Counts what the last step did, and empties the seats that are done. */
static void sweep(struct batcher *batcher)
{
    struct scheduler *scheduler = batcher->scheduler;
    struct batcher_figures *figures = &batcher->figures;
    for (size_t i = 0; i < scheduler->sequence_capacity; i++) {
        struct booking *booking = &batcher->bookings[i];
        if (!booking->seat.task)
            continue;
        count_tokens(figures, booking, &scheduler->sequences[i]);
        if (!booking->seat.finished && !booking->seat.task->over)
            continue;
        figures->running--;
        scheduler_release(scheduler, &scheduler->sequences[i]);
        seat_leave(&booking->seat);
        *booking = (struct booking){0};
    }
    prefixes_prune(&scheduler->prefixes, batcher->settings->kept_prompts + figures->running);
    figures->kept_tokens = scheduler->prefixes.held[REACH_ALL] * PAGE_TOKENS;
    figures->kept_prompts = scheduler->prefixes.leaves;
    figures->used.slots =
        pages_held(&scheduler->pools[POOL_SLOTS]) - scheduler->sequence_count + figures->running;
    for (size_t reach = 0; reach < REACHES; reach++)
        figures->used.pages[reach] = pages_held(&scheduler->pools[reach]);
}

static size_t pages_for(const struct leader *leader, const struct task *task, size_t choice)
{
    size_t length = seat_length(&task->order, choice, leader->budget.context);
    return leader->keeping.sees_all ? divide_up(length, PAGE_TOKENS) : 0;
}

/* Seats a task's next choice if it can. */
static bool book(struct batcher *batcher, struct task *task)
{
    struct scheduler *scheduler = batcher->scheduler;
    const struct leader *leader = scheduler->leader;
    size_t pages = pages_for(leader, task, task->seated), promised = pages, prompts = 0;
    for (const struct booking *other = batcher->bookings;
         other < batcher->bookings + scheduler->sequence_count; other++) {
        promised += other->pages;
        prompts += other->seat.task && !other->seat.prompted;
    }
    struct sequence *sequence = scheduler_vacancy(scheduler);
    if (!sequence || promised > scheduler->pools[REACH_ALL].limit || prompts >= batcher->settings->prompts)
        return false;
    struct booking *booking = &batcher->bookings[sequence - scheduler->sequences];
    if (booking->seat.task) /* it failed to start, and has yet to be swept */
        return false;
    booking->pages = pages;
    batcher->figures.running++;
    seat_take(&booking->seat, task, task->seated++, batcher->language, scheduler, sequence);
    return true;
}

/* Tasks wait while a host does, so that it is taken back between requests. */
static void admit(struct batcher *batcher)
{
    batcher->blocked = batcher->scheduler->recovery->returned_at && batcher->figures.state == BATCHER_READY;
    for (struct task *task = batcher->tasks; task && !batcher->blocked; task = task->next)
        while (is_waiting(task) && !batcher->blocked)
            batcher->blocked = !book(batcher, task);
}

static void fail_tasks(struct batcher *batcher, const char *message)
{
    for (struct task *task = batcher->tasks; task; task = task->next)
        task_fail(task, 503, message);
}

/* A new plan may have less memory than was promised. */
static void promise_again(struct batcher *batcher)
{
    const struct scheduler *scheduler = batcher->scheduler;
    size_t left = scheduler->pools[REACH_ALL].limit;
    note_plan(batcher);
    for (size_t i = 0; i < scheduler->sequence_count; i++) {
        struct booking *booking = &batcher->bookings[i];
        struct seat *seat = &booking->seat;
        if (!seat->task || seat->finished || seat->task->over)
            continue;
        booking->pages = pages_for(scheduler->leader, seat->task, seat->choice);
        if (booking->pages <= left && seat_fit(seat, batcher->figures.context))
            left -= booking->pages;
        else
            task_fail(seat->task, 503, NO_ROOM_LEFT);
    }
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
        promise_again(batcher);
    return ok || (scheduler->broken && recovery_possible(scheduler->recovery));
}

bool batcher_run(struct batcher *batcher)
{
    bool ok = true;
    pthread_mutex_lock(&batcher->lock);
    for (double due = 0; ok;) {
        sweep(batcher);
        if (!*batcher->outage)
            admit(batcher);
        bool busy = !*batcher->outage && scheduler_busy(batcher->scheduler);
        if (!busy && !batcher->figures.running && batcher->figures.state == BATCHER_DRAINING)
            break;
        if (clock_now() >= due) {
            ok = take_turn(batcher, false);
            due = clock_now() + WATCH_SECONDS;
        } else if (busy) {
            ok = take_turn(batcher, true);
        } else if (!batcher->figures.running) {
            clock_await(&batcher->changed, &batcher->lock, due);
        }
    }
    pthread_mutex_unlock(&batcher->lock);
    return ok || failure("%s", batcher->outage);
}

/* Once nobody waits for them, the ranks need not come back. */
static void lose_interest(struct batcher *batcher)
{
    bool wanted = false;
    for (const struct task *task = batcher->tasks; task; task = task->next)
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
