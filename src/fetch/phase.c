#include "fetch/phase.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"

/* Ranks tell their progress this often. */
static const double BEAT_SECONDS = 0.25;

struct phase_exchange {
    struct fetch_phase *round;
    round_work *work;
    int rank, ranks;
    atomic_bool worked;

    /* Of the thread that reads the links */
    bool announced;
    struct {
        bool ended;
    } peers[GROUP_MOST_RANKS];
    struct buffer results[GROUP_MOST_RANKS], in, out;
    uint64_t done[GROUP_MOST_RANKS];

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t replied;
    struct {
        struct buffer *reply; /* NULL unless the thread waits */
        int rank;
    } calls[IO_POOL_THREADS];
    bool lost[GROUP_MOST_RANKS];
    char error[ERROR_CAPACITY]; /* the first */
};

/* With the thread's error message. */
static bool stop(struct phase_exchange *self)
{
    pthread_mutex_lock(&self->lock);
    if (!self->round->stopped)
        error_copy(self->error);
    self->round->stopped = true;
    pthread_mutex_unlock(&self->lock);
    return false;
}

static bool stop_here(struct phase_exchange *self)
{
    if (self->ranks > 1)
        error_add_context("rank %d on %s", self->rank, group_host(self->round->group, self->rank));
    return stop(self);
}

static bool stop_as_told(struct phase_exchange *self, const struct weight_message *weight_message)
{
    error_set("%.*s", (int)smaller(weight_message->size, ERROR_CAPACITY), weight_message->data);
    return stop(self);
}

static void lose(struct phase_exchange *self, int peer)
{
    stop(self);
    pthread_mutex_lock(&self->lock);
    self->lost[peer] = true;
    pthread_cond_broadcast(&self->replied);
    pthread_mutex_unlock(&self->lock);
}

static bool call_peer(struct phase_exchange *self, size_t thread, int rank, const struct buffer *message,
                      struct buffer *answer)
{
    buffer_free(answer);
    pthread_mutex_lock(&self->lock);
    self->calls[thread].reply = answer;
    self->calls[thread].rank = rank;
    pthread_mutex_unlock(&self->lock);
    bool sent = group_send(self->round->group, rank, message->data, message->size);
    pthread_mutex_lock(&self->lock);
    /* The reading thread keeps the deadline. */
    while (sent && self->calls[thread].reply && !self->lost[rank])
        pthread_cond_wait(&self->replied, &self->lock);
    bool ok = !self->calls[thread].reply;
    self->calls[thread].reply = NULL;
    pthread_mutex_unlock(&self->lock);
    return ok;
}

bool phase_call(struct fetch_phase *round, int rank, const struct buffer *message, struct buffer *answer,
                struct weight_message *reply)
{
    struct phase_exchange *self = round->meeting;
    struct weight_message request;
    if (round->stopped || !read_weight_message(message, &request))
        return false;
    return (rank == self->rank ? weight_message_serve(round->store, &request, answer)
                               : call_peer(self, request.thread, rank, message, answer)) &&
           read_weight_message(answer, reply) && (!reply->failed || stop_as_told(self, reply));
}

static bool take_reply(struct phase_exchange *self, int peer, size_t thread)
{
    pthread_mutex_lock(&self->lock);
    bool awaited = thread < IO_POOL_THREADS && self->calls[thread].reply && self->calls[thread].rank == peer;
    if (awaited) {
        *self->calls[thread].reply = self->in;
        self->in = (struct buffer){0};
        self->calls[thread].reply = NULL;
        pthread_cond_broadcast(&self->replied);
    }
    pthread_mutex_unlock(&self->lock);
    return awaited || failure("rank %d sent an unexpected message", peer);
}

static bool send_weight_message(struct phase_exchange *self, int peer,
                                const struct weight_message *weight_message)
{
    return write_weight_message(&self->out, weight_message) &&
           group_send(self->round->group, peer, self->out.data, self->out.size);
}

/* The error does not change once the round is stopped. */
static struct weight_message bad_news(const struct phase_exchange *self, enum weight_message_kind kind,
                                      size_t thread)
{
    return (struct weight_message){
        .kind = kind, .thread = thread, .failed = true, .data = self->error, .size = strlen(self->error)};
}

/* The caller passes a failure on to all, since this rank may have told its result already. */
static bool serve(struct phase_exchange *self, int peer, const struct weight_message *request)
{
    if (weight_message_serve(self->round->store, request, &self->out) || stop_here(self))
        return group_send(self->round->group, peer, self->out.data, self->out.size);
    struct weight_message news = bad_news(self, WEIGHT_MESSAGE_REPLY, request->thread);
    return send_weight_message(self, peer, &news);
}

