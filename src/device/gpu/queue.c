#include "device/gpu/queue.h"

#include <stdlib.h>

#include "base/system.h"
#include "device/gpu/embedded.h"

static const double USUAL_WAIT_SECONDS = 0.1, MOST_WAIT_SECONDS = 2;
static const double SPIN_SECONDS = 0.05;  /* for which the host spins before it naps */
static const double QUERY_SECONDS = 0.01; /* between its questions to the driver, while it waits */
static const double CALIBRATION_SECONDS = 0.005;
static const double STALL_SECONDS = 300, CANCEL_SECONDS = 10;

enum { NAP_NANOSECONDS = 50000, FEWEST_CALIBRATION_SPINS = 32, MOST_CALIBRATION_SPINS = 1 << 24 };

struct queue_entry {
    struct command_list *list;
    size_t served;   /* the commands before this one have no collective left */
    uint32_t ticket; /* that covers it */
    struct queue_entry *next;
};

struct gpu_queue {
    struct gpu *gpu;
    struct gpu_runtime *runtime;
    struct gpu_buffer *state, *flag_memory;
    struct queue_flags *flags;
    struct kernel_entry *signal_kernel;
    bool gated, guarded, stuck;
    double wait_seconds;      /* for which a kernel spins */
    double polled;            /* when the driver was last asked */
    uint32_t ticket, awaited; /* the latest that was given, and waited for */

    /* Held while launching. The proxy never waits for it with a collective unanswered, since a full queue may
     * keep a launch from returning until then. */
    pthread_mutex_t launch_lock;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    struct queue_entry *first, **last;
    const struct collectives *listener; /* for a NaN or an infinity */
    uint32_t nonfinite_count;
    size_t expired_waits;
    pthread_t proxy;
    bool has_proxy, resuming;
    atomic_bool failed;
    char error[ERROR_CAPACITY];
};

static uint32_t load_flag(const unsigned *flag)
{
    return atomic_load((const _Atomic unsigned *)flag);
}

static void store_flag(unsigned *flag, uint32_t value)
{
    atomic_store((_Atomic unsigned *)flag, value);
}

/* Keeps the thread's error if it is the first, and ends the GPU's waits. */
static bool fail(struct gpu_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    if (!queue->failed)
        error_copy(queue->error);
    queue->failed = true;
    store_flag(&queue->flags->aborted, 1);
    store_flag(&queue->flags->gate, 1);
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    return false;
}

static bool is_sound(const struct gpu_queue *queue)
{
    return !queue->failed || failure("%s", queue->error);
}

static bool fail_device(struct gpu_queue *queue)
{
    error_add_context("%s has failed", queue->runtime->name);
    return fail(queue);
}

/* One turn of a wait that began at `start`. */
static void back_off(const struct gpu_queue *queue, double start)
{
    if (queue->runtime->in_software || clock_now() > start + SPIN_SECONDS)
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    else
        system_relax();
}

struct gpu_view gpu_queue_state(const struct gpu_queue *queue)
{
    return view_of(queue->state);
}

static struct gpu_launch signal_launch(const struct gpu_queue *queue, struct signal_arguments arguments)
{
    struct gpu_launch launch = {queue->signal_kernel->kernel,
                                {1, 1, 1},
                                WARP_LANES,
                                .outputs = 2,
                                .buffers = {view_of(queue->state), view_of(queue->flag_memory)}};
    memcpy(launch.arguments, &arguments, sizeof arguments);
    return launch;
}

static uint32_t spins_of(const struct gpu_queue *queue)
{
    return queue->gated ? 0 : larger((size_t)(queue->wait_seconds / queue->runtime->spin_seconds), 1);
}

static struct gpu_launch launch_of(const struct gpu_queue *queue, const struct gpu_command *command)
{
    struct gpu_launch launch = command->launch;
    if (command->collective.items)
        launch = signal_launch(queue, (struct signal_arguments){.requests = true, .spins = spins_of(queue)});
    if (queue->guarded)
        launch.halt =
            view_within(view_of(queue->state), offsetof(struct queue_state, halted), sizeof(uint32_t));
    return launch;
}

