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
    case OP_CONVOLVE:
    case OP_DELTA_RULE:
        return recurrent_needs(array);
    case OP_ATTENTION_BACK:
        return attention_back_needs(array, rows);
    case OP_CONVOLVE_BACK:
    case OP_DELTA_RULE_BACK:
        return recurrent_back_needs(array, rows);
    case OP_ACCUMULATE:
        return accumulate_needs(array, rows);
    case OP_TURN:
    case OP_ALL_SUM:
    case OP_ALL_GATHER:
        return (struct needs){.shared = exchange_scratch_bytes(array, rows)};
    case ANY_ROWWISE:
    case ANY_FIXED:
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
    case OP_CONVOLVE:
    case OP_DELTA_RULE:
        run_recurrent(machine, instruction);
        break;
    case OP_ATTENTION_BACK:
        run_attention_back(machine, instruction);
        break;
    case OP_CONVOLVE_BACK:
    case OP_DELTA_RULE_BACK:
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
    case OP_TURN:
        break;
    }
}
