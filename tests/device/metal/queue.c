/* Command queues, their command buffers and encoders, and the thread that stands for the GPU. */
#include "shim.h"

#include <pthread.h>
#include <unistd.h>
#include <xmmintrin.h>

#include "base/file.h"
#include "base/system.h"

enum { NOT_ENQUEUED, COMMITTED = 2, COMPLETED = 4, FAILED };
enum { CONCURRENT = 1, MOST_INLINE_BYTES = 4096, FLUSH_SUBNORMALS = 0x8040 };
enum { MOST_SHADOWS = 64, LARGEST_SHADOW = 32 << 20, LATE_STORE_MICROSECONDS = 300 };

struct shim_dispatch {
    struct shim_pipeline *pipeline;
    struct shim_buffer *buffers[MOST_BINDINGS];
    uint64_t offsets[MOST_BINDINGS];
    uint32_t bound; /* a bit for each index */
    struct gpu_launch launch;
};

struct shim_commands {
    struct objc_object object;
    struct shim_queue *queue;
    struct shim_dispatch *dispatches;
    size_t count, capacity;
    bool is_encoding;
    _Atomic uint64_t status;
    double end_time;
    char *error;
    struct shim_commands *next;
};

struct shim_queue {
    struct objc_object object;
    objc_id residency;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct shim_commands *first, *last;
    uint64_t room; /* for unfinished command buffers */
    bool stopping;
};

struct shim_encoder {
    struct objc_object object;
    struct shim_commands *commands; /* NULL once it has ended */
    struct shim_dispatch state;
    size_t first; /* of its dispatches */
    bool is_concurrent;
};

#define FOR_EACH_BINDING(dispatch, index)                                                                    \
    for (size_t index = 0; (index) < MOST_BINDINGS; (index)++)                                               \
        if ((dispatch).buffers[index])

static struct shim_encoder *open_encoder(objc_id self, objc_sel selector)
{
    struct shim_encoder *encoder = (struct shim_encoder *)self;
    require(encoder->commands, "%s comes after endEncoding", (const char *)selector);
    return encoder;
}

static void set_pipeline(objc_id self, objc_sel selector, objc_id pipeline)
{
    open_encoder(self, selector)->state.pipeline = object_as(pipeline, &PIPELINE_CLASS);
}

static void set_buffers(objc_id self, objc_sel selector, const objc_id *buffers, const uint64_t *offsets,
                        struct metal_range range)
{
    struct shim_dispatch *state = &open_encoder(self, selector)->state;
    require(range.location + range.length <= MOST_BINDINGS, "an encoder has %d buffers", MOST_BINDINGS);
    for (size_t i = 0, index = range.location; i < range.length; i++, index++) {
        state->buffers[index] = object_as(buffers[i], &BUFFER_CLASS);
        state->offsets[index] = offsets[i];
        state->bound |= 1u << index;
        require(offsets[i] % 4 == 0 && offsets[i] < state->buffers[index]->length,
                "an offset is aligned, and within its buffer");
    }
}

static void set_bytes(objc_id self, objc_sel selector, const void *bytes, uint64_t length, uint64_t index)
{
    struct shim_dispatch *state = &open_encoder(self, selector)->state;
    require(length <= MOST_INLINE_BYTES && index < MOST_BINDINGS, "setBytes takes 4 KB at an index below 31");
    memcpy(state->launch.arguments, bytes, smaller(length, sizeof state->launch.arguments));
    state->buffers[index] = NULL;
    state->bound |= 1u << index;
}

/* Any bound buffer counts as written. This shim has neither barriers nor fences, so all that would need one
 * fails.
 */
static void check_order(struct shim_encoder *encoder, struct shim_buffer *buffer)
{
    const struct shim_commands *commands = encoder->commands;
    for (size_t i = encoder->first; encoder->is_concurrent && i < commands->count; i++)
        FOR_EACH_BINDING (commands->dispatches[i], k)
            require(commands->dispatches[i].buffers[k] != buffer,
                    "a barrier is missing between concurrent dispatches");
    require(!buffer->is_untracked || !buffer->first_encoder || buffer->first_encoder == &encoder->object,
            "a barrier is missing between encoders that share an untracked buffer");
    buffer->first_encoder = &encoder->object;
}

