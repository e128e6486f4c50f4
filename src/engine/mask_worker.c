#include "engine/mask_worker.h"

#include "base/system.h"

static const double SLOW_SECONDS = 0.002;

struct mask_worker {
    struct yoke_request *request;
    void (*on_done)(void *context);
    void *context;
    pthread_t thread;
    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t changed;
    struct mask_job *jobs; /* the first is under way */
    bool stopping;
};

/* The matcher keeps the mask, for when the step asks for it. */
static bool compute_mask(const struct request_params *params, const struct mask_job *job)
{
    struct generation *generation = job->generation;
    if (!job->sample)
        return (generation->matcher = matcher_create(params->grammar, params->token_trie)) &&
               matcher_allowed(generation->matcher);
    return generation_match(generation, job->sample) &&
           (generation_finish_after(generation, job->sample) || matcher_allowed(generation->matcher));
}

static struct mask_job *await_job(struct mask_worker *worker)
{
    pthread_mutex_lock(&worker->lock);
    while (!worker->jobs && !worker->stopping)
        pthread_cond_wait(&worker->changed, &worker->lock);
    struct mask_job *job = worker->stopping ? NULL : worker->jobs;
    pthread_mutex_unlock(&worker->lock);
    return job;
}

static void *work(void *argument)
{
    struct mask_worker *worker = argument;
    struct yoke_request *request = worker->request;
    system_lower_priority();
    memory_tracker_enter(request->memory);
    for (struct mask_job *job; (job = await_job(worker));) {
        double start = clock_now();
        if (!request->over && !compute_mask(&request->params, job))
            request_fail_with_error(request);
        pthread_mutex_lock(&worker->lock);
        worker->jobs = job->next;
        job->slow = clock_now() - start > SLOW_SECONDS;
        job->busy = false;
        pthread_cond_broadcast(&worker->changed);
        pthread_mutex_unlock(&worker->lock);
        worker->on_done(worker->context);
    }
    return NULL;
}

static void free_worker(struct mask_worker *worker)
{
    pthread_cond_destroy(&worker->changed);
    pthread_mutex_destroy(&worker->lock);
    deallocate(worker);
}

struct mask_worker *mask_worker_start(struct yoke_request *request, void (*on_done)(void *context),
                                      void *context)
{
    struct mask_worker *worker = allocate(1, sizeof *worker);
    if (!worker)
        return NULL;
    *worker = (struct mask_worker){request, on_done, context, .lock = PTHREAD_MUTEX_INITIALIZER,
                                   .changed = PTHREAD_COND_INITIALIZER};
    if (system_start_thread(&worker->thread, work, worker))
        return worker;
    free_worker(worker);
    return NULL;
}

void mask_worker_stop(struct mask_worker *worker)
{
    if (!worker)
        return;
    pthread_mutex_lock(&worker->lock);
    worker->stopping = true;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
    pthread_join(worker->thread, NULL);
    free_worker(worker);
}

bool mask_worker_run(struct mask_worker *worker, struct mask_job *job, double seconds)
{
    pthread_mutex_lock(&worker->lock);
    bool hopeless = job->slow || worker->jobs;
    double deadline = hopeless ? 0 : clock_now() + (seconds < SLOW_SECONDS ? seconds : SLOW_SECONDS);
    struct mask_job **last = &worker->jobs;
    while (*last)
        last = &(*last)->next;
    *last = job;
    job->next = NULL;
    job->busy = true;
    pthread_cond_broadcast(&worker->changed);
    while (job->busy && clock_now() < deadline)
        clock_await(&worker->changed, &worker->lock, deadline);
    bool done = !job->busy;
    pthread_mutex_unlock(&worker->lock);
    return done;
}
