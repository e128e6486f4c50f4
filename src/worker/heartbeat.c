#include "worker/heartbeat.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/system.h"
#include "comm/job_env.h"

static const double BEAT_SECONDS = 0.1;

/* A rank is shown as silent after this long, or half the timeout. */
static const double NOTABLE_SILENCE = 3;

/* Filling memory may take long, so that is progress too. But heartbeats alone touch new pages of a link. */
enum { NOTABLE_GROWTH = 64 << 20 };

/* Times are counted in beats, so that they do not grow while this rank itself is suspended. */
struct heartbeat_record {
    json_t *report;
    uint64_t heard, progress, naps, nonfinite;
    double silence, unnapped; /* since any message came, and since it last waited for one */
    bool lost;
};

struct heartbeat {
    struct watchdog watchdog;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    yoke_group *group; /* NULL while stopped */
    int rank, size;
    double timeout;
    bool threaded, stopping, expects_progress;
    bool parted;    /* rank 0 is ending the job in peace */
    double stalled; /* seconds of waiting without progress */
    int culprit, spoiler;
    char fault[ERROR_CAPACITY];
    struct buffer message;
    struct heartbeat_record records[GROUP_MOST_RANKS];
};

/* From here to keep_beating, calls need the lock. */
static const char *host_of(const struct heartbeat *heartbeat, int rank)
{
    return group_host(heartbeat->group, rank);
}

/* The thread's error becomes the verdict, unless there is one. */
static void convict(struct heartbeat *heartbeat, int rank)
{
    if (*heartbeat->fault)
        return;
    error_copy(heartbeat->fault);
    heartbeat->culprit = rank;
    heartbeat->watchdog.called_off = true;
    group_abandon(heartbeat->group, heartbeat->fault);
    pthread_cond_broadcast(&heartbeat->changed);
}

static json_t *links_of(const yoke_group *group)
{
    json_t *links = json_new_array();
    for (int peer = 0; peer < yoke_group_size(group); peer++)
        json_array_append_new(links, json_of_text(yoke_group_link(group, peer)));
    return links;
}

static void send_to(struct heartbeat *heartbeat, int rank, const json_t *beat)
{
    buffer_truncate(&heartbeat->message, 0);
    if (json_append(&heartbeat->message, beat))
        group_send_beat(heartbeat->group, rank, heartbeat->message.data, heartbeat->message.size);
}

/* Takes the reference to `news`, an object. */
static void beat(struct heartbeat *heartbeat, json_t *news)
{
    for (int rank = 1; heartbeat->rank == 0 && rank < heartbeat->size; rank++)
        send_to(heartbeat, rank, news);
    json_t *report = heartbeat->records[heartbeat->rank].report, *links = links_of(heartbeat->group);
    uint64_t peak = system_peak_memory(), progress = heartbeat->watchdog.progress + peak / NOTABLE_GROWTH;
    if (!json_equal(links, json_member(report, "links")))
        json_object_set(news, "links", links);
    json_object_update_new(news, json_pack("{s:i, s:I, s:I, s:I, s:I}", "pid", (int)getpid(), "peak",
                                           (json_int_t)peak, "progress", (json_int_t)progress, "naps",
                                           (json_int_t)group_naps(heartbeat->group), "spoiled",
                                           (json_int_t)heartbeat->watchdog.nonfinite));
    json_object_update(report, news);
    if (heartbeat->rank > 0)
        send_to(heartbeat, 0, news);
    json_decref(links);
    json_decref(news);
}

static void take_leave(struct heartbeat *heartbeat)
{
    beat(heartbeat,
         json_pack("{s:o}", "left", *heartbeat->fault ? json_of_text(heartbeat->fault) : json_true()));
}

