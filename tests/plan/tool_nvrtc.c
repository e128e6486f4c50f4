/* tool_nvrtc ARCHITECTURE [FOLDER RANKS QUANTIZE EXCEPTIONS KV_BITS]...: compiles every kernel that these
 * models need on so many tensor ranks, and prints each one's name with the assembler's report. It reads only
 * config.json. KV_BITS is 32 for --precise. */
#include <stdio.h>
#include <stdlib.h>

#include "device/gpu/cuda/nvrtc.h"
#include "device/gpu/embedded.h"
#include "device/gpu/lowering.h"
#include "plan/plan.h"

enum { MODEL_WORDS = 5, STEP_ROWS = 512, NEWEST_MAJOR = 13 };

static const char *architecture;

static struct gpu_kernel *compile(struct gpu_runtime *runtime, const char *name, const char *text)
{
    struct buffer cubin = {0}, log = {0};
    bool ok = nvrtc_compile(name, text, architecture, &cubin, &log);
    if (ok)
        printf("kernel %s\n%s\n", name, log.data);
    buffer_free(&cubin);
    buffer_free(&log);
    return ok ? (struct gpu_kernel *)runtime : NULL;
}

static bool add_rank(struct kernel_table *table, const struct model *model, const struct shard_spec *share,
                     size_t kv_bits)
{
    struct device_traits traits = {DEVICE_NATIVE_GPU, 1, kv_bits, .precise = kv_bits == 32};
    struct rank_shard rank_shard;
    bool ok = rank_shard_make(&rank_shard, model, share, true, 0, model->decoder.layers);
    for (enum part_kind kind = 0; ok && kind < PARTS && rank_shard.parts[kind].output; kind++) {
        struct lowering lowering;
        ok = lower_to_nodes(&lowering, &traits, &rank_shard.parts[kind],
                            is_head(kind) ? HEAD_ROWS : STEP_ROWS, table);
        lowering_free(&lowering);
    }
    rank_shard_free(&rank_shard);
    return ok;
}

static bool add_model(struct kernel_table *table, char *const *words)
{
    static const double equal[] = {1, 1, 1, 1};
    struct model *model = model_open(&(struct model_source){words[0], true, *words[2] ? words[2] : NULL,
                                                            .exceptions = *words[3] ? words[3] : NULL});
    size_t ranks = smaller(strtoul(words[1], NULL, 10), COUNT_OF(equal));
    bool ok = model;
    if (ok)
        model_add_prediction(model); /* where it has such a layer */
    for (size_t rank = 0; ok && rank < ranks; rank++)
        ok = add_rank(table, model, &(struct shard_spec){rank, ranks, equal, false},
                      strtoul(words[4], NULL, 10));
    model_close(model);
    return ok;
}

int main(int argc, char **argv)
{
    static const struct gpu_runtime_backend calls = {.compile = compile};
    static const struct {
        const char *name;
        const unsigned char *file;
    } of_any_model[] = {{"copy", transfer_h},
                        {"signal_host", transfer_h},
                        {"sample", sample_h},
                        {"read_memory", roofline_h},
                        {"multiply_only", roofline_h}};
    struct kernel_table table = {0};
    struct pool *pool = pool_create(2);
    bool ok = pool && (argc % MODEL_WORDS == 2 || failure("wrong arguments")) && nvrtc_load(NEWEST_MAJOR);
    architecture = argv[1];
    for (size_t i = 0; ok && i < COUNT_OF(of_any_model); i++)
        ok = kernel_table_add(&table, of_any_model[i].name, NULL, KERNEL_FILES(of_any_model[i].file));
    for (int i = 2; ok && i < argc; i += MODEL_WORDS)
        ok = add_model(&table, argv + i);
    ok = ok && kernel_table_compile(&table, &(struct gpu_runtime){.calls = &calls}, pool, NULL);
    if (!ok)
        fprintf(stderr, "%s\n", error_message());
    kernel_table_free(&table);
    pool_free(pool);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
