#include <stdlib.h>

#include "cli/help.h"

void print_commands(FILE *stream)
{
    fputs("Usage: yoke COMMAND [flags]\n\n" PROGRAM_SUMMARY ".\n\n", stream);
    for (const struct subcommand *command = SUBCOMMANDS; command->name; command++)
        fprintf(stream, "  %-14s%s\n", command->name, command->summary);
    fputs("\n`yoke help COMMAND` explains a command, and `yoke --version` prints the version and the "
          "devices.\n",
          stream);
}

int command_help(int argc, char **argv)
{
    bool as_man_page = false;
    const char *shell = NULL;
    char **words;
    const struct flag table[] = {
        {"--man", NULL, "Write it as a man page", .on = &as_man_page},
        {"--completions", "bash|zsh|fish", "Write a script that completes commands and flags in this shell",
         .text = &shell},
        {0},
    };
    const struct usage usage = {"help", "[flags] [COMMAND]", "Lists the commands, or explains one.\n",
                                (const struct flag *[]){table, NULL}, &words};
    int status = parse_flags(&usage, argc, argv);
    if (status != KEEP_GOING)
        return status;
    const struct subcommand *command = *words ? find_command(*words) : NULL;
    if (*words && !command)
        return EXIT_USAGE;
    if (shell)
        write_completions(shell);
    else if (as_man_page)
        write_man_page(command);
    else if (command)
        help_visit(command, NULL);
    else
        print_commands(stdout);
    return EXIT_SUCCESS;
}
