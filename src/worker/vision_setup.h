/* Settles whether rank 0 holds the model's vision tower, and how large an image it has memory for. */
#pragma once

#include "worker/worker.h"

/* Before planning. The tower stays out if it is not wanted, or if it cannot be fetched. */
bool vision_open(struct worker *worker);

/* Leaves the tower out, and warns of it. */
bool vision_leave_out(struct worker *worker, const char *reason);

/* Takes up to a third of `spare` bytes for images beyond PLANNED_IMAGE_TOKENS, and gives how many it took. */
bool vision_reserve(struct worker *worker, size_t spare, size_t *taken);

/* Does nothing if this rank has no tower, or has loaded it. */
bool vision_load(struct worker *worker);
