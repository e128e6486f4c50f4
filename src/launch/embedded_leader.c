#include "launch/embedded_leader.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/memory.h"
#include "base/system.h"
#include "launch/rank_line.h"

/* Above the time that a launcher gives its ranks to end. */
static const double END_SECONDS = 15;

union one_descriptor {
    struct cmsghdr header;
    char bytes[64];
};

/* One byte carries the line, if there is one. The job environment follows as JSON, up to the stream's end. */
bool embedded_leader_hand_over(void)
{
    int line = rank_line_descriptor();
    union one_descriptor control = {
        .header = {.cmsg_len = CMSG_LEN(sizeof line), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &line, sizeof line);
    struct msghdr message = {.msg_iov = &(struct iovec){(char[]){' '}, 1},
                             .msg_iovlen = 1,
                             .msg_control = line < 0 ? NULL : &control,
                             .msg_controllen = line < 0 ? 0 : CMSG_SPACE(sizeof line)};
    json_t *join_info = line < 0 ? json_new_object() : job_env_describe();
    struct buffer text = {0};
    bool ok = join_info && json_append(&text, join_info) &&
              ((sendmsg(STDIN_FILENO, &message, 0) == 1 &&
                send(STDIN_FILENO, text.data, text.size, 0) == (ssize_t)text.size &&
                shutdown(STDIN_FILENO, SHUT_WR) == 0) ||
               system_failure("only yoke's library runs this command"));
    json_decref(join_info);
    buffer_free(&text);
    descriptor_close(&line);
    while (ok && read(STDIN_FILENO, &(char){0}, 1) < 0 && errno == EINTR)
        continue;
    return ok;
}

/* With the launcher's words, up to its advice on flags. */
static bool fail_as_launcher(struct embedded_leader *self)
{
    char text[ERROR_CAPACITY] = "";
    process_finish(&self->launcher, clock_now() + END_SECONDS);
    if (pread(fileno(self->errors), text, sizeof text - 1, 0) <= 0)
        return failure("the other ranks cannot be started");
    char *end = strstr(text, "\nSee `yoke"), *cause = strstr(text, ": ");
    text[end ? (size_t)(end - text) : strlen(text) - 1] = '\0';
    return failure("%s", cause ? cause + 2 : text);
}

static bool receive_line(struct embedded_leader *self)
{
    union one_descriptor control = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t count;
    while ((count = recvmsg(self->socket, &message, 0)) < 0 && errno == EINTR)
        continue;
    if (count != 1)
        return fail_as_launcher(self);
    if (CMSG_FIRSTHDR(&message) && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(&self->line, CMSG_DATA(&control.header), sizeof self->line);
    return self->line < 0 || fcntl(self->line, F_SETFD, FD_CLOEXEC) == 0 ||
           system_failure("cannot use the line");
}

static json_t *receive_join_info(const struct embedded_leader *self)
{
    struct buffer text = {0};
    for (int socket = fcntl(self->socket, F_DUPFD_CLOEXEC, 3); socket >= 0;)
        channel_read(&socket, &text);
    json_t *join_info =
        buffer_append(&text, "", 0) ? json_parse("the job environment", text.data, text.size) : NULL;
    buffer_free(&text);
    return join_info;
}

/* It is detached, so that Ctrl-C reaches only the program. */
static bool start_launcher(struct embedded_leader *self, const char *const *command)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0)
        return system_failure("cannot open a socket");
    self->socket = ends[0];
    int errors = fileno(self->errors), standard[] = {ends[1], errors, errors};
    const int own[] = {ends[0], ends[1], errors};
    for (size_t i = 0; i < COUNT_OF(own); i++)
        fcntl(own[i], F_SETFD, FD_CLOEXEC);
    bool ok = process_start(&self->launcher, command, (struct process_options){standard, .detached = true});
    descriptor_close(&ends[1]);
    return ok;
}

yoke_group *embedded_leader_start(struct embedded_leader *self, const char *const *command)
{
    *self = (struct embedded_leader){NO_PROCESS, -1, -1, tmpfile()};
    if (!self->errors) {
        error_set_system("cannot make a temporary file");
        return NULL;
    }
    json_t *join_info = start_launcher(self, command) && receive_line(self) ? receive_join_info(self) : NULL;
    yoke_group *group = !join_info ? NULL : self->line < 0 ? group_alone() : rank_line_join(join_info, NULL);
    json_decref(join_info);
    return group;
}

void embedded_leader_stop(struct embedded_leader *self)
{
    if (!self->errors)
        return;
    struct saved_error saved = error_save();
    shutdown(self->socket, SHUT_RDWR); /* a fork of the program may hold it too */
    descriptor_close(&self->socket);
    descriptor_close(&self->line);
    process_finish(&self->launcher, clock_now() + END_SECONDS);
    fclose(self->errors);
    self->errors = NULL;
    error_restore(&saved);
}
