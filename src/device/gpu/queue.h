/* A GPU's queue as the host follows it: by flags in memory that both see, with no call that waits.
 *
 * For a collective, a kernel raises a flag and looks for the answer, which a proxy thread gives. If that
 * takes too long, the kernel halts the queue, so that all later kernels do nothing. The proxy then finishes
 * the collective, and launches again what comes after it. On a GPU that ranks share, or whose flags do
 * not work, a gate takes the place of the spinning.
 *
 * One thread at a time may call these. After a failure they all fail, until the queue is cancelled. */
#pragma once

#include "device/gpu/command_list.h"

struct gpu_queue *gpu_queue_create(struct gpu *gpu);
void gpu_queue_free(struct gpu_queue *queue); /* takes NULL too */

struct gpu_view gpu_queue_state(const struct gpu_queue *queue);

/* These four are for a queue without work. */
bool gpu_queue_is_gated(const struct gpu_queue *queue);
void gpu_queue_use_gates(struct gpu_queue *queue);
bool gpu_queue_calibrate(struct gpu_queue *queue);                   /* measures how fast a kernel spins */
double gpu_queue_swap_wait(struct gpu_queue *queue, double seconds); /* for which it does */

size_t gpu_queue_take_expired_waits(struct gpu_queue *queue); /* and counts from 0 again */

/* Must come before the first list is submitted, if any will have collectives. */
bool gpu_queue_start_proxy(struct gpu_queue *queue);

/* Unless `timestamps` is NULL, it counts those taken so far, and one more follows each command. */
bool gpu_queue_submit(struct gpu_queue *queue, struct command_list *list, size_t *timestamps);

/* Gives a ticket for all that was submitted. A ticket of 0 is always finished. */
bool gpu_queue_mark(struct gpu_queue *queue, uint32_t *ticket);

/* Counts as a synchronisation, unless the host has waited for this ticket or a later one before. */
bool gpu_queue_wait(struct gpu_queue *queue, uint32_t ticket, double deadline, bool *done);

/* These wait for as long as there is progress, and count as a synchronisation only if they have to wait. */
bool gpu_queue_finish(struct gpu_queue *queue, uint32_t ticket);
bool gpu_queue_drain(struct gpu_queue *queue);

bool gpu_queue_poll(struct gpu_queue *queue, bool *busy);

/* Gives up what is queued, and forgets any failure but a lost device. A collective that is under way must end
 * by itself. If the GPU never comes to rest, the queue is stuck. */
void gpu_queue_cancel(struct gpu_queue *queue);
bool gpu_queue_is_stuck(const struct gpu_queue *queue); /* takes NULL too */
