/* Picks one of ggml's devices, and finds out what it can do. */
#include "device/ggml/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/system.h"
#include "device/ggml/executable.h"
#include "device/host_queue.h"

enum { MOST_GPUS = 64 };

bool ggml_device_is_likely(void)
{
    return system_may_have_gpu();
}

static bool is_software(ggml_backend_dev_t device)
{
    const char *description = ggml.backend_dev_description(device);
    return strstr(description, "llvmpipe") || strstr(description, "SwiftShader");
}

/* Discrete GPUs come before integrated ones, and those before software. */
static int merit_of(ggml_backend_dev_t device)
{
    return is_software(device) ? 0 : ggml.backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_IGPU ? 1 : 2;
}

static size_t list_gpus(ggml_backend_dev_t gpus[MOST_GPUS])
{
    size_t count = 0;
    for (size_t i = 0; i < ggml.backend_dev_count() && count < MOST_GPUS; i++) {
        enum ggml_backend_dev_type type = ggml.backend_dev_type(gpus[count] = ggml.backend_dev_get(i));
        count += type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
    }
    return count;
}

void ggml_device_list(struct buffer *lines)
{
    ggml_backend_dev_t gpus[MOST_GPUS];
    for (size_t i = 0, count = ggml_device_is_likely() && library_load() ? list_gpus(gpus) : 0; i < count;
         i++)
        buffer_print(lines, "ggml:%s\t%s\n", ggml.backend_dev_name(gpus[i]),
                     ggml.backend_dev_description(gpus[i]));
}

/* They are of one back end, as another may list the same cards again. */
static size_t keep_best(ggml_backend_dev_t *gpus, size_t count, bool real)
{
    ggml_backend_dev_t best = NULL;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (merit_of(gpus[i]) >= (best ? merit_of(best) + 1 : real))
            best = gpus[i];
    for (size_t i = 0; best && i < count; i++)
        if (merit_of(gpus[i]) == merit_of(best) &&
            ggml.backend_dev_backend_reg(gpus[i]) == ggml.backend_dev_backend_reg(best))
            gpus[kept++] = gpus[i];
    return kept;
}

static ggml_backend_dev_t refuse_wish(const struct gpu_wish *wish)
{
    if (wish->name)
        error_set("ggml has no device %.80s; it lists", wish->name);
    else if (wish->number >= 0)
        error_set("ggml has no GPU %d; it lists", wish->number);
    else
        error_set("ggml finds no GPU; it lists");
    for (size_t i = 0; i < ggml.backend_dev_count(); i++)
        error_set("%s%s %s (%s)", error_message(), i ? "," : "",
                  ggml.backend_dev_name(ggml.backend_dev_get(i)),
                  ggml.backend_dev_description(ggml.backend_dev_get(i)));
    if (ggml.backend_dev_count() == 0)
        error_set("%s nothing, so its back ends are not installed", error_message());
    return NULL;
}

/* `sharers` gets the count of this machine's ranks that take the same, as far as that is known. */
static ggml_backend_dev_t pick(const struct device_settings *settings, const struct gpu_wish *wish,
                               size_t *sharers)
{
    ggml_backend_dev_t gpus[MOST_GPUS];
    size_t count = list_gpus(gpus);
    *sharers = 1;
    for (size_t i = 0; wish->name && i < ggml.backend_dev_count(); i++)
        if (strcasecmp(wish->name, ggml.backend_dev_name(ggml.backend_dev_get(i))) == 0)
            return ggml.backend_dev_get(i);
    if (wish->number >= 0 && (size_t)wish->number < count)
        return gpus[wish->number];
    if (wish->name || wish->number >= 0 || (count = keep_best(gpus, count, wish->real)) == 0)
        return refuse_wish(wish);
    *sharers = gpu_sharers(settings->local_rank, settings->local_size, count);
    return gpus[settings->local_rank % count];
}

static ggml_backend_t start_backend(ggml_backend_dev_t device, size_t threads)
{
    ggml_backend_t backend = ggml.backend_dev_init(device, NULL);
    void *address =
        ggml.backend_reg_get_proc_address(ggml.backend_dev_backend_reg(device), "ggml_backend_set_n_threads");
    ggml_backend_set_n_threads_t set_threads;
    memcpy(&set_threads, &address, sizeof address);
    if (!backend)
        error_set("ggml cannot start %s%s", ggml.backend_dev_name(device), library_complaint());
    else if (set_threads)
        set_threads(backend, (int)threads);
    return backend;
}