static bool launch_command(struct gpu_queue *queue, const struct gpu_command *command)
{
    struct gpu_runtime *runtime = queue->runtime;
    struct gpu_launch launch = launch_of(queue, command);
    if (!runtime->calls->launch(runtime, &launch))
        return false;
    if (!command->collective.items || !queue->gated)
        return true;
    struct gpu_view gate =
        view_within(view_of(queue->flag_memory), offsetof(struct queue_flags, gate), sizeof(uint32_t));
    SET_ARGUMENTS(&launch, struct signal_arguments, .spins = 1);
    return runtime->calls->gate(runtime, gate) && runtime->calls->launch(runtime, &launch);
}

static bool launch_from(struct gpu_queue *queue, const struct command_list *list, size_t first,
                        size_t *timestamps)
{
    struct gpu_runtime *runtime = queue->runtime;
    if (list->graph && first == 0 && !timestamps)
        return runtime->calls->replay(runtime, list->graph);
    for (size_t i = first; i < list->count; i++)
        if (!launch_command(queue, &list->commands[i]) ||
            (timestamps && !runtime->calls->timestamp(runtime, (*timestamps)++)))
            return false;
    return true;
}

/* The next command from `place` on that is a collective, or the count. */
static size_t next_collective(const struct command_list *list, size_t place)
{
    while (place < list->count && !list->commands[place].collective.items)
        place++;
    return place;
}

static bool record_graph(struct gpu_queue *queue, struct command_list *list)
{
    if (!queue->runtime->calls->record || list->count == 0 ||
        (queue->gated && next_collective(list, 0) < list->count))
        return true;
    struct gpu_launch *launches = allocate(list->count, sizeof *launches);
    for (size_t i = 0; launches && i < list->count; i++)
        launches[i] = launch_of(queue, &list->commands[i]);
    list->graph = launches ? queue->runtime->calls->record(queue->runtime, launches, list->count) : NULL;
    free(launches);
    return list->graph;
}

static bool is_finished(const struct gpu_queue *queue, uint32_t ticket)
{
    return ticket == 0 || (int32_t)(load_flag(&queue->flags->finished) - ticket) >= 0;
}

static uint32_t next_ticket(const struct gpu_queue *queue)
{
    return queue->ticket + 1 + (queue->ticket == UINT32_MAX);
}

/* Under the lock: takes out the entries that have run, or all. */
static struct queue_entry *detach(struct gpu_queue *queue, bool all)
{
    struct queue_entry *first = queue->first, **end = &first;
    while (*end && (all || (!queue->resuming && is_finished(queue, (*end)->ticket))))
        end = &(*end)->next;
    queue->first = *end;
    *end = NULL;
    if (!queue->first)
        queue->last = &queue->first;
    return first;
}

static void free_entries(const struct gpu_queue *queue, struct queue_entry *first)
{
    for (struct queue_entry *entry; (entry = first); free(entry)) {
        first = entry->next;
        command_list_release(entry->list, queue->gpu);
    }
}

bool gpu_queue_submit(struct gpu_queue *queue, struct command_list *list, size_t *timestamps)
{
    struct queue_entry *entry = !list->failed && is_sound(queue) ? allocate(1, sizeof *entry) : NULL;
    if (!entry)
        return false;
    *entry = (struct queue_entry){list, next_collective(list, 0), .ticket = next_ticket(queue)};
    list->holders++;
    pthread_mutex_lock(&queue->launch_lock);
    bool ok = ++list->submissions != 2 || record_graph(queue, list);
    pthread_mutex_lock(&queue->lock);
    *queue->last = entry;
    queue->last = &entry->next;
    if (list->collectives && list->collectives->on_nonfinite)
        queue->listener = list->collectives;
    if (entry->served < list->count)
        pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    ok = ok && launch_from(queue, list, 0, timestamps);
    pthread_mutex_unlock(&queue->launch_lock);
    return ok || fail_device(queue);
}

static void report_nonfinite(struct gpu_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    uint32_t count = load_flag(&queue->flags->nonfinite_count);
    if (count != queue->nonfinite_count && queue->listener)
        queue->listener->on_nonfinite(queue->listener->context);
    queue->nonfinite_count = count;
    pthread_mutex_unlock(&queue->lock);
}

/* Lets go of the lists that have run. A driver may block while it frees a graph, so the proxy must not wait
 * for that. */
static void take_stock(struct gpu_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    struct queue_entry *finished = detach(queue, false);
    queue->gpu->device.info.expired_waits = queue->expired_waits;
    pthread_mutex_unlock(&queue->lock);
    free_entries(queue, finished);
}

