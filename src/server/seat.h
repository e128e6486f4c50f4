/* One choice of a task, while it has a sequence: it turns logits into the task's news. */
#pragma once

#include "engine/generation.h"
#include "engine/scheduler.h"
#include "server/task.h"

/* A zeroed seat is empty. */
struct seat {
    struct task *task; /* which it holds */
    size_t choice, prompt_tokens;
    struct generation generation;
    struct reply_parser *parser;
    struct buffer text; /* of the latest token */
    struct outcome outcome;
    size_t concluded; /* tokens of the order's conclusion */
    bool prompted, finished;
};

/* How long a choice's sequence can get. */
size_t seat_length(const struct order *order, size_t choice, size_t context);

/* A failure here or later fails the task, which the seat's owner then sees is over. */
void seat_take(struct seat *seat, struct task *task, size_t choice, const struct language *language,
               struct scheduler *scheduler, struct sequence *sequence);
/* Limits the reply to a context, unless that leaves it no token. */
bool seat_fit(struct seat *seat, size_t context);

void seat_leave(struct seat *seat);
