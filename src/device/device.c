/* Chooses a device, and passes calls on to its kind. */
#include "device/backend.h"

#include <stdio.h>

#include "device/cpu/cpu.h"
#include "device/cpu/page.h"
#include "device/ggml/footprint.h"
#include "device/ggml/gpu.h"
#include "device/gpu/cuda/cuda.h"
#include "device/gpu/emulator/emulator.h"
#include "device/gpu/gpu.h"
#include "device/gpu/metal/metal.h"

static bool parse_wish(const char *name, struct gpu_wish *wish)
{
    int end = 0;
    *wish = (struct gpu_wish){.real = strcmp(name, "auto") == 0, .number = -1};
    if (strncmp(name, "ggml:", 5) == 0 && name[5])
        wish->name = name + 5;
    return wish->real || wish->name || strcmp(name, "gpu") == 0 || strcmp(name, "cpu") == 0 ||
           strcmp(name, "emulator") == 0 ||
           (sscanf(name, "gpu:%*1[0-9]%n", &end) == 0 && end &&
            sscanf(name, "gpu:%3d%n", &wish->number, &end) == 1 && !name[end]) ||
           failure("the device must be auto, cpu, gpu, gpu:N, ggml:NAME or emulator, not '%.80s'", name);
}

bool device_check_name(const char *name)
{
    return parse_wish(name, &(struct gpu_wish){0});
}

static struct gpu_runtime *open_runtime(int number, size_t local_rank, size_t local_size, bool *present)
{
    struct gpu_runtime *runtime = metal_create(number, local_size, present);
    return *present ? runtime : cuda_create(number, local_rank, local_size, present);
}

bool device_list(struct buffer *lines)
{
    struct device *cpu = device_create(&(struct device_settings){.threads = 1});
    if (!cpu)
        return false;
    buffer_print(lines, "cpu\t%s\n", cpu->info.name);
    device_free(cpu);
    int count = 0;
    bool present = false;
    for (struct gpu_runtime *runtime; (runtime = open_runtime(count, 0, 1, &present)); count++) {
        buffer_print(lines, "gpu:%d\t%s\n", count, runtime->name);
        runtime->calls->free(runtime);
    }
    if (present && count == 0)
        buffer_print(lines, "gpu\tnot with yoke's own kernels: %s\n", error_message());
    ggml_device_list(lines);
    return !lines->failed;
}

/* Tries our own kernels, then ggml, and for "auto" then the CPU. The device's remark says what was passed
 * over. */
static struct device *create_for_wish(const struct device_settings *settings,
                                      const struct device_traits *traits, const struct gpu_wish *wish)
{
    char passed_over[ERROR_CAPACITY] = "";
    bool present = false;
    struct device *device = NULL;
    if (!wish->name)
        device = gpu_create(open_runtime(wish->number, settings->local_rank, settings->local_size, &present),
                            settings, traits);
    if (!device && present)
        snprintf(passed_over, sizeof passed_over, "yoke's own kernels are not used: %.600s", error_message());
    if (!device && (!wish->real || ggml_device_is_likely())) {
        device = ggml_device_create(settings, traits, wish);
        size_t used = strlen(passed_over);
        if (!device)
            snprintf(passed_over + used, sizeof passed_over - used, "%s%s%.600s", used ? "; " : "",
                     wish->real ? "no GPU is used: " : "", error_message());
    }
    if (!device && !wish->real)
        error_set("%s", passed_over);
    else if (!device)
        device = cpu_create(settings, traits);
    if (device && *passed_over)
        snprintf(device->info.remark, sizeof device->info.remark, "%.*s", (int)sizeof device->info.remark - 1,
                 passed_over);
    return device;
}

struct device *device_create(const struct device_settings *settings)
{
    size_t bits = settings->kv_bits;
    if (bits && bits != 16 && bits != 8 && bits != 4) {
        error_set("keys and values can have 16, 8 or 4 bits, not %zu", bits);
        return NULL;
    }
    size_t usual_bits = settings->precise ? 32 : 16;
    struct device_traits traits = {DEVICE_CPU, settings->threads, bits ? bits : usual_bits,
                                   settings->precise};
    struct gpu_wish wish;
    if (!settings->name || strcmp(settings->name, "cpu") == 0)
        return cpu_create(settings, &traits);
    if (strcmp(settings->name, "emulator") == 0)
        return gpu_create(emulator_create(settings->threads, settings->watchdog), settings, &traits);
    return parse_wish(settings->name, &wish) ? create_for_wish(settings, &traits, &wish) : NULL;
}