static bool flush(struct gpu_queue *queue)
{
    struct gpu_runtime *runtime = queue->runtime;
    pthread_mutex_lock(&queue->launch_lock);
    bool ok = !runtime->calls->flush || runtime->calls->flush(runtime);
    pthread_mutex_unlock(&queue->launch_lock);
    return ok || fail_device(queue);
}

/* With gates, a flag says only that its command buffer has begun. This waits for all that are committed,
 * which never wait for the host. */
static bool await_stores(struct gpu_queue *queue)
{
    struct gpu_runtime *runtime = queue->runtime;
    struct gpu_progress first, now;
    if (!queue->gated || !runtime->calls->advance)
        return true;
    bool ok = runtime->calls->advance(runtime, &first);
    for (double start = clock_now(); ok && runtime->calls->advance(runtime, &now); back_off(queue, start)) {
        if (now.completed >= first.committed || queue->failed)
            return is_sound(queue);
        ok = clock_now() < start + STALL_SECONDS ||
             failure("it has made no progress for %.0f s", STALL_SECONDS);
    }
    return fail_device(queue);
}

bool gpu_queue_mark(struct gpu_queue *queue, uint32_t *ticket)
{
    struct command_list *list = command_list_create(NULL);
    if (!list)
        return false;
    command_list_add(
        list, &(struct gpu_command){
                  .launch = signal_launch(queue, (struct signal_arguments){.ticket = next_ticket(queue)})});
    bool ok = gpu_queue_submit(queue, list, NULL) && flush(queue);
    command_list_release(list, queue->gpu);
    if (ok)
        *ticket = queue->ticket = next_ticket(queue);
    take_stock(queue);
    return ok;
}

/* Asks the driver now and then, unless the proxy is launching. */
static bool check_device(struct gpu_queue *queue)
{
    bool idle;
    if (clock_now() < queue->polled + QUERY_SECONDS || pthread_mutex_trylock(&queue->launch_lock) != 0)
        return is_sound(queue);
    queue->polled = clock_now();
    bool ok = queue->runtime->calls->query(queue->runtime, &idle);
    pthread_mutex_unlock(&queue->launch_lock);
    return (ok || fail_device(queue)) && is_sound(queue);
}

bool gpu_queue_wait(struct gpu_queue *queue, uint32_t ticket, double deadline, bool *done)
{
    for (double start = clock_now(); !(*done = is_finished(queue, ticket));) {
        if (!check_device(queue))
            return false;
        if (clock_now() > deadline)
            return true;
        back_off(queue, start);
    }
    if (ticket && (int32_t)(ticket - queue->awaited) > 0) {
        queue->awaited = ticket;
        queue->gpu->device.info.synchronisations++;
        if (!await_stores(queue))
            return false;
    }
    report_nonfinite(queue);
    take_stock(queue);
    return is_sound(queue);
}

bool gpu_queue_finish(struct gpu_queue *queue, uint32_t ticket)
{
    const struct watchdog *watchdog = queue->gpu->watchdog;
    double stalled = 0;
    for (bool done = is_finished(queue, ticket); !done;) {
        uint64_t progress = watchdog ? watchdog->progress : 0;
        if (!gpu_queue_wait(queue, ticket, clock_now() + USUAL_WAIT_SECONDS, &done))
            return false;
        stalled = watchdog && watchdog->progress != progress ? 0 : stalled + USUAL_WAIT_SECONDS;
        if (!done && watchdog && watchdog->called_off)
            return failure("the work was called off");
        if (stalled > STALL_SECONDS)
            return failure("%s has made no progress for %.0f s", queue->runtime->name, STALL_SECONDS);
    }
    return is_sound(queue);
}

bool gpu_queue_drain(struct gpu_queue *queue)
{
    return gpu_queue_finish(queue, queue->ticket);
}

bool gpu_queue_poll(struct gpu_queue *queue, bool *busy)
{
    *busy = !is_finished(queue, queue->ticket);
    take_stock(queue);
    return *busy ? check_device(queue) : is_sound(queue);
}

static bool await_idle(struct gpu_queue *queue, double seconds)
{
    bool idle = false;
    for (double start = clock_now(); queue->runtime->calls->query(queue->runtime, &idle);
         back_off(queue, start)) {
        if (idle || clock_now() > start + seconds)
            return idle || failure("its queue has not come to rest in %.0f s", seconds);
        if (queue->failed) /* a kernel that has not seen the failure may have closed it again */
            store_flag(&queue->flags->gate, 1);
    }
    return false;
}

