/* Converts, quantises and fuses models, as `yoke convert` and `yoke fuse` do. It streams, so any model
 * converts in little memory. Errors and settings work as in yoke.h. */
#ifndef YOKE_CONVERT_H
#define YOKE_CONVERT_H

#include "yoke/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct yoke_convert_settings {
    size_t size;
    const char *model;        /* a folder, or a Hugging Face id */
    const char *output;       /* the folder to make. It appears whole or not at all, and replaces nothing */
    const char *adapter_path; /* an adapter to fuse into the weights, or NULL */
    const char *quantize;     /* as in yoke_load_settings; affine may name its group, as in "affine4g32" */
    const char *quantize_except; /* as in yoke_load_settings */
    size_t mixed_bits;           /* with affine: so many bits where mlx-lm's mixed recipes give more; or 0 */
    bool modelopt;               /* writes "nvfp4" in ModelOpt's layout, and not in MLX's */
    bool dequantize;
    const char *dtype; /* "float16", "bfloat16" or "float32", for what stays in floats; NULL keeps each */

    /* Any of these may be NULL. Returning false from the second ends the call with YOKE_CANCELLED. */
    void (*on_download)(void *context, const char *file, uint64_t done, uint64_t total);
    bool (*on_progress)(void *context, uint64_t done,
                        uint64_t total); /* bytes of the weights; both 0 at first */
    void (*on_warning)(void *context, const char *text);
    void *context;
} yoke_convert_settings;

YOKE_API void yoke_convert_defaults(yoke_convert_settings *settings, size_t size);
YOKE_API bool yoke_convert(const yoke_convert_settings *settings);

#ifdef __cplusplus
}
#endif

#endif
