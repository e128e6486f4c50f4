/* The probe agents of all hosts, as the doctor holds them: started as ranks are, but each on its own, and
 * questioned in rounds. A host that fails or stays silent leaves the probe pool, and the others go on. */
#pragma once

#include "launch/rank_handle.h"

/* The probe agents start with the first round. A round lasts `seconds` at most. Until probe_pool_close, the
 * process must have one thread and ignore SIGPIPE. */
struct probe_pool *probe_pool_open(struct hosts *hosts, double seconds);

/* Returns the signal that cut the work short, or 0. Takes NULL too. */
int probe_pool_close(struct probe_pool *probe_pool);

bool probe_pool_has(const struct probe_pool *probe_pool, int host); /* false for all after a signal */
const struct rank_handle *probe_pool_member(const struct probe_pool *probe_pool, int host);

/* Takes the request, as probe_agent.h describes it. A host may be asked one thing in a round. */
void probe_pool_ask(struct probe_pool *probe_pool, int host, json_t *request);
void probe_pool_await(struct probe_pool *probe_pool);

/* It lasts until that host is asked again. NULL, with an error, if the request failed or the host has left.
 */
json_t *probe_pool_answer(const struct probe_pool *probe_pool, int host);

/* Has a host leave, with this thread's error as the cause. */
void probe_pool_expel(struct probe_pool *probe_pool, int host);
