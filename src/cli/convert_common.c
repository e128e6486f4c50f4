#include "cli/convert_common.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/folder.h"
#include "base/json.h"
#include "base/system.h"
#include "cli/output.h"
#include "weights/format.h"
#include "yoke/convert.h"

static volatile sig_atomic_t stopped;

static void stop(int number)
{
    stopped = number;
}

/* Its first call comes before anything is written. Until then, a signal ends the program at once. */
static bool show_progress(void *context, uint64_t done, uint64_t total)
{
    signal(SIGINT, stop);
    signal(SIGTERM, stop);
    ((struct conversion *)context)->bytes = total;
    if (total)
        show_transfer("Writing", "the weights", done, total);
    return !stopped;
}

static void show_warning(void *context, const char *text)
{
    (void)context;
    fprintf(stderr, "yoke: warning: %s\n", text);
}

/* On failure, the error message is about the flags. */
static bool name_format(struct conversion *self)
{
    bool affine = strcmp(self->mode, "affine") == 0;
    struct format format;
    if (self->recipe && (!affine || self->bits))
        return failure("--quant-predicate chooses affine bits by itself");
    if (affine)
        snprintf(self->format, sizeof self->format, "affine%dg%d",
                 self->recipe ? self->recipe[strlen("mixed_")] - '0'
                 : self->bits ? (int)self->bits
                              : 4,
                 self->group ? (int)self->group : 64);
    else
        snprintf(self->format, sizeof self->format, "%s", self->mode);
    if (!format_parse(self->format, &format))
        return failure("affine takes --q-bits 2, 3, 4, 5, 6 or 8, and --q-group-size 32, 64 or 128");
    if ((self->bits && (size_t)self->bits != format.bits) ||
        (self->group && (size_t)self->group != format.group))
        return failure("%s has %zu bits and groups of %zu", self->mode, format.bits, format.group);
    return strcmp(self->dialect, "mlx") == 0 || (self->quantize && strcmp(self->mode, "nvfp4") == 0) ||
           failure("--dialect modelopt needs -q --q-mode nvfp4");
}

static bool report(const struct conversion *self)
{
    char *target = path_without_end_slashes(self->target);
    bool ok = target;
    if (ok && self->json)
        ok = print_json(json_pack("{s:s, s:I, s:f}", "path", target, "weights_bytes", (json_int_t)self->bytes,
                                  "peak_memory", (double)system_peak_memory() / 1e9));
    else if (ok)
        fprintf(stderr, "Wrote %s: %.3f GB of weights\n", target, (double)self->bytes / 1e9);
    free(target);
    return ok;
}

static bool convert(struct conversion *self)
{
    const yoke_convert_settings settings = {
        .size = sizeof settings,
        .model = self->source,
        .output = self->target,
        .adapter_path = self->adapter,
        .quantize = self->quantize ? self->format : NULL,
        .quantize_except = self->exceptions,
        .mixed_bits = self->recipe ? self->recipe[strlen("mixed_N_")] - '0' : 0,
        .modelopt = strcmp(self->dialect, "modelopt") == 0,
        .dequantize = self->dequantize,
        .dtype = self->dtype,
        .on_download = show_download,
        .on_progress = show_progress,
        .on_warning = show_warning,
        .context = self,
    };
    if (yoke_convert(&settings))
        return report(self);
    return yoke_error_code() == YOKE_EXISTS &&
           failure("%s; remove it, or choose another %s", error_message(), self->target_flag);
}

int run_conversion(struct conversion *self, struct usage usage, int argc, char **argv)
{
    self->mode = "affine";
    self->dialect = "mlx";
    const struct flag shared[] = {
        {"-q, --quantize", NULL, "Quantise every wider matrix but routers", .on = &self->quantize},
        {"--q-mode", "affine|nvfp4|mxfp4|mxfp8", "The format (default affine)", .text = &self->mode},
        {"--q-bits", "N", "For affine: 2, 3, 4, 5, 6 or 8 (default 4)", .integer = &self->bits, .least = 1,
         .most = 32},
        {"--q-group-size", "N", "For affine: 32, 64 or 128 (default 64)", .integer = &self->group, .least = 1,
         .most = 1024},
        {"--quant-predicate", "mixed_2_6|mixed_3_4|mixed_3_6|mixed_4_6",
         "The first number of bits, and the second where it matters most", .text = &self->recipe},
        {"--quantize-except", "PATTERN[=FORMAT],...",
         "Leave the matrices with PATTERN in their names as stored, or give them FORMAT",
         .text = &self->exceptions},
        {"--dialect", "mlx|modelopt", "ModelOpt's gives NVFP4 a tensor scale (default mlx)",
         .text = &self->dialect},
        {"--dtype", "float16|bfloat16|float32", "For what stays in floats (default: as stored)",
         .text = &self->dtype},
        {"-d, --dequantize", NULL, "Write floats", .on = &self->dequantize},
        {"--json", NULL, "Print one object with the size and peak memory", .on = &self->json},
        {0},
    };
    usage.tables = (const struct flag *[]){usage.tables[0], shared, NULL};
    int status = parse_flags(&usage, argc, argv);
    if (status != KEEP_GOING)
        return status;
    if (!self->source || !*self->target)
        return usage_error(usage.command, "%s is required, and %s cannot be empty", self->source_flag,
                           self->target_flag);
    if (self->quantize && self->dequantize)
        return usage_error(usage.command, "choose -q or -d, not both");
    if (!self->quantize && (self->bits || self->group || self->recipe || strcmp(self->mode, "affine") != 0))
        return usage_error(usage.command, "the flags that choose a format need -q");
    if (!name_format(self))
        return usage_error(usage.command, "%s", error_message());
    return convert(self) ? EXIT_SUCCESS : report_failure();
}
