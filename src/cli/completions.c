/* Scripts that complete commands, flags and their values in bash, zsh and fish. */
#include <stdio.h>

#include "cli/help.h"

/* Declares `flag`. */
#define FOR_EACH_FLAG(usage)                                                                                 \
    for (const struct flag *const *table = (usage)->tables; *table; table++)                                 \
        for (const struct flag *flag = *table; flag->names; flag++)

/* The words that a flag's value must be one of, or NULL. */
static const char *choices_of(const struct flag *flag)
{
    return flag->value && strchr(flag->value, '|') ? flag->value : NULL;
}

static void write_items(const char *list, const char *separator)
{
    for (const char *item = list; *item; item = next_item(item))
        printf("%s%.*s", item == list ? "" : separator, (int)item_length(item), item);
}

/* For within single quotes, with a backslash before the characters in `escaped`. */
static void write_quoted(const char *text, const char *escaped)
{
    for (; *text; text++)
        if (*text == '\'')
            fputs("'\\''", stdout);
        else
            printf(strchr(escaped, *text) ? "\\%c" : "%c", *text);
}

static void write_bash_command(const struct subcommand *command, const struct usage *usage)
{
    printf("    %s)\n        case $3 in\n", command->name);
    FOR_EACH_FLAG(usage)
    {
        if (!flag->value)
            continue;
        fputs("        ", stdout);
        write_items(flag->names, "|");
        fputs(") words='", stdout);
        write_items(choices_of(flag) ? choices_of(flag) : "", " ");
        puts("' ;;");
    }
    fputs("        *) [[ $2 == -* ]] && words='", stdout);
    FOR_EACH_FLAG(usage)
    {
        write_items(flag->names, " ");
        putchar(' ');
    }
    puts("--help' ;;\n        esac ;;");
}

static void write_bash(void)
{
    fputs("_yoke() {\n    local words= commands='", stdout);
    for (const struct subcommand *command = SUBCOMMANDS; command->name; command++)
        printf("%s ", command->name);
    puts("'\n    case ${COMP_WORDS[1]} in");
    for (const struct subcommand *command = SUBCOMMANDS; command->name; command++)
        help_visit(command, write_bash_command);
    puts("    esac\n"
         "    [[ $COMP_CWORD == 1 || ($3 == help && $2 != -*) ]] && words=$commands\n"
         "    COMPREPLY=($(compgen -W \"$words\" -- \"$2\"))\n"
         "}\n"
         "complete -o default -F _yoke yoke");
}

static void write_zsh_command(const struct subcommand *command, const struct usage *usage)
{
    printf("%s) _arguments", command->name);
    FOR_EACH_FLAG(usage)
    {
        for (const char *name = flag->names; *name; name = next_item(name)) {
            printf(" \\\n    '%s%.*s[", flag->list ? "*" : "", (int)item_length(name), name);
            write_quoted(flag->help, "\\[]");
            fputs(choices_of(flag) ? "]:value:(" : flag->value ? "]:value:_files" : "]", stdout);
            write_items(choices_of(flag) ? choices_of(flag) : "", " ");
            fputs(choices_of(flag) ? ")'" : "'", stdout);
        }
    }
    puts(command->run == command_help ? " '1:command:{_describe command commands}' ;;"
                                      : " '*:file:_files' ;;");
}

static void write_zsh(void)
{
    puts("#compdef yoke\nlocal -a commands=(");
    for (const struct subcommand *command = SUBCOMMANDS; command->name; command++) {
        printf("    '%s:", command->name);
        write_quoted(command->summary, "");
        puts("'");
    }
    puts(")\n((CURRENT == 2)) && { _describe command commands; return }\nshift words\n((CURRENT--))\n"
         "case $words[1] in");
    for (const struct subcommand *command = SUBCOMMANDS; command->name; command++)
        help_visit(command, write_zsh_command);
    puts("esac");
}

static void write_fish_command(const struct subcommand *command, const struct usage *usage)
{
    printf("complete -c yoke -f -n '__fish_use_subcommand; or __fish_seen_subcommand_from help' -a %s -d '",
           command->name);
    write_quoted(command->summary, "\\");
    puts("'");
    FOR_EACH_FLAG(usage)
    {
        printf("complete -c yoke -n '__fish_seen_subcommand_from %s'", command->name);
        for (const char *name = flag->names; *name; name = next_item(name)) {
            int dashes = (int)strspn(name, "-");
            printf(" -%c %.*s", dashes == 2 ? 'l' : 's', (int)item_length(name) - dashes, name + dashes);
        }
        fputs(choices_of(flag) ? " -x -a '" : flag->value ? " -r" : "", stdout);
        write_items(choices_of(flag) ? choices_of(flag) : "", " ");
        fputs(choices_of(flag) ? "' -d '" : " -d '", stdout);
        write_quoted(flag->help, "\\");
        puts("'");
    }
}

void write_completions(const char *shell)
{
    if (strcmp(shell, "bash") == 0)
        write_bash();
    else if (strcmp(shell, "zsh") == 0)
        write_zsh();
    else
        for (const struct subcommand *command = SUBCOMMANDS; command->name; command++)
            help_visit(command, write_fish_command);
}
