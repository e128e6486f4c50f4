#include "cli/convert_common.h"

#include <fnmatch.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/folder.h"
#include "base/json.h"
#include "base/system.h"
#include "cli/oom_handler.h"
#include "cli/output.h"
#include "hub/hub.h"
#include "models/export_config.h"
#include "weights/export.h"

static volatile sig_atomic_t stopped;

static void stop(int number)
{
    stopped = number;
}

static bool show_progress(void *context, uint64_t done, uint64_t total)
{
    ((struct conversion *)context)->bytes = total;
    show_transfer("Writing", "the weights", done, total);
    return !stopped || failure("interrupted; nothing was written");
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

/* mlx-lm's recipes give more bits to the head, and to two matrices of the outer layers and every third. Its
 * Muse casts activations to the type that the head is stored in, and joins v_proj with its neighbours. */
static bool add_exceptions(const struct conversion *self, struct model *model)
{
    bool muse = model->family == &MUSE_SPARK;
    struct buffer text = {0};
    if (self->exceptions)
        buffer_print(&text, ",%s", self->exceptions);
    if (muse && self->quantize)
        buffer_print(&text, ",lm_head");
    if (self->recipe) {
        char high[32];
        snprintf(high, sizeof high, "affine%c%s", self->recipe[strlen("mixed_N_")],
                 strchr(self->format, 'g'));
        buffer_print(&text, ",lm_head=%s", high);
        for (size_t i = 0, layers = model->decoder.layers; i < layers; i++) {
            if (i >= layers / 8 && i < 7 * layers / 8 && (i - layers / 8) % 3 != 2)
                continue;
            buffer_print(&text, ",layers.%zu.*down_proj=%s", i, high);
            if (!muse)
                buffer_print(&text, ",layers.%zu.*v_proj=%s", i, high);
        }
    }
    bool ok = !text.failed &&
              (!self->quantize || quant_policy_parse(&model->checkpoint.policy, &model->checkpoint.arena,
                                                     self->format, text.size ? text.data + 1 : NULL));
    buffer_free(&text);
    return ok;
}

struct copying {
    const char *target;
    size_t source_length;
};

static bool copy_companion(void *context, const char *path, const char *name)
{
    const struct copying *copying = context;
    const char *within = path + copying->source_length + 1;
    if (strcmp(within, "additional_chat_templates") == 0)
        return folder_visit(path, "*", copy_companion, context);
    bool wanted = false;
    for (const char *const *pattern = HUB_COMPANION_FILES; *pattern; pattern++)
        wanted |= *name != '.' && fnmatch(*pattern, within, FNM_PATHNAME) == 0;
    if (!wanted || !file_exists(path))
        return true;
    char *target = format_text("%s/%s", copying->target, within);
    struct buffer text = {0};
    bool ok = target && parent_create(target) && file_read_text(path, 1 << 30, &text) &&
              file_write(target, text.data, text.size);
    buffer_free(&text);
    free(target);
    return ok;
}

static bool write_config(const struct conversion *self, const struct model *model, json_t *quantization,
                         const char *folder)
{
    json_t *config = model_export_config(model, quantization, self->dtype, strcmp(self->dialect, "mlx") == 0);
    bool ok = json_write(folder, "config.json", config);
    json_decref(config);
    return ok;
}

static void remove_folder(void *folder)
{
    temporary_close(folder, NULL);
}

/* The folder is made under another name, and its config last, so that not even a crash leaves a seeming
 * model. */
static bool write_model(struct conversion *self, struct model *model, const char *target)
{
    const char *source = model->checkpoint.folder;
    struct temporary folder;
    signal(SIGINT, stop);
    signal(SIGTERM, stop);
    if (!parent_create(target) || !temporary_folder_create(&folder, target))
        return false;
    oom_set_cleanup(remove_folder, &folder);
    json_t *quantization = json_new_object();
    struct export_settings settings = {
        .folder = folder.path,
        .modelopt = strcmp(self->dialect, "modelopt") == 0,
        .mlx_root = model->mlx_root,
        .dequantize = self->dequantize,
        .dtype = self->dtype ? dtype_of_torch(self->dtype) : DTYPE_OTHER,
        .pool = pool_create(smaller(system_cores(), 32)),
        .progress = show_progress,
        .context = self,
    };
    bool ok = settings.pool &&
              folder_visit(source, "*", copy_companion, &(struct copying){folder.path, strlen(source)}) &&
              export_checkpoint(&model->checkpoint, &settings, quantization) &&
              show_progress(self, self->bytes, self->bytes) &&
              write_config(self, model, quantization, folder.path);
    oom_set_cleanup(NULL, NULL);
    ok = temporary_close(&folder, ok ? target : NULL);
    pool_free(settings.pool);
    json_decref(quantization);
    return ok;
}

static bool convert(struct conversion *self)
{
    size_t length = strlen(self->target);
    while (length > 1 && self->target[length - 1] == '/')
        length--;
    char *target = format_text("%.*s", (int)length, self->target), *folder = NULL;
    struct stat status;
    struct adapter *adapter = NULL;
    struct model *model = NULL;
    bool ok =
        target &&
        (lstat(target, &status) != 0 ||
         failure("%s exists already; remove it, or choose another %s", target, self->target_flag)) &&
        (!self->adapter || (adapter = adapter_open(self->adapter))) &&
        (!adapter || !adapter->full || strcmp(self->dialect, "mlx") == 0 ||
         failure("a full adapter fuses only into --dialect mlx; convert that")) &&
        (folder = hub_resolve(self->source, HUB_COPY, show_download, NULL)) &&
        (model = model_open(&(struct model_source){folder, .quantize = self->quantize ? self->format : NULL,
                                                   .exceptions = self->exceptions, .adapter = adapter})) &&
        add_exceptions(self, model) && write_model(self, model, target);
    if (ok && model->warning)
        fprintf(stderr, "yoke: warning: %s\n", model->warning);
    if (ok && self->json)
        ok = print_json(json_pack("{s:s, s:I, s:f}", "path", target, "weights_bytes", (json_int_t)self->bytes,
                                  "peak_memory", (double)system_peak_memory() / 1e9));
    else if (ok)
        fprintf(stderr, "Wrote %s: %.3f GB of weights\n", target, (double)self->bytes / 1e9);
    model_close(model);
    adapter_close(adapter);
    free(folder);
    free(target);
    return ok;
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
