/* Kernels that have not met this GPU, driver and compiler are tuned and compared with the CPU first. The
 * outcome is remembered as three lines: the tuning, why flags do not work, and the remark. A failure of the
 * whole is not, so it is tried again at the next start. */
#include <stdio.h>
#include <stdlib.h>

#include "device/gpu/embedded.h"
#include "device/gpu/kernel_cache.h"
#include "device/gpu/queue.h"

/* Of the test of flags: as much as a prefill's all-reduce at first, and later as much as a token's. */
enum { FIRST_PAYLOAD_BYTES = 4 << 20, LATER_PAYLOAD_BYTES = 16 << 10 };

static char *record_path(const struct gpu *gpu, const char *forced)
{
    const void *key[] = {YOKE_VERSION,     gpu->runtime->identity,
                         forced,           gpu_queue_is_gated(gpu->queue) ? "gates" : "flags",
                         cuda_prelude_h,   metal_prelude_h,
                         tensor_prelude_h, common_h,
                         dequantize_h,     matmul_h,
                         matvec_h,         attention_h,
                         transfer_h,       NULL};
    return kernel_cache_path((const char *const *)key, "checked");
}

static bool recall(struct gpu *gpu, const char *path, char *why_no_flags, size_t capacity)
{
    struct buffer record = {0};
    char *rest = kernel_cache_read(path, &record) ? record.data : NULL;
    const char *tuning = strsep(&rest, "\n"), *why = strsep(&rest, "\n");
    bool known = rest && gpu_tuning_parse(tuning, &gpu->kernels.tuning);
    if (known) {
        snprintf(why_no_flags, capacity, "%s", why);
        snprintf(gpu->device.info.remark, sizeof gpu->device.info.remark, "%s", rest);
    }
    buffer_free(&record);
    return known;
}

static void remember(const struct gpu *gpu, const char *path, const char *why_no_flags)
{
    char tuning[TUNING_TEXT_BYTES];
    gpu_tuning_format(&gpu->kernels.tuning, tuning);
    char *record = format_text("%s\n%s\n%s", tuning, why_no_flags, gpu->device.info.remark);
    if (record)
        kernel_cache_write(path, record, strlen(record));
    free(record);
}

/* A failure leaves its reason, and has the queue use gates from then on. */
static void test_flags(struct gpu *gpu, size_t bytes, char *why_no_flags, size_t capacity)
{
    bool is_needed = gpu->runtime->calls->advance && !gpu_queue_is_gated(gpu->queue);
    if (is_needed && !*why_no_flags && !gpu_test_flags(gpu, bytes))
        snprintf(why_no_flags, capacity, "%.200s", error_message());
    if (*why_no_flags)
        gpu_queue_use_gates(gpu->queue);
}

static bool tune_and_test(struct gpu *gpu, const char *forced)
{
    static const struct gpu_tuning defaults = {2, 2, false, false};
    gpu->kernels.tuning = defaults;
    if (*forced)
        return (gpu_tuning_parse(forced, &gpu->kernels.tuning) || failure_within("YOKE_GPU_TUNING")) &&
               gpu_self_test(gpu);
    if (!gpu_self_test(gpu))
        return false;
    if (gpu->runtime->needs_tuning && !(gpu_tune(gpu) && gpu_self_test(gpu))) {
        gpu_remark(gpu, "the kernels are not tuned");
        kernel_table_drop_failed(&gpu->kernels);
        gpu->kernels.tuning = defaults;
    }
    return true;
}

bool gpu_check_first_use(struct gpu *gpu)
{
    const char *forced = getenv("YOKE_GPU_TUNING");
    forced = forced ? forced : "";
    char *path = record_path(gpu, forced), why_no_flags[sizeof gpu->runtime->why_no_flags];
    memcpy(why_no_flags, gpu->runtime->why_no_flags, sizeof why_no_flags);
    bool known = path && recall(gpu, path, why_no_flags, sizeof why_no_flags);
    struct device_traits own = gpu->device.info.traits;
    gpu->device.info.traits = (struct device_traits){own.kind, own.threads, .cache_bits = 16};
    bool ok = gpu_compile(gpu);
    if (ok)
        test_flags(gpu, known ? LATER_PAYLOAD_BYTES : FIRST_PAYLOAD_BYTES, why_no_flags, sizeof why_no_flags);
    ok = (ok && (known || tune_and_test(gpu, forced))) ||
         failure_within("they fail their self-test on %s", gpu->runtime->identity);
    gpu->device.info.traits = own;
    gpu->device.info.synchronisations = 0;
    if (ok && path && !known)
        remember(gpu, path, why_no_flags);
    if (ok && *why_no_flags) {
        error_set("%s", why_no_flags);
        gpu_remark(gpu, "each collective ends a command buffer");
    }
    free(path);
    return ok;
}
