/* Turns Metal source into a kernel for the emulator. Plain C++ has neither threadgroup variables nor the
 * attributes of a kernel's parameters, so those two are read from the text. */
#include "shim.h"

#include <dlfcn.h>
#include <stdio.h>

#include "base/file.h"
#include "device/gpu/embedded.h"
#include "device/gpu/emulator/host_compiler.h"

enum { VERSION_3_2 = 0x30002, VERSION_4_0 = 0x40000, SAFE_MATH = 0 };

struct shim_options {
    struct objc_object object;
    uint64_t version;
    bool is_safe;
};

static void set_language_version(objc_id self, objc_sel selector, uint64_t version)
{
    (void)selector;
    ((struct shim_options *)self)->version = version;
}

static void set_math_mode(objc_id self, objc_sel selector, int64_t mode)
{
    (void)selector;
    ((struct shim_options *)self)->is_safe = mode == SAFE_MATH;
}

static void set_math_functions(objc_id self, objc_sel selector, int64_t kind)
{
    (void)self, (void)selector;
    require(kind == 0 || kind == 1, "functions are fast or precise");
}

const struct objc_class OPTIONS_CLASS = {
    "MTLCompileOptions",
    (const struct objc_method[]){
        {METHOD(set_language_version, "setLanguageVersion:", set_language_version)},
        {METHOD(set_math_mode, "setMathMode:", set_math_mode)},
        {METHOD(set_math_functions, "setMathFloatingPointFunctions:", set_math_functions)},
        {0}},
    .size = sizeof(struct shim_options)};

static void replace(char **text, const char *old, const char *fresh)
{
    const char *place = strstr(*text, old);
    if (!place)
        return;
    char *changed = format_text("%.*s%s%s", (int)(place - *text), *text, fresh, place + strlen(old));
    require(changed, "out of memory");
    free(*text);
    *text = changed;
}

/* In the text, so that the kernel cache sees it change. */
static void include_header(char **text, const char *name)
{
    char *line = format_text("#include <%s>", name), *path = format_text("%s/%s", METAL_HEADERS, name);
    struct buffer header = {0};
    require(line && path && file_read_text(path, 1 << 20, &header), "cannot read %s", name);
    replace(text, line, header.data);
    buffer_free(&header);
    free(path);
    free(line);
}

/* Passes each parameter what its attribute asks for. Returns the buffers' indices as bits. */
static uint32_t write_entry(const char *source, const char *name, struct buffer *entry)
{
    static const char *const inputs[][2] = {
        {"threadgroup_position_in_grid]]", "uint3{block->index[0], block->index[1], block->index[2]}"},
        {"threads_per_threadgroup]]", "uint3{block->threads, 1, 1}"},
        {"thread_index_in_threadgroup]]", "running_thread()"}};
    buffer_print(
        entry,
        "\nconst void *%s_bindings[%d];\nstruct binding {\n    const void *memory;\n"
        "    template <typename T> UNCHECKED operator T *() { return (T *)memory; }\n"
        "    UNCHECKED operator const argument_words &() { return *(const argument_words "
        "*)running->arguments; }\n};\n"
        "extern \"C\" UNCHECKED void %s_entry(emulator_block *block)\n{\n    running = block;\n    %s(",
        name, MOST_BINDINGS, name, name);
    uint32_t declared = 0;
    const char *at = strstr(source, "kernel void name("), *end = at ? strstr(at, "\n\n") : NULL, *comma = "";
    for (; end && (at = strstr(at, "[[")) && at < end; at += 2, comma = ", ") {
        unsigned long index = strncmp(at, "[[buffer(", 9) == 0 ? strtoul(at + 9, NULL, 10) : SIZE_MAX;
        require(index == SIZE_MAX || index < MOST_BINDINGS, "a kernel has at most %d buffers", MOST_BINDINGS);
        if (index < MOST_BINDINGS) {
            buffer_print(entry, "%sbinding{%s_bindings[%lu]}", comma, name, index);
            declared |= 1u << index;
        }
        for (size_t i = 0; i < COUNT_OF(inputs); i++)
            if (strncmp(at + 2, inputs[i][0], strlen(inputs[i][0])) == 0)
                buffer_print(entry, "%s%s", comma, inputs[i][1]);
    }
    buffer_print(entry, ");\n}\n");
    return declared;
}