static void listen_to(struct heartbeat *heartbeat, int rank)
{
    struct heartbeat_record *record = &heartbeat->records[rank];
    enum arrival arrival = record->lost ? LATE : ARRIVED;
    while (arrival == ARRIVED &&
           (arrival = group_take_beat(heartbeat->group, rank, &heartbeat->message)) == ARRIVED)
        json_object_update_new(record->report,
                               json_parse("a heartbeat", heartbeat->message.data, heartbeat->message.size));
    record->lost |= arrival == LOST;
    const json_t *left = rank == 0 ? json_member(record->report, "left") : NULL;
    if (json_is_string(left)) {
        error_set("rank 0 on %s gave up: %s", host_of(heartbeat, 0), json_string_value(left));
        convict(heartbeat, 0);
    } else if (left) {
        heartbeat->watchdog.called_off = heartbeat->parted = true;
        pthread_cond_broadcast(&heartbeat->changed);
    } else if (arrival == LOST) {
        error_add_context("lost rank %d on %s", rank, host_of(heartbeat, rank));
        convict(heartbeat, rank);
    }
}

static bool is_watched(const struct heartbeat *heartbeat, int rank)
{
    return (heartbeat->rank == 0) != (rank == 0);
}

/* Leaves the thread's error as it is. */
static void listen_to_all(struct heartbeat *heartbeat)
{
    struct saved_error saved = error_save();
    for (int rank = 0; heartbeat->group && rank < heartbeat->size; rank++)
        if (is_watched(heartbeat, rank))
            listen_to(heartbeat, rank);
    error_restore(&saved);
}

static bool moved(uint64_t *last, uint64_t now)
{
    bool differs = *last != now;
    *last = now;
    return differs;
}

static uint64_t figure_of(const struct heartbeat_record *record, const char *name)
{
    return json_integer_value(json_member(record->report, name));
}

/* Any message is a sign of life, since a heartbeat may be queued behind many. */
static void judge_silence(struct heartbeat *heartbeat, int rank, double seconds)
{
    struct heartbeat_record *record = &heartbeat->records[rank];
    record->silence =
        moved(&record->heard, group_heard(heartbeat->group, rank)) ? 0 : record->silence + seconds;
    if (record->silence + 2 * BEAT_SECONDS < heartbeat->timeout)
        return;
    error_set("rank %d on %s has not answered for %g s", rank, host_of(heartbeat, rank), heartbeat->timeout);
    convict(heartbeat, rank);
}

/* A complaint is mostly about another rank. If that one is silent too, it is the likelier culprit. */
static void judge_complaints(struct heartbeat *heartbeat)
{
    for (int rank = 1; rank < heartbeat->size; rank++)
        if (heartbeat->records[rank].silence >= heartbeat->timeout / 2)
            return;
    for (int rank = 1; rank < heartbeat->size; rank++) {
        const char *complaint = json_text(heartbeat->records[rank].report, "complaint");
        if (complaint) {
            error_set("rank %d on %s: %s", rank, host_of(heartbeat, rank), complaint);
            convict(heartbeat, rank);
        }
    }
}

/* When one rank is stuck, the others soon wait for it. So it is the one that does not. */
static void judge_progress(struct heartbeat *heartbeat, double seconds)
{
    bool progressed = false;
    int stuck = 0;
    for (int rank = 0; rank < heartbeat->size; rank++) {
        struct heartbeat_record *record = &heartbeat->records[rank];
        progressed |= moved(&record->progress, figure_of(record, "progress"));
        record->unnapped = moved(&record->naps, figure_of(record, "naps")) ? 0 : record->unnapped + seconds;
        stuck = !stuck && record->unnapped > heartbeat->timeout ? rank : stuck;
    }
    bool waits = heartbeat->records[0].unnapped < heartbeat->timeout;
    bool expected = heartbeat->expects_progress && (waits || heartbeat->watchdog.armed);
    heartbeat->stalled = expected && !progressed ? heartbeat->stalled + seconds : 0;
    if (heartbeat->stalled < STALL_TIMEOUTS * heartbeat->timeout)
        return;
    stuck = waits ? stuck : 0;
    if (stuck || !waits)
        error_set("rank %d on %s answers, but has made no progress for %.0f s", stuck,
                  host_of(heartbeat, stuck), heartbeat->stalled);
    else
        error_set("the ranks answer, but have waited for each other for %.0f s", heartbeat->stalled);
    convict(heartbeat, stuck);
    if (!waits && !atomic_exchange(&heartbeat->watchdog.stuck, true))
        take_leave(heartbeat);
}

