/* Messages about bytes of weight files. */
#pragma once

#include "comm/group.h"
#include "hub/store.h"

/* A message starts with its kind, and these are above those of a worker's protocol. */
enum parcel_kind {
    PARCEL_ASK_BYTES = 64,
    PARCEL_KEEP_BYTES,
    PARCEL_REPLY,
    PARCEL_PROGRESS,
    PARCEL_ROUND_END
};

struct weight_message {
    enum parcel_kind kind;
    size_t store;  /* the kind that a follower asks about while it opens the model */
    size_t thread; /* that waits for the reply */
    bool checked;  /* the bytes are from a whole file, or from checked packs */
    bool failed;   /* the data is a message that says why */
    const struct byte_region *patches;
    size_t count;
    const char *data;
    size_t size;
};

/* Replaces `message`. More data may be appended. */
bool write_parcel(struct buffer *message, const struct weight_message *parcel);

/* The parcel points into `message`. Its patches are not checked. */
bool read_parcel(const struct buffer *message, struct weight_message *parcel);

/* Does what a PARCEL_ASK_BYTES or PARCEL_KEEP_BYTES of one file says, and writes the PARCEL_REPLY. */
bool parcel_serve(struct store *store, const struct weight_message *request, struct buffer *reply);

/* A store_supplier for a follower that is opening the model. The context is the job's group. */
bool parcel_ask_leader(void *group, struct store *store, const struct byte_regions *missing);
