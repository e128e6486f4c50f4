/* Carries the messages of all of a job's groups over its links: it sorts what arrives into mailboxes, and
 * forwards for ranks that have no link to each other. Ranks here are the job's. Any thread may make any call,
 * and errors give only the cause. */
#pragma once

#include "comm/routes.h"

/* Messages from one rank keep their order within a lane of a mailbox, and pass those in other lanes. */
enum lane { LANE_MESSAGES, LANE_COLLECTIVES, LANE_PULSE, LANES };

/* A mailbox of some rank. Each rank numbers its own, from 0. */
struct mailbox_address {
    int rank;
    uint32_t mailbox;
};

/* These give a post with mailbox 0 open. */
struct post *post_join(const char *backend);
struct post *post_accept(const struct invitation *invitation);
struct post *post_alone(void);

const struct roster *post_roster(const struct post *post);
const struct routes *post_routes(const struct post *post);
const char *post_describe(struct post *post, int peer); /* the text lasts as long as the post */

bool post_open_mailbox(struct post *post, uint32_t *mailbox);

/* Tells `places` that nothing more will come from this rank, and drops what waits or comes for `mailbox`.
 * With its last mailbox, the post delivers what is queued, for at most 10 s, and is freed. */
void post_close_mailbox(struct post *post, uint32_t mailbox, const struct mailbox_address *places, int count);

/* As a link's calls. `subject` travels with the message, and means nothing to the post. */
bool post_send(struct post *post, struct mailbox_address to, enum lane lane, uint64_t subject, const void *data,
               size_t size);
enum arrival post_receive(struct post *post, uint32_t mailbox, enum lane lane, int from, uint64_t *subject,
                          struct buffer *message, double deadline);

/* From now on, and for this reason, sending and receiving fail in all lanes but LANE_PULSE, also in threads
 * that wait already. Leaving no longer waits for anyone. The second says whether, and makes the reason the
 * error. */
void post_abandon(struct post *post, const char *reason);
bool post_abandoned(struct post *post);

uint64_t post_heard(struct post *post, int from); /* how many of its messages have come */
uint64_t post_naps(struct post *post); /* grows ten times a second while some thread waits for one */

/* Ends this rank's messages to a mailbox: after those already sent, receiving is LOST, for this reason. */
void post_hang_up(struct post *post, struct mailbox_address to, const char *reason);
