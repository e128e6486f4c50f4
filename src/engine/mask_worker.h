/* Computes the token masks of one request on a thread of its own. A grammar may take seconds over a mask, and
 * no step must wait for that. */
#pragma once

#include "engine/generation.h"
#include "engine/request.h"

/* A zeroed job is idle. While it is busy, the generation's matcher is the worker's. */
struct mask_job {
    struct generation *generation;
    const struct sample *sample; /* which the matcher follows first; NULL creates the matcher */
    atomic_bool busy;
    bool slow; /* the latest took longer than a step would wait */
    struct mask_job *next;
};

/* `on_done` is called after each job, on the worker's thread. A job that fails has failed the request. */
struct mask_worker *mask_worker_start(struct yoke_request *request, void (*on_done)(void *context),
                                      void *context);

/* Waits for the job under way, and drops the others. Takes NULL too. */
void mask_worker_stop(struct mask_worker *worker);

/* Queues a job, and returns whether it was done within so many seconds. It does not wait for a slow one. */
bool mask_worker_run(struct mask_worker *worker, struct mask_job *job, double seconds);
