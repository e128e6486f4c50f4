#include "cli/line_editor.h"

#include <histedit.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/text.h"

/* In bracketed paste mode, a terminal puts the last two around what is pasted. */
#define PASTE_MODE_ON "\033[?2004h"
#define PASTE_MODE_OFF "\033[?2004l"
#define PASTE_START "\033[200~"
#define PASTE_END "\033[201~"

/* libedit's own command for Enter cannot be called, only bound. */
#define SUBMIT_KEYS "\030\005"

enum { HISTORY_SIZE = 1000 };

struct line_editor {
    EditLine *edit; /* NULL without a terminal */
    History *history;
};

static const char *prompt(EditLine *edit)
{
    (void)edit;
    return ">> ";
}

/* libedit reads no further than the keys that it has matched, so the rest can be read here. */
static bool read_paste(struct buffer *text)
{
    const size_t end_size = strlen(PASTE_END);
    for (char byte, previous = 0; read(STDIN_FILENO, &byte, 1) == 1;) {
        bool is_newline = byte == '\r' || byte == '\n',
             ends_pair = is_newline && previous && byte != previous;
        previous = (char)(is_newline && !ends_pair ? byte : 0);
        if (byte && !ends_pair && !buffer_append(text, is_newline ? "\n" : &byte, 1))
            return false;
        if (text->size >= end_size && strcmp(text->data + text->size - end_size, PASTE_END) == 0) {
            text->data[text->size -= end_size] = '\0';
            return true;
        }
    }
    return false;
}

static unsigned char insert_paste(EditLine *edit, int key)
{
    (void)key;
    struct buffer text = {0};
    bool ok = read_paste(&text) && el_insertstr(edit, text.data) == 0;
    buffer_free(&text);
    return ok ? CC_REFRESH : CC_ERROR;
}

static unsigned char insert_newline(EditLine *edit, int key)
{
    (void)key;
    return el_insertstr(edit, "\n") == 0 ? CC_REFRESH : CC_ERROR;
}

static unsigned char submit_or_continue(EditLine *edit, int key)
{
    const LineInfo *line = el_line(edit);
    if (line->cursor > line->buffer && line->cursor[-1] == '\\') {
        el_deletestr(edit, 1);
        return insert_newline(edit, key);
    }
    el_push(edit, SUBMIT_KEYS);
    return CC_NORM;
}

/* The terminal sends no signals while a message is edited, so that Ctrl-C is a key. */
static unsigned char suspend(EditLine *edit, int key)
{
    (void)key;
    fputs(PASTE_MODE_OFF, stdout);
    fflush(stdout);
    el_set(edit, EL_PREP_TERM, 0);
    kill(0, SIGTSTP);
    el_set(edit, EL_PREP_TERM, 1);
    fputs(PASTE_MODE_ON, stdout);
    return CC_REDISPLAY;
}

static void bind_keys(EditLine *edit)
{
    static const char *const bindings[][2] = {{PASTE_START, "insert-paste"},
                                              {"^J", "submit-or-continue"},
                                              {"^M", "submit-or-continue"},
                                              {"\033^J", "insert-newline"},
                                              {"\033^M", "insert-newline"},
                                              {SUBMIT_KEYS, "ed-newline"},
                                              {"^I", "ed-insert"},
                                              {"^C", "em-kill-line"},
                                              {"^Z", "suspend"},
                                              {"\033[3~", "ed-delete-next-char"},
                                              {"^R", "em-inc-search-prev"}};
    el_set(edit, EL_ADDFN, "insert-paste", "Insert a bracketed paste", insert_paste);
    el_set(edit, EL_ADDFN, "insert-newline", "Start another line", insert_newline);
    el_set(edit, EL_ADDFN, "submit-or-continue", "Send, unless after a backslash", submit_or_continue);
    el_set(edit, EL_ADDFN, "suspend", "Stop the job", suspend);
    el_set(edit, EL_SETTY, "-d", "-isig", NULL);
    for (size_t i = 0; i < COUNT_OF(bindings); i++)
        el_set(edit, EL_BIND, bindings[i][0], bindings[i][1], NULL);
}

struct line_editor *line_editor_open(void)
{
    struct line_editor *self = allocate(1, sizeof *self);
    if (!self || !isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        return self;
    if (!(self->history = history_init()) || !(self->edit = el_init("yoke", stdin, stdout, stderr))) {
        line_editor_close(self);
        error_set("out of memory for line editing");
        return NULL;
    }
    history(self->history, &(HistEvent){0}, H_SETSIZE, HISTORY_SIZE);
    el_set(self->edit, EL_HIST, history, self->history);
    el_set(self->edit, EL_PROMPT, prompt);
    el_set(self->edit, EL_EDITOR, "emacs");
    el_set(self->edit, EL_SIGNAL, 1);
    el_source(self->edit, NULL);
    bind_keys(self->edit);
    return self;
}

void line_editor_close(struct line_editor *self)
{
    if (self && self->edit)
        el_end(self->edit);
    if (self && self->history)
        history_end(self->history);
    deallocate(self);
}

static char *read_edited(struct line_editor *self)
{
    int count = 0;
    fputs(PASTE_MODE_ON, stdout);
    el_set(self->edit, EL_PREP_TERM, 1);
    const char *line = el_gets(self->edit, &count);
    el_set(self->edit, EL_PREP_TERM, 0);
    fputs(PASTE_MODE_OFF, stdout);
    fflush(stdout);
    size_t size = line ? strlen(line) : 0;
    char *message = size ? strndup(line, size - (line[size - 1] == '\n')) : NULL;
    if (message && *message)
        history(self->history, &(HistEvent){0}, H_ENTER, message);
    return message;
}

static char *read_piped(void)
{
    char *line = NULL;
    size_t capacity = 0;
    ssize_t size = getline(&line, &capacity, stdin);
    if (size < 0) {
        free(line);
        return NULL;
    }
    while (size > 0 && (line[size - 1] == '\n' || line[size - 1] == '\r'))
        line[--size] = '\0';
    struct buffer text = {line, size, capacity, false};
    if (!text_decode("standard input", &text))
        buffer_free(&text);
    return text.data;
}

char *line_editor_read(struct line_editor *self)
{
    return self->edit ? read_edited(self) : read_piped();
}
