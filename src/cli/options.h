/* Command lines, parsed and explained from one table. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum { EXIT_USAGE = 2, KEEP_GOING = -1 };

/* Words of argv. */
struct words {
    char **items;
    size_t count, capacity;
};

/* Keeps a NULL after the last. Fails for NULL, which stands for a failure before. */
bool words_append(struct words *words, char *word);

/* Exactly one target is set. It holds the default until the flag is given. */
struct flag {
    const char *names; /* "-m, --max-tokens" */
    const char *value; /* "N" in the help. "a|b|c" also limits the value to those words */
    const char *help;
    bool *on;    /* takes no value */
    bool *truth; /* takes True or False, as Python programs do */
    const char **text;
    struct words *list; /* may be repeated; the caller frees its items */
    bool takes_several; /* a list that also takes the words up to the next flag */
    int64_t *integer;
    double *real;
    int64_t *bytes;     /* 512M, 1.5GB, 8GiB */
    double least, most; /* the range of an integer or real */
};

struct usage {
    const char *command;              /* "generate" */
    const char *synopsis;             /* "--model M [flags]" */
    const char *description;          /* whole lines */
    const struct flag *const *tables; /* ends with NULL; each table ends with a zeroed flag */
    char ***rest; /* if set, receives the words from `--` or the first that is no flag, up to argv's NULL */
};

/* Parses argv[1..]. Returns KEEP_GOING, or the exit status after help or a usage error was printed. A word
 * that follows no flag is the model, and is replaced in argv by --model=WORD. */
int parse_flags(const struct usage *usage, int argc, char **argv);

/* Appends the words of a command line that has been parsed, for the flags that are in `tables` and not among
 * the names in `except`. No flag may take several words. */
bool copy_flags(const struct usage *usage, char **argv, const struct flag *const *tables, const char *except,
                struct words *words);

/* The error says what was expected. */
bool parse_bytes(const char *text, int64_t *bytes);

/* Print to stderr and return the exit status. */
PRINTF_LIKE(2) int usage_error(const char *command, const char *format, ...);
int report_failure(void); /* this thread's error message */

/* The library's errors name settings. If the thread's starts with one of these, it gets the flag in its
 * place. The pairs end with a NULL. Returns false. */
bool fail_naming_flag(const char *const (*settings_and_flags)[2]);
