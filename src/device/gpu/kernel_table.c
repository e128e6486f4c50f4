#include "device/gpu/kernel_table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/gpu/embedded.h"
#include "device/sampling.h"
#include "graph/step.h"

struct kernel_entry *kernel_table_add(struct kernel_table *table, const char *name,
                                      const struct buffer *defines, const unsigned char *const *files)
{
    if (defines && defines->failed)
        return NULL;
    struct buffer text = {0};
    buffer_print(&text, "#define ENTRY_%s\n", name);
    define(&text, "PAGE_TOKENS", PAGE_TOKENS);
    define(&text, "HEAD_ROWS", HEAD_ROWS);
    buffer_print(&text, "%s%s", defines && defines->data ? defines->data : "", common_h);
    for (; *files; files++)
        buffer_append_text(&text, (const char *)*files);
    struct kernel_entry *entry = text.failed ? NULL : table->first;
    while (entry && strcmp(entry->text, text.data) != 0)
        entry = entry->next;
    if (entry || text.failed || !(entry = allocate(1, sizeof *entry))) {
        buffer_free(&text);
        return entry;
    }
    *entry = (struct kernel_entry){.text = text.data, .next = table->first};
    snprintf(entry->name, sizeof entry->name, "%s", name);
    return table->first = entry;
}

struct compilation {
    struct gpu_runtime *runtime;
    struct watchdog *watchdog;
    struct kernel_entry **entries;
};

static bool compile_entry(void *context, size_t index, size_t thread)
{
    (void)thread;
    const struct compilation *work = context;
    struct kernel_entry *entry = work->entries[index];
    entry->kernel = work->runtime->calls->compile(work->runtime, entry->name, entry->text);
    return entry->kernel ? watchdog_advance(work->watchdog)
                         : failure_within("cannot compile the kernel %s", entry->name);
}

bool kernel_table_compile(struct kernel_table *table, struct gpu_runtime *runtime, struct pool *pool,
                          struct watchdog *watchdog)
{
    struct compilation work = {runtime, watchdog, NULL};
    size_t count = 0, capacity = 0;
    bool ok = true;
    for (struct kernel_entry *entry = table->first; ok && entry; entry = entry->next)
        if (!entry->kernel && (ok = reserve(&work.entries, &capacity, count + 1, sizeof *work.entries)))
            work.entries[count++] = entry;
    ok = ok && (count == 0 || pool_try(pool, count, compile_entry, &work));
    free(work.entries);
    return ok;
}

void kernel_table_drop_failed(struct kernel_table *table)
{
    for (struct kernel_entry **place = &table->first, *entry; (entry = *place);) {
        if (entry->kernel) {
            place = &entry->next;
            continue;
        }
        *place = entry->next;
        free(entry->text);
        free(entry);
    }
}

void kernel_table_free(struct kernel_table *table)
{
    for (struct kernel_entry *entry; (entry = table->first); free(entry)) {
        table->first = entry->next;
        free(entry->text);
    }
}
