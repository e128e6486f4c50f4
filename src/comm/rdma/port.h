/* One end of a cable: packets that may be lost or damaged, sent and received within the rules of Apple's
 * Thunderbolt driver, whatever the device.
 *
 * There a send must have as many frames as the receive that it meets, which was posted before anyone knew
 * the size. So a cable has two lanes, each a queue pair whose packets all have one count of frames.
 * One thread at a time may use a port. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum rdma_lane { LANE_SMALL, LANE_BULK, LANES };

enum {
    FRAME_BYTES = 4096,
    MOST_WINDOW = 64, /* packets of data on their way, in one lane */
    NOTE_SLOTS = 4,   /* the small lane has these besides, after its window, for packets without data */
    PORT_FORMS = 6,   /* ways to address a peer; drivers differ in which they take */
};

static inline size_t lane_bytes(enum rdma_lane lane)
{
    return (lane == LANE_SMALL ? 1 : 16) * (size_t)FRAME_BYTES;
}

/* What the other end must know. It has no padding. */
struct port_address {
    struct port_route {
        uint8_t gid[16];
        uint16_t lid;
        uint8_t gid_index, mtu;
    } route;
    uint32_t pairs[LANES], receives[LANES];
};

struct port;

struct port *port_open(const char *device, int form, struct port_address *address);
bool port_connect(struct port *port, const struct port_address *peer);
void port_close(struct port *port, bool after_loss); /* takes NULL too */

/* Asks the port's proxy for an answer, and nothing else. */
bool port_ping(struct port *port);

size_t port_locked_bytes(void); /* the most that a port registers */

const char *port_device(const struct port *port);

/* How many slots a lane has for data. The peer keeps more receives posted than that. */
int port_window(const struct port *port, enum rdma_lane lane);

/* The memory of a slot, or NULL while the device may still read it. */
void *port_slot(const struct port *port, enum rdma_lane lane, int slot);

/* Sends at least the first `size` bytes of a slot. */
bool port_send(struct port *port, enum rdma_lane lane, int slot, size_t size);

/* Whether any send has yet to complete. */
bool port_sending(const struct port *port);

/* Checks completions, and shows each packet that has come to `take`. Returns their count, or -1. */
typedef bool port_taker(void *context, enum rdma_lane lane, const void *packet);
int port_poll(struct port *port, port_taker *take, void *context);

/* Asks that the next completion end a port_wait. False if the driver cannot do that. */
bool port_arm(struct port *port);

/* Sleeps until then, or until `deadline`. Another thread may use the port meanwhile. */
void port_wait(struct port *port, double deadline);
