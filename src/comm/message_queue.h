/* Messages as the router holds them. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

/* It follows a message's data, which so stays aligned, and in place when the label is taken off. */
struct envelope {
    uint64_t subject;
    uint32_t mailbox;
    uint8_t from, to, lane, unused;
};

struct queued_message {
    struct queued_message *next;
    struct envelope label;
    struct buffer data;
};

struct message_queue {
    struct queued_message *first, *last;
};

void queue_push(struct message_queue *queue, struct queued_message *queued_message);
struct queued_message *queue_pop(struct message_queue *queue); /* NULL if it is empty */
void queue_free(struct message_queue *queue);

/* Used messages with their buffers, so that a steady exchange allocates nothing. */
struct free_list {
    struct message_queue queue;
    int count;
};

struct queued_message *free_list_take(struct free_list *free_list);
void free_list_return(struct free_list *free_list, struct queued_message *queued_message);