static void dispatch(objc_id self, objc_sel selector, struct metal_size grid, struct metal_size threads)
{
    struct shim_encoder *encoder = open_encoder(self, selector);
    struct shim_dispatch *state = &encoder->state;
    struct shim_commands *commands = encoder->commands;
    require(state->pipeline && !(state->pipeline->declared & ~state->bound),
            "a dispatch needs a pipeline, and all its buffers");
    require(threads.width && threads.width % WARP_LANES == 0 && threads.height == 1 && threads.depth == 1 &&
                threads.width <= smaller(state->pipeline->kernel->most_threads, MOST_BLOCK_THREADS),
            "a threadgroup is whole SIMD groups, within the pipeline's limit");
    require(grid.width && grid.height && grid.depth, "a grid is not empty");
    FOR_EACH_BINDING (*state, k) {
        check_order(encoder, state->buffers[k]);
        state->buffers[k]->users++;
    }
    state->launch.kernel = state->pipeline->kernel;
    state->launch.threads = threads.width;
    memcpy(state->launch.grid, (uint32_t[]){grid.width, grid.height, grid.depth}, sizeof state->launch.grid);
    require(reserve(&commands->dispatches, &commands->capacity, commands->count + 1, sizeof *state),
            "out of memory");
    commands->dispatches[commands->count++] = *state;
}

static void end_encoding(objc_id self, objc_sel selector)
{
    struct shim_encoder *encoder = open_encoder(self, selector);
    encoder->commands->is_encoding = false;
    encoder->commands = NULL;
}

static void destroy_encoder(objc_id object)
{
    require(!((struct shim_encoder *)object)->commands, "an encoder was released without endEncoding");
}

static const struct objc_class ENCODER_CLASS = {
    "MTLComputeCommandEncoder",
    (const struct objc_method[]){{METHOD(set_pipeline, "setComputePipelineState:", set_pipeline)},
                                 {METHOD(set_buffers, "setBuffers:offsets:withRange:", set_buffers)},
                                 {METHOD(set_bytes, "setBytes:length:atIndex:", set_bytes)},
                                 {METHOD(dispatch, "dispatchThreadgroups:threadsPerThreadgroup:", dispatch)},
                                 {METHOD(end_encoding, "endEncoding", end_encoding)},
                                 {0}},
    sizeof(struct shim_encoder), destroy_encoder};

static objc_id new_encoder(objc_id self, objc_sel selector, uint64_t type)
{
    (void)selector;
    struct shim_commands *commands = (struct shim_commands *)self;
    require(!commands->is_encoding && commands->status == NOT_ENQUEUED && type <= CONCURRENT,
            "a command buffer has one encoder at a time, until it is committed");
    struct shim_encoder *encoder = (struct shim_encoder *)object_create(&ENCODER_CLASS);
    commands->is_encoding = true;
    encoder->commands = commands;
    encoder->first = commands->count;
    encoder->is_concurrent = type == CONCURRENT;
    return object_autorelease(&encoder->object);
}

static void commit(objc_id self, objc_sel selector)
{
    (void)selector;
    struct shim_commands *commands = (struct shim_commands *)self;
    struct shim_queue *queue = commands->queue;
    require(!commands->is_encoding && commands->status == NOT_ENQUEUED,
            "a command buffer is committed once, whole");
    for (size_t i = 0; i < commands->count; i++)
        FOR_EACH_BINDING (commands->dispatches[i], k)
            require(queue->residency &&
                        residency_has(queue->residency, &commands->dispatches[i].buffers[k]->object),
                    "a buffer is not resident");
    commands->status = COMMITTED;
    pthread_mutex_lock(&queue->lock);
    *(queue->first ? &queue->last->next : &queue->first) = commands;
    queue->last = commands;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}

static uint64_t status(objc_id self, objc_sel selector)
{
    (void)selector;
    return ((struct shim_commands *)self)->status;
}

