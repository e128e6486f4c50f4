#include "node/advertiser.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/descriptor.h"
#include "base/memory.h"
#include "base/system.h"
#include "node/dns_sd.h"
#include "node/members.h"

enum { FAILURES_UNTOLD = 2 }; /* as while the machine starts */

struct advertiser {
    char name[LONGEST_NODE_NAME + 1];
    int port;
    void (*log)(const char *line);
    atomic_bool stop;
};

static void *keep_advertising(void *argument)
{
    struct advertiser *self = argument;
    for (size_t failures = 0; !self->stop && !dns_sd_advertise(self->name, self->port, &self->stop);
         failures++) {
        error_add_context(
            "DNS-SD is not at hand, so other machines find this one only at its last addresses");
        if (failures == FAILURES_UNTOLD)
            self->log(error_message());
        descriptors_wait(NULL, 0, clock_now() + 1);
    }
    free(self);
    return NULL;
}

struct advertiser *advertiser_start(const char *name, int port, void (*log)(const char *line))
{
    struct advertiser *self = allocate(1, sizeof *self);
    pthread_t thread;
    if (!self)
        return NULL;
    *self = (struct advertiser){.port = port, .log = log};
    snprintf(self->name, sizeof self->name, "%s", name);
    if (system_start_thread(&thread, keep_advertising, self)) {
        pthread_detach(thread);
        return self;
    }
    free(self);
    return NULL;
}

void advertiser_stop(struct advertiser *self)
{
    if (self)
        self->stop = true;
}
