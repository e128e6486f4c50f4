#include "node/installed_server.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/system.h"
#include "node/home.h"

#define SERVER_FILE "server.json"
#define SERVER_LOCK "server.lock" /* held by all of its processes on this machine */

/* The pause before a restart doubles, until the server has once run for a while. */
static const double FIRST_PAUSE = 0.1, LONGEST_PAUSE = 30, STEADY_SECONDS = 5;

enum { PREDECESSOR_SECONDS = 10, STOP_SECONDS = 60, LARGEST_LOG = 8 << 20 };

extern char **environ; // NOLINT(readability-redundant-declaration): macOS does not declare it

static json_t *collect_variables(void)
{
    static const char *const prefixes[] = {"YOKE_",
                                           "HF_",
                                           "HUGGING",
                                           "XDG_CACHE_HOME=",
                                           "OLLAMA_MODELS=",
                                           "SSL_CERT_",
                                           "REQUESTS_CA_BUNDLE=",
                                           "CURL_CA_BUNDLE=",
                                           "CUDA_",
                                           "PATH=",
                                           "LD_LIBRARY_PATH=",
                                           "http_proxy=",
                                           "https_proxy=",
                                           "HTTPS_PROXY=",
                                           "no_proxy=",
                                           "NO_PROXY="};
    json_t *variables = json_new_array();
    for (char **assignment = environ; *assignment; assignment++)
        for (size_t i = 0; i < COUNT_OF(prefixes); i++)
            if (text_starts_with(*assignment, prefixes[i]) &&
                !text_starts_with(*assignment, HOME_VARIABLE "="))
                json_array_append_new(variables, json_of_text(*assignment));
    return variables;
}

bool installed_server_save(char *const *words)
{
    uint8_t random[16];
    char id[2 * sizeof random + 1], *folder = getcwd(NULL, 0);
    if (!folder)
        return system_failure("cannot find the current folder");
    randombytes_buf(random, sizeof random);
    json_t *list = json_new_array();
    for (; *words; words++)
        json_array_append_new(list, json_of_text(*words));
    json_t *file =
        json_pack("{s:s, s:o, s:o, s:o}", "id", sodium_bin2hex(id, sizeof id, random, sizeof random),
                  "folder", json_of_text(folder), "words", list, "variables", collect_variables());
    bool ok = home_write(SERVER_FILE, file);
    json_decref(file);
    free(folder);
    return ok;
}

bool installed_server_remove(bool *existed)
{
    if (!(*existed = home_stamp(SERVER_FILE)))
        return true;
    int lock = home_remove(SERVER_FILE) ? home_lock(SERVER_LOCK, STOP_SECONDS) : -1;
    bool ok = lock >= 0;
    descriptor_close(&lock);
    return ok;
}

static bool take_surroundings(const json_t *file)
{
    const json_t *variables = json_member(file, "variables");
    const char *folder = json_text(file, "folder"), *id = json_text(file, "id");
    if (!folder || !id)
        return failure("no server is installed");
    for (size_t i = 0; i < json_array_size(variables); i++)
        if (json_is_string(json_array_get(variables, i)))
            putenv((char *)json_string_value(json_array_get(variables, i)));
    return (setenv(INSTALLATION_VARIABLE, id, 1) == 0 && chdir(folder) == 0) ||
           system_failure("cannot enter the folder %s, in which the server was installed", folder);
}

/* The last leader may still have the port. The file is never freed, since the environment points into it. */
void installed_server_become(void)
{
    static json_t *file;
    int lock = home_lock(SERVER_LOCK, PREDECESSOR_SECONDS);
    if (lock >= 0)
        fcntl(lock, F_SETFD, 0);
    if (!(file = home_read(SERVER_FILE)) || !take_surroundings(file))
        return;
    const json_t *words = json_member(file, "words");
    char *program = system_program_path();
    const char **command = program ? allocate(json_array_size(words) + 2, sizeof *command) : NULL;
    if (command) {
        command[0] = program;
        for (size_t i = 0; i < json_array_size(words); i++)
            command[1 + i] = json_string_value(json_array_get(words, i));
        execv(program, (char *const *)command);
        error_set_system("cannot run %s", program);
    }
    free(command);
    free(program);
}

static bool start(struct installed_server *server)
{
    char *path = home_path(SERVER_LOG);
    int log = path ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, S_IRUSR | S_IWUSR) : -1;
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC), output = log < 0 ? STDERR_FILENO : log;
    bool ok =
        process_start(&server->process, (const char *[]){server->program, "node", RUN_SERVER_FLAG, NULL},
                      (struct process_options){(int[]){nothing, output, output}, true, true});
    descriptor_close(&nothing);
    descriptor_close(&log);
    free(path);
    return ok;
}

/* The server keeps writing to the same file. */
static void rotate_log(void)
{
    char *path = home_path(SERVER_LOG), *older = home_path(SERVER_LOG ".1");
    struct stat status;
    struct region tail = {0};
    int log = path && older && stat(path, &status) == 0 && status.st_size > LARGEST_LOG
                  ? open(path, O_RDWR | O_CLOEXEC)
                  : -1;
    if (log >= 0 && region_map(&tail, LARGEST_LOG, true) &&
        file_read_at(log, path, status.st_size - LARGEST_LOG, tail.data, LARGEST_LOG))
        file_write(older, tail.data, LARGEST_LOG);
    if (log >= 0 && ftruncate(log, 0) != 0)
        error_set_system("cannot empty %s", path);
    region_unmap(&tail);
    descriptor_close(&log);
    free(path);
    free(older);
}

static void note_end(struct installed_server *server)
{
    bool steady = clock_now() >= server->start_time + STEADY_SECONDS;
    server->pause = steady ? FIRST_PAUSE : fmin(fmax(2 * server->pause, FIRST_PAUSE), LONGEST_PAUSE);
    server->next_time = clock_now() + server->pause;
    server->stopping = false;
}

double installed_server_tend(struct installed_server *server, bool wanted)
{
    uint64_t stamp = wanted ? home_stamp(SERVER_FILE) : 0;
    if (process_reap(&server->process))
        note_end(server);
    if (server->process.id) {
        if (stamp != server->stamp && !server->stopping)
            kill(server->process.id, SIGTERM); /* not its group, since the launcher passes that on */
        server->stopping |= stamp != server->stamp;
        rotate_log();
        return INFINITY;
    }
    if (stamp != server->stamp)
        server->pause = server->next_time = 0;
    server->stamp = stamp;
    if (!stamp || clock_now() < server->next_time)
        return stamp ? server->next_time : INFINITY;
    server->start_time = clock_now();
    if (start(server))
        return INFINITY;
    note_end(server);
    return server->next_time;
}
