#include "base/installation.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"

/* NULL if this code is in the program. */
static const char *library_path(void)
{
    static const char anchor;
    Dl_info info;
    const char *name = dladdr(&anchor, &info) && info.dli_fname ? strrchr(info.dli_fname, '/') : NULL;
    return name && text_starts_with(name, "/libyoke") ? info.dli_fname : NULL;
}

char *installation_folder(void)
{
    char *path = library_path() ? format_text("%s", library_path()) : system_program_path();
    char *slash = path ? strrchr(path, '/') : NULL;
    if (slash)
        *slash = '\0';
    return path;
}

/* From the library: in a build, in a prefix, and in Debian's folder for one architecture. */
char *installation_program(void)
{
    static const char *const places[] = {"yoke", "../bin/yoke", "../../bin/yoke"};
    const char *given = getenv("YOKE_PROGRAM");
    if (given && *given)
        return format_text("%s", given);
    if (!library_path())
        return system_program_path();
    char *folder = installation_folder(), *program = NULL;
    for (size_t i = 0; folder && !program && i < COUNT_OF(places); i++) {
        if (!(program = format_text("%s/%s", folder, places[i])))
            break;
        if (access(program, X_OK) == 0)
            continue;
        free(program);
        program = NULL;
        error_set("the program yoke is not installed with the library in %s; name it in YOKE_PROGRAM",
                  folder);
    }
    free(folder);
    return program;
}
