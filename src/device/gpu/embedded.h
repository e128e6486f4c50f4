/* The kernels' source files, which the build turns into these arrays. Each ends with a NUL. */
#pragma once

extern const unsigned char arguments_h[], common_h[], dequantize_h[], kv_page_h[], rowwise_h[];
extern const unsigned char attention_h[], embed_h[], kv_write_h[], matmul_h[], matvec_h[],
    matmul_transposed_h[], moe_sort_h[];
extern const unsigned char attention_scores_h[], indexer_h[], token_ids_h[], token_pool_h[], token_shift_h[];
extern const unsigned char causal_conv1d_h[], delta_rule_h[], roofline_h[], sample_h[], transfer_h[];
extern const unsigned char cuda_prelude_h[], metal_prelude_h[], tensor_prelude_h[], emulator_abi_h[],
    checks_prelude_h[], emulator_prelude_h[];
extern const unsigned char superblock_types_h[], superblock_lanes_h[], superblock_unpack_h[],
    iq_codebooks_h[];