static void add_progress(struct phase_exchange *self, const struct weight_message *weight_message)
{
    for (size_t i = 0; i < smaller(weight_message->size / sizeof *self->done, self->ranks); i++)
        self->done[i] += ((const uint64_t *)(const void *)weight_message->data)[i];
}

static bool handle(struct phase_exchange *self, int peer)
{
    struct weight_message weight_message;
    if (!read_weight_message(&self->in, &weight_message))
        return false;
    switch (weight_message.kind) {
    case WEIGHT_MESSAGE_REPLY:
        return take_reply(self, peer, weight_message.thread);
    case WEIGHT_MESSAGE_PROGRESS:
        add_progress(self, &weight_message);
        return true;
    case WEIGHT_MESSAGE_ROUND_END:
        self->peers[peer].ended = true;
        if (weight_message.failed)
            stop_as_told(self, &weight_message);
        return buffer_append(&self->results[peer], weight_message.data, weight_message.size);
    default:
        return serve(self, peer, &weight_message);
    }
}

/* Once both have ended, whatever else the peer sends belongs to what follows the round. */
static bool is_awaited(const struct phase_exchange *self, int peer)
{
    return peer != self->rank && !self->lost[peer] && !(self->peers[peer].ended && self->announced);
}

/* Returns whether a message came. */
static bool listen_to(struct phase_exchange *self, int peer)
{
    yoke_group *group = self->round->group;
    bool came = group_receive(group, peer, &self->in, 0);
    if (came ? !handle(self, peer) : group_lost(group, peer))
        lose(self, peer);
    return came;
}

static void tell_all(struct phase_exchange *self, const struct weight_message *weight_message)
{
    for (int peer = 0; peer < self->ranks; peer++)
        if (is_awaited(self, peer) && !send_weight_message(self, peer, weight_message))
            lose(self, peer);
}

static void beat(struct phase_exchange *self)
{
    struct fetch_phase *round = self->round;
    uint64_t news[GROUP_MOST_RANKS] = {0};
    for (int rank = 0; rank < self->ranks; rank++)
        news[rank] = atomic_exchange(&round->progress[rank], 0);
    struct weight_message weight_message = {
        .kind = WEIGHT_MESSAGE_PROGRESS, .data = (const char *)news, .size = self->ranks * sizeof *news};
    add_progress(self, &weight_message);
    if (!self->announced)
        tell_all(self, &weight_message);
    if (round->show)
        round->show(round->context, self->done);
}

static void announce(struct phase_exchange *self)
{
    const struct buffer *result = &self->results[self->rank];
    struct weight_message weight_message = {
        .kind = WEIGHT_MESSAGE_ROUND_END, .data = result->data, .size = result->size};
    if (self->round->stopped)
        weight_message = bad_news(self, WEIGHT_MESSAGE_ROUND_END, 0);
    beat(self);
    tell_all(self, &weight_message);
    self->announced = true;
}

static void attend(struct phase_exchange *self)
{
    for (double due = 0;;) {
        if (self->worked && !self->announced)
            announce(self);
        bool waiting = !self->announced, busy = false;
        for (int peer = 0; peer < self->ranks; peer++) {
            busy |= is_awaited(self, peer) && listen_to(self, peer);
            waiting |= is_awaited(self, peer);
        }
        if (!waiting || clock_now() >= due) {
            beat(self);
            due = clock_now() + BEAT_SECONDS;
        }
        if (!waiting)
            return;
        if (!busy)
            poll(NULL, 0, 1);
    }
}

static void *do_work(void *context)
{
    struct phase_exchange *self = context;
    if (!self->work(self->round->context, &self->results[self->rank]))
        stop_here(self);
    self->worked = true;
    return NULL;
}

bool phase_run(struct fetch_phase *round, round_work *work)
{
    struct phase_exchange self = {.round = round,
                                  .work = work,
                                  .rank = yoke_group_rank(round->group),
                                  .ranks = yoke_group_size(round->group),
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .replied = PTHREAD_COND_INITIALIZER};
    pthread_t worker;
    round->meeting = &self;
    bool started = system_start_thread(&worker, do_work, &self);
    if (!started) {
        stop_here(&self);
        self.worked = true;
    }
    attend(&self);
    if (started)
        pthread_join(worker, NULL);
    round->meeting = NULL;
    fetch_phase_free(round);
    memcpy(round->results, self.results, sizeof self.results);
    buffer_free(&self.in);
    buffer_free(&self.out);
    pthread_cond_destroy(&self.replied);
    pthread_mutex_destroy(&self.lock);
    return !round->stopped || failure("%s", self.error);
}

void fetch_phase_free(struct fetch_phase *round)
{
    for (size_t rank = 0; rank < COUNT_OF(round->results); rank++)
        buffer_free(&round->results[rank]);
}
