#include "yoke/convert.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "api/model.h"
#include "base/folder.h"
#include "base/json.h"
#include "base/oom.h"
#include "base/system.h"
#include "hub/hub.h"
#include "models/export_config.h"
#include "models/mtp.h"
#include "weights/export.h"
#include "weights/export_verbatim.h"

void yoke_convert_defaults(yoke_convert_settings *settings, size_t size)
{
    memset(settings, 0, size);
    settings->size = size;
}

struct convert_progress {
    const yoke_convert_settings *settings;
    uint64_t total;
};

static bool report_progress(void *context, uint64_t done, uint64_t total)
{
    struct convert_progress *progress = context;
    const yoke_convert_settings *settings = progress->settings;
    progress->total = total;
    return !settings->on_progress || settings->on_progress(settings->context, done, total) ||
           failure_as(YOKE_CANCELLED, "interrupted; nothing was written");
}

/* mlx-lm's recipes give more bits to the head, and to two matrices of the outer layers and every third. Its
 * Muse casts activations to the type that the head is stored in, and joins v_proj with its neighbours. */
static bool add_exceptions(const yoke_convert_settings *self, struct model *model)
{
    bool muse = model->family == &MUSE_SPARK;
    struct buffer text = {0};
    if (self->quantize_except)
        buffer_print(&text, ",%s", self->quantize_except);
    if (muse && self->quantize)
        buffer_print(&text, ",lm_head");
    if (self->mixed_bits) {
        char high[32];
        const char *group = strchr(self->quantize, 'g');
        snprintf(high, sizeof high, "affine%zu%s", self->mixed_bits, group ? group : "");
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
                                                     self->quantize, text.size ? text.data + 1 : NULL));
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
    bool is_module = fnmatch("[0-9]_*", within, FNM_PATHNAME) == 0 && folder_exists(path);
    if (is_module || strcmp(within, "additional_chat_templates") == 0)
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

static bool write_config(const yoke_convert_settings *self, const struct model *model, json_t *quantization,
                         const char *folder)
{
    json_t *config = model_export_config(model, quantization, self->dtype, !self->modelopt);
    bool ok = json_write(folder, "config.json", config);
    json_decref(config);
    return ok;
}

static void remove_folder(void *folder)
{
    temporary_close(folder, NULL);
}

static bool copy_any_tower(const struct model *model, const char *folder)
{
    if (!model_has_tower_tensors(model))
        return true;
    char *path = format_text("%s/" HUB_VISION_FILE, folder);
    bool ok = path && export_verbatim(&model->checkpoint.tensors, model->tower_family->tensors, path);
    free(path);
    return ok;
}

/* The folder is made under another name, and its config last, so that not even a crash leaves a seeming
 * model. */
static bool write_model(const yoke_convert_settings *self, struct model *model, const char *target)
{
    const char *source = model->checkpoint.folder;
    struct temporary folder;
    struct convert_progress progress = {.settings = self};
    if (!report_progress(&progress, 0, 0) || !parent_create(target) ||
        !temporary_folder_create(&folder, target))
        return false;
    oom_set_cleanup(remove_folder, &folder);
    json_t *quantization = json_new_object();
    struct export_settings settings = {
        .folder = folder.path,
        .modelopt = self->modelopt,
        .mlx_root = model->mlx_root,
        .shifts_norms = model->family->mlx_shifts_norms && !self->modelopt,
        .dequantize = self->dequantize,
        .last_weight = model->last_weight,
        .last_vector = model->last_vector,
        .dtype = self->dtype ? dtype_of_torch(self->dtype) : DTYPE_OTHER,
        .pool = pool_create(smaller(system_cores(), 32)),
        .progress = report_progress,
        .context = &progress,
    };
    bool ok = settings.pool && model_add_any_mtp(model) &&
              folder_visit(source, "*", copy_companion, &(struct copying){folder.path, strlen(source)}) &&
              export_checkpoint(&model->checkpoint, &settings, quantization) &&
              copy_any_tower(model, folder.path) &&
              report_progress(&progress, progress.total, progress.total) &&
              write_config(self, model, quantization, folder.path);
    oom_set_cleanup(NULL, NULL);
    ok = temporary_close(&folder, ok ? target : NULL);
    pool_free(settings.pool);
    json_decref(quantization);
    return ok;
}

static bool check_settings(const yoke_convert_settings *self)
{
    const char *quantize = self->quantize ? self->quantize : "";
    if (!self->model || !self->output || !*self->output)
        return failure_as(YOKE_INVALID, "model and output are required");
    if (self->quantize && self->dequantize)
        return failure_as(YOKE_INVALID, "quantize contradicts dequantize");
    if (self->mixed_bits && strncmp(quantize, "affine", strlen("affine")) != 0)
        return failure_as(YOKE_INVALID, "mixed_bits needs an affine format in quantize");
    if (self->modelopt && strcmp(quantize, "nvfp4") != 0)
        return failure_as(YOKE_INVALID, "modelopt needs nvfp4 in quantize");
    return !self->dtype || dtype_of_torch(self->dtype) != DTYPE_OTHER ||
           failure_as(YOKE_INVALID, "dtype must be float16, bfloat16 or float32");
}

static bool convert(const yoke_convert_settings *self, const char *target, struct adapter *adapter)
{
    if (adapter && adapter->full && self->modelopt)
        return failure_as(YOKE_INVALID, "a full adapter fuses only into MLX's layout; convert that");
    char *folder = hub_resolve(self->model, HUB_COPY, self->on_download, self->context);
    struct model *model =
        folder ? model_open(&(struct model_source){folder, .quantize = self->quantize,
                                                   .exceptions = self->quantize_except, .adapter = adapter})
               : NULL;
    bool ok = model && add_exceptions(self, model) && write_model(self, model, target);
    if (ok && model->warning && self->on_warning)
        self->on_warning(self->context, model->warning);
    model_close(model);
    free(folder);
    return ok;
}

bool yoke_convert(const yoke_convert_settings *given)
{
    yoke_convert_settings settings;
    yoke_convert_defaults(&settings, sizeof settings);
    if (!api_adopt(&settings, sizeof settings, given) || !check_settings(&settings))
        return false;
    char *target = path_without_end_slashes(settings.output);
    struct adapter *adapter = NULL;
    bool ok =
        target &&
        (lstat(target, &(struct stat){0}) != 0 || failure_as(YOKE_EXISTS, "%s exists already", target)) &&
        (!settings.adapter_path || (adapter = adapter_open(settings.adapter_path))) &&
        convert(&settings, target, adapter);
    adapter_close(adapter);
    free(target);
    return ok;
}
