#include "device/cpu/kernels.h"

#include <pthread.h>
#include <stdlib.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "base/system.h"

enum { MOST_SETS = 5 };

static struct kernels sets[MOST_SETS];
static size_t set_count;

static void add_set(const char *name, void (*install)(struct kernels *))
{
    struct kernels *set = &sets[set_count++];
    if (set > sets)
        *set = set[-1];
    set->name = name;
    install(set);
}

#ifdef __x86_64__
static void add_vector_sets(void)
{
    unsigned basic = 0, later = 0, other;
    __get_cpuid(1, &other, &other, &basic, &other);
    __get_cpuid_count(7, 1, &later, &other, &other, &other);
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi") || !(basic & bit_FMA) ||
        !(basic & bit_F16C))
        return;
    add_set("avx2", install_avx2);
    if (later & bit_AVXVNNI)
        add_set("avx_vnni", install_avx_vnni);
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vnni"))
        return;
    add_set("avx512", install_avx512);
    /* On Intel's cores, dot products of BF16 are slower than the multiply-adds that they replace. */
    if (later & bit_AVX512BF16 && __builtin_cpu_is("amd"))
        add_set("avx512_bf16", install_avx512_bf16);
}
#elif defined(__aarch64__)
static void add_vector_sets(void)
{
    add_set("neon", install_neon);
    if (!system_has_extension(ARM_DOT_PRODUCT))
        return;
    add_set("neon_dotprod", install_neon_dotprod);
    if (system_has_extension(ARM_I8MM))
        add_set("neon_i8mm", install_neon_i8mm);
    if (system_has_extension(ARM_BF16))
        add_set("neon_bf16", install_neon_bf16);
}
#else
static void add_vector_sets(void)
{
}
#endif

static void add_sets(void)
{
    add_set("plain", install_plain);
    add_vector_sets();
}

const struct kernels *kernels_available(size_t *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_sets);
    *count = set_count;
    return sets;
}

const struct kernels *kernels_choose(void)
{
    size_t count;
    const struct kernels *available = kernels_available(&count);
    const char *name = getenv("YOKE_ISA");
    if (!name || !*name)
        return &available[count - 1];
    error_set("YOKE_ISA is '%s', but this processor runs only:", name);
    for (const struct kernels *set = available; set < available + count; set++) {
        if (strcmp(name, set->name) == 0)
            return set;
        error_set("%s %s", error_message(), set->name);
    }
    return NULL;
}
