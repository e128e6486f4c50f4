#include "device/gpu/emulator/emulator.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/pool.h"
#include "base/system.h"
#include "device/gpu/emulator/fiber.h"
#include "device/gpu/emulator/host_compiler.h"
#include "device/gpu/emulator/launch_log.h"

/* More than this is left as it is, so that a test can use a page far into a large buffer. */
enum { MOST_POISONED_BYTES = 64 << 20 };

enum { MOST_GRID_ROWS = 65535 };

struct emulator_command {
    enum { COMMAND_LAUNCH, COMMAND_GATE, COMMAND_TIMESTAMP } kind;
    struct gpu_launch launch; /* a gate's word is its first buffer */
    size_t timestamp;
    struct emulator_command *next;
};

struct gpu_graph {
    size_t count;
    struct gpu_launch launches[];
};

struct emulator {
    struct gpu_runtime runtime;
    bool checks;
    struct launch_log log; /* without a file if there is none */
    struct watchdog *watchdog;
    struct pool *pool;
    pthread_t thread;
    bool started;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_bool stopping;
    struct emulator_command *first, **last; /* the first stays while it runs */
    struct gpu_kernel *kernels;
    double *timestamps;
    size_t timestamp_capacity;
    char error[ERROR_CAPACITY];

    size_t multiprocessor_count;
    struct multiprocessor *multiprocessors[];
};

static bool run_block(void *context, size_t block, size_t thread)
{
    const struct emulator *self = context;
    watchdog_advance(self->watchdog);
    return (!self->stopping || failure("the emulator was stopped")) &&
           multiprocessor_run(self->multiprocessors[thread], block);
}

static bool is_set(struct gpu_view word)
{
    return word.buffer && atomic_load((const _Atomic uint32_t *)emulator_memory(word)) != 0;
}

static bool execute(struct emulator *self, const struct emulator_command *command)
{
    const struct gpu_launch *launch = &command->launch;
    while (command->kind == COMMAND_GATE && !is_set(launch->buffers[0]) && !self->stopping)
        emulator_pause();
    if (command->kind != COMMAND_LAUNCH || is_set(launch->halt))
        return true;
    for (size_t i = 0; i < self->multiprocessor_count; i++)
        multiprocessor_begin(self->multiprocessors[i], launch);
    bool ok =
        (!self->log.file || launch_log_begin(&self->log, launch)) &&
        pool_try(self->pool, (size_t)launch->grid[0] * launch->grid[1] * launch->grid[2], run_block, self);
    return (!self->log.file || launch_log_end(&self->log, launch->kernel->name)) && ok;
}

