/* Objects, messages, autorelease pools, and what is needed of Foundation. */
#include "shim.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

EXPORTED objc_id objc_getClass(const char *name);
EXPORTED objc_sel sel_registerName(const char *name);
EXPORTED void *objc_autoreleasePoolPush(void);
EXPORTED void objc_autoreleasePoolPop(void *pool);
void (*find_method(objc_id receiver, objc_sel selector))(void);

static _Atomic(objc_id) all_objects;

void violation(const char *format, ...)
{
    char rule[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rule, sizeof rule, format, arguments);
    va_end(arguments);
    fprintf(stderr, "Metal shim: %s\n", rule);
    abort();
}

long setting(const char *variable, long usual)
{
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : usual;
}

bool quirk(const char *name)
{
    const char *quirks = getenv("METAL_SHIM_QUIRKS");
    return quirks && strstr(quirks, name);
}

objc_id object_create(const struct objc_class *class)
{
    objc_id object = allocate(1, class->size);
    require(object, "out of memory");
    object->class = class;
    object->references = 1;
    object->next = atomic_exchange(&all_objects, object);
    return object;
}

objc_id object_retain(objc_id object)
{
    object->references++;
    return object;
}

void object_release(objc_id object)
{
    if (--object->references == 0 && object->class->destroy)
        object->class->destroy(object);
}

void *object_as(objc_id object, const struct objc_class *class)
{
    require(object && object->class == class, "an argument is no %s", class->name);
    require(object->references > 0, "a %s is used after its release", class->name);
    return object;
}

__attribute__((destructor)) static void find_leaks(void)
{
    for (objc_id object = all_objects; object; object = object->next)
        require(object->references == 0, "a %s has leaked", object->class->name);
}

struct autorelease_pool {
    struct autorelease_pool *outer;
    objc_id *objects;
    size_t count, capacity;
};

static _Thread_local struct autorelease_pool *innermost;

void *objc_autoreleasePoolPush(void)
{
    struct autorelease_pool *pool = allocate(1, sizeof *pool);
    pool->outer = innermost;
    return innermost = pool;
}

void objc_autoreleasePoolPop(void *pool)
{
    require(pool && pool == innermost, "autorelease pools are popped in order, on their own thread");
    for (size_t i = 0; i < innermost->count; i++)
        object_release(innermost->objects[i]);
    free(innermost->objects);
    innermost = innermost->outer;
    free(pool);
}

objc_id object_autorelease(objc_id object)
{
    struct autorelease_pool *pool = innermost;
    require(pool, "a %s has leaked, for lack of an autorelease pool", object->class->name);
    require(reserve(&pool->objects, &pool->capacity, pool->count + 1, sizeof object), "out of memory");
    return pool->objects[pool->count++] = object;
}

/* Strings and errors are both a text. */
struct shim_text {
    struct objc_object object;
    char *text;
};

static void destroy_text(objc_id object)
{
    free(((struct shim_text *)object)->text);
}

static const char *utf8(objc_id self, objc_sel selector)
{
    (void)selector;
    return ((struct shim_text *)self)->text;
}

static objc_id describe_error(objc_id self, objc_sel selector)
{
    return string_create(utf8(self, selector));
}

static const struct objc_class STRING_CLASS = {
    "NSString", (const struct objc_method[]){{METHOD(utf8, "UTF8String", utf8)}, {0}},
    sizeof(struct shim_text), destroy_text};
static const struct objc_class ERROR_CLASS = {
    "NSError",
    (const struct objc_method[]){{METHOD(description, "localizedDescription", describe_error)}, {0}},
    sizeof(struct shim_text), destroy_text};

static objc_id text_create(const struct objc_class *class, const char *text)
{
    objc_id object = object_create(class);
    ((struct shim_text *)object)->text = format_text("%s", text);
    return object_autorelease(object);
}

objc_id string_create(const char *text)
{
    return text_create(&STRING_CLASS, text);
}

objc_id error_create(const char *text)
{
    return text_create(&ERROR_CLASS, text);
}

const char *string_text(objc_id string)
{
    return utf8(object_as(string, &STRING_CLASS), NULL);
}

static objc_id system_version(objc_id self, objc_sel selector)
{
    (void)self, (void)selector;
    char *text =
        format_text("Version 26.2 (%s)", getenv("METAL_SHIM_QUIRKS") ? getenv("METAL_SHIM_QUIRKS") : "");
    objc_id string = string_create(text);
    free(text);
    return string;
}

