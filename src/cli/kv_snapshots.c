#include "cli/kv_snapshots.h"

#include <stdlib.h>
#include <unistd.h>

static bool keep(struct bookmarks *bookmarks, yoke_model *model, const char *path)
{
    struct scheduler *scheduler = &model->scheduler;
    bool ok =
        prompt_file_save(path, "", &model->settings, scheduler, &scheduler->sequences[bookmarks->count]) &&
        prompt_file_open(&bookmarks->files[bookmarks->count++], path);
    unlink(path);
    return ok;
}

bool bookmarks_set(struct bookmarks *bookmarks, yoke_model *model)
{
    bookmarks_free(bookmarks);
    if (!model->leader.cost.recurrent && !model->leader.cost.window)
        return true;
    const char *temporary = getenv("TMPDIR");
    char *folder = format_text("%s/yoke-XXXXXX", temporary && *temporary ? temporary : "/tmp"), *path = NULL;
    bool made = folder && (mkdtemp(folder) || system_failure("cannot create %s", folder));
    bool ok = made && (path = format_text("%s/cache", folder));
    while (ok && bookmarks->count < model->scheduler.sequence_count)
        ok = keep(bookmarks, model, path);
    if (made)
        rmdir(folder);
    free(path);
    free(folder);
    return ok || failure_within("cannot keep the cache for later trials");
}

bool bookmarks_return(const struct bookmarks *bookmarks, yoke_model *model)
{
    struct scheduler *scheduler = &model->scheduler;
    for (size_t i = 0; i < bookmarks->count; i++) {
        const struct prompt_file *file = &bookmarks->files[i];
        struct sequence *sequence = &scheduler->sequences[i];
        if (scheduler_reusable(scheduler, sequence, file->tokens, file->token_count) < file->token_count &&
            !prompt_file_restore(file, scheduler, sequence))
            return false;
    }
    return true;
}

void bookmarks_free(struct bookmarks *bookmarks)
{
    while (bookmarks->count)
        prompt_file_close(&bookmarks->files[--bookmarks->count]);
}