static objc_id failure_of(objc_id self, objc_sel selector)
{
    return status(self, selector) == FAILED ? error_create(((struct shim_commands *)self)->error) : NULL;
}

static double end_time(objc_id self, objc_sel selector)
{
    require(status(self, selector) == COMPLETED, "a command buffer has times once it has completed");
    return ((struct shim_commands *)self)->end_time;
}

static void let_go(struct shim_commands *commands)
{
    for (size_t i = 0; i < commands->count; i++)
        FOR_EACH_BINDING (commands->dispatches[i], k)
            commands->dispatches[i].buffers[k]->users--;
    free(commands->dispatches);
    pthread_mutex_lock(&commands->queue->lock);
    commands->queue->room++;
    pthread_cond_broadcast(&commands->queue->changed);
    pthread_mutex_unlock(&commands->queue->lock);
}

static void destroy_commands(objc_id object)
{
    struct shim_commands *commands = (struct shim_commands *)object;
    require(commands->status != COMMITTED, "this shim wants a command buffer kept until it has ended");
    if (commands->status == NOT_ENQUEUED)
        let_go(commands);
    free(commands->error);
    object_release(&commands->queue->object);
}

static const struct objc_class COMMANDS_CLASS = {
    "MTLCommandBuffer",
    (const struct objc_method[]){{METHOD(encoder, "computeCommandEncoderWithDispatchType:", new_encoder)},
                                 {METHOD(commit, "commit", commit)},
                                 {METHOD(status, "status", status)},
                                 {METHOD(error, "error", failure_of)},
                                 {METHOD(end_time, "GPUEndTime", end_time)},
                                 {0}},
    sizeof(struct shim_commands), destroy_commands};

/* The GPU's own copies of buffers, where it is incoherent. */
struct shadows {
    bool are_used;
    size_t count;
    struct shadow {
        const struct shim_buffer *buffer;
        uint32_t *words, *before;
    } of[MOST_SHADOWS];
};

static char *memory_for(struct shadows *shadows, const struct shim_buffer *buffer)
{
    if (!shadows->are_used || buffer->length > LARGEST_SHADOW)
        return buffer->memory;
    struct shadow *shadow = shadows->of;
    while (shadow < shadows->of + shadows->count && shadow->buffer != buffer)
        shadow++;
    if (shadow == shadows->of + shadows->count) {
        require(shadows->count++ < MOST_SHADOWS, "this shim copies %d buffers", MOST_SHADOWS);
        *shadow = (struct shadow){buffer, allocate(1, buffer->length), allocate(1, buffer->length)};
        memcpy(shadow->before, buffer->memory, buffer->length);
        memcpy(shadow->words, shadow->before, buffer->length);
    }
    return (char *)shadow->words;
}

/* The buffer that was met last goes first, so a flag arrives well before its payload. */
static void write_back(struct shadows *shadows)
{
    for (struct shadow *shadow = shadows->of + shadows->count; shadow-- > shadows->of;) {
        for (size_t i = 0; i < shadow->buffer->length / sizeof(uint32_t); i++)
            if (shadow->words[i] != shadow->before[i])
                ((volatile uint32_t *)shadow->buffer->memory)[i] = shadow->words[i];
        if (shadow == shadows->of + shadows->count - 1)
            usleep(LATE_STORE_MICROSECONDS);
        free(shadow->words);
        free(shadow->before);
    }
}

static bool run_dispatch(struct multiprocessor *multiprocessor, struct shim_dispatch *dispatch,
                         struct shadows *shadows)
{
    struct gpu_buffer buffers[MOST_BINDINGS];
    struct gpu_launch launch = dispatch->launch;
    require(dispatch->pipeline->object.references > 0, "a pipeline was released under a command buffer");
    for (size_t i = 0; i < MOST_BINDINGS; i++) {
        const struct shim_buffer *buffer = dispatch->buffers[i];
        if (!buffer)
            continue;
        char *memory = memory_for(shadows, buffer);
        dispatch->pipeline->bindings[i] = memory + dispatch->offsets[i];
        buffers[i] = (struct gpu_buffer){.committed = buffer->length, .address = (uintptr_t)memory};
        if (i < MOST_KERNEL_BUFFERS)
            launch.buffers[i] =
                (struct gpu_view){&buffers[i], dispatch->offsets[i], buffer->length - dispatch->offsets[i]};
    }
    launch.outputs = MOST_KERNEL_BUFFERS;
    multiprocessor_begin(multiprocessor, &launch);
    for (size_t block = 0; block < (size_t)launch.grid[0] * launch.grid[1] * launch.grid[2]; block++)
        if (!multiprocessor_run(multiprocessor, block))
            return false;
    return true;
}