static void *keep_beating(void *argument)
{
    struct heartbeat *heartbeat = argument;
    pthread_mutex_lock(&heartbeat->lock);
    for (double last = clock_now(); !heartbeat->stopping;) {
        double now = clock_now(), seconds = fmin(now - last, 2 * BEAT_SECONDS);
        last = now;
        beat(heartbeat, json_new_object());
        listen_to_all(heartbeat);
        for (int rank = 0; rank < heartbeat->size; rank++)
            if (is_watched(heartbeat, rank))
                judge_silence(heartbeat, rank, seconds);
        if (heartbeat->rank == 0) {
            judge_complaints(heartbeat);
            judge_progress(heartbeat, seconds);
        }
        clock_await(&heartbeat->changed, &heartbeat->lock, now + BEAT_SECONDS);
    }
    pthread_mutex_unlock(&heartbeat->lock);
    return NULL;
}

struct heartbeat *heartbeat_create(void)
{
    struct heartbeat *heartbeat = allocate(1, sizeof *heartbeat);
    if (heartbeat) {
        pthread_mutex_init(&heartbeat->lock, NULL);
        pthread_cond_init(&heartbeat->changed, NULL);
    }
    return heartbeat;
}

static void forget_records(struct heartbeat *heartbeat)
{
    for (int rank = 0; rank < heartbeat->size; rank++) {
        json_decref(heartbeat->records[rank].report);
        heartbeat->records[rank] = (struct heartbeat_record){0};
    }
}

void heartbeat_free(struct heartbeat *heartbeat)
{
    if (!heartbeat)
        return;
    heartbeat_stop(heartbeat);
    forget_records(heartbeat);
    buffer_free(&heartbeat->message);
    pthread_cond_destroy(&heartbeat->changed);
    pthread_mutex_destroy(&heartbeat->lock);
    free(heartbeat);
}

bool heartbeat_start(struct heartbeat *heartbeat, yoke_group *job)
{
    pthread_mutex_lock(&heartbeat->lock);
    forget_records(heartbeat);
    heartbeat->group = job;
    heartbeat->rank = yoke_group_rank(job);
    heartbeat->size = yoke_group_size(job);
    heartbeat->timeout = group_job_env(job)->timeout;
    heartbeat->watchdog.called_off = heartbeat->stopping = heartbeat->expects_progress = false;
    heartbeat->parted = false;
    heartbeat->culprit = heartbeat->spoiler = 0;
    *heartbeat->fault = '\0';
    heartbeat->watchdog.nonfinite = 0;
    bool ok = true;
    for (int rank = 0; rank < heartbeat->size; rank++)
        ok = (heartbeat->records[rank].report =
                  json_pack("{s:o}", "host", json_of_text(host_of(heartbeat, rank)))) &&
             ok;
    ok = (ok || failure("out of memory")) &&
         (heartbeat->size == 1 ||
          (heartbeat->threaded = system_start_thread(&heartbeat->thread, keep_beating, heartbeat)));
    pthread_mutex_unlock(&heartbeat->lock);
    return ok;
}

void heartbeat_stop(struct heartbeat *heartbeat)
{
    pthread_mutex_lock(&heartbeat->lock);
    heartbeat->stopping = true;
    pthread_cond_broadcast(&heartbeat->changed);
    pthread_mutex_unlock(&heartbeat->lock);
    if (heartbeat->threaded)
        pthread_join(heartbeat->thread, NULL);
    pthread_mutex_lock(&heartbeat->lock);
    struct saved_error saved = error_save();
    if (heartbeat->group && heartbeat->rank == 0)
        take_leave(heartbeat);
    error_restore(&saved);
    heartbeat->watchdog.stuck = heartbeat->threaded = false;
    heartbeat->group = NULL;
    pthread_mutex_unlock(&heartbeat->lock);
}

