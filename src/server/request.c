#include "server/request.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "comm/stream.h"

/* News takes more memory than the reply that is made of it. */
enum { UNCOLLECTED_BYTES = 64 << 10 };

struct yoke_request *task_create(json_t *body, struct memory_tracker *memory)
{
    struct yoke_request *task = allocate(1, sizeof *task);
    if (!task) {
        json_decref(body);
        return NULL;
    }
    *task = (struct yoke_request){
        .order.body = body, .memory = memory, .bell = {-1, -1}, .lock = PTHREAD_MUTEX_INITIALIZER};
    if (pipe(task->bell) == 0)
        return task;
    error_set_system("cannot open a pipe");
    task_free(task);
    return NULL;
}

void task_free(struct yoke_request *task)
{
    if (!task)
        return;
    order_free(&task->order);
    stream_close(&task->bell[0]);
    stream_close(&task->bell[1]);
    pthread_mutex_destroy(&task->lock);
    buffer_free(&task->news);
    deallocate(task);
}

/* The pipe never holds more than one byte, so neither end can block. */
static void ring(struct yoke_request *task)
{
    task->rung = task->rung || write(task->bell[1], "", 1) == 1;
}

/* News is followed by what it points to: scores, or a text and a name, each with its NUL. */
static size_t tail_size(const struct news *news, const char *name)
{
    return round_up(news->score_count * sizeof *news->scores + news->piece.size + strlen(name) + 2,
                    sizeof(size_t));
}

bool task_post(struct yoke_request *task, const struct news *news)
{
    const char *name = news->piece.name ? news->piece.name : "";
    size_t size = sizeof *news + tail_size(news, name);
    pthread_mutex_lock(&task->lock);
    struct news *copy = buffer_extend(&task->news, size);
    if (copy) {
        char *tail = (char *)((struct news *)memset(copy, 0, size) + 1);
        *copy = *news;
        if (news->kind == NEWS_SCORES)
            memcpy(tail, news->scores, news->score_count * sizeof *news->scores);
        if (news->kind == NEWS_PIECE)
            memcpy((char *)memcpy(tail, news->piece.text, news->piece.size) + news->piece.size + 1, name,
                   strlen(name) + 1);
        if (task->order.streams || news->kind == NEWS_OUTCOME || task->news.size > UNCOLLECTED_BYTES)
            ring(task);
    }
    pthread_mutex_unlock(&task->lock);
    return copy;
}

void task_fail(struct yoke_request *task, int status, const char *message)
{
    pthread_mutex_lock(&task->lock);
    if (!task->fault.status) {
        task->fault.status = status;
        snprintf(task->fault.message, sizeof task->fault.message, "%s", message);
    }
    task->over = true;
    ring(task);
    pthread_mutex_unlock(&task->lock);
}

bool task_collect(struct yoke_request *task, news_reader *reader, void *context, int *status)
{
    pthread_mutex_lock(&task->lock);
    struct buffer posted = task->news;
    task->news = (struct buffer){0};
    task->rung = task->rung && read(task->bell[0], &(char){0}, 1) != 1;
    int fault = task->fault.status;
    pthread_mutex_unlock(&task->lock);

    bool ok = true;
    for (size_t at = 0; ok && at < posted.size;) {
        struct news *news = (struct news *)(posted.data + at);
        news->scores = (const struct score *)(news + 1);
        news->piece.text = (const char *)(news + 1);
        news->piece.name = news->kind == NEWS_PIECE ? news->piece.text + news->piece.size + 1 : "";
        at += sizeof *news + tail_size(news, news->piece.name);
        ok = reader(context, news);
    }
    buffer_free(&posted);
    *status = fault ? fault : ok ? *status : 500;
    return fault ? failure("%s", task->fault.message) : ok;
}
