/* A thread that runs one collective at a time, beside the thread that computes. */
#pragma once

#include <pthread.h>

#include "device/host_program.h"

struct comm_thread {
    bool (*run)(void *context, struct pending_collective exchange);
    void *context;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool stopping;
    struct pending_collective exchange; /* without items when idle */
    double began, ended;
    char error[ERROR_CAPACITY];
};

struct comm_thread *comm_thread_start(bool (*run)(void *context, struct pending_collective exchange),
                                      void *context);
void comm_thread_stop(struct comm_thread *self); /* takes NULL too */

/* Waits for the collective under way, which has the group's deadline, and begins the next if it has items.
 * `last` gets the times of the one that has ended, or zeros. */
bool comm_thread_hand_over(struct comm_thread *self, struct pending_collective next,
                           struct program_event *last);
