/* What a kernel that is compiled for the host shares with the emulator. It follows kernels/arguments.h. */
#ifndef YOKE_EMULATOR_ABI
#define YOKE_EMULATOR_ABI

/* Why a thread gives way to the next. The lanes of a warp must agree, and so must the warps at a barrier. */
enum emulator_stop { STOP_END, STOP_BARRIER, STOP_SHUFFLE, STOP_MMA_BF16, STOP_MMA_F16, STOP_FAULT };

struct emulator_block {
    char *buffers[MOST_KERNEL_BUFFERS];
    unsigned arguments[MOST_KERNEL_ARGUMENTS];
    unsigned index[3], threads;
    unsigned thread; /* that is running */

    /* For operations across a warp. Each lane leaves its operands, and the last works out all results. */
    unsigned operands[WARP_LANES][6], shuffled[WARP_LANES];
    float products[16][8];

    void (*stop)(struct emulator_block *block, enum emulator_stop reason);
    void *(*shared)(struct emulator_block *block, unsigned declaration, unsigned long size);
    void (*access)(struct emulator_block *block, const void *address, unsigned long size, int writes);
    void (*pause)(void);
};

typedef void emulator_entry(struct emulator_block *block);

#endif
