#include "engine/pulse.h"

#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/system.h"
#include "engine/messages.h"

static const double BEAT_SECONDS = 0.5;

struct pulse {
    yoke_group *group;
    pulse_reporter *report;
    void *context;
    struct buffer message;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool started, stopping;
    json_t *reports;
};

/* Silence is counted in beats, so that it does not grow while this rank itself is suspended. */
static void listen_to(struct pulse *pulse, int rank)
{
    json_t *report = json_array_get(pulse->reports, rank);
    double silence = json_number_value(json_member(report, "silence")) + BEAT_SECONDS;
    if (json_member(report, "lost"))
        return;
    while (group_receive(pulse->group, rank, &pulse->message, 0)) {
        json_object_update_new(report, message_json(&pulse->message));
        silence = 0;
    }
    if (group_lost(pulse->group, rank))
        json_object_set_new(report, "lost", json_of_text(error_message()));
    json_object_set_new(report, "silence", json_real(silence));
}

static void beat(struct pulse *pulse)
{
    if (yoke_group_rank(pulse->group) > 0) {
        send_json(pulse->group, 0, MESSAGE_REPORT, pulse->report(pulse->context));
        return;
    }
    json_object_update_new(json_array_get(pulse->reports, 0), pulse->report(pulse->context));
    for (int rank = 1; rank < yoke_group_size(pulse->group); rank++)
        listen_to(pulse, rank);
}

static void *keep_beating(void *argument)
{
    struct pulse *pulse = argument;
    pthread_mutex_lock(&pulse->lock);
    while (!pulse->stopping) {
        clock_await(&pulse->changed, &pulse->lock, clock_now() + BEAT_SECONDS);
        beat(pulse);
    }
    pthread_mutex_unlock(&pulse->lock);
    return NULL;
}

/* Every rank's first beat is there before rank 0 goes on. */
static bool beat_first(struct pulse *pulse, yoke_group *job)
{
    if (yoke_group_rank(job) > 0) {
        beat(pulse);
        return true;
    }
    bool ok = (pulse->reports = json_pack("[o]", pulse->report(pulse->context))) || failure("out of memory");
    for (int rank = 1; ok && rank < yoke_group_size(job); rank++)
        ok = group_receive(pulse->group, rank, &pulse->message, 60) &&
             json_array_append_new(pulse->reports, message_json(&pulse->message)) == 0;
    return ok;
}

struct pulse *pulse_start(yoke_group *job, pulse_reporter *report, void *context)
{
    struct pulse *pulse = allocate(1, sizeof *pulse);
    if (!pulse)
        return NULL;
    *pulse = (struct pulse){yoke_group_split(job, 0, 0), report, context, .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER};
    pulse->started =
        pulse->group && beat_first(pulse, job) && system_start_thread(&pulse->thread, keep_beating, pulse);
    if (pulse->started)
        return pulse;
    pulse_stop(pulse);
    return NULL;
}

void pulse_stop(struct pulse *pulse)
{
    if (!pulse)
        return;
    pthread_mutex_lock(&pulse->lock);
    pulse->stopping = true;
    pthread_cond_signal(&pulse->changed);
    pthread_mutex_unlock(&pulse->lock);
    if (pulse->started)
        pthread_join(pulse->thread, NULL);
    pthread_cond_destroy(&pulse->changed);
    pthread_mutex_destroy(&pulse->lock);
    yoke_group_leave(pulse->group);
    buffer_free(&pulse->message);
    json_decref(pulse->reports);
    free(pulse);
}

json_t *pulse_read(struct pulse *pulse)
{
    pthread_mutex_lock(&pulse->lock);
    json_t *reports = json_deep_copy(pulse->reports);
    pthread_mutex_unlock(&pulse->lock);
    return reports;
}
