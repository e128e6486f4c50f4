#include "comm/message_queue.h"

#include <stdlib.h>

#include "base/memory.h"

enum { MOST_FREE_LIST = 16, LARGEST_SPARE = 32 << 20 };

void queue_push(struct message_queue *queue, struct queued_message *queued_message)
{
    queued_message->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = queued_message;
    queue->last = queued_message;
}

struct queued_message *queue_pop(struct message_queue *queue)
{
    struct queued_message *queued_message = queue->first;
    if (queued_message)
        queue->first = queued_message->next;
    return queued_message;
}

static void free_queued_message(struct queued_message *queued_message)
{
    buffer_free(&queued_message->data);
    free(queued_message);
}

void queue_free(struct message_queue *queue)
{
    while (queue->first)
        free_queued_message(queue_pop(queue));
}

struct queued_message *free_list_take(struct free_list *free_list)
{
    if (free_list->count == 0)
        return allocate(1, sizeof(struct queued_message));
    free_list->count--;
    return queue_pop(&free_list->queue);
}

void free_list_return(struct free_list *free_list, struct queued_message *queued_message)
{
    if (free_list->count == MOST_FREE_LIST || queued_message->data.capacity > LARGEST_SPARE) {
        free_queued_message(queued_message);
        return;
    }
    /* The latest is the likeliest to be in the cache. */
    queued_message->next = free_list->queue.first;
    free_list->queue.first = queued_message;
    free_list->count++;
}
