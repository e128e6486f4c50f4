/* What lets the emulator watch a kernel that is compiled for the host, as C or as C++. */

/* The checks are for the kernel's own reads and writes. */
#define UNCHECKED __attribute__((no_sanitize_thread, no_sanitize("undefined")))

static __thread struct emulator_block *running;

UNCHECKED static void *shared_array(unsigned declaration, unsigned long size)
{
    return running->shared(running, declaration, size);
}

/* The compiler calls these before each read and write when it is asked for the thread sanitizer. Its own
 * runtime knows neither fibers nor barriers, so the emulator stands in for it. */
#ifdef EMULATOR_CHECKS
#define HOOK UNCHECKED __attribute__((visibility("hidden")))
#define ACCESS_HOOK(name, size, writes)                                                                      \
    HOOK void name(void *address)                                                                            \
    {                                                                                                        \
        running->access(running, address, size, writes);                                                     \
    }
#define ACCESS_HOOKS(size)                                                                                   \
    ACCESS_HOOK(__tsan_read##size, size, 0)                                                                  \
    ACCESS_HOOK(__tsan_write##size, size, 1)                                                                 \
    ACCESS_HOOK(__tsan_unaligned_read##size, size, 0)                                                        \
    ACCESS_HOOK(__tsan_unaligned_write##size, size, 1)                                                       \
    HOOK void __tsan_volatile_read##size(void *address)                                                      \
    {                                                                                                        \
    }                                                                                                        \
    HOOK void __tsan_volatile_write##size(void *address)                                                     \
    {                                                                                                        \
    }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

HOOK void __tsan_read_range(void *address, long size)
{
    running->access(running, address, size, 0);
}

HOOK void __tsan_write_range(void *address, long size)
{
    running->access(running, address, size, 1);
}

/* Clang calls the next two where GCC calls those above. */
HOOK void *__tsan_memset(void *to, int byte, unsigned long size)
{
    __tsan_write_range(to, size);
    for (unsigned long i = 0; i < size; i++)
        ((volatile char *)to)[i] = byte;
    return to;
}

HOOK void *__tsan_memcpy(void *to, void *from, unsigned long size)
{
    __tsan_read_range(from, size);
    __tsan_write_range(to, size);
    for (unsigned long i = 0; i < size; i++)
        ((volatile char *)to)[i] = ((char *)from)[i];
    return to;
}

HOOK void __tsan_init(void)
{
}

HOOK void __tsan_func_entry(void *caller)
{
}

#ifdef __cplusplus /* GCC declares it so */
HOOK void __tsan_func_exit(void *)
#else
HOOK void __tsan_func_exit()
#endif
{
}
#endif
