#include "device/cpu/instruction.h"

#include "device/host_collective.h"

struct needs needs_of(const struct cpu_context *machine, const yoke_array *array, size_t rows)
{
    switch (array->operation) {
    case OP_MATMUL:
        return matmul_needs(machine, array, rows);
    case OP_KV_WRITE:
    case OP_ATTENTION:
        return attention_needs(machine, array, rows);
    case OP_INDEXER:
        return indexer_needs(machine, array);
    case OP_TOKEN_POOL:
    case OP_CAUSAL_CONV1D:
    case OP_DELTA_RULE:
        return recurrent_needs(array);
    case OP_ATTENTION_BACKWARD:
        return attention_back_needs(array, rows);
    case OP_CONV1D_BACKWARD:
    case OP_DELTA_RULE_BACKWARD:
        return recurrent_back_needs(array, rows);
    case OP_ACCUMULATE:
        return accumulate_needs(array, rows);
    case OP_GRAD_INPUT:
    case OP_ALL_REDUCE:
    case OP_ALL_GATHER:
        return (struct needs){.shared = host_collective_scratch_bytes(array, rows)};
    case ANY_ROWWISE:
    case ANY_FIXED:
    case OP_TOKEN_SHIFT:
    case OP_NGRAM_LOOKUP:
        break;
    }
    return rowwise_needs(array);
}

void run_instruction(const struct cpu_context *machine, const struct instruction *instruction,
                     const struct instruction *next)
{
    switch (instruction->array->operation) {
    case OP_MATMUL:
        run_matmul(machine, instruction);
        break;
    case OP_KV_WRITE:
    case OP_ATTENTION:
        run_attention(machine, instruction);
        break;
    case OP_INDEXER:
        run_indexer(machine, instruction);
        break;
    case OP_TOKEN_POOL:
    case OP_CAUSAL_CONV1D:
    case OP_DELTA_RULE:
        run_recurrent(machine, instruction);
        break;
    case OP_TOKEN_SHIFT:
        run_token_shift(machine, instruction);
        break;
    case OP_ATTENTION_BACKWARD:
        run_attention_back(machine, instruction);
        break;
    case OP_CONV1D_BACKWARD:
    case OP_DELTA_RULE_BACKWARD:
        run_recurrent_back(machine, instruction);
        break;
    case OP_ACCUMULATE:
        run_accumulate(machine, instruction);
        break;
    case ANY_ROWWISE:
        run_rowwise(machine, instruction, next && next->prepared ? next : NULL);
        break;
    case ANY_FIXED: /* cpu_compute and the host do these */
    case ANY_COLLECTIVE:
    case OP_GRAD_INPUT:
    case OP_NGRAM_LOOKUP:
        break;
    }
}
