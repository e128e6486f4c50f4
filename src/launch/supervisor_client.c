#include "launch/supervisor_client.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"

struct supervisor_client {
    struct rank_line line;
    bool restarts;
    const atomic_bool *stuck;
    atomic_bool rank_ended; /* in a chosen place */

    /* Under the line's lock */
    json_int_t recalls;
    json_t *roll, *join_info;
    bool surveying;
    bool chosen[GROUP_MOST_RANKS];
};

/* Needs the lock, and takes the reference. */
static void say(struct supervisor_client *self, json_t *wish)
{
    struct buffer text = {0};
    if (json_append(&text, wish))
        rank_line_send(&self->line, REPORT_WISH, text.data);
    buffer_free(&text);
    json_decref(wish);
}

static void replace(json_t **kept, json_t *value)
{
    json_decref(*kept);
    *kept = json_incref(value);
}

static void take_news(struct rank_line *line, const struct frame *order)
{
    struct supervisor_client *self = (struct supervisor_client *)line;
    if (order->kind != ORDER_NEWS)
        return;
    json_t *news = json_parse("the launcher's news", order->body.data, order->body.size);
    if (json_integer_value(json_member(news, "recalls")) == self->recalls) {
        json_t *roll = json_member(news, "roll");
        replace(roll ? &self->roll : &self->join_info, roll ? roll : json_member(news, "join_info"));
        self->surveying = json_is_true(json_member(news, "surveying"));
        for (size_t place = 0; place < smaller(json_array_size(roll), GROUP_MOST_RANKS); place++) {
            const json_t *entry = json_array_get(roll, place);
            if (self->chosen[place] && !json_text_is(entry, "state", "ready") &&
                !json_text_is(entry, "state", "running"))
                self->rank_ended = true;
        }
    }
    json_decref(news);
}

static void beat(struct rank_line *line)
{
    struct supervisor_client *self = (struct supervisor_client *)line;
    if (!*self->stuck)
        say(self, json_pack("{s:f, s:b}", "timeout", line->timeout, "restarts", self->restarts));
}

struct supervisor_client *supervisor_client_open(int line, double timeout, bool restarts,
                                                 const atomic_bool *stuck)
{
    struct supervisor_client *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    *self = (struct supervisor_client){{timeout, take_news, .on_beat = beat}, restarts, .stuck = stuck};
    if (rank_line_open(&self->line, line))
        return self;
    free(self);
    return NULL;
}

void supervisor_client_close(struct supervisor_client *self)
{
    if (!self)
        return;
    rank_line_close(&self->line);
    json_decref(self->roll);
    json_decref(self->join_info);
    free(self);
}

void supervisor_client_recall(struct supervisor_client *self)
{
    pthread_mutex_lock(&self->line.lock);
    self->recalls++;
    replace(&self->roll, NULL);
    replace(&self->join_info, NULL);
    memset(self->chosen, 0, sizeof self->chosen);
    self->rank_ended = self->surveying = false;
    say(self, json_pack("{s:b}", "recall", true));
    pthread_mutex_unlock(&self->line.lock);
}

json_t *supervisor_client_roll(struct supervisor_client *self)
{
    pthread_mutex_lock(&self->line.lock);
    json_t *roll = json_deep_copy(self->roll);
    pthread_mutex_unlock(&self->line.lock);
    return roll;
}

/* A survey of the links has its own deadline. */
static json_t *ask_to_start(struct supervisor_client *self, const bool *chosen, int count)
{
    struct rank_line *line = &self->line;
    json_t *places = json_new_array();
    for (int place = 0; place < count; place++)
        json_array_append_new(places, json_boolean(chosen[place]));
    double deadline = clock_now() + line->timeout;
    pthread_mutex_lock(&line->lock);
    memcpy(self->chosen, chosen, count * sizeof *chosen);
    say(self, json_pack("{s:o}", "start", places));
    while (!self->join_info && !self->rank_ended && !line->closed && clock_now() < deadline) {
        clock_await(&line->changed, &line->lock, deadline);
        deadline = self->surveying ? clock_now() + line->timeout : deadline;
    }
    json_t *join_info = json_deep_copy(self->join_info);
    pthread_mutex_unlock(&line->lock);
    if (!join_info)
        error_set("not all hosts got ready to start a rank");
    return join_info;
}

yoke_group *supervisor_client_start(struct supervisor_client *self, const bool *chosen, int count)
{
    json_t *join_info = ask_to_start(self, chosen, count);
    yoke_group *group = join_info ? rank_line_join(join_info, &self->rank_ended) : NULL;
    json_decref(join_info);
    return group;
}
