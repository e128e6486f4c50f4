#include "server/request.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "comm/stream.h"

/* Event takes more memory than the reply that is made of it. */
enum { UNCOLLECTED_BYTES = 64 << 10 };

struct yoke_request *request_create(json_t *body, struct memory_tracker *memory)
{
    struct yoke_request *request = allocate(1, sizeof *request);
    if (!request) {
        json_decref(body);
        return NULL;
    }
    *request = (struct yoke_request){
        .params.body = body, .memory = memory, .bell = {-1, -1}, .lock = PTHREAD_MUTEX_INITIALIZER};
    if (pipe(request->bell) == 0)
        return request;
    error_set_system("cannot open a pipe");
    request_free(request);
    return NULL;
}

void request_free(struct yoke_request *request)
{
    if (!request)
        return;
    params_free(&request->params);
    stream_close(&request->bell[0]);
    stream_close(&request->bell[1]);
    pthread_mutex_destroy(&request->lock);
    buffer_free(&request->event);
    deallocate(request);
}

/* The pipe never holds more than one byte, so neither end can block. */
static void ring(struct yoke_request *request)
{
    request->rung = request->rung || write(request->bell[1], "", 1) == 1;
}

/* Event is followed by what it points to: scores, or a text and a name, each with its NUL. */
static size_t tail_size(const struct event *event, const char *name)
{
    return round_up(event->score_count * sizeof *event->scores + event->piece.size + strlen(name) + 2,
                    sizeof(size_t));
}

bool request_post(struct yoke_request *request, const struct event *event)
{
    const char *name = event->piece.name ? event->piece.name : "";
    size_t size = sizeof *event + tail_size(event, name);
    pthread_mutex_lock(&request->lock);
    struct event *copy = buffer_extend(&request->event, size);
    if (copy) {
        char *tail = (char *)((struct event *)memset(copy, 0, size) + 1);
        *copy = *event;
        if (event->kind == EVENT_SCORES)
            memcpy(tail, event->scores, event->score_count * sizeof *event->scores);
        if (event->kind == EVENT_PIECE)
            memcpy((char *)memcpy(tail, event->piece.text, event->piece.size) + event->piece.size + 1, name,
                   strlen(name) + 1);
        if (request->params.streams || event->kind == EVENT_FINISH_INFO ||
            request->event.size > UNCOLLECTED_BYTES)
            ring(request);
    }
    pthread_mutex_unlock(&request->lock);
    return copy;
}

void request_fail(struct yoke_request *request, int status, const char *message)
{
    pthread_mutex_lock(&request->lock);
    if (!request->fault.status) {
        request->fault.status = status;
        snprintf(request->fault.message, sizeof request->fault.message, "%s", message);
    }
    request->over = true;
    ring(request);
    pthread_mutex_unlock(&request->lock);
}

bool request_collect(struct yoke_request *request, event_reader *reader, void *context, int *status)
{
    pthread_mutex_lock(&request->lock);
    struct buffer posted = request->event;
    request->event = (struct buffer){0};
    request->rung = request->rung && read(request->bell[0], &(char){0}, 1) != 1;
    int fault = request->fault.status;
    pthread_mutex_unlock(&request->lock);

    bool ok = true;
    for (size_t at = 0; ok && at < posted.size;) {
        struct event *event = (struct event *)(posted.data + at);
        event->scores = (const struct score *)(event + 1);
        event->piece.text = (const char *)(event + 1);
        event->piece.name = event->kind == EVENT_PIECE ? event->piece.text + event->piece.size + 1 : "";
        at += sizeof *event + tail_size(event, event->piece.name);
        ok = reader(context, event);
    }
    buffer_free(&posted);
    *status = fault ? fault : ok ? *status : 500;
    return fault ? failure("%s", request->fault.message) : ok;
}
