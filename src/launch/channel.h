/* What a launcher and an agent say to each other, over the agent's stdin and stdout.
 *
 * The agent first prints AGENT_GREETING, its version and a newline, since a login script may have printed
 * anything before. Then come frames: a kind, a size, and that many bytes. Numbers are in decimal. The end
 * of the agent's stdin, whatever its cause, is the order to stop the rank.
 *
 * A model command's rank has a line to its agent, with the same frames. */
#pragma once

#include "base/buffer.h"
#include "comm/stream.h"

#define AGENT_FLAG "--agent"               /* of `yoke launch` */
#define AGENT_SOCKET_FLAG "--agent-socket" /* the same, as a node starts it: see agent_socket.h */
#define AGENT_VERSION YOKE_VERSION " (launch protocol 2)" /* builds between two releases have one version */
#define AGENT_GREETING "\1yoke agent "
#define LINE_VARIABLE "YOKE_LAUNCHER" /* the descriptor of a rank's line */

enum frame_kind {
    ORDER_RESERVE,        /* ip:port, to be held until the start; port 0 asks for a free one */
    ORDER_RESERVE_IF_ANY, /* the same, but the host may no longer have that address */
    ORDER_NEED_DEVICE,    /* an RDMA device's name, a NUL, and the entry of the hostfile that names it */
    ORDER_WANT_DEVICE,    /* the same, but a host with no RDMA at all will do */
    ORDER_VARIABLE,       /* NAME=VALUE, or NAME to unset it */
    ORDER_FILE,           /* NAME=TEXT: the variable gets the path of a file that holds the text */
    ORDER_FOLDER,         /* where to run */
    ORDER_FOLDER_IF_ANY,  /* the same, if it exists there */
    ORDER_SELF,           /* adds the agent's own program to the command */
    ORDER_WORD,           /* adds a word to the command */
    ORDER_ATTACH,         /* three inherited descriptors, which the rank gets in place of pipes */
    ORDER_LINE,           /* gives the rank a line, over which the agent passes ORDER_NEWS and REPORT_WISH */
    ORDER_START,          /* releases the ports, and starts the rank unless it runs */
    ORDER_INPUT,          /* bytes for stdin; none means its end */
    ORDER_SIGNAL,         /* SIGINT or SIGTERM, whose numbers are the same on every system */
    ORDER_NEWS,           /* JSON, as in supervisor_client.h */

    /* Ends the rank's job, and begins again at REPORT_ADDRESS. A follower that answers stays, in standby.
     * Any text is the address to report from now on. */
    ORDER_RENEW,
    ORDER_LEASE, /* for how many more seconds a follower may stay in standby */
    ORDER_STOP,
    REPORT_ADDRESS,  /* comes first: the IP address at which this host was reached, or nothing */
    REPORT_NETWORK,  /* a hash of the host's addresses: before the above, and whenever it changes */
    REPORT_ALIVE,    /* a follower's heartbeat, with its timeout. The launcher gets those during a renewal */
    REPORT_STANDBY,  /* only on a line: the follower has left its job, and waits for another */
    REPORT_RESERVED, /* ip:port, or nothing if the address is gone */
    REPORT_STDOUT,
    REPORT_STDERR,
    REPORT_TAKEN,  /* how many bytes of input were taken off the agent's hands; also its heartbeat */
    REPORT_WISH,   /* JSON, as in supervisor_client.h; nothing once the rank has closed its channel */
    REPORT_ENDED,  /* the exit status, or minus the signal; then a space and the same in words */
    REPORT_FAILED, /* why the rank could not be started */
};

enum { LARGEST_FRAME = 16 << 20, CHANNEL_PIECE = 64 << 10 };

struct frame {
    enum frame_kind kind;
    struct buffer body;
};

/* A zeroed channel is empty. Its owner moves the bytes, with backlog_write and channel_read. */
struct channel {
    struct backlog outgoing;
    struct buffer incoming;
    struct frame frame;
    bool failed; /* out of memory or fed garbage; stays set, so that a run of calls needs one check */
};

void channel_send(struct channel *channel, enum frame_kind kind, const void *data, size_t size);
PRINTF_LIKE(3) void channel_print(struct channel *channel, enum frame_kind kind, const char *format, ...);

/* The next whole frame, valid until the next call, or NULL. */
const struct frame *channel_next(struct channel *channel);

void channel_free(struct channel *channel);

/* Appends up to CHANNEL_PIECE bytes from `*descriptor`, and returns whether there were any. At its end, or
 * on an error, closes it. */
bool channel_read(int *descriptor, struct buffer *buffer);
