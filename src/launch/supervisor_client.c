#include "launch/supervisor_client.h"

#include <fcntl.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"
#include "launch/channel.h"

enum { BEATS_PER_TIMEOUT = 8 };

struct supervisor_client {
    struct address addresses[JOB_ENV_MOST_ADDRESSES]; /* where this rank first listened */
    int address_count, place_count;
    double timeout;
    bool restarts;
    const atomic_bool *stuck;
    int line; /* stays open until the end, so that its thread can be woken */
    pthread_t thread;
    atomic_bool rank_ended; /* in a chosen place */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    struct channel channel;
    json_int_t recalls;
    json_t *roll, *join_info;
    bool chosen[GROUP_MOST_RANKS];
};

bool supervisor_client_offered(void)
{
    return getenv(LINE_VARIABLE);
}

/* Needs the lock, and takes the reference. What the channel cannot take now goes with the next beat. */
static void say(struct supervisor_client *self, json_t *wish)
{
    struct buffer text = {0};
    if (json_append(&text, wish))
        channel_send(&self->channel, REPORT_WISH, text.data, text.size);
    if (!backlog_write(&self->channel.outgoing, self->line))
        backlog_free(&self->channel.outgoing);
    buffer_free(&text);
    json_decref(wish);
}

static void replace(json_t **kept, json_t *value)
{
    json_decref(*kept);
    *kept = json_incref(value);
}

static void take_news(struct supervisor_client *self, const struct buffer *text)
{
    json_t *news = json_parse("the launcher's news", text->data, text->size);
    if (json_integer_value(json_member(news, "recalls")) == self->recalls) {
        json_t *roll = json_member(news, "roll");
        replace(roll ? &self->roll : &self->join_info, roll ? roll : json_member(news, "invitation"));
        for (size_t place = 0; place < smaller(json_array_size(roll), GROUP_MOST_RANKS); place++) {
            const json_t *entry = json_array_get(roll, place);
            if (self->chosen[place] && !json_text_is(entry, "state", "ready") &&
                !json_text_is(entry, "state", "running"))
                self->rank_ended = true;
        }
        pthread_cond_broadcast(&self->changed);
    }
    json_decref(news);
}

static void *attend(void *argument)
{
    struct supervisor_client *self = argument;
    int line = fcntl(self->line, F_DUPFD_CLOEXEC, 3);
    for (double due = 0; line >= 0;) {
        descriptors_wait(&(struct pollfd){.fd = line, .events = POLLIN}, 1, due);
        pthread_mutex_lock(&self->lock);
        channel_read(&line, &self->channel.incoming);
        for (const struct frame *news; (news = channel_next(&self->channel));)
            take_news(self, &news->body);
        if (line >= 0 && clock_now() >= due) {
            if (!*self->stuck)
                say(self, json_pack("{s:f, s:b}", "timeout", self->timeout, "restarts", self->restarts));
            due = clock_now() + self->timeout / BEATS_PER_TIMEOUT;
        }
        pthread_mutex_unlock(&self->lock);
    }
    return NULL;
}

struct supervisor_client *supervisor_client_open(const struct job_env *first, bool restarts,
                                                 const atomic_bool *stuck)
{
    const char *number = getenv(LINE_VARIABLE);
    int line = number ? (int)strtol(number, NULL, 10) : -1;
    if (fcntl(line, F_SETFD, FD_CLOEXEC) != 0 || fcntl(line, F_SETFL, O_NONBLOCK) != 0) {
        error_set_system("cannot use the channel to the launcher");
        return NULL;
    }
    struct supervisor_client *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    *self = (struct supervisor_client){.address_count = first->ranks[0].address_count,
                                       .place_count = first->size,
                                       .timeout = first->timeout,
                                       .restarts = restarts,
                                       .stuck = stuck,
                                       .line = line,
                                       .lock = PTHREAD_MUTEX_INITIALIZER,
                                       .changed = PTHREAD_COND_INITIALIZER};
    memcpy(self->addresses, first->ranks[0].addresses, sizeof self->addresses);
    if (system_start_thread(&self->thread, attend, self))
        return self;
    free(self);
    return NULL;
}

void supervisor_client_close(struct supervisor_client *self)
{
    if (!self)
        return;
    shutdown(self->line, SHUT_RDWR);
    pthread_join(self->thread, NULL);
    descriptor_close(&self->line);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    channel_free(&self->channel);
    json_decref(self->roll);
    json_decref(self->join_info);
    free(self);
}

void supervisor_client_recall(struct supervisor_client *self)
{
    pthread_mutex_lock(&self->lock);
    self->recalls++;
    replace(&self->roll, NULL);
    replace(&self->join_info, NULL);
    memset(self->chosen, 0, sizeof self->chosen);
    self->rank_ended = false;
    say(self, json_pack("{s:b}", "recall", true));
    pthread_mutex_unlock(&self->lock);
}

json_t *supervisor_client_roll(struct supervisor_client *self)
{
    pthread_mutex_lock(&self->lock);
    json_t *roll = json_deep_copy(self->roll);
    pthread_mutex_unlock(&self->lock);
    return roll;
}

/* An address that has gone with its cable is left out. */
static json_t *reserve_ports(const struct supervisor_client *self, int *held)
{
    json_t *texts = json_new_array();
    for (int i = 0; i < self->address_count; i++) {
        struct address address;
        held[i] = address_make(&address, self->addresses[i].ip, 0) ? address_bind(&address) : -1;
        if (held[i] >= 0)
            json_array_append_new(texts, json_of_text(address.text));
    }
    if (json_array_size(texts))
        return texts;
    json_decref(texts);
    return NULL;
}

static json_t *ask_to_start(struct supervisor_client *self, const bool *chosen, json_t *addresses)
{
    json_t *places = json_new_array();
    for (int place = 0; place < self->place_count; place++)
        json_array_append_new(places, json_boolean(chosen[place]));
    double deadline = clock_now() + self->timeout;
    pthread_mutex_lock(&self->lock);
    memcpy(self->chosen, chosen, self->place_count * sizeof *chosen);
    say(self, json_pack("{s:o, s:o}", "start", places, "addresses", addresses));
    while (!self->join_info && !self->rank_ended && clock_now() < deadline)
        clock_await(&self->changed, &self->lock, deadline);
    json_t *join_info = json_deep_copy(self->join_info);
    pthread_mutex_unlock(&self->lock);
    if (!join_info)
        error_set("not all hosts got ready to start a rank");
    return join_info;
}

yoke_group *supervisor_client_start(struct supervisor_client *self, const bool *chosen)
{
    int held[JOB_ENV_MOST_ADDRESSES];
    json_t *addresses = reserve_ports(self, held),
           *terms = addresses ? ask_to_start(self, chosen, addresses) : NULL;
    for (int i = 0; i < self->address_count; i++)
        descriptor_close(&held[i]);
    struct join_info join_info = {.hosts = json_text(terms, "hosts"),
                                  .secret = json_text(terms, "secret"),
                                  .backend = json_text(terms, "backend"),
                                  .addresses = json_member(terms, "addresses"),
                                  .cables = json_member(terms, "cables"),
                                  .called_off = &self->rank_ended};
    yoke_group *group = terms ? group_accept(&join_info) : NULL;
    json_decref(terms);
    return group;
}