/* ggml leaves freed buffers in the bindings that a shader does not use. That is allowed, but Mesa 22's
 * lavapipe reads them. A new back end has new bindings. */
bool unit_refresh(struct backend_device *unit)
{
    ggml_backend_t fresh = is_software(unit->chosen) ? start_backend(unit->chosen, 1) : unit->backend;
    if (fresh && fresh != unit->backend) {
        ggml.backend_free(unit->backend);
        unit->backend = fresh;
    }
    return fresh;
}

/* A way round a driver's fault: names of types and operations, between commas. */
static bool is_barred(const char *name)
{
    const char *list = getenv("YOKE_GGML_REFUSE");
    for (size_t size; list && *(list += strspn(list, ", ")); list += size)
        if ((size = strcspn(list, ", ")) == strlen(name) && strncasecmp(list, name, size) == 0)
            return true;
    return false;
}

bool unit_takes(const struct backend_device *unit, const tensor *node)
{
    return ggml.backend_supports_op(unit->backend, node) && !is_barred(ggml.op_desc(node));
}

static bool find_refused_types(struct backend_device *unit)
{
    enum { WIDTH = 256 };
    struct tensor_context tensor_context;
    if (!tensor_context_open(&tensor_context, 3 * TYPES, 0))
        return false;
    for (enum storage_type type = TYPE_F16; type < TYPES; type++) {
        tensor *matrix =
            ggml.new_tensor_4d(tensor_context.context, TYPE_INFO[type].number, WIDTH, WIDTH, 1, 1);
        tensor *x = ggml.new_tensor_4d(tensor_context.context, GGML_TYPE_F32, WIDTH, 1, 1, 1);
        if (!ggml.backend_supports_op(unit->backend, ggml.mul_mat(tensor_context.context, matrix, x)) ||
            is_barred(TYPE_INFO[type].name))
            unit->refused |= 1u << type;
    }
    tensor_context_close(&tensor_context);
    return true;
}

static void describe(struct backend_device *unit, size_t sharers)
{
    ggml_backend_dev_t chosen = unit->chosen;
    struct device_info *info = &unit->device.info;
    size_t available = 0, total = 0;
    info->traits.kind = unit->refused >> TYPE_NVFP4 & 1 ? DEVICE_GGML_WITHOUT_NVFP4 : DEVICE_GGML;
    snprintf(info->name, sizeof info->name, "ggml %s, %s", ggml.backend_dev_name(chosen),
             ggml.backend_dev_description(chosen));
    if (ggml.backend_dev_type(chosen) != GGML_BACKEND_DEVICE_TYPE_CPU)
        ggml.backend_dev_memory(chosen, &available, &total);
    info->memory = gpu_usable_memory(available, total, sharers);
}

static void free_unit(struct device *device)
{
    struct backend_device *unit = (struct backend_device *)device;
    weights_free(unit);
    if (unit->backend)
        ggml.backend_free(unit->backend);
    if (unit->host)
        ggml.backend_free(unit->host);
    pool_free(unit->pool);
    free(unit);
}

struct device *ggml_device_create(const struct device_settings *settings, const struct device_traits *traits,
                                  const struct gpu_wish *wish)
{
    static const struct host_program_backend programs = {executable_create, executable_free, executable_start,
                                                         executable_advance, executable_move_cache};
    static const struct device_backend calls = {free_unit, weights_load, &HOST_QUEUE_BACKEND,
                                                .host_programs = &programs};
    size_t sharers;
    ggml_backend_dev_t chosen = library_load() ? pick(settings, wish, &sharers) : NULL;
    struct backend_device *unit = chosen ? allocate(1, sizeof *unit) : NULL;
    if (!unit)
        return NULL;
    *unit = (struct backend_device){
        {&calls, .info.traits = *traits}, .chosen = chosen, .watchdog = settings->watchdog};
    ggml_backend_dev_t host = ggml.backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if ((host || failure("ggml's CPU back end is not installed")) &&
        (unit->backend = start_backend(chosen, settings->threads)) &&
        (unit->host = start_backend(host, settings->threads)) &&
        (unit->pool = pool_create(settings->threads)) && find_refused_types(unit)) {
        describe(unit, sharers);
        return &unit->device;
    }
    free_unit(&unit->device);
    return NULL;
}
