/* The examiners of all hosts, as the doctor holds them: started as ranks are, but each on its own, and
 * questioned in rounds. A host that fails or stays silent leaves the panel, and the others go on. */
#pragma once

#include "launch/rank_handle.h"

/* The examiners start with the first round. A round lasts `seconds` at most. Until panel_close, the process
 * must have one thread and ignore SIGPIPE. */
struct panel *panel_open(const struct hosts *hosts, double seconds);

/* Returns the signal that cut the work short, or 0. Takes NULL too. */
int panel_close(struct panel *panel);

bool panel_has(const struct panel *panel, int host); /* false for all after a signal */
const struct member *panel_member(const struct panel *panel, int host);

/* Takes the request, as probe_agent.h describes it. A host may be asked one thing in a round. */
void panel_ask(struct panel *panel, int host, json_t *request);
void panel_await(struct panel *panel);

/* It lasts until that host is asked again. NULL, with an error, if the request failed or the host has left.
 */
json_t *panel_answer(const struct panel *panel, int host);

/* Has a host leave, with this thread's error as the cause. */
void panel_expel(struct panel *panel, int host);
