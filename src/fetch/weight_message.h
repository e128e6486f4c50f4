/* Messages about bytes of weight files. */
#pragma once

#include "comm/group.h"
#include "hub/store.h"

/* A message starts with its kind, and these are above those of a worker's protocol. */
enum weight_message_kind {
    WEIGHT_MESSAGE_ASK_BYTES = 64,
    WEIGHT_MESSAGE_KEEP_BYTES,
    WEIGHT_MESSAGE_REPLY,
    WEIGHT_MESSAGE_PROGRESS,
    WEIGHT_MESSAGE_ROUND_END
};

struct weight_message {
    enum weight_message_kind kind;
    size_t store;  /* the kind that a follower asks about while it opens the model */
    size_t thread; /* that waits for the reply */
    bool checked;  /* the bytes are from a whole file, or from checked packs */
    bool failed;   /* the data is a message that says why */
    const struct byte_region *regions;
    size_t count;
    const char *data;
    size_t size;
};

/* Replaces `message`. More data may be appended. */
bool write_weight_message(struct buffer *message, const struct weight_message *weight_message);

/* The message points into `message`. Its regions are not checked. */
bool read_weight_message(const struct buffer *message, struct weight_message *weight_message);

/* Does what a WEIGHT_MESSAGE_ASK_BYTES or WEIGHT_MESSAGE_KEEP_BYTES of one file says, and writes the
 * WEIGHT_MESSAGE_REPLY. */
bool weight_message_serve(struct store *store, const struct weight_message *request, struct buffer *reply);

/* A store_supplier for a follower that is opening the model. The context is the job's group. */
bool weight_message_ask_leader(void *group, struct store *store, const struct byte_regions *missing);
