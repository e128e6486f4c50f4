#include "cli/commands.h"
#include "cli/convert_common.h"

int command_fuse(int argc, char **argv)
{
    struct conversion self = {"mlx_model", "adapters", "fused_model", "--model",
                              .target_flag = "--save-path"};
    const struct flag own[] = {
        {"--model", "MODEL", "A folder, or a Hugging Face id (default mlx_model)", .text = &self.source},
        {"--adapter-path", "FOLDER", "A LoRA adapter of mlx-lm or PEFT (default adapters)",
         .text = &self.adapter},
        {"--save-path", "FOLDER", "The folder to make (default fused_model)", .text = &self.target},
        {0},
    };
    const struct usage usage = {
        "fuse", "--model MODEL --adapter-path FOLDER --save-path FOLDER [flags]",
        "Adds an adapter into a model's weights, and writes that as `convert` does. Adapted matrices are\n"
        "written in floats, unless -q asks to quantise them.\n",
        (const struct flag *[]){own, NULL}, NULL};
    return run_conversion(&self, usage, argc, argv);
}
