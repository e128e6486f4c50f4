/* Unit tests that run in an empty folder of their own. */
#pragma once

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "unit.h"

#define unit_test_in_folder(test) cmocka_unit_test_setup_teardown(test, enter_folder, remove_folder)

static inline int enter_folder(void **state)
{
    char *folder = *state = format_text("/tmp/yoke-XXXXXX");
    return folder && mkdtemp(folder) ? chdir(folder) : -1;
}

static inline int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static inline int remove_folder(void **state)
{
    int status = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return status;
}

/* Writes the file whose path the format gives, and makes the folders in that path. */
PRINTF_LIKE(2) static inline void put_file(const char *text, const char *format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);
    char *slash = strrchr(path, '/');
    *slash = '\0';
    assert_ok(folder_create(path));
    *slash = '/';
    assert_ok(file_write(path, text, strlen(text)));
}
