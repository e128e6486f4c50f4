#include "node/service.h"

#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/folder.h"
#include "base/memory.h"
#include "base/system.h"
#include "launch/process.h"
#include "node/home.h"
#include "node/service_unit.h"

#define SYSTEMD_UNIT "yoke-node.service"

enum { COMMAND_SECONDS = 120, LARGEST_UNIT = 1 << 20, MOST_WORDS = 16 };

/* What decides where a rank finds models and libraries. A unit is no place for secrets. */
static const char *const VARIABLES[] = {
    "YOKE_CACHE",    "YOKE_DEVICE",  "HF_HOME",   "HF_HUB_CACHE",         "XDG_CACHE_HOME", "OLLAMA_MODELS",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "CUDA_HOME", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"};

struct installation {
    const struct service *service;
    bool systemd, system_wide;
    const struct passwd *user; /* under sudo */
    char *path;
    char domain[32]; /* launchd's */
};

static bool run(const char *const *command)
{
    struct process process;
    int standard[] = {STDIN_FILENO, STDERR_FILENO, STDERR_FILENO};
    if (!process_start(&process, command, (struct process_options){.standard = standard}))
        return false;
    process_finish(&process, clock_now() + COMMAND_SECONDS);
    return process.ending == 0 || failure("%s failed", command[0]);
}

static bool systemctl(const struct installation *self, const char *verb, const char *unit)
{
    return run((const char *[]){"systemctl", self->system_wide ? "--system" : "--user", verb, unit, NULL});
}

static bool launchctl(const struct installation *self, const char *verb)
{
    return run((const char *[]){"launchctl", verb, self->domain, self->path, NULL});
}

static bool is_ours(const char *path)
{
    struct buffer text = {0};
    bool ours = file_read_text(path, LARGEST_UNIT, &text) && strstr(text.data, UNIT_MARK);
    buffer_free(&text);
    return ours;
}

static bool locate(struct installation *self, const struct service *service)
{
    const char *caller = getenv("SUDO_USER"), *config = getenv("XDG_CONFIG_HOME");
    *self = (struct installation){service, strcmp(service->manager, "systemd") == 0,
                                  .system_wide = geteuid() == 0};
    self->user = self->system_wide && caller ? getpwnam(caller) : NULL;
    if (self->system_wide)
        snprintf(self->domain, sizeof self->domain, "system");
    else
        snprintf(self->domain, sizeof self->domain, "gui/%u", (unsigned)getuid());
    if (!self->systemd)
        self->path = path_expand(self->system_wide ? "/Library/LaunchDaemons" : "~/Library/LaunchAgents",
                                 "/" LAUNCHD_LABEL ".plist");
    else if (self->system_wide)
        self->path = format_text("/etc/systemd/system/" SYSTEMD_UNIT);
    else
        self->path = path_expand(config && *config ? config : "~/.config", "/systemd/user/" SYSTEMD_UNIT);
    return self->path && file_check_replaceable(self->path, is_ours, "a service that yoke wrote");
}

/* Under sudo the folder is given to its user, since launchd opens the log in it before the node runs. */
static char *prepare_home(const struct installation *self)
{
    if (self->user && setenv("HOME", self->user->pw_dir, 1) != 0)
        return NULL;
    char *named = home_path(""), *full = NULL;
    bool ok = named && (self->user && folder_exists(named) ? true : home_create());
    struct stat status;
    if (ok && self->user && stat(named, &status) == 0 && status.st_uid == 0)
        ok = lchown(named, self->user->pw_uid, self->user->pw_gid) == 0 ||
             system_failure("cannot give %s away", named);
    if (ok && !(full = realpath(named, NULL)))
        error_set_system("cannot find %s", named);
    free(named);
    return full;
}

static bool write_unit(const struct installation *self)
{
    char *home = prepare_home(self), *program = home ? system_program_path() : NULL;
    if (!program) {
        free(home);
        return false;
    }
    const char *command[MOST_WORDS + 1] = {program, "node"};
    for (size_t i = 0; self->service->flags[i] && 2 + i < MOST_WORDS; i++)
        command[2 + i] = self->service->flags[i];
    char *variables[COUNT_OF(VARIABLES) + 2] = {format_text(HOME_VARIABLE "=%s", home)},
                                          **next = variables + 1;
    char *log = format_text("%s/node.log", home);
    bool ok = *variables && log;
    for (size_t i = 0; ok && i < COUNT_OF(VARIABLES); i++)
        if (getenv(VARIABLES[i]))
            ok = (*next++ = format_text("%s=%s", VARIABLES[i], getenv(VARIABLES[i])));
    struct service_unit unit = {command, (const char *const *)variables, self->system_wide,
                                self->user ? self->user->pw_name : NULL, log};
    struct buffer text = {0};
    ok = ok && (self->systemd ? unit_for_systemd : unit_for_launchd)(&unit, &text) &&
         parent_create(self->path) && file_write(self->path, text.data, text.size);
    while (next > variables)
        free(*--next);
    buffer_free(&text);
    free(log);
    free(program);
    free(home);
    return ok;
}

static bool start(const struct installation *self)
{
    bool ok = self->systemd
                  ? systemctl(self, "daemon-reload", NULL) && systemctl(self, "enable", SYSTEMD_UNIT) &&
                        systemctl(self, "restart", SYSTEMD_UNIT)
                  : launchctl(self, "bootstrap");
    if (!ok)
        return failure("%s was written, but %s; without %s, run `yoke node` yourself", self->path,
                       error_message(), self->service->manager);
    if (!self->system_wide && !(self->systemd && run((const char *[]){"loginctl", "enable-linger", NULL})))
        self->service->note("The node runs only while you are logged in. To have it start with the machine, "
                            "uninstall it and install it with sudo.");
    return true;
}

bool service_install(const struct service *service)
{
    struct installation self;
    bool ok = locate(&self, service);
    if (ok && !self.systemd && file_exists(self.path))
        launchctl(&self, "bootout");
    ok = ok && write_unit(&self) && start(&self);
    char *line = ok ? format_text("Installed %s", self.path) : NULL;
    if (line)
        service->note(line);
    free(line);
    free(self.path);
    return ok;
}

/* The manager's failure is no reason to keep a unit that it may never have loaded. */
bool service_uninstall(const struct service *service)
{
    struct installation self;
    bool ok = locate(&self, service), existed = ok && file_exists(self.path);
    if (existed && self.systemd) {
        systemctl(&self, "stop", SYSTEMD_UNIT);
        systemctl(&self, "disable", SYSTEMD_UNIT);
    } else if (existed) {
        launchctl(&self, "bootout");
    }
    ok = ok && (!existed || unlink(self.path) == 0 || system_failure("cannot remove %s", self.path));
    if (ok && existed && self.systemd)
        systemctl(&self, "daemon-reload", NULL);
    char *line = ok ? format_text(existed ? "Removed %s" : "There is no %s", self.path) : NULL;
    if (line)
        service->note(line);
    free(line);
    free(self.path);
    return ok;
}
