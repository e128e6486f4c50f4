#include "launch/rank_line.h"

#include <fcntl.h>
#include <stdlib.h>

#include "base/system.h"

enum { BEATS_PER_TIMEOUT = 8 };

int rank_line_descriptor(void)
{
    const char *number = getenv(LINE_VARIABLE);
    return number ? (int)strtol(number, NULL, 10) : -1;
}

void rank_line_send(struct rank_line *line, enum frame_kind kind, const char *text)
{
    channel_send(&line->channel, kind, text, strlen(text));
    if (!backlog_write(&line->channel.outgoing, line->socket))
        backlog_free(&line->channel.outgoing);
}

static void *attend(void *argument)
{
    struct rank_line *line = argument;
    int socket = fcntl(line->socket, F_DUPFD_CLOEXEC, 3);
    double due = 0;
    do {
        descriptors_wait(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, due);
        pthread_mutex_lock(&line->lock);
        channel_read(&socket, &line->channel.incoming);
        for (const struct frame *order; (order = channel_next(&line->channel));)
            line->on_order(line, order);
        line->closed = socket < 0;
        if (!line->closed && clock_now() >= due) {
            line->on_beat(line);
            due = clock_now() + line->timeout / BEATS_PER_TIMEOUT;
        }
        pthread_cond_broadcast(&line->changed);
        pthread_mutex_unlock(&line->lock);
    } while (socket >= 0);
    return NULL;
}

bool rank_line_open(struct rank_line *line, int socket)
{
    line->socket = socket;
    if (fcntl(line->socket, F_SETFD, FD_CLOEXEC) != 0 || fcntl(line->socket, F_SETFL, O_NONBLOCK) != 0)
        return system_failure("cannot use the channel to the launcher");
    pthread_mutex_init(&line->lock, NULL);
    pthread_cond_init(&line->changed, NULL);
    return system_start_thread(&line->thread, attend, line);
}

void rank_line_close(struct rank_line *line)
{
    shutdown(line->socket, SHUT_RDWR);
    pthread_join(line->thread, NULL);
    descriptor_close(&line->socket);
    pthread_cond_destroy(&line->changed);
    pthread_mutex_destroy(&line->lock);
    channel_free(&line->channel);
}

yoke_group *rank_line_join(const json_t *join_info, const atomic_bool *called_off)
{
    return group_accept(&(struct join_info){.rank = (int)json_integer_value(json_member(join_info, "rank")),
                                            .hosts = json_text(join_info, "hosts"),
                                            .secret = json_text(join_info, "secret"),
                                            .backend = json_text(join_info, "backend"),
                                            .addresses = json_member(join_info, "addresses"),
                                            .cables = json_member(join_info, "cables"),
                                            .called_off = called_off});
}
