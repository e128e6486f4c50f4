/* What yoke's own code may do with a group, beyond yoke/comm.h. Errors name ranks as the job numbers them.
 *
 * Any thread may send. Only one thread at a time may receive from a given peer. These messages never mix with
 * those of collectives or of other groups, and hold none of them up. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "comm/link.h"
#include "yoke/comm.h"

enum { GROUP_MOST_RANKS = 128, GROUP_LARGEST_MESSAGE = 1 << 30 };

/* Whether a launcher started this process as a rank. */
bool group_launched(void);

/* A group of one, whatever the environment says. */
yoke_group *group_alone(void);

/* As yoke_group_join, but by a struct from job_env.h in place of the environment. */
struct join_info;
yoke_group *group_accept(const struct join_info *join_info);

const struct job_env *group_job_env(const yoke_group *group);
int group_local_rank(const yoke_group *group); /* among the job's ranks on this host */
int group_local_size(const yoke_group *group);
const char *group_host(const yoke_group *group, int rank);

/* Never waits: what the peer cannot take yet is copied, and follows in the background. Fails if the peer
 * is gone, or if 2 GiB would be waiting for it. */
bool group_send(yoke_group *group, int peer, const void *data, size_t size);

/* Replaces `message`, whose data may move, with the next one from `peer`. Fails, naming the rank and its
 * host, as soon as that peer is gone, or after `seconds`, which may be 0 or INFINITY. Running out of time
 * loses nothing: a later call gets the whole message. */
bool group_receive(yoke_group *group, int peer, struct buffer *message, double seconds);

/* After a failed receive: whether the peer is gone, rather than late. */
bool group_lost(const yoke_group *group, int peer);

/* Whether the job was abandoned, or any of its groups failed to reach a peer. */
bool group_lost_any(const yoke_group *group);

/* Heartbeats pass all other messages that wait to be received, and outlast abandonment. Taking one never
 * waits, and its error gives only the cause. */
bool group_send_beat(yoke_group *group, int peer, const void *data, size_t size);
enum arrival group_take_beat(yoke_group *group, int peer, struct buffer *message);

uint64_t group_heard(const yoke_group *group, int peer); /* how many messages came from it, for any group */
uint64_t group_naps(const yoke_group *group); /* grows ten times a second while some thread waits for one */

/* Gives the job up on this rank. In all its groups, whatever waits or comes later fails with the first
 * reason. */
void group_abandon(yoke_group *group, const char *reason);
