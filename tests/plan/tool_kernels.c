/* tool_kernels TARGET OUTPUT [FOLDER RANKS QUANTIZE EXCEPTIONS KV_BITS]...: makes every kernel that these
 * models need on so many tensor ranks, in the folder OUTPUT. It reads only config.json, and a draft head's
 * draft.json. KV_BITS is 32 for --precise.
 *
 * For one of CUDA's architectures, it writes NUMBER-NAME.cubin and the source NUMBER-NAME.cu, and prints each
 * kernel's name with the assembler's report. For `metal`, it writes the source of each, in every tuning, as
 * NUMBER-NAME.VERSION.metal. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "device/gpu/cuda/nvrtc.h"
#include "device/gpu/embedded.h"
#include "device/gpu/lowering.h"
#include "device/gpu/metal/compiler.h"
#include "models/draft_head.h"
#include "models/locate.h"
#include "models/mtp.h"
#include "plan/plan.h"

enum { MODEL_WORDS = 5, STEP_ROWS = 512, NEWEST_MAJOR = 13 };

static const char *target, *output;
static atomic_uint count;

static bool write_file(unsigned number, const char *name, const char *suffix, const void *data, size_t size)
{
    char *path = format_text("%s/%u-%s.%s", output, number, name, suffix);
    bool ok = path && file_write(path, data, size);
    free(path);
    return ok;
}

/* The kernels that talk to the host also have a form without system coherence. */
static struct gpu_kernel *write_metal(struct gpu_runtime *runtime, const char *name, const char *text)
{
    bool ok = true;
    for (int form = 0; ok && form <= (strstr(text, "BUFFER(COHERENT") != NULL); form++) {
        struct metal_source source = metal_source_of(name, text, form == 0);
        ok = source.text && write_file(count++, name, source.uses_tensors ? "4.0.metal" : "3.2.metal",
                                       source.text, strlen(source.text));
        free(source.text);
    }
    return ok ? (struct gpu_kernel *)runtime : NULL;
}

static struct gpu_kernel *compile(struct gpu_runtime *runtime, const char *name, const char *text)
{
    struct buffer cubin = {0}, log = {0};
    unsigned number = count++;
    bool ok = nvrtc_compile(name, text, target, &cubin, &log) &&
              write_file(number, name, "cu", text, strlen(text)) &&
              write_file(number, name, "cubin", cubin.data, cubin.size);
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
    struct store *store; /* only a GGUF file has one, and its types are used */
    char *folder = model_locate(words[0], HUB_ALL, &store, NULL, NULL);
    struct model *model =
        folder ? model_open_with(&(struct model_source){folder, !store, *words[2] ? words[2] : NULL,
                                                        .exceptions = *words[3] ? words[3] : NULL},
                                 store, NULL)
               : NULL;
    free(folder);
    size_t ranks = smaller(strtoul(words[1], NULL, 10), COUNT_OF(equal));
    bool ok = model;
    if (ok && file_exists_in(words[0], "draft.json")) {
        json_t *config = json_read_object(words[0], "draft.json", true);
        ok = config &&
             model_add_draft_head(model, &(struct model_source){words[0], .random = true}, NULL, config);
        json_decref(config);
    } else if (ok) {
        model_add_mtp(model); /* where it has such a layer */
    }
    for (size_t rank = 0; ok && rank < ranks; rank++)
        ok = add_rank(table, model, &(struct shard_spec){rank, ranks, equal, false},
                      strtoul(words[4], NULL, 10));
    model_close(model);
    return ok;
}

int main(int argc, char **argv)
{
    static const struct gpu_tuning tunings[] = {{2, 2, false, false}, {4, 1, true, true}, {1, 2, true, true}};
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
    bool ok = pool && (argc % MODEL_WORDS == 3 || failure("wrong arguments"));
    target = argv[1];
    output = ok ? argv[2] : NULL;
    bool is_metal = ok && strcmp(target, "metal") == 0;
    const struct gpu_runtime_backend calls = {.compile = is_metal ? write_metal : compile};
    ok = ok && (is_metal || nvrtc_load(NEWEST_MAJOR));
    for (size_t i = 0; ok && i < COUNT_OF(of_any_model); i++)
        ok = kernel_table_add(&table, of_any_model[i].name, NULL, KERNEL_FILES(of_any_model[i].file));
    for (size_t tuning = 0; tuning < (is_metal ? COUNT_OF(tunings) : 1); tuning++) {
        table.tuning = tunings[tuning];
        for (int i = 3; ok && i < argc; i += MODEL_WORDS)
            ok = add_model(&table, argv + i);
    }
    ok = ok && kernel_table_compile(&table, &(struct gpu_runtime){.calls = &calls}, pool, NULL);
    if (!ok)
        fprintf(stderr, "%s\n", error_message());
    kernel_table_free(&table);
    pool_free(pool);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