static void run_commands(struct multiprocessor *multiprocessor, struct shim_commands *commands)
{
    struct shadows shadows = {.are_used = quirk("incoherent") || quirk("no-internals")};
    const char *sign = getenv("METAL_SHIM_FAIL_WITH");
    bool ok = !sign || !file_exists(sign) || failure("Caused GPU Address Fault Error");
    for (size_t i = 0; ok && i < commands->count; i++)
        ok = run_dispatch(multiprocessor, &commands->dispatches[i], &shadows);
    write_back(&shadows);
    commands->error = ok ? NULL : format_text("%s", error_message());
    commands->end_time = clock_now();
    let_go(commands);
    commands->status = ok ? COMPLETED : FAILED;
}

static void *serve_queue(void *argument)
{
    struct shim_queue *queue = argument;
    struct multiprocessor *multiprocessor = multiprocessor_create(NULL);
    require(multiprocessor, "out of memory");
    _mm_setcsr(_mm_getcsr() | FLUSH_SUBNORMALS);
    pthread_mutex_lock(&queue->lock);
    while (!queue->stopping) {
        struct shim_commands *commands = queue->first;
        if (!commands) {
            pthread_cond_wait(&queue->changed, &queue->lock);
            continue;
        }
        queue->first = commands->next;
        pthread_mutex_unlock(&queue->lock);
        run_commands(multiprocessor, commands);
        pthread_mutex_lock(&queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
    multiprocessor_free(multiprocessor);
    return NULL;
}

static objc_id new_commands(objc_id self, objc_sel selector)
{
    (void)selector;
    struct shim_queue *queue = (struct shim_queue *)object_retain(self);
    pthread_mutex_lock(&queue->lock);
    while (queue->room == 0)
        pthread_cond_wait(&queue->changed, &queue->lock);
    queue->room--;
    pthread_mutex_unlock(&queue->lock);
    struct shim_commands *commands = (struct shim_commands *)object_create(&COMMANDS_CLASS);
    commands->queue = queue;
    return object_autorelease(&commands->object);
}

static void add_residency_set(objc_id self, objc_sel selector, objc_id set)
{
    (void)selector;
    struct shim_queue *queue = (struct shim_queue *)self;
    require(!queue->residency, "this shim has one residency set for a queue");
    queue->residency = object_retain(object_as(set, &RESIDENCY_CLASS));
}

static void destroy_queue(objc_id object)
{
    struct shim_queue *queue = (struct shim_queue *)object;
    pthread_mutex_lock(&queue->lock);
    queue->stopping = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    pthread_join(queue->thread, NULL);
    if (queue->residency)
        object_release(queue->residency);
}

static const struct objc_class QUEUE_CLASS = {
    "MTLCommandQueue",
    (const struct objc_method[]){
        {METHOD(command_buffer, "commandBufferWithUnretainedReferences", new_commands)},
        {METHOD(add_residency_set, "addResidencySet:", add_residency_set)},
        {0}},
    sizeof(struct shim_queue), destroy_queue};

objc_id new_queue(objc_id device, objc_sel selector, uint64_t most_unfinished)
{
    (void)device, (void)selector;
    struct shim_queue *queue = (struct shim_queue *)object_create(&QUEUE_CLASS);
    queue->room = setting("METAL_SHIM_UNFINISHED", (long)most_unfinished);
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->changed, NULL);
    require(system_start_thread(&queue->thread, serve_queue, queue), "cannot start a thread");
    return &queue->object;
}
