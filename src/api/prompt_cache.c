#include "api/prompt_cache.h"

#include <stdlib.h>

void yoke_cache_defaults(yoke_cache_settings *settings, size_t size)
{
    memset(settings, 0, size);
    settings->size = size;
}

bool yoke_cache_prompt(yoke_model *model, const int32_t *tokens, size_t count,
                       const yoke_cache_settings *given)
{
    struct scheduler *scheduler = &model->scheduler;
    yoke_cache_settings settings;
    yoke_cache_defaults(&settings, sizeof settings);
    if (!api_adopt(&settings, sizeof settings, given) || !api_leads(model))
        return false;
    if (!settings.path || count == 0)
        return failure("%s", settings.path ? "the prompt is empty" : "no file was named for the cache");
    if (!kv_file_probe(settings.path) ||
        !scheduler_submit(scheduler, scheduler->sequences, api_prompt(model, tokens, count), count))
        return false;
    atomic_store(&scheduler->interrupted, false);
    scheduler->on_progress = settings.on_progress;
    scheduler->progress_context = settings.context;
    bool ok = scheduler_run(scheduler);
    scheduler->on_progress = NULL;
    return ok && (!atomic_load(&scheduler->interrupted) || failure("interrupted")) &&
           kv_file_save(settings.path, settings.note ? settings.note : "", &model->settings, scheduler,
                        scheduler->sequences);
}

yoke_prompt_cache *yoke_cache_open(const char *path)
{
    yoke_prompt_cache *cache = allocate(1, sizeof *cache);
    if (!cache || kv_file_open(&cache->file, path))
        return cache;
    yoke_cache_close(cache);
    return NULL;
}

void yoke_cache_close(yoke_prompt_cache *cache)
{
    if (cache)
        kv_file_close(&cache->file);
    free(cache);
}

const int32_t *yoke_cache_tokens(const yoke_prompt_cache *cache, size_t *count)
{
    *count = cache->file.token_count;
    return cache->file.tokens;
}

const char *yoke_cache_note(const yoke_prompt_cache *cache)
{
    return cache->file.note;
}

bool yoke_cache_restore(yoke_model *model, const yoke_prompt_cache *cache)
{
    struct scheduler *scheduler = &model->scheduler;
    if (!api_leads(model) || !kv_file_check(&cache->file, &model->settings, model->leader.worker.model))
        return false;
    if (cache->file.images.count)
        return failure("%s holds images, which only `yoke generate` and `yoke chat` go on from",
                       cache->file.path);
    for (size_t faults = 0; faults <= model->recovery.settings.restarts && scheduler_recover(scheduler);
         faults++) {
        if (kv_file_restore(&cache->file, scheduler, scheduler->sequences))
            return true;
        if (!scheduler->broken)
            break;
    }
    return false;
}
