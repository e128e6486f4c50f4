/* The examiners of all hosts, as the doctor holds them: started as ranks are, but each on its own, and
 * questioned in rounds. A host that fails or stays silent leaves the panel, and the others go on. */
#pragma once

#include "launch/rank_handle.h"

/* The examiners start with the first round. A round lasts `seconds` at most. Until panel_close, the process
 * must have one thread and ignore SIGPIPE. */
struct probe_pool *panel_open(const struct hosts *hosts, double seconds);

/* Returns the signal that cut the work short, or 0. Takes NULL too. */
int panel_close(struct probe_pool *panel);

bool panel_has(const struct probe_pool *panel, int host); /* false for all after a signal */
const struct rank_handle *panel_member(const struct probe_pool *panel, int host);

/* Takes the request, as probe_agent.h describes it. A host may be asked one thing in a round. */
void panel_ask(struct probe_pool *panel, int host, json_t *request);
void panel_await(struct probe_pool *panel);

/* It lasts until that host is asked again. NULL, with an error, if the request failed or the host has left.
 */
json_t *panel_answer(const struct probe_pool *panel, int host);

/* Has a host leave, with this thread's error as the cause. */
void panel_expel(struct probe_pool *panel, int host);