/* The emulator's declarations go after yoke's own, which they need, and before Metal's. */
static char *translate(const char *source, const char *name, uint32_t *declared)
{
    struct buffer entry = {0};
    *declared = write_entry(source, name, &entry);
    char *text = format_text("%s%s", source, entry.data);
    char *emulator =
        format_text("extern \"C\" {\ntypedef unsigned uint;\ntypedef unsigned long ulong;\n%s%s}\n"
                    "#include <metal_stdlib>",
                    emulator_abi_h, checks_prelude_h);
    require(text && emulator, "out of memory");
    replace(&text, "#include <metal_stdlib>", emulator);
    include_header(&text, "metal_stdlib");
    include_header(&text, "MetalPerformancePrimitives/MetalPerformancePrimitives.h");
    replace(&text, "threadgroup type name[count]",
            "type *name = (type *)shared_array(__COUNTER__, (count) * sizeof(type))");
    replace(&text, "[[max_total_threads_per_threadgroup(most_threads)]]",
            "extern \"C\" const uint name##_most_threads = most_threads;");
    if (quirk("other-lanes"))
        replace(&text, "row = LANE_ROW, column = 2 * LANE_QUAD", "row = LANE / 4, column = LANE % 4 * 2");
    if (quirk("other-tensors"))
        replace(&text, "group->right[column][i / 8 * 16 + row]", "group->right[row][i / 8 * 16 + column]");
    buffer_free(&entry);
    free(emulator);
    return text;
}

/* A library and a function are only their source, which is compiled with the pipeline. */
struct shim_source {
    struct objc_object object;
    char *text, *name;
    uint64_t version;
};

static void destroy_source(objc_id object)
{
    free(((struct shim_source *)object)->text);
    free(((struct shim_source *)object)->name);
}

static const struct objc_class FUNCTION_CLASS = {"MTLFunction", (const struct objc_method[]){{0}},
                                                 sizeof(struct shim_source), destroy_source};

static objc_id source_create(const struct objc_class *class, const char *text, const char *name,
                             uint64_t version)
{
    struct shim_source *source = (struct shim_source *)object_create(class);
    source->text = format_text("%s", text);
    source->name = format_text("%s", name);
    source->version = version;
    return &source->object;
}

static objc_id new_function(objc_id self, objc_sel selector, objc_id name)
{
    (void)selector;
    const struct shim_source *library = (struct shim_source *)self;
    return source_create(&FUNCTION_CLASS, library->text, string_text(name), library->version);
}

static const struct objc_class LIBRARY_CLASS = {
    "MTLLibrary",
    (const struct objc_method[]){{METHOD(new_function, "newFunctionWithName:", new_function)}, {0}},
    sizeof(struct shim_source), destroy_source};

/* Warnings set the error too. */
objc_id new_library(objc_id device, objc_sel selector, objc_id source, objc_id options, objc_id *error)
{
    (void)device, (void)selector;
    const struct shim_options *given = object_as(options, &OPTIONS_CLASS);
    const char *text = string_text(source);
    require(given->version == VERSION_3_2 || given->version == VERSION_4_0,
            "the language version must be pinned");
    require(given->is_safe, "fast maths assumes that there are no infinities");
    bool refuses = (quirk("no-internals") && strncmp(text, "#define SYSTEM_COHERENCE", 24) == 0) ||
                   (quirk("no-tensors") && strstr(text, "matmul2d<"));
    *error = error_create(refuses ? "source:1: warning: unused\nsource:2: error: unknown name\nmore"
                                  : "source:1: warning: unused");
    return refuses ? NULL : source_create(&LIBRARY_CLASS, text, "", given->version);
}

static uint64_t max_threads(objc_id self, objc_sel selector)
{
    (void)selector;
    return ((struct shim_pipeline *)self)->kernel->most_threads;
}

static uint64_t execution_width(objc_id self, objc_sel selector)
{
    (void)self, (void)selector;
    return WARP_LANES;
}

static void destroy_pipeline(objc_id object)
{
    host_kernel_free(((struct shim_pipeline *)object)->kernel);
}

const struct objc_class PIPELINE_CLASS = {
    "MTLComputePipelineState",
    (const struct objc_method[]){{METHOD(max_threads, "maxTotalThreadsPerThreadgroup", max_threads)},
                                 {METHOD(execution_width, "threadExecutionWidth", execution_width)},
                                 {0}},
    sizeof(struct shim_pipeline), destroy_pipeline};

objc_id new_pipeline(objc_id device, objc_sel selector, objc_id function, objc_id *error)
{
    (void)device, (void)selector;
    const struct shim_source *source = object_as(function, &FUNCTION_CLASS);
    char language[256], symbol[96];
    snprintf(language, sizeof language,
             "-x c++ -std=gnu++17 -fno-exceptions -fno-rtti -fno-gnu-unique -mf16c "
             "--param tsan-distinguish-volatile=1 -D__METAL_VERSION__=%d",
             source->version == VERSION_4_0 ? 400 : 320);
    uint32_t declared;
    char *text = translate(source->text, source->name, &declared);
    struct gpu_kernel *kernel =
        host_compile_source(source->name, language, text, setting("YOKE_EMULATOR_CHECKS", 0));
    free(text);
    if (!kernel) {
        *error = error_create(error_message());
        return NULL;
    }
    struct shim_pipeline *pipeline = (struct shim_pipeline *)object_create(&PIPELINE_CLASS);
    snprintf(symbol, sizeof symbol, "%s_bindings", source->name);
    pipeline->kernel = kernel;
    pipeline->bindings = dlsym(kernel->library, symbol);
    pipeline->declared = declared;
    return &pipeline->object;
}
