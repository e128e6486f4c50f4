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
    uint64_t heard, progress, naps, spoiled;
    double silence, unnapped; /* since any message came, and since it last waited for one */
    bool lost;
};

struct pulse {
    struct vigil vigil;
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
    char verdict[ERROR_CAPACITY];
    struct buffer message;
    struct heartbeat_record records[GROUP_MOST_RANKS];
};

/* From here to keep_beating, calls need the lock. */
static const char *host_of(const struct pulse *pulse, int rank)
{
    return group_host(pulse->group, rank);
}

/* The thread's error becomes the verdict, unless there is one. */
static void convict(struct pulse *pulse, int rank)
{
    if (*pulse->verdict)
        return;
    error_copy(pulse->verdict);
    pulse->culprit = rank;
    pulse->vigil.called_off = true;
    group_abandon(pulse->group, pulse->verdict);
    pthread_cond_broadcast(&pulse->changed);
}

static json_t *links_of(const yoke_group *group)
{
    json_t *links = json_new_array();
    for (int peer = 0; peer < yoke_group_size(group); peer++)
        json_array_append_new(links, json_of_text(yoke_group_link(group, peer)));
    return links;
}

static void send_to(struct pulse *pulse, int rank, const json_t *beat)
{
    buffer_truncate(&pulse->message, 0);
    if (json_append(&pulse->message, beat))
        group_send_beat(pulse->group, rank, pulse->message.data, pulse->message.size);
}

/* Takes the reference to `news`, an object. */
static void beat(struct pulse *pulse, json_t *news)
{
    for (int rank = 1; pulse->rank == 0 && rank < pulse->size; rank++)
        send_to(pulse, rank, news);
    json_t *report = pulse->records[pulse->rank].report, *links = links_of(pulse->group);
    uint64_t peak = system_peak_memory(), progress = pulse->vigil.progress + peak / NOTABLE_GROWTH;
    if (!json_equal(links, json_member(report, "links")))
        json_object_set(news, "links", links);
    json_object_update_new(news, json_pack("{s:i, s:I, s:I, s:I, s:I}", "pid", (int)getpid(), "peak",
                                           (json_int_t)peak, "progress", (json_int_t)progress, "naps",
                                           (json_int_t)group_naps(pulse->group), "spoiled",
                                           (json_int_t)pulse->vigil.spoiled));
    json_object_update(report, news);
    if (pulse->rank > 0)
        send_to(pulse, 0, news);
    json_decref(links);
    json_decref(news);
}

static void take_leave(struct pulse *pulse)
{
    beat(pulse, json_pack("{s:o}", "left", *pulse->verdict ? json_of_text(pulse->verdict) : json_true()));
}

static void listen_to(struct pulse *pulse, int rank)
{
    struct heartbeat_record *record = &pulse->records[rank];
    enum arrival arrival = record->lost ? LATE : ARRIVED;
    while (arrival == ARRIVED && (arrival = group_take_beat(pulse->group, rank, &pulse->message)) == ARRIVED)
        json_object_update_new(record->report,
                               json_parse("a heartbeat", pulse->message.data, pulse->message.size));
    record->lost |= arrival == LOST;
    const json_t *left = rank == 0 ? json_member(record->report, "left") : NULL;
    if (json_is_string(left)) {
        error_set("rank 0 on %s gave up: %s", host_of(pulse, 0), json_string_value(left));
        convict(pulse, 0);
    } else if (left) {
        pulse->vigil.called_off = pulse->parted = true;
        pthread_cond_broadcast(&pulse->changed);
    } else if (arrival == LOST) {
        error_add_context("lost rank %d on %s", rank, host_of(pulse, rank));
        convict(pulse, rank);
    }
}

static bool is_watched(const struct pulse *pulse, int rank)
{
    return (pulse->rank == 0) != (rank == 0);
}

