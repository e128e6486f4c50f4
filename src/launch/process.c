#include "launch/process.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/memory.h"
#include "base/system.h"
#include "comm/stream.h"

static const int caught[] = {SIGINT, SIGTERM, SIGHUP, SIGCHLD};
static struct sigaction handlers_before[COUNT_OF(caught)];
static int signal_pipe[2] = {-1, -1};
static volatile sig_atomic_t signal_seen;

/* Both ends lie above stderr even if that is closed, so that moving one into place clobbers no other. */
static bool open_pipe(int *reading, int *writing)
{
    int ends[2];
    if (pipe(ends) != 0)
        return system_failure("cannot open a pipe");
    *reading = fcntl(ends[0], F_DUPFD_CLOEXEC, 3);
    *writing = fcntl(ends[1], F_DUPFD_CLOEXEC, 3);
    bool ok = (*reading >= 0 && *writing >= 0) || system_failure("cannot open a pipe");
    close(ends[0]);
    close(ends[1]);
    return ok;
}

/* Runs in the child, with all signals blocked. Returns only if the program cannot be run. */
static void become(const char *const *command, struct process_options options, const int *standard)
{
    if (options.detached)
        setsid();
    if (options.mortal)
        system_end_with_parent();
    for (int i = 0; i < 3; i++)
        dup2(standard[i], i);
    static const int restored[] = {SIGINT, SIGTERM, SIGPIPE, SIGXFSZ};
    for (size_t i = 0; i < COUNT_OF(restored); i++)
        signal(restored[i], SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execvp(command[0], (char *const *)command);
}

static bool spawn(struct process *process, const char *const *command, struct process_options options,
                  const int *standard)
{
    int verdict[2] = {-1, -1}; /* closed by exec, or else carries its errno */
    bool ok = open_pipe(&verdict[0], &verdict[1]);
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    pid_t id = ok ? fork() : -1;
    if (id == 0) {
        become(command, options, standard);
        _exit(write(verdict[1], &errno, sizeof errno) > 0 ? 127 : 126);
    }
    int cause = id < 0 ? errno : 0;
    sigprocmask(SIG_SETMASK, &before, NULL);
    descriptor_close(&verdict[1]);
    while (id > 0 && read(verdict[0], &cause, sizeof cause) < 0 && errno == EINTR)
        continue;
    descriptor_close(&verdict[0]);
    process->id = id > 0 ? id : 0;
    errno = cause;
    return cause == 0 || system_failure("cannot run %s", command[0]);
}

bool process_start(struct process *process, const char *const *command, struct process_options options)
{
    *process = NO_PROCESS;
    process->detached = options.detached;
    int theirs[3] = {-1, -1, -1}, *ours = process->pipes;
    bool ok = options.standard || (open_pipe(&theirs[0], &ours[0]) && open_pipe(&ours[1], &theirs[1]) &&
                                   open_pipe(&ours[2], &theirs[2]));
    ok = ok && spawn(process, command, options, options.standard ? options.standard : theirs);
    for (int i = 0; i < 3; i++) {
        descriptor_close(&theirs[i]);
        if (ours[i] >= 0)
            fcntl(ours[i], F_SETFL, O_NONBLOCK);
    }
    if (!ok)
        process_free(process);
    return ok;
}

void process_signal(const struct process *process, int number)
{
    if (process->id > 0)
        kill(process->detached ? -process->id : process->id, number);
}

/* Until it is waited for, its id cannot pass to another process, so the signal cannot go astray. */
static void kill_and_wait(struct process *process)
{
    process_signal(process, SIGKILL);
    int status = 0;
    while (waitpid(process->id, &status, 0) < 0 && errno == EINTR)
        continue;
    process->ending = WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
    process->id = 0;
}

bool process_reap(struct process *process)
{
    siginfo_t state = {0};
    if (process->id <= 0 || waitid(P_PID, process->id, &state, WEXITED | WNOHANG | WNOWAIT) != 0 ||
        (state.si_code != CLD_EXITED && state.si_code != CLD_KILLED && state.si_code != CLD_DUMPED))
        return false;
    kill_and_wait(process);
    return true;
}

void process_free(struct process *process)
{
    if (process->id > 0)
        kill_and_wait(process);
    for (int i = 0; i < 3; i++)
        descriptor_close(&process->pipes[i]);
}

void process_finish(struct process *process, double deadline)
{
    while (process->id > 0 && !process_reap(process) && clock_now() < deadline)
        descriptors_wait(NULL, 0, clock_now() + 0.002);
    process_free(process);
}

static void note_signal(int number)
{
    int saved = errno;
    unsigned char byte = (unsigned char)number;
    if (write(signal_pipe[1], &byte, 1) == 1 && number != SIGCHLD)
        signal_seen = 1;
    errno = saved;
}

int signals_catch(void)
{
    if (!open_pipe(&signal_pipe[0], &signal_pipe[1]))
        return -1;
    signal_seen = 0;
    fcntl(signal_pipe[0], F_SETFL, O_NONBLOCK);
    fcntl(signal_pipe[1], F_SETFL, O_NONBLOCK);
    for (size_t i = 0; i < COUNT_OF(caught); i++) {
        sigaction(caught[i], NULL, &handlers_before[i]);
        bool under_nohup = caught[i] == SIGHUP && handlers_before[i].sa_handler == SIG_IGN;
        if (!under_nohup)
            sigaction(caught[i], &(struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART},
                      NULL);
    }
    return signal_pipe[0];
}

int signals_next(void)
{
    for (unsigned char number; read(signal_pipe[0], &number, 1) == 1;)
        if (number != SIGCHLD)
            return number;
    return 0;
}

bool signals_seen(void)
{
    return signal_seen;
}

void signals_release(void)
{
    for (size_t i = 0; i < COUNT_OF(caught); i++)
        sigaction(caught[i], &handlers_before[i], NULL);
    descriptor_close(&signal_pipe[0]);
    descriptor_close(&signal_pipe[1]);
}
