#include "comm/message_queue.h"

#include <stdlib.h>

#include "base/memory.h"

enum { MOST_SPARES = 16, LARGEST_SPARE = 32 << 20 };

void queue_push(struct message_queue *queue, struct queued_message *letter)
{
    letter->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = letter;
    queue->last = letter;
}

struct queued_message *queue_pop(struct message_queue *queue)
{
    struct queued_message *letter = queue->first;
    if (letter)
        queue->first = letter->next;
    return letter;
}

static void free_letter(struct queued_message *letter)
{
    buffer_free(&letter->data);
    free(letter);
}

void queue_free(struct message_queue *queue)
{
    while (queue->first)
        free_letter(queue_pop(queue));
}

struct queued_message *spares_take(struct spares *spares)
{
    if (spares->count == 0)
        return allocate(1, sizeof(struct queued_message));
    spares->count--;
    return queue_pop(&spares->queue);
}

void spares_return(struct spares *spares, struct queued_message *letter)
{
    if (spares->count == MOST_SPARES || letter->data.capacity > LARGEST_SPARE) {
        free_letter(letter);
        return;
    }
    /* The latest is the likeliest to be in the cache. */
    letter->next = spares->queue.first;
    spares->queue.first = letter;
    spares->count++;
}
