/* The verbs behind one port, with the life cycle that Apple's driver is reported to need. One thread makes
 * all calls, so nothing is made or destroyed during a post. The context, protection domain and memory region
 * are made once and serve link after link. A link's queue pairs are destroyed only when the next begins, with
 * the port active again. */
#pragma once

#include "comm/rdma/slots.h"

struct queue_pairs;

/* `memory` has the slots, and must not cross a multiple of 4 GiB. This calls no verbs yet. */
struct queue_pairs *queue_pairs_create(const char *device, char *memory);

/* After a loss it leaves the verbs as they are, since releasing them then can deadlock the kernel. */
void queue_pairs_free(struct queue_pairs *self, bool after_loss);

/* As port_open and port_connect. */
bool queue_pairs_open(struct queue_pairs *self, int form, struct port_address *address);
bool queue_pairs_connect(struct queue_pairs *self, const struct port_address *peer, int windows[LANES]);

bool queue_pairs_send(struct queue_pairs *self, enum rdma_lane lane, int slot, size_t size);
bool queue_pairs_receive(struct queue_pairs *self, enum rdma_lane lane, int slot);

enum { POLL_BATCH = 32 };

struct slot_completion {
    uint16_t lane, receiving;
    uint32_t slot;
};

/* Returns their count, or -1. */
int queue_pairs_poll(struct queue_pairs *self, struct slot_completion completions[static POLL_BATCH]);

/* As port_arm and port_wait. The wait also ends when `other` can be read, unless that is -1. */
bool queue_pairs_arm(struct queue_pairs *self);
void queue_pairs_wait(struct queue_pairs *self, int other, double deadline);
