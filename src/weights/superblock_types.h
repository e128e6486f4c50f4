/* GGUF's K and IQ types, whose scales have two levels or whose codes index a table. The GPU kernels are given
 * this file too. */
#ifndef SUPERBLOCK_TYPES_H
#define SUPERBLOCK_TYPES_H

enum superblock_type {
    NO_SUPERBLOCKS,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    IQ4_NL,
    IQ4_XS,
    SUPERBLOCK_TYPES
};

#endif
