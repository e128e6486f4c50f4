#include "cli/mlx_flags.h"

#include <string.h>

#include "base/memory.h"

static const char KV_COMMANDS[] = "generate, chat, server, serve, cache_prompt";
static const char NO_GGUF[] = "yoke writes safetensors; give the folder to llama.cpp's convert_hf_to_gguf.py";
static const char NO_LOGGING[] = "yoke sends logs to no service; --json prints every loss";
static const char NO_UPLOAD[] = "yoke does not upload; run `hf upload` on the folder";

const struct mlx_flag MLX_FLAGS[] = {
    {NULL, "--trust-remote-code", .takes_value = false}, /* yoke never runs a model's code */
    {"generate, server, serve", "--use-default-chat-template", .takes_value = false},
    {"lora", "--clear-cache-threshold", .takes_value = true},
    {"perplexity", "--batch-size", .takes_value = true},
    {"generate", "--min-tokens-to-keep", true, "1",
     "min-p always keeps just the likeliest token; lower --min-p to keep more"},
    {KV_COMMANDS, "--max-kv-size", true, NULL,
     "yoke never drops tokens from the KV cache; limit it with --context, or shrink it with --kv-bits"},
    {KV_COMMANDS, "--kv-group-size", true, "64", "the groups of --kv-bits have a fixed size; leave it out"},
    {KV_COMMANDS, "--quantized-kv-start", true, "0",
     "--kv-bits quantises the KV cache from the first token; leave it out"},
    {"generate, benchmark", "-qa, --quantize-activations", false, NULL,
     "each device chooses the type of its activations; leave it out, or give --precise for F32"},
    {"cache_prompt", "--eos-token", true, NULL,
     "a saved cache has no stop token; give --extra-eos-token to `generate` or `chat`"},
    {"perplexity", "--seed", true, NULL, "yoke scores the windows in order and samples none; leave it out"},
    {"lora", "--report-to, --project-name", true, NULL, NO_LOGGING},
    {"lora", "--hf-dataset", true, NULL,
     "yoke reads local files; save the data set as train.jsonl with its to_json, and give --data"},
    {"fuse", "--export-gguf", false, NULL, NO_GGUF},
    {"fuse", "--gguf-path", true, NULL, NO_GGUF},
    {"convert, fuse", "--upload-repo", true, NULL, NO_UPLOAD},
    {0},
};

const char *mlx_command_refusal(const char *command)
{
    static const char learned[] =
        "yoke quantises without calibration, in `yoke convert -q`, and it runs what "
        "that command of mlx-lm writes";
    static const char *const refusals[][2] = {
        {"awq", learned},
        {"dwq", learned},
        {"gptq", learned},
        {"dynamic_quant", learned},
        {"evaluate", "point lm-eval's local-completions model at `yoke server`, or use `yoke perplexity`"},
        {"manage", "use `yoke pull --list` and `yoke pull --remove`"},
        {"share", "each rank gets its weights by itself; `yoke pull --hosts` does that ahead of a run"},
        {"upload", NO_UPLOAD},
    };
    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        if (strcmp(command, refusals[i][0]) == 0)
            return refusals[i][1];
    return NULL;
}
