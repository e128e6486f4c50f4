#include "device/comm_thread.h"

#include <stdlib.h>

#include "base/system.h"

static void *serve(void *argument)
{
    struct comm_thread *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        if (!self->exchange.items) {
            pthread_cond_wait(&self->changed, &self->lock);
            continue;
        }
        pthread_mutex_unlock(&self->lock);
        self->began = clock_now();
        if (!self->run(self->context, self->exchange))
            error_copy(self->error);
        self->ended = clock_now();
        pthread_mutex_lock(&self->lock);
        self->exchange.items = NULL;
        pthread_cond_signal(&self->changed);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static void release(struct comm_thread *self)
{
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

struct comm_thread *comm_thread_start(bool (*run)(void *context, struct pending_collective exchange),
                                      void *context)
{
    struct comm_thread *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    self->run = run;
    self->context = context;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    if (system_start_thread(&self->thread, serve, self))
        return self;
    release(self);
    return NULL;
}

void comm_thread_stop(struct comm_thread *self)
{
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    release(self);
}

bool comm_thread_hand_over(struct comm_thread *self, struct pending_collective next,
                           struct program_event *last)
{
    pthread_mutex_lock(&self->lock);
    while (self->exchange.items)
        pthread_cond_wait(&self->changed, &self->lock);
    *last = (struct program_event){EVENT_OVERLAPPED_COLLECTIVE, .start = self->began, .end = self->ended};
    self->began = self->ended = 0;
    bool ok = !self->error[0] || failure("%s", self->error);
    self->error[0] = '\0';
    self->exchange = ok ? next : (struct pending_collective){0};
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
    return ok;
}
