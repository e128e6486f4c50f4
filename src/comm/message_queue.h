/* Messages as the post holds them. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

/* It follows a message's data, which so stays aligned, and in place when the label is taken off. */
struct label {
    uint64_t subject;
    uint32_t mailbox;
    uint8_t from, to, lane, unused;
};

struct letter {
    struct letter *next;
    struct label label;
    struct buffer data;
};

struct queue {
    struct letter *first, *last;
};

void queue_push(struct queue *queue, struct letter *letter);
struct letter *queue_pop(struct queue *queue); /* NULL if it is empty */
void queue_free(struct queue *queue);

/* Used letters with their buffers, so that a steady exchange allocates nothing. */
struct spares {
    struct queue queue;
    int count;
};

struct letter *spares_take(struct spares *spares);
void spares_return(struct spares *spares, struct letter *letter);
