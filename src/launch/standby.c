#include "launch/standby.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"

struct standby {
    struct rank_line line; /* whose lock guards the rest */
    const struct watchdog *watchdog;
    atomic_bool recalled;
    bool waiting, starts;
    json_t *join_info;
    uint64_t progress;
    double progress_time;
};

static void take_order(struct rank_line *line, const struct frame *order)
{
    struct standby *self = (struct standby *)line;
    if (order->kind == ORDER_NEWS) {
        json_decref(self->join_info);
        self->join_info = json_parse("the launcher's news", order->body.data, order->body.size);
        return;
    }
    if (!self->recalled)
        self->progress_time = clock_now();
    self->recalled = order->kind == ORDER_RENEW;
    self->starts |= order->kind == ORDER_START;
}

/* A follower that was cut off needs one timeout to find that out. */
static void beat(struct rank_line *line)
{
    struct standby *self = (struct standby *)line;
    if (self->progress != self->watchdog->progress)
        self->progress_time = clock_now();
    self->progress = self->watchdog->progress;
    char seconds[32];
    snprintf(seconds, sizeof seconds, "%g", line->timeout);
    if (self->waiting || !self->recalled || clock_now() < self->progress_time + line->timeout)
        rank_line_send(line, REPORT_ALIVE, seconds);
}

struct standby *standby_open(double timeout, const struct watchdog *watchdog)
{
    struct standby *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    *self = (struct standby){{timeout, take_order, .on_beat = beat}, .watchdog = watchdog};
    if (rank_line_open(&self->line, rank_line_descriptor()))
        return self;
    free(self);
    return NULL;
}

void standby_close(struct standby *self)
{
    if (!self)
        return;
    rank_line_close(&self->line);
    json_decref(self->join_info);
    free(self);
}

static json_t *await_start(struct standby *self)
{
    struct rank_line *line = &self->line;
    pthread_mutex_lock(&line->lock);
    self->waiting = true;
    beat(line);
    rank_line_send(line, REPORT_STANDBY, "");
    while (!self->starts && !line->closed)
        clock_await(&line->changed, &line->lock, INFINITY);
    json_t *news = self->starts ? json_deep_copy(self->join_info) : NULL;
    self->waiting = self->starts = false;
    pthread_mutex_unlock(&line->lock);
    return news;
}

yoke_group *standby_await_job(struct standby *self)
{
    yoke_group *job = NULL;
    for (json_t *news; !job && (news = await_start(self)); json_decref(news))
        job = rank_line_join(json_member(news, "join_info"), &self->recalled);
    return job;
}