/* Goes on after the collective that the entry has just had served. */
static bool resume(struct gpu_queue *queue, const struct queue_entry *entry, size_t place)
{
    static const uint32_t running = 0;
    struct gpu_view halted =
        view_within(view_of(queue->state), offsetof(struct queue_state, halted), sizeof running);
    pthread_mutex_lock(&queue->launch_lock);
    pthread_mutex_lock(&queue->lock);
    queue->expired_waits++;
    queue->resuming = true;
    pthread_mutex_unlock(&queue->lock);
    bool ok =
        await_idle(queue, STALL_SECONDS) && queue->runtime->calls->write(queue->runtime, halted, &running);
    for (size_t first = place + 1; ok && entry; entry = entry->next, first = 0)
        ok = launch_from(queue, entry->list, first, NULL);
    pthread_mutex_lock(&queue->lock);
    queue->resuming = false;
    pthread_mutex_unlock(&queue->lock);
    pthread_mutex_unlock(&queue->launch_lock);
    return (ok || fail_device(queue)) && flush(queue);
}

/* Waits until one of two flags has this number, or the queue has failed. */
static bool await_flag(const struct gpu_queue *queue, const unsigned *flag, const unsigned *other,
                       uint32_t number)
{
    for (double start = clock_now(); load_flag(flag) != number && load_flag(other) != number;
         back_off(queue, start))
        if (queue->failed)
            return false;
    return true;
}

static bool open_gate(struct gpu_queue *queue)
{
    struct gpu_runtime *runtime = queue->runtime;
    store_flag(&queue->flags->gate, 1);
    return !runtime->calls->advance || runtime->calls->advance(runtime, &(struct gpu_progress){0}) ||
           fail_device(queue);
}

/* The entry lasts until the collective is answered, and beyond that only if the wait has expired. */
static bool serve_collective(struct gpu_queue *queue, const struct queue_entry *entry, size_t place)
{
    struct queue_flags *flags = queue->flags;
    const struct collectives *collectives = entry->list->collectives;
    uint32_t number = load_flag(&flags->answered) + 1;
    if (!await_flag(queue, &flags->requested, &flags->requested, number) || !await_stores(queue))
        return false;
    report_nonfinite(queue);
    const struct collective *collective = &entry->list->commands[place].collective;
    if (collective->lookup
            ? !ngram_lookup_read(collective->lookup, collective->items, collective->rows, collective->items)
            : !collectives->run(collectives->context, collective))
        return fail(queue);
    watchdog_advance(queue->gpu->watchdog);
    store_flag(&flags->answered, number);
    return (!queue->gated || open_gate(queue)) &&
           await_flag(queue, &flags->passed, &flags->expired, number) &&
           (load_flag(&flags->passed) == number || resume(queue, entry, place));
}