static void *serve_queue(void *argument)
{
    struct emulator *self = argument;
    pthread_mutex_lock(&self->lock);
    while (self->first || !self->stopping) {
        struct emulator_command *command = self->first;
        if (!command) {
            pthread_cond_wait(&self->changed, &self->lock);
            continue;
        }
        bool lost = self->error[0];
        pthread_mutex_unlock(&self->lock);
        bool failed = !lost && !execute(self, command);
        pthread_mutex_lock(&self->lock);
        if (failed)
            error_copy(self->error);
        if (command->kind == COMMAND_TIMESTAMP)
            self->timestamps[command->timestamp] = clock_now();
        if (!(self->first = command->next)) {
            self->last = &self->first;
            pthread_cond_broadcast(&self->changed);
        }
        free(command);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

/* Under the lock. */
static bool is_sound(const struct emulator *self)
{
    return !self->error[0] || failure("%s", self->error);
}

static bool enqueue(struct gpu_runtime *runtime, struct emulator_command command)
{
    struct emulator *self = (struct emulator *)runtime;
    struct emulator_command *copy = allocate(1, sizeof *copy);
    pthread_mutex_lock(&self->lock);
    bool ok = copy && is_sound(self) &&
              reserve(&self->timestamps, &self->timestamp_capacity, command.timestamp + 1,
                      sizeof *self->timestamps);
    if (ok) {
        *copy = command;
        *self->last = copy;
        self->last = &copy->next;
        pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(&self->lock);
    if (!ok)
        free(copy);
    return ok;
}

static bool drain(struct gpu_runtime *runtime)
{
    struct emulator *self = (struct emulator *)runtime;
    pthread_mutex_lock(&self->lock);
    while (self->first)
        pthread_cond_wait(&self->changed, &self->lock);
    bool ok = is_sound(self);
    pthread_mutex_unlock(&self->lock);
    return ok;
}

static bool launch_kernel(struct gpu_runtime *runtime, const struct gpu_launch *launch)
{
    const uint32_t *grid = launch->grid;
    if (launch->threads == 0 || launch->threads % WARP_LANES ||
        launch->threads > launch->kernel->most_threads || grid[0] == 0 || grid[1] - 1 >= MOST_GRID_ROWS ||
        grid[2] - 1 >= MOST_GRID_ROWS)
        return failure("kernel %s cannot run as (%u, %u, %u) blocks of %u threads", launch->kernel->name,
                       grid[0], grid[1], grid[2], launch->threads);
    return enqueue(runtime, (struct emulator_command){COMMAND_LAUNCH, .launch = *launch});
}

static bool gate(struct gpu_runtime *runtime, struct gpu_view word)
{
    return enqueue(runtime, (struct emulator_command){COMMAND_GATE, .launch.buffers = {word}});
}

static bool timestamp(struct gpu_runtime *runtime, size_t index)
{
    return enqueue(runtime, (struct emulator_command){COMMAND_TIMESTAMP, .timestamp = index});
}

static bool query(struct gpu_runtime *runtime, bool *idle)
{
    struct emulator *self = (struct emulator *)runtime;
    pthread_mutex_lock(&self->lock);
    *idle = !self->first;
    bool ok = is_sound(self);
    pthread_mutex_unlock(&self->lock);
    return ok;
}

static bool elapsed(struct gpu_runtime *runtime, size_t index, double *seconds)
{
    const struct emulator *self = (struct emulator *)runtime;
    *seconds = self->timestamps[index] - self->timestamps[0];
    return true;
}

static struct gpu_graph *record(struct gpu_runtime *runtime, const struct gpu_launch *launches, size_t count)
{
    (void)runtime;
    struct gpu_graph *graph = allocate(1, sizeof *graph + count * sizeof *launches);
    if (graph) {
        graph->count = count;
        memcpy(graph->launches, launches, count * sizeof *launches);
    }
    return graph;
}

static bool replay(struct gpu_runtime *runtime, struct gpu_graph *graph)
{
    for (size_t i = 0; i < graph->count; i++)
        if (!launch_kernel(runtime, &graph->launches[i]))
            return false;
    return true;
}

static void free_graph(struct gpu_runtime *runtime, struct gpu_graph *graph)
{
    (void)runtime;
    free(graph);
}

static bool commit(struct gpu_runtime *runtime, struct gpu_buffer *buffer, size_t size)
{
    size_t added = size - smaller(buffer->committed, size);
    if (((struct emulator *)runtime)->checks && !buffer->host && added <= MOST_POISONED_BYTES)
        memset(emulator_memory(view_of(buffer)) + buffer->committed, 0xff, added);
    buffer->committed += added;
    return true;
}

static struct gpu_buffer *allocate_buffer(struct gpu_runtime *runtime, enum gpu_memory memory, size_t size)
{
    struct region region;
    struct gpu_buffer *buffer = allocate(1, sizeof *buffer);
    if (!buffer || !region_map(&region, size, memory != GPU_MEMORY_RESERVED)) {
        free(buffer);
        return NULL;
    }
    *buffer = (struct gpu_buffer){memory, size, 0, (uintptr_t)region.data,
                                  memory == GPU_MEMORY_HOST ? region.data : NULL};
    commit(runtime, buffer, memory == GPU_MEMORY_RESERVED ? 0 : size);
    return buffer;
}

static void release(struct gpu_runtime *runtime, struct gpu_buffer *buffer)
{
    struct saved_error saved = error_save();
    drain(runtime);
    error_restore(&saved);
    region_unmap(&(struct region){emulator_memory(view_of(buffer)), larger(buffer->size, 1)});
    free(buffer);
}

static bool write_buffer(struct gpu_runtime *runtime, struct gpu_view view, const void *data)
{
    return drain(runtime) && memcpy(emulator_memory(view), data, view.size);
}

static bool read_buffer(struct gpu_runtime *runtime, struct gpu_view view, void *data)
{
    return drain(runtime) && memcpy(data, emulator_memory(view), view.size);
}

static struct gpu_kernel *compile(struct gpu_runtime *runtime, const char *name, const char *text)
{
    struct emulator *self = (struct emulator *)runtime;
    struct gpu_kernel *kernel = host_compile(name, text, self->checks);
    if (kernel) {
        pthread_mutex_lock(&self->lock);
        kernel->next = self->kernels;
        self->kernels = kernel;
        pthread_mutex_unlock(&self->lock);
    }
    return kernel;
}

static void free_emulator(struct gpu_runtime *runtime)
{
    struct emulator *self = (struct emulator *)runtime;
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    if (self->started)
        pthread_join(self->thread, NULL);
    for (struct gpu_kernel *kernel; (kernel = self->kernels); host_kernel_free(kernel))
        self->kernels = kernel->next;
    for (size_t i = 0; i < self->multiprocessor_count; i++)
        multiprocessor_free(self->multiprocessors[i]);
    pool_free(self->pool);
    if (self->log.file)
        fclose(self->log.file);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self->timestamps);
    free(self);
}

static bool start(struct emulator *self, const char *log)
{
    if (!fibers_supported())
        return failure("the emulator runs only on x86-64 and 64-bit Arm");
    if (log && !(self->log.file = fopen(log, "ae")))
        return system_failure("cannot open YOKE_EMULATOR_LOG, %s", log);
    for (size_t i = 0; i < self->multiprocessor_count; i++)
        if (!(self->multiprocessors[i] = multiprocessor_create(log ? &self->log : NULL)))
            return false;
    self->pool = pool_create(self->multiprocessor_count);
    self->started = self->pool && system_start_thread(&self->thread, serve_queue, self);
    return self->started;
}

struct gpu_runtime *emulator_create(size_t threads, struct watchdog *watchdog)
{
    static const struct gpu_runtime_backend calls = {
        free_emulator, allocate_buffer, commit, release, write_buffer, read_buffer, compile,           record,
        free_graph,    launch_kernel,   replay, gate,    timestamp,    query,       .elapsed = elapsed};
    const char *setting = getenv("YOKE_EMULATOR_CHECKS"), *log = getenv("YOKE_EMULATOR_LOG");
    log = log && *log ? log : NULL;
    bool checks = log || (setting && strcmp(setting, "1") == 0);
    threads = checks ? 1 : larger(threads, 1); /* races between blocks are found within one thread */
    struct emulator *self = allocate(1, sizeof *self + threads * sizeof(struct multiprocessor *));
    if (!self)
        return NULL;
    self->runtime = (struct gpu_runtime){&calls, "emulator", .in_software = true,
                                         .spin_seconds = 2e-9 * EMULATOR_PAUSE_NANOSECONDS};
    self->checks = checks;
    self->watchdog = watchdog;
    self->last = &self->first;
    self->multiprocessor_count = threads;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    if (start(self, log))
        return &self->runtime;
    free_emulator(&self->runtime);
    return NULL;
}
