/* A command's table of flags, written for people and for shells. */
#pragma once

#include <string.h>

#include "cli/commands.h"
#include "cli/options.h"

/* What --help writes, for one command. */
void help_write(const struct usage *usage);

/* Whether a name is close enough to a mistyped word, and closer than `*best`, which starts as SIZE_MAX. */
bool help_is_closer(const char *word, size_t word_size, const char *name, size_t name_size, size_t *best);

/* The length of the first of a flag's names or choices, and what follows it. */
static inline size_t item_length(const char *list)
{
    return strcspn(list, ", |");
}

static inline const char *next_item(const char *list)
{
    list += item_length(list);
    return list + strspn(list, ", |");
}

/* Runs a command with --help, but gives its usage to `writer` instead. */
void help_visit(const struct subcommand *command,
                void (*writer)(const struct subcommand *command, const struct usage *usage));

/* These write to stdout. The first takes NULL for the program's own page. */
void write_man_page(const struct subcommand *command);
void write_completions(const char *shell); /* bash, zsh or fish */
