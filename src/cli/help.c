#include "cli/help.h"

#include <stdio.h>

#include "base/memory.h"

enum { HELP_COLUMN = 34, HELP_WIDTH = 100, LONGEST_NAME = 64 };

static struct {
    const struct subcommand *command;
    void (*writer)(const struct subcommand *command, const struct usage *usage);
} visit;

static void print_flag(const struct flag *flag)
{
    int column = printf("  %s %s", flag->names, flag->value ? flag->value : "");
    for (const char *word = flag->help; *word;) {
        int length = (int)strcspn(word, " ");
        if (word == flag->help ? column >= HELP_COLUMN : column + 1 + length > HELP_WIDTH) {
            putchar('\n');
            column = 0;
        }
        column += printf("%*s%.*s", column < HELP_COLUMN ? HELP_COLUMN - column : 1, "", length, word);
        word += length + strspn(word + length, " ");
    }
    putchar('\n');
}

void help_write(const struct usage *usage)
{
    if (visit.writer) {
        visit.writer(visit.command, usage);
        return;
    }
    printf("Usage: yoke %s %s\n\n%s", usage->command, usage->synopsis, usage->description);
    for (const struct flag *const *table = usage->tables; *table; table++) {
        putchar('\n');
        for (const struct flag *flag = *table; flag->names; flag++)
            print_flag(flag);
    }
}

void help_visit(const struct subcommand *command,
                void (*writer)(const struct subcommand *command, const struct usage *usage))
{
    visit.command = command;
    visit.writer = writer;
    command->run(2, (char *[]){(char *)command->name, "--help", NULL});
    visit.writer = NULL;
}

/* Levenshtein's. */
static size_t edit_distance(const char *a, size_t a_size, const char *b, size_t b_size)
{
    size_t row[LONGEST_NAME + 1];
    for (size_t j = 0; j <= b_size; j++)
        row[j] = j;
    for (size_t i = 1; i <= a_size; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= b_size; j++) {
            size_t replaced = diagonal + (a[i - 1] != b[j - 1]);
            diagonal = row[j];
            row[j] = smaller(replaced, smaller(row[j], row[j - 1]) + 1);
        }
    }
    return row[b_size];
}

/* A word that starts the name or starts with it, as --temperature does with --temp, is as close as two typos.
 */
bool help_is_closer(const char *word, size_t word_size, const char *name, size_t name_size, size_t *best)
{
    size_t shorter = smaller(word_size, name_size);
    if (shorter < 4 || name_size > LONGEST_NAME)
        return false;
    size_t distance = edit_distance(word, word_size, name, name_size);
    if (shorter >= 5 && strncmp(word, name, shorter) == 0)
        distance = smaller(distance, 2);
    if (distance > 2 || distance >= *best)
        return false;
    *best = distance;
    return true;
}
