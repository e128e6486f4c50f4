/* Carries the messages of all of a job's groups over its links: it sorts what arrives into mailboxes, and
 * forwards for ranks that have no link to each other. Ranks here are the job's. Any thread may make any call,
 * and errors give only the cause. */
#pragma once

#include "comm/routes.h"

/* Messages from one rank keep their order within a lane of a mailbox, and pass those in other lanes. */
enum lane { LANE_MESSAGES, LANE_COLLECTIVES, LANE_HEARTBEAT, LANES };

/* A mailbox of some rank. Each rank numbers its own, from 0. */
struct mailbox_address {
    int rank;
    uint32_t mailbox;
};

/* These give a router with mailbox 0 open. */
struct router *router_join(const char *backend);
struct router *router_accept(const struct join_info *join_info);
struct router *router_alone(void);

const struct job_env *router_job_env(const struct router *router);
const struct routes *router_routes(const struct router *router);
const char *router_describe(struct router *router, int peer); /* the text lasts as long as the router */

bool router_open_mailbox(struct router *router, uint32_t *mailbox);

/* Tells `places` that nothing more will come from this rank, and drops what waits or comes for `mailbox`.
 * With its last mailbox, the router delivers what is queued, for at most 10 s, and is freed. */
void router_close_mailbox(struct router *router, uint32_t mailbox, const struct mailbox_address *places,
                          int count);

/* As a link's calls. `subject` travels with the message, and means nothing to the router. */
bool post_send(struct router *router, struct mailbox_address to, enum lane lane, uint64_t subject,
               const void *data, size_t size);
enum arrival router_receive(struct router *router, uint32_t mailbox, enum lane lane, int from,
                            uint64_t *subject, struct buffer *message, double deadline);

/* From now on, and for this reason, sending and receiving fail in all lanes but LANE_HEARTBEAT, also in
 * threads that wait already. Leaving no longer waits for anyone. The second says whether, and makes the
 * reason the error. */
void router_abandon(struct router *router, const char *reason);
bool router_abandoned(struct router *router);
bool router_lost_any(const struct router *router); /* that, or a failure to send or receive */

uint64_t router_heard(struct router *router, int from); /* how many of its messages have come */
uint64_t router_naps(struct router *router); /* grows ten times a second while some thread waits for one */

/* Ends this rank's messages to a mailbox: after those already sent, receiving is LOST, for this reason. */
void router_hang_up(struct router *router, struct mailbox_address to, const char *reason);
