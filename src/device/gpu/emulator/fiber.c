#include "device/gpu/emulator/fiber.h"

#include <stdint.h>
#include <string.h>

/* A stack that is not running ends with the registers that a call must keep, and the address to go on at. */
/* clang-format off */
#if defined(__x86_64__)
enum { SAVED_WORDS = 8, RETURN_WORD = 6 };
__asm__(".text\n.globl yoke_fiber_switch\n"
        ".p2align 4\nyoke_fiber_switch:\n"
        "push %rbp\npush %rbx\npush %r12\npush %r13\npush %r14\npush %r15\n"
        "mov %rsp, (%rdi)\nmov %rsi, %rsp\n"
        "pop %r15\npop %r14\npop %r13\npop %r12\npop %rbx\npop %rbp\nret\n");
#elif defined(__aarch64__)
enum { SAVED_WORDS = 20, RETURN_WORD = 11 };
__asm__(".text\n.globl yoke_fiber_switch\n"
        ".p2align 4\nyoke_fiber_switch:\n"
        "sub sp, sp, #160\n"
        "stp x19, x20, [sp]\nstp x21, x22, [sp, #16]\nstp x23, x24, [sp, #32]\nstp x25, x26, [sp, #48]\n"
        "stp x27, x28, [sp, #64]\nstp x29, x30, [sp, #80]\n"
        "stp d8, d9, [sp, #96]\nstp d10, d11, [sp, #112]\nstp d12, d13, [sp, #128]\nstp d14, d15, [sp, #144]\n"
        "mov x2, sp\nstr x2, [x0]\nmov sp, x1\n"
        "ldp x19, x20, [sp]\nldp x21, x22, [sp, #16]\nldp x23, x24, [sp, #32]\nldp x25, x26, [sp, #48]\n"
        "ldp x27, x28, [sp, #64]\nldp x29, x30, [sp, #80]\n"
        "ldp d8, d9, [sp, #96]\nldp d10, d11, [sp, #112]\nldp d12, d13, [sp, #128]\nldp d14, d15, [sp, #144]\n"
        "add sp, sp, #160\nret\n");
#else
enum { SAVED_WORDS = 0, RETURN_WORD = 0 };
void fiber_switch(void **from, void *to) { *from = to; }
#endif
/* clang-format on */

/* The shared library must not export it. */
#if defined(__ELF__)
__asm__(".hidden yoke_fiber_switch");
#else
__asm__(".private_extern yoke_fiber_switch");
#endif

bool fibers_supported(void)
{
    return SAVED_WORDS > 0;
}

void *fiber_prepare(void *stack_end, void (*body)(void))
{
    uintptr_t *saved = (uintptr_t *)stack_end - SAVED_WORDS;
    memset(saved, 0, SAVED_WORDS * sizeof *saved);
    saved[RETURN_WORD] = (uintptr_t)body;
    return saved;
}
