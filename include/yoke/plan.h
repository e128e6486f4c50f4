/* Says whether a model fits, how ranks would split it and how fast it should run, as `yoke plan` does. It
 * downloads no weights. Errors and settings work as in yoke.h. */
#ifndef YOKE_PLAN_H
#define YOKE_PLAN_H

#include "yoke/yoke.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct yoke_plan_settings {
    size_t size;
    /* Named machines, such as "2xm5-ultra-512,dgx-spark", or a JSON file. NULL measures the job's own ranks.
     */
    const char *machines;
    const char *link; /* between named machines: "tb5", "10gbe" or "1gbe". NULL is the best that they have */
    const size_t *memory_limits; /* in place of the named machines' memory: one for all, or one for each */
    size_t memory_limit_count;
} yoke_plan_settings;

YOKE_API void yoke_plan_defaults(yoke_plan_settings *settings, size_t size);

/* Every rank calls it. Rank 0 gets the JSON object that `yoke plan --json` prints, also if the model does not
 * fit, and the others get an empty one. Release it with yoke_free. */
YOKE_API char *yoke_plan(const yoke_load_settings *model, const yoke_plan_settings *settings);

#ifdef __cplusplus
}
#endif

#endif