/* Leaves the thread's error as it is. */
static void listen_to_all(struct pulse *pulse)
{
    char error[ERROR_CAPACITY];
    error_copy(error);
    for (int rank = 0; pulse->group && rank < pulse->size; rank++)
        if (is_watched(pulse, rank))
            listen_to(pulse, rank);
    error_set("%s", error);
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
static void judge_silence(struct pulse *pulse, int rank, double seconds)
{
    struct heartbeat_record *record = &pulse->records[rank];
    record->silence = moved(&record->heard, group_heard(pulse->group, rank)) ? 0 : record->silence + seconds;
    if (record->silence + 2 * BEAT_SECONDS < pulse->timeout)
        return;
    error_set("rank %d on %s has not answered for %g s", rank, host_of(pulse, rank), pulse->timeout);
    convict(pulse, rank);
}

/* A complaint is mostly about another rank. If that one is silent too, it is the likelier culprit. */
static void judge_complaints(struct pulse *pulse)
{
    for (int rank = 1; rank < pulse->size; rank++)
        if (pulse->records[rank].silence >= pulse->timeout / 2)
            return;
    for (int rank = 1; rank < pulse->size; rank++) {
        const char *complaint = json_text(pulse->records[rank].report, "complaint");
        if (complaint) {
            error_set("rank %d on %s: %s", rank, host_of(pulse, rank), complaint);
            convict(pulse, rank);
        }
    }
}

/* When one rank is stuck, the others soon wait for it. So it is the one that does not. */
static void judge_progress(struct pulse *pulse, double seconds)
{
    bool progressed = false;
    int stuck = 0;
    for (int rank = 0; rank < pulse->size; rank++) {
        struct heartbeat_record *record = &pulse->records[rank];
        progressed |= moved(&record->progress, figure_of(record, "progress"));
        record->unnapped = moved(&record->naps, figure_of(record, "naps")) ? 0 : record->unnapped + seconds;
        stuck = !stuck && record->unnapped > pulse->timeout ? rank : stuck;
    }
    bool waits = pulse->records[0].unnapped < pulse->timeout;
    bool expected = pulse->expects_progress && (waits || pulse->vigil.engaged);
    pulse->stalled = expected && !progressed ? pulse->stalled + seconds : 0;
    if (pulse->stalled < STALL_TIMEOUTS * pulse->timeout)
        return;
    stuck = waits ? stuck : 0;
    if (stuck || !waits)
        error_set("rank %d on %s answers, but has made no progress for %.0f s", stuck, host_of(pulse, stuck),
                  pulse->stalled);
    else
        error_set("the ranks answer, but have waited for each other for %.0f s", pulse->stalled);
    convict(pulse, stuck);
    if (!waits && !atomic_exchange(&pulse->vigil.stuck, true))
        take_leave(pulse);
}

static void *keep_beating(void *argument)
{
    struct pulse *pulse = argument;
    pthread_mutex_lock(&pulse->lock);
    for (double last = clock_now(); !pulse->stopping;) {
        double now = clock_now(), seconds = fmin(now - last, 2 * BEAT_SECONDS);
        last = now;
        beat(pulse, json_new_object());
        listen_to_all(pulse);
        for (int rank = 0; rank < pulse->size; rank++)
            if (is_watched(pulse, rank))
                judge_silence(pulse, rank, seconds);
        if (pulse->rank == 0) {
            judge_complaints(pulse);
            judge_progress(pulse, seconds);
        }
        clock_await(&pulse->changed, &pulse->lock, now + BEAT_SECONDS);
    }
    pthread_mutex_unlock(&pulse->lock);
    return NULL;
}

struct pulse *pulse_create(void)
{
    struct pulse *pulse = allocate(1, sizeof *pulse);
    if (pulse) {
        pthread_mutex_init(&pulse->lock, NULL);
        pthread_cond_init(&pulse->changed, NULL);
    }
    return pulse;
}

static void forget_records(struct pulse *pulse)
{
    for (int rank = 0; rank < pulse->size; rank++) {
        json_decref(pulse->records[rank].report);
        pulse->records[rank] = (struct heartbeat_record){0};
    }
}

void pulse_free(struct pulse *pulse)
{
    if (!pulse)
        return;
    pulse_stop(pulse);
    forget_records(pulse);
    buffer_free(&pulse->message);
    pthread_cond_destroy(&pulse->changed);
    pthread_mutex_destroy(&pulse->lock);
    free(pulse);
}

bool pulse_start(struct pulse *pulse, yoke_group *job)
{
    pthread_mutex_lock(&pulse->lock);
    forget_records(pulse);
    pulse->group = job;
    pulse->rank = yoke_group_rank(job);
    pulse->size = yoke_group_size(job);
    pulse->timeout = group_roster(job)->timeout;
    pulse->vigil.called_off = pulse->stopping = pulse->expects_progress = false;
    pulse->culprit = pulse->spoiler = 0;
    *pulse->verdict = '\0';
    pulse->vigil.spoiled = 0;
    bool ok = true;
    for (int rank = 0; rank < pulse->size; rank++)
        ok = (pulse->records[rank].report = json_pack("{s:o}", "host", json_of_text(host_of(pulse, rank)))) &&
             ok;
    ok = (ok || failure("out of memory")) &&
         (pulse->size == 1 || (pulse->threaded = system_start_thread(&pulse->thread, keep_beating, pulse)));
    pthread_mutex_unlock(&pulse->lock);
    return ok;
}

void pulse_stop(struct pulse *pulse)
{
    pthread_mutex_lock(&pulse->lock);
    pulse->stopping = true;
    pthread_cond_broadcast(&pulse->changed);
    pthread_mutex_unlock(&pulse->lock);
    if (pulse->threaded)
        pthread_join(pulse->thread, NULL);
    pthread_mutex_lock(&pulse->lock);
    char error[ERROR_CAPACITY];
    error_copy(error);
    if (pulse->group && pulse->rank == 0)
        take_leave(pulse);
    error_set("%s", error);
    pulse->vigil.stuck = pulse->threaded = false;
    pulse->group = NULL;
    pthread_mutex_unlock(&pulse->lock);
}

struct vigil *pulse_vigil(struct pulse *pulse)
{
    return pulse ? &pulse->vigil : NULL;
}

void pulse_publish(struct pulse *pulse, json_t *figures)
{
    pthread_mutex_lock(&pulse->lock);
    beat(pulse, figures ? figures : json_new_object());
    pthread_mutex_unlock(&pulse->lock);
}

bool pulse_complain(struct pulse *pulse)
{
    char error[ERROR_CAPACITY];
    error_copy(error);
    pthread_mutex_lock(&pulse->lock);
    listen_to_all(pulse);
    bool needless = pulse->parted, judged = *pulse->verdict;
    beat(pulse, json_pack("{s:o}", "complaint", json_of_text(error)));
    while (!*pulse->verdict && !pulse->parted)
        clock_await(&pulse->changed, &pulse->lock, INFINITY);
    error_set("%s", judged ? pulse->verdict : error);
    pthread_mutex_unlock(&pulse->lock);
    return needless;
}

void pulse_expect_progress(struct pulse *pulse)
{
    pthread_mutex_lock(&pulse->lock);
    pulse->expects_progress = true;
    pthread_mutex_unlock(&pulse->lock);
}

bool pulse_check(struct pulse *pulse, double seconds, int *culprit)
{
    double deadline = clock_now() + seconds;
    pthread_mutex_lock(&pulse->lock);
    listen_to_all(pulse);
    while (!*pulse->verdict && pulse->threaded && clock_now() < deadline)
        clock_await(&pulse->changed, &pulse->lock, deadline);
    bool well = !*pulse->verdict || failure("%s", pulse->verdict);
    *culprit = pulse->culprit;
    pthread_mutex_unlock(&pulse->lock);
    return well;
}

/* Later stages' caches catch it from earlier ones, so the first rank counts. */
bool pulse_blame_numbers(struct pulse *pulse)
{
    pthread_mutex_lock(&pulse->lock);
    beat(pulse, json_new_object());
    listen_to_all(pulse);
    for (int rank = pulse->size - 1; rank >= 0; rank--)
        if (moved(&pulse->records[rank].spoiled, figure_of(&pulse->records[rank], "spoiled")))
            pulse->spoiler = rank;
    error_set("rank %d on %s computed values that are not numbers; its weights or its memory may be damaged",
              pulse->spoiler, host_of(pulse, pulse->spoiler));
    pthread_mutex_unlock(&pulse->lock);
    return false;
}

static const char *state_of(const struct pulse *pulse, int rank)
{
    const struct heartbeat_record *record = &pulse->records[rank];
    return record->lost || (rank > 0 && rank == pulse->culprit)           ? "lost"
           : !pulse->group                                                ? "stopped"
           : record->silence >= fmin(NOTABLE_SILENCE, pulse->timeout / 2) ? "silent"
           : json_member(record->report, "weights")                       ? "ready"
                                                                          : "loading";
}

json_t *pulse_read(struct pulse *pulse)
{
    json_t *reports = json_new_array();
    pthread_mutex_lock(&pulse->lock);
    if (pulse->group && !pulse->threaded)
        beat(pulse, json_new_object());
    listen_to_all(pulse);
    for (int rank = 0; rank < pulse->size; rank++) {
        json_t *report = json_deep_copy(pulse->records[rank].report);
        json_object_update_new(report, json_pack("{s:s, s:f}", "state", state_of(pulse, rank), "silence",
                                                 pulse->records[rank].silence));
        json_array_append_new(reports, report);
    }
    pthread_mutex_unlock(&pulse->lock);
    return reports;
}