static const struct objc_class PROCESS_CLASS = {
    "NSProcessInfo",
    (const struct objc_method[]){{METHOD(system_version, "operatingSystemVersionString", system_version)},
                                 {0}},
    .size = sizeof(struct objc_object)};

/* A class is an object too. */
struct class_object {
    struct objc_object object;
    const struct objc_class *instances;
};

static objc_id allocate_instance(objc_id self, objc_sel selector)
{
    (void)selector;
    return object_create(((struct class_object *)self)->instances);
}

static objc_id process_info(objc_id self, objc_sel selector)
{
    return object_autorelease(allocate_instance(self, selector));
}

static objc_id string_with(objc_id self, objc_sel selector, const char *text, uint64_t encoding)
{
    (void)self, (void)selector;
    require(text && encoding == 4, "a string is made from UTF-8");
    return string_create(text);
}

objc_id objc_getClass(const char *name)
{
    static const struct objc_method plain[] = {{METHOD(alloc, "alloc", allocate_instance)}, {0}},
                                    string[] = {{METHOD(string_with,
                                                        "stringWithCString:encoding:", string_with)},
                                                {0}},
                                    process[] = {{METHOD(process_info, "processInfo", process_info)}, {0}};
    static const struct objc_class metaclasses[] = {
        {"class", .methods = plain}, {"class", .methods = string}, {"class", .methods = process}};
    static struct class_object classes[] = {{{metaclasses, .references = 1}, &OPTIONS_CLASS},
                                            {{metaclasses, .references = 1}, &DESCRIPTOR_CLASS},
                                            {{metaclasses + 1, .references = 1}, &STRING_CLASS},
                                            {{metaclasses + 2, .references = 1}, &PROCESS_CLASS}};
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        if (strcmp(name, classes[i].instances->name) == 0)
            return &classes[i].object;
    violation("there is no class %s", name);
}

/* A selector is its text, which yoke never frees. */
objc_sel sel_registerName(const char *name)
{
    return (objc_sel)name;
}

static objc_id identity(objc_id self, objc_sel selector)
{
    (void)selector;
    return self;
}

static objc_id retain(objc_id self, objc_sel selector)
{
    return object_retain(identity(self, selector));
}

static void release(objc_id self, objc_sel selector)
{
    object_release(identity(self, selector));
}

static const struct objc_method *search(const struct objc_method *method, objc_sel selector)
{
    for (; method->selector; method++)
        if (strcmp(method->selector, (const char *)selector) == 0 &&
            !(method->absent && quirk(method->absent)) && (!method->only || quirk(method->only)))
            return method;
    return NULL;
}

static bool responds_to(objc_id self, objc_sel selector, objc_sel asked)
{
    return search(identity(self, selector)->class->methods, asked);
}

static objc_id answer_nil(void)
{
    return NULL;
}

void (*find_method(objc_id receiver, objc_sel selector))(void)
{
    static const struct objc_method of_any[] = {{METHOD(init, "init", identity)},
                                                {METHOD(retain, "retain", retain)},
                                                {METHOD(release, "release", release)},
                                                {METHOD(responds_to, "respondsToSelector:", responds_to)},
                                                {0}};
    if (!receiver)
        return (void (*)(void))answer_nil;
    const struct objc_method *method = search(receiver->class->methods, selector);
    method = method ? method : search(of_any, selector);
    require(receiver->references > 0, "a %s is used after its release", receiver->class->name);
    require(method, "%s is an unknown selector to a %s", (const char *)selector, receiver->class->name);
    require(method->fits, "%s is sent with the wrong signature", (const char *)selector);
    return method->function;
}

/* As Apple's, it leaves the registers and the stack as the caller set them. */
/* clang-format off */
__asm__(".text\n.globl objc_msgSend\n.type objc_msgSend, @function\nobjc_msgSend:\n"
        "push %rdi\npush %rsi\npush %rdx\npush %rcx\npush %r8\npush %r9\npush %rax\n"
        "call find_method\nmov %rax, %r11\n"
        "pop %rax\npop %r9\npop %r8\npop %rcx\npop %rdx\npop %rsi\npop %rdi\njmp *%r11\n");
/* clang-format on */
