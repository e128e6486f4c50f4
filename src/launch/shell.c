#include "launch/shell.h"

#include <string.h>

#define PLAIN "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-/:@"

/* Inside single quotes, fish still reads a backslash and csh a `!`. */
static void append_quoted(struct buffer *line, const char *word)
{
    buffer_append_text(line, "'");
    for (; *word; word++)
        buffer_print(line, strchr("'\\!", *word) ? "'\\%c'" : "%c", *word);
    buffer_append_text(line, "'");
}

bool shell_append(struct buffer *line, const char *const *words)
{
    for (const char *const *word = words; *word; word++) {
        buffer_append_text(line, word == words ? "" : " ");
        if (**word && !(*word)[strspn(*word, PLAIN)])
            buffer_append_text(line, *word);
        else
            append_quoted(line, *word);
    }
    return !line->failed;
}