struct watchdog *heartbeat_watchdog(struct heartbeat *heartbeat)
{
    return heartbeat ? &heartbeat->watchdog : NULL;
}

void heartbeat_publish(struct heartbeat *heartbeat, json_t *figures)
{
    pthread_mutex_lock(&heartbeat->lock);
    beat(heartbeat, figures ? figures : json_new_object());
    pthread_mutex_unlock(&heartbeat->lock);
}

bool heartbeat_complain(struct heartbeat *heartbeat)
{
    char error[ERROR_CAPACITY];
    error_copy(error);
    pthread_mutex_lock(&heartbeat->lock);
    listen_to_all(heartbeat);
    bool needless = heartbeat->parted, judged = *heartbeat->fault;
    beat(heartbeat, json_pack("{s:o}", "complaint", json_of_text(error)));
    while (!*heartbeat->fault && !heartbeat->parted)
        clock_await(&heartbeat->changed, &heartbeat->lock, INFINITY);
    error_set("%s", judged ? heartbeat->fault : error);
    pthread_mutex_unlock(&heartbeat->lock);
    return needless;
}

void heartbeat_expect_progress(struct heartbeat *heartbeat)
{
    pthread_mutex_lock(&heartbeat->lock);
    heartbeat->expects_progress = true;
    pthread_mutex_unlock(&heartbeat->lock);
}

bool heartbeat_check(struct heartbeat *heartbeat, double seconds, int *culprit)
{
    double deadline = clock_now() + seconds;
    pthread_mutex_lock(&heartbeat->lock);
    listen_to_all(heartbeat);
    while (!*heartbeat->fault && heartbeat->threaded && clock_now() < deadline)
        clock_await(&heartbeat->changed, &heartbeat->lock, deadline);
    bool well = !*heartbeat->fault || failure("%s", heartbeat->fault);
    *culprit = heartbeat->culprit;
    pthread_mutex_unlock(&heartbeat->lock);
    return well;
}

/* Later stages' caches catch it from earlier ones, so the first rank counts. */
bool heartbeat_blame_nonfinite(struct heartbeat *heartbeat)
{
    pthread_mutex_lock(&heartbeat->lock);
    beat(heartbeat, json_new_object());
    listen_to_all(heartbeat);
    for (int rank = heartbeat->size - 1; rank >= 0; rank--)
        if (moved(&heartbeat->records[rank].nonfinite, figure_of(&heartbeat->records[rank], "spoiled")))
            heartbeat->spoiler = rank;
    error_set("rank %d on %s computed NaN or Inf; its weights or its memory may be damaged",
              heartbeat->spoiler, host_of(heartbeat, heartbeat->spoiler));
    pthread_mutex_unlock(&heartbeat->lock);
    return false;
}

static const char *state_of(const struct heartbeat *heartbeat, int rank)
{
    const struct heartbeat_record *record = &heartbeat->records[rank];
    return record->lost || (rank > 0 && rank == heartbeat->culprit)           ? "lost"
           : !heartbeat->group                                                ? "stopped"
           : record->silence >= fmin(NOTABLE_SILENCE, heartbeat->timeout / 2) ? "silent"
           : json_member(record->report, "weights")                           ? "ready"
                                                                              : "loading";
}

json_t *heartbeat_read(struct heartbeat *heartbeat)
{
    json_t *reports = json_new_array();
    pthread_mutex_lock(&heartbeat->lock);
    if (heartbeat->group && !heartbeat->threaded)
        beat(heartbeat, json_new_object());
    listen_to_all(heartbeat);
    for (int rank = 0; rank < heartbeat->size; rank++) {
        json_t *report = json_deep_copy(heartbeat->records[rank].report);
        json_object_update_new(report, json_pack("{s:s, s:f}", "state", state_of(heartbeat, rank), "silence",
                                                 heartbeat->records[rank].silence));
        json_array_append_new(reports, report);
    }
    pthread_mutex_unlock(&heartbeat->lock);
    return reports;
}
