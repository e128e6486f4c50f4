#include "cli/progress.h"

#include <math.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"

static const char FULL[] = "==============================";
static const double QUIET_SECONDS = 1, REDRAW_SECONDS = 0.1;

static bool visible;

/* One fewer than the terminal has, since a line that wraps cannot be drawn over. */
static size_t usable_columns(void)
{
    struct winsize size;
    return (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80) - 1;
}

struct time_left time_left(double seconds_left)
{
    struct time_left left = {""};
    long seconds = lround(ceil(seconds_left));
    if (seconds >= 3600)
        snprintf(left.text, sizeof left.text, ", %ld:%02ld:%02ld left", seconds / 3600, seconds / 60 % 60,
                 seconds % 60);
    else if (seconds >= 0)
        snprintf(left.text, sizeof left.text, ", %ld:%02ld left", seconds / 60, seconds % 60);
    return left;
}

static void draw(size_t done, size_t total, double seconds_left)
{
    char line[160];
    size_t width = sizeof FULL - 1;
    snprintf(line, sizeof line, "Prompt [%-*.*s] %zu of %zu tokens%s", (int)width,
             (int)(width * done / total), FULL, done, total, time_left(seconds_left).text);
    fprintf(stderr, "\r%.*s\033[K", (int)usable_columns(), line);
    visible = true;
}

void show_progress(void *context, size_t done, size_t total, double seconds_left)
{
    (void)context;
    static double due;
    if (done == total) {
        hide_progress();
    } else if (done == 0) {
        due = clock_now() + QUIET_SECONDS;
    } else if (clock_now() >= due && isatty(STDERR_FILENO)) {
        due = clock_now() + REDRAW_SECONDS;
        draw(done, total, seconds_left);
    }
}

void hide_progress(void)
{
    if (visible)
        fputs("\r\033[K", stderr);
    visible = false;
}
