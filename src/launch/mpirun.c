#include "launch/mpirun.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "comm/mpi.h"

struct mpirun_command {
    struct arena arena;
    char **words; /* up to a NULL */
    size_t count, capacity;
    bool failed; /* stays set, so that a run of additions needs one check */
};

static void add_part(struct mpirun_command *command, const char *text, size_t size)
{
    char *word = text ? arena_copy(&command->arena, text, size) : NULL;
    if (!word || !reserve(&command->words, &command->capacity, command->count + 2, sizeof *command->words)) {
        command->failed = true;
        return;
    }
    command->words[command->count++] = word;
    command->words[command->count] = NULL;
}

static void add(struct mpirun_command *command, const char *text)
{
    add_part(command, text, text ? strlen(text) : 0);
}

/* Knows quotes and backslashes, and expands nothing. */
static void add_split(struct mpirun_command *command, const char *line)
{
    struct buffer word = {0};
    for (const char *c = line; *(c += strspn(c, " \t\n"));) {
        char quote = 0;
        buffer_truncate(&word, 0);
        buffer_append_text(&word, "");
        for (; *c && (quote || !strchr(" \t\n", *c)); c++) {
            if (*c == '\\' && quote != '\'' && c[1])
                buffer_append(&word, ++c, 1);
            else if (quote ? *c == quote : *c == '"' || *c == '\'')
                quote = quote ? 0 : *c;
            else
                buffer_append(&word, c, 1);
        }
        if (quote) {
            error_set("a quote is left open in '%s'", line);
            command->failed = true;
        }
        add(command, word.failed ? NULL : word.data);
    }
    buffer_free(&word);
}

/* The seq mapper keeps the ranks in the order of the list. Unbound, a rank's threads can use every core. */
static void add_hosts(struct mpirun_command *command, const struct hosts *hosts)
{
    struct buffer line = {0};
    buffer_print(&line, "-n %d --map-by seq --bind-to none --host ", hosts->count);
    for (int rank = 0; rank < hosts->count; rank++)
        buffer_print(&line, "%s%s", rank ? "," : "",
                     hosts->items[rank].local ? "localhost" : hosts->items[rank].name);
    command->failed = command->failed || line.failed;
    if (!line.failed)
        add_split(command, line.data);
    buffer_free(&line);
}

/* By name alone, since a value may be a secret. */
static void add_variables(struct mpirun_command *command, const struct hosts *hosts)
{
    for (size_t i = 0; i < hosts->variable_count; i++) {
        const char *assignment = hosts->variables[i];
        size_t length = strcspn(assignment, "=");
        add(command, "-x");
        add_part(command, assignment, length);
        if (!command->failed && setenv(command->words[command->count - 1], assignment + length + 1, 1) != 0) {
            error_set_system("cannot set a variable");
            command->failed = true;
        }
    }
}

static void name_library(struct mpirun_command *command)
{
    if (getenv(MPI_LIBRARY_VARIABLE))
        add_split(command, "-x " MPI_LIBRARY_VARIABLE);
#ifdef SYSTEM_MPI_LIBRARY_FOR_MLX
    else
        add_split(command, "-x " MPI_LIBRARY_VARIABLE "=" SYSTEM_MPI_LIBRARY_FOR_MLX);
#endif
}

/* Even after --, mpirun takes a colon for the start of another program, and --mca and its kin for settings of
 * its own, which it passes through ssh. */
static bool check_word(const char *word)
{
    size_t length = strlen(word);
    bool setting =
        word[0] == '-' && length > 3 && !strpbrk(word, " =") && strcmp(word + length - 3, "mca") == 0;
    return (!setting && strcmp(word, ":") != 0) ||
           failure(
               "mpirun would take the word '%s' for its own; join it to its flag with =, or give mpirun's "
               "arguments with --mpi-arg",
               word);
}

static void add_program(struct mpirun_command *command, const struct job *job)
{
    if (job->led) {
        char *self = system_program_path();
        add(command, self);
        free(self);
    }
    if (job->runner)
        add(command, job->runner);
    for (char *const *word = job->words; *word; word++)
        add(command, check_word(*word) ? *word : NULL);
}

void mpirun_become(const struct job *job, char *const *arguments, size_t count)
{
    struct mpirun_command command = {0};
    add(&command, "mpirun");
    add_hosts(&command, job->hosts);
    add_variables(&command, job->hosts);
    add_split(&command, "-x YOKE_BACKEND=mpi");
    if (!job->led)
        name_library(&command);
    if (job->folder) {
        add(&command, "--wdir");
        add(&command, job->folder);
    }
    for (size_t i = 0; i < count; i++)
        add_split(&command, arguments[i]);
    add(&command, "--");
    add_program(&command, job);
    if (!command.failed) {
        signal(SIGPIPE, SIG_DFL);
        signal(SIGXFSZ, SIG_DFL);
        execvp(command.words[0], command.words);
        error_set_system("the mpi backend needs Open MPI, but its mpirun cannot be run");
    }
    free(command.words);
    arena_free(&command.arena);
}
