#include "cli/output.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/system.h"
#include "comm/group.h"

/* The transfers since the last time that none was under way. */
static struct board {
    struct progress_line {
        char title[200];
        uint64_t done, total;
        bool told; /* as whole */
    } lines[GROUP_MOST_RANKS];
    size_t count, drawn;
    double shown;
} board;

static struct progress_line *find_line(const char *verb, const char *what)
{
    struct progress_line fresh = {0}, *line = board.lines;
    snprintf(fresh.title, sizeof fresh.title, "%s %s", verb, what);
    while (line < board.lines + board.count && strcmp(line->title, fresh.title) != 0)
        line++;
    if (line == board.lines + COUNT_OF(board.lines))
        return NULL;
    if (line == board.lines + board.count)
        board.lines[board.count++] = fresh;
    return line;
}

static int print_figures(char *text, size_t capacity, const struct progress_line *line)
{
    return snprintf(text, capacity, ": %.0f of %.0f MB", (double)line->done / 1e6, (double)line->total / 1e6);
}

/* Lines that wrap or scroll away cannot be drawn over, so titles are cut, and the last lines are left out. */
static void draw_board(void)
{
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    size_t columns = size.ws_col ? size.ws_col : 80, rows = size.ws_row > 1 ? size.ws_row : 24;
    if (board.drawn)
        fprintf(stderr, "\033[%zuA", board.drawn);
    board.drawn = smaller(board.count, rows - 1);
    for (size_t i = 0; i < board.drawn; i++) {
        char figures[64];
        size_t taken = print_figures(figures, sizeof figures, &board.lines[i]) + 1;
        fprintf(stderr, "\r%.*s%s\033[K\n", (int)(columns - smaller(taken, columns)), board.lines[i].title,
                figures);
    }
}

static void log_board(bool due)
{
    for (struct progress_line *line = board.lines; line < board.lines + board.count; line++) {
        char figures[64];
        print_figures(figures, sizeof figures, line);
        if (!line->told && (due || line->done == line->total))
            fprintf(stderr, "%s%s\n", line->title, figures);
        line->told = line->done == line->total;
    }
}

void show_transfer(const char *verb, const char *what, uint64_t done, uint64_t total)
{
    struct progress_line *line = total >= 1000000 ? find_line(verb, what) : NULL;
    if (!line)
        return;
    line->done = done;
    line->total = total;
    bool terminal = isatty(STDERR_FILENO), due = clock_now() - board.shown >= (terminal ? 0.1 : 10),
         all = true;
    if (!due && done != total && (!terminal || board.drawn == board.count))
        return;
    board.shown = due ? clock_now() : board.shown;
    if (terminal)
        draw_board();
    else
        log_board(due);
    for (size_t i = 0; i < board.count; i++)
        all &= board.lines[i].done == board.lines[i].total;
    if (all)
        board.count = board.drawn = 0;
}

void show_download(void *context, const char *file, uint64_t done, uint64_t total)
{
    (void)context;
    show_transfer("Fetching", file, done, total);
}

bool print_json(json_t *object)
{
    char *text = json_dumps(object, JSON_ROUNDED);
    bool composed = object;
    json_decref(object);
    if (!text)
        return failure("%s",
                       composed ? "out of memory for the result" : "the result cannot be written as JSON");
    bool ok = puts(text) != EOF;
    free(text);
    return ok || system_failure("cannot write to standard output");
}

json_t *json_of_tokens(const int32_t *tokens, size_t count)
{
    json_t *list = json_new_array();
    for (size_t i = 0; list && i < count; i++)
        if (json_array_append_new(list, json_integer(tokens[i])) != 0) {
            json_decref(list);
            return NULL;
        }
    return list;
}

void log_line(const char *line)
{
    struct pollfd watch = {.fd = STDERR_FILENO, .events = POLLOUT};
    if (poll(&watch, 1, 0) == 1)
        fprintf(stderr, "%s\n", line);
}
