#include "models/locate.h"

#include <stdlib.h>

#include "models/gguf/gguf.h"

char *model_locate(const char *name, enum hub_files files, struct store **store, hub_progress *progress,
                   void *context)
{
    char *folder = hub_open(name, files, store, progress, context);
    if (!*store || !(*store)->is_gguf)
        return folder;
    free(folder);
    if (!(folder = gguf_write_companions(*store, files == HUB_TEXT)))
        store_forget_headers(*store);
    if (!folder || files == HUB_TEXT) {
        store_close(*store);
        *store = NULL;
    }
    return folder;
}
