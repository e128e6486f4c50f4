#include "device/gpu/metal/objc.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/symbols.h"
#include "base/system.h"

struct objc_runtime objc;
static char load_error[ERROR_CAPACITY]; /* empty if all is loaded */
static bool has_metal;

/* A handle also finds the symbols of the libraries that it depends on, libobjc's among them. */
static bool load_libraries(void)
{
    static const struct symbol symbols[] = {{"objc_msgSend", &objc.send},
                                            {"objc_getClass", &objc.find_class},
                                            {"sel_registerName", &objc.register_name},
                                            {"objc_autoreleasePoolPush", &objc.push_pool},
                                            {"objc_autoreleasePoolPop", &objc.pop_pool},
                                            {"MTLCreateSystemDefaultDevice", &objc.create_device}};
    static const char *const frameworks[] = {SYSTEM_METAL_LIBRARIES};
    const char *given = getenv("YOKE_METAL_LIBRARY"), *path = NULL;
    const char *const *paths = given && *given ? (const char *[]){given, NULL} : frameworks;
    void *library = NULL;
    for (has_metal = *paths; *paths; paths++)
        if (!(library = dlopen(path = *paths, RTLD_NOW | RTLD_LOCAL)))
            return failure("%s", dlerror());
    return library ? symbols_find(library, path, symbols, COUNT_OF(symbols))
                   : failure("this system has no Metal");
}

static void load(void)
{
    if (!load_libraries()) {
        error_copy(load_error);
        return;
    }
#define REGISTER(name, selector, result, parameters) objc.selectors.name = objc.register_name(selector);
    METAL_MESSAGES(REGISTER)
    /* Otherwise macOS ends a command buffer that keeps the screen waiting, as a long prefill does. */
    setenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1", 0);
}

bool objc_load(bool *present)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    *present = has_metal;
    return !*load_error || failure("%s", load_error);
}

objc_id objc_new(const char *class_name)
{
    return SEND(SEND(objc.find_class(class_name), alloc), init);
}

objc_id objc_string(const char *text)
{
    return SEND_WITH(objc.find_class("NSString"), string_with, text, METAL_UTF8_STRING_ENCODING);
}

const char *objc_text(objc_id string)
{
    const char *text = SEND(string, utf8);
    return text ? text : "";
}

/* A compiler's log may start with many warnings. */
bool objc_failure(const char *action, objc_id error)
{
    const char *text = objc_text(SEND(error, description)), *first = strstr(text, "error: ");
    text = first ? first : *text ? text : "it gives no reason";
    return failure("Metal cannot %s: %.*s", action, (int)smaller(strcspn(text, "\n"), 300), text);
}