static void *run_proxy(void *argument)
{
    struct gpu_queue *queue = argument;
    pthread_mutex_lock(&queue->lock);
    while (!queue->failed) {
        struct queue_entry *entry = queue->first;
        while (entry && entry->served == entry->list->count)
            entry = entry->next;
        if (!entry) {
            pthread_cond_wait(&queue->changed, &queue->lock);
            continue;
        }
        size_t place = entry->served;
        entry->served = next_collective(entry->list, place + 1);
        pthread_mutex_unlock(&queue->lock);
        serve_collective(queue, entry, place);
        pthread_mutex_lock(&queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

bool gpu_queue_start_proxy(struct gpu_queue *queue)
{
    queue->guarded = true;
    queue->has_proxy = queue->has_proxy || system_start_thread(&queue->proxy, run_proxy, queue);
    return queue->has_proxy;
}

static bool reset(struct gpu_queue *queue)
{
    static const struct queue_state zeros;
    memset(queue->flags, 0, sizeof *queue->flags);
    queue->flags->finished = queue->awaited = queue->ticket;
    queue->nonfinite_count = 0;
    queue->listener = NULL;
    queue->failed = false;
    return queue->runtime->calls->write(queue->runtime, view_of(queue->state), &zeros);
}

void gpu_queue_cancel(struct gpu_queue *queue)
{
    struct saved_error saved = error_save();
    error_set("the GPU's work was given up");
    fail(queue);
    if (queue->has_proxy)
        pthread_join(queue->proxy, NULL);
    queue->has_proxy = false;
    bool idle, rests = !queue->stuck && await_idle(queue, CANCEL_SECONDS);
    queue->stuck = !rests && queue->runtime->calls->query(queue->runtime, &idle);
    free_entries(queue, detach(queue, true));
    if (rests && !reset(queue))
        fail_device(queue);
    error_restore(&saved);
}

bool gpu_queue_is_stuck(const struct gpu_queue *queue)
{
    return queue && queue->stuck;
}

bool gpu_queue_is_gated(const struct gpu_queue *queue)
{
    return queue->gated;
}

void gpu_queue_use_gates(struct gpu_queue *queue)
{
    queue->gated = true;
}

double gpu_queue_swap_wait(struct gpu_queue *queue, double seconds)
{
    double before = queue->wait_seconds;
    queue->wait_seconds = seconds;
    return before;
}

/* Times waits that nobody answers. */
bool gpu_queue_calibrate(struct gpu_queue *queue)
{
    struct gpu_runtime *runtime = queue->runtime;
    for (uint32_t spins = FEWEST_CALIBRATION_SPINS, measured = 0; measured < 2; spins *= 2) {
        struct gpu_launch launch = signal_launch(queue, (struct signal_arguments){.spins = spins});
        store_flag(&queue->flags->answered, 1);
        double start = clock_now();
        if (!runtime->calls->launch(runtime, &launch) || !await_idle(queue, CANCEL_SECONDS))
            return false;
        double seconds = clock_now() - start;
        runtime->spin_seconds = seconds / spins;
        /* The first launch may be slow for other reasons. */
        measured = seconds >= CALIBRATION_SECONDS || spins >= MOST_CALIBRATION_SPINS ? measured + 1 : 0;
    }
    return reset(queue);
}

size_t gpu_queue_take_expired_waits(struct gpu_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    size_t count = queue->expired_waits;
    queue->gpu->device.info.expired_waits = queue->expired_waits = 0;
    pthread_mutex_unlock(&queue->lock);
    return count;
}

/* YOKE_GPU_WAIT_MS also has kernels spin on a GPU that ranks share. */
static bool choose_waits(struct gpu_queue *queue)
{
    const char *given = getenv("YOKE_GPU_WAIT_MS");
    char *end = NULL;
    double seconds = given && *given ? (double)strtol(given, &end, 10) / 1e3 : USUAL_WAIT_SECONDS;
    if ((end && *end) || seconds < 0 || seconds > MOST_WAIT_SECONDS)
        return failure("YOKE_GPU_WAIT_MS must be a whole number from 0 to %.0f, not '%.40s'",
                       1e3 * MOST_WAIT_SECONDS, given);
    queue->gated = queue->runtime->time_sliced && !end;
    queue->wait_seconds = seconds;
    return true;
}

struct gpu_queue *gpu_queue_create(struct gpu *gpu)
{
    struct gpu_queue *queue = allocate(1, sizeof *queue);
    if (!queue)
        return NULL;
    queue->gpu = gpu;
    queue->runtime = gpu->runtime;
    queue->last = &queue->first;
    pthread_mutex_init(&queue->launch_lock, NULL);
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->changed, NULL);
    queue->signal_kernel = kernel_table_add(&gpu->kernels, "signal_host", NULL, KERNEL_FILES(transfer_h));
    if (queue->signal_kernel && choose_waits(queue) &&
        (queue->state = gpu_allocate(gpu, GPU_MEMORY_DEVICE, sizeof(struct queue_state), "its queue")) &&
        (queue->flag_memory = gpu_allocate(gpu, GPU_MEMORY_HOST, sizeof *queue->flags, "its queue")))
        queue->flags = queue->flag_memory->host;
    if (queue->flags && reset(queue))
        return queue;
    gpu_queue_free(queue);
    return NULL;
}

void gpu_queue_free(struct gpu_queue *queue)
{
    if (!queue)
        return;
    if (queue->flags)
        gpu_queue_cancel(queue);
    gpu_release(queue->gpu, queue->state);
    gpu_release(queue->gpu, queue->flag_memory);
    pthread_cond_destroy(&queue->changed);
    pthread_mutex_destroy(&queue->lock);
    pthread_mutex_destroy(&queue->launch_lock);
    free(queue);
}