void device_free(struct device *device)
{
    if (device)
        device->calls->free(device);
}

const struct device_info *device_info(const struct device *device)
{
    return &device->info;
}

bool device_load(struct device *device, const struct subgraph *part)
{
    return device->calls->load(device, part);
}

bool device_refresh(struct device *device)
{
    return device->calls->refresh ? device->calls->refresh(device) : failure("only the CPU can train");
}

struct roofline device_measure(struct device *device)
{
    return device->calls->measure ? device->calls->measure(device) : (struct roofline){0};
}

static const struct {
    struct device_kind_info kind_info;
    bool (*footprint)(const struct device_traits *traits, const struct subgraph *part, size_t rows,
                      struct footprint *footprint);
} KINDS[DEVICE_KINDS] = {
    [DEVICE_CPU] = {{"cpu", .takes_images = true}, cpu_footprint},
    [DEVICE_GGML] = {{"gpu", .is_gpu = true, .computes_every_pick = true}, ggml_device_footprint},
    [DEVICE_GGML_WITHOUT_NVFP4] = {{"gpu-without-nvfp4", .is_gpu = true, .computes_every_pick = true},
                                   ggml_device_footprint},
    [DEVICE_NATIVE_GPU] = {{"gpu-native", .is_gpu = true, .asynchronous = true, .takes_images = true},
                           gpu_footprint},
};

const struct device_kind_info *device_kind_info(enum device_kind kind)
{
    return &KINDS[kind].kind_info;
}

bool device_footprint(const struct device_traits *traits, const struct subgraph *part, size_t rows,
                      struct footprint *footprint)
{
    return KINDS[traits->kind].footprint(traits, part, rows, footprint);
}

size_t device_record_bytes(const struct device *device, const yoke_array *array)
{
    if (array->operation == OP_KV_WRITE) {
        struct page_layout layout = page_layout_of(array, device->info.traits.cache_bits);
        return page_record_bytes(&layout);
    }
    if (array->operation == OP_DELTA_RULE)
        return input_width(array, 1) * input_width(array, 2) * sizeof(float);
    if (array->operation == OP_TOKEN_POOL)
        return pool_state_floats(array) * sizeof(float);
    return array->operation == OP_CAUSAL_CONV1D ? input_width(array, 1) * sizeof(float) : 0;
}

bool device_poll(struct device *device, bool *busy)
{
    *busy = false;
    return !device->calls->poll || device->calls->poll(device, busy);
}

static const struct program_backend *calls_of(const struct program *program)
{
    return program->device->calls->programs;
}

struct program *program_create(struct device *device, const struct subgraph *part,
                               const struct program_settings *settings)
{
    return device->calls->programs->create(device, part, settings);
}

void program_free(struct program *program)
{
    if (program)
        calls_of(program)->free(program);
}

bool program_submit(struct program *program, const struct submission *submission)
{
    return calls_of(program)->submit(program, submission);
}

bool program_sample(struct program *program, const struct sample_request *requests, size_t *count)
{
    return calls_of(program)->sample(program, requests, count);
}

bool program_wait(struct program *program, double deadline, bool *done)
{
    *done = true;
    return !calls_of(program)->wait || calls_of(program)->wait(program, deadline, done);
}

const float *program_output(const struct program *program)
{
    return program->output;
}

const struct sample *program_samples(const struct program *program)
{
    return program->samples;
}

void program_observe(struct program *program, program_observer *observer, void *context)
{
    program->observer = observer;
    program->context = context;
}

bool program_read_cache(struct program *program, const yoke_array *array, const struct seq_chunk *chunk,
                        void *records)
{
    return calls_of(program)->move_cache(program, array, chunk, records, false);
}

bool program_write_cache(struct program *program, const yoke_array *array, const struct seq_chunk *chunk,
                         const void *records)
{
    return calls_of(program)->move_cache(program, array, chunk, (void *)records, true);
}
