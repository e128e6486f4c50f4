/* Man pages, in roff. */
#include <stdio.h>

#include "cli/help.h"

/* No line of the text can become a request. */
static void write_text(const char *text)
{
    for (bool starts_line = true; *text; starts_line = *text++ == '\n') {
        if (starts_line && (*text == '.' || *text == '\''))
            fputs("\\&", stdout);
        fputs(*text == '\\' ? "\\e" : *text == '-' ? "\\-" : (char[]){*text, '\0'}, stdout);
    }
}

static void write_item(const char *name, const char *value, const char *text)
{
    fputs(".TP\n\\fB", stdout);
    write_text(name);
    fputs("\\fR \\fI", stdout);
    for (; value && *value; value++) /* a long list of choices may be broken */
        if (*value == '|')
            fputs("|\\:", stdout);
        else
            write_text((char[]){*value, '\0'});
    fputs("\\fR\n", stdout);
    write_text(text);
    putchar('\n');
}

static void write_heading(const char *command, const char *summary)
{
    const char *dash = *command ? "\\-" : "";
    printf(".TH yoke%s%s 1 \"\" \"yoke " YOKE_VERSION "\"\n.nh\n.ad l\n.SH NAME\nyoke%s%s \\- ", dash,
           command, dash, command);
    write_text(summary);
    printf("\n.SH SYNOPSIS\n.B yoke %s\n", command);
}

static void write_command(const struct subcommand *command, const struct usage *usage)
{
    write_heading(command->name, command->summary);
    write_text(usage->synopsis);
    fputs("\n.SH DESCRIPTION\n", stdout);
    write_text(usage->description);
    if ((*usage->tables) && (*usage->tables)->names)
        puts(".SH OPTIONS");
    for (const struct flag *const *table = usage->tables; *table; table++)
        for (const struct flag *flag = *table; flag->names; flag++)
            write_item(flag->names, flag->value, flag->help);
    puts(".SH SEE ALSO\n.BR yoke (1)");
}

void write_man_page(const struct subcommand *command)
{
    if (command) {
        help_visit(command, write_command);
        return;
    }
    write_heading("", PROGRAM_SUMMARY);
    puts("COMMAND [flags]\n.SH COMMANDS\nEach has a page of its own, such as\n.BR yoke\\-generate (1).");
    for (command = SUBCOMMANDS; command->name; command++)
        write_item(command->name, NULL, command->summary);
    puts(".SH OPTIONS");
    write_item("--version", NULL, "Print the version, and the devices that yoke can use");
}
