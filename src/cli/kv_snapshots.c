#include "cli/kv_snapshots.h"

#include <stdlib.h>
#include <unistd.h>

static bool keep(struct kv_snapshots *kv_snapshots, yoke_model *model, const char *path)
{
    struct scheduler *scheduler = &model->scheduler;
    bool ok =
        kv_file_save(path, "", &model->settings, scheduler, &scheduler->sequences[kv_snapshots->count]) &&
        kv_file_open(&kv_snapshots->files[kv_snapshots->count++], path);
    unlink(path);
    return ok;
}

bool kv_snapshots_set(struct kv_snapshots *kv_snapshots, yoke_model *model)
{
    kv_snapshots_free(kv_snapshots);
    if (!model->leader.cost.recurrent && !model->leader.cost.window)
        return true;
    const char *temporary = getenv("TMPDIR");
    char *folder = format_text("%s/yoke-XXXXXX", temporary && *temporary ? temporary : "/tmp"), *path = NULL;
    bool made = folder && (mkdtemp(folder) || system_failure("cannot create %s", folder));
    bool ok = made && (path = format_text("%s/cache", folder));
    while (ok && kv_snapshots->count < model->scheduler.sequence_count)
        ok = keep(kv_snapshots, model, path);
    if (made)
        rmdir(folder);
    free(path);
    free(folder);
    return ok || failure_within("cannot keep the KV cache for later trials");
}

bool kv_snapshots_return(const struct kv_snapshots *kv_snapshots, yoke_model *model)
{
    struct scheduler *scheduler = &model->scheduler;
    for (size_t i = 0; i < kv_snapshots->count; i++) {
        const struct kv_file *file = &kv_snapshots->files[i];
        struct sequence *sequence = &scheduler->sequences[i];
        if (scheduler_reusable(scheduler, sequence, kv_file_prompt(file)) < file->token_count &&
            !kv_file_restore(file, scheduler, sequence))
            return false;
    }
    return true;
}

void kv_snapshots_free(struct kv_snapshots *kv_snapshots)
{
    while (kv_snapshots->count)
        kv_file_close(&kv_snapshots->files[--kv_snapshots->count]);
}
