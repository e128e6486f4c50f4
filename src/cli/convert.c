#include "cli/commands.h"
#include "cli/convert_common.h"

int command_convert(int argc, char **argv)
{
    struct conversion self = {.target = "mlx_model", .source_flag = "--hf-path", .target_flag = "--mlx-path"};
    const struct flag own[] = {
        {"--hf-path, --model", "MODEL", "A folder, or a Hugging Face id", .text = &self.source},
        {"--mlx-path", "FOLDER", "The folder to make (default mlx_model)", .text = &self.target},
        {0},
    };
    const struct usage usage = {
        "convert", "--hf-path MODEL --mlx-path FOLDER [-q] [flags]",
        "Writes the text model so that yoke and mlx-lm load it. It streams, so any model converts\n"
        "in little memory.\n",
        (const struct flag *[]){own, NULL}, NULL};
    return run_conversion(&self, usage, argc, argv);
}
