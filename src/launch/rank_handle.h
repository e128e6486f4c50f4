/* A launcher's hold on one rank: the agent that it started, here, through ssh or through a node, and what
 * that has said. */
#pragma once

#include "base/address.h"
#include "launch/channel.h"
#include "launch/hosts.h"
#include "launch/process.h"

/* In order. A member may end at any stage. */
enum rank_state {
    STAGE_NEW,
    STAGE_CALLED,
    STAGE_GREETED,
    STAGE_RESERVING,
    STAGE_RESERVED,
    STAGE_RUNNING,
    STAGE_ENDED
};

enum { MEMBER_WATCHES = 3, SESSION_TEXT = 48 };

/* Flags of `yoke node`, which then stands where ssh would. The last asks that a follower outlast us. */
#define CONNECT_FLAG "--connect"
#define SESSION_FLAG "--session"
#define INSTALLED_FLAG "--installed"

enum { EXIT_UNREACHABLE = 255 }; /* of ssh, and of that */

struct rank_handle {
    int rank;
    const struct host *host;
    enum rank_state stage;
    struct process agent;
    struct channel channel;
    bool framed;                /* the greeting is past */
    bool dismissed;             /* it was told to stop, so how it ends is no news */
    bool watched;               /* by a leader, so that ssh may outlast a lost cable */
    bool lasting;               /* its agent is kept when the rank ends */
    bool renewing;              /* what the agent still says of its former rank is no news */
    bool installed;             /* as its job is */
    char session[SESSION_TEXT]; /* by which a node finds the agent again, or empty */
    uint64_t network;           /* the latest REPORT_NETWORK */
    double alive_time;          /* when its follower was last heard to be leaving, or 0 */
    double called;              /* when it was last called or renewed */
    struct buffer noise;        /* the last of what ssh and the login shell printed */

    char ip[ADDRESS_TEXT];   /* where to listen if the host lists no address; may be empty */
    int awaited;             /* reservations */
    struct buffer addresses; /* those made, as the items of a JSON list */
    size_t unread;           /* bytes of input */

    int ending; /* the exit status, or minus the signal, if `ran` */
    bool ran, never_started;
    bool noticed;              /* by the launcher, that it has ended */
    char fate[ERROR_CAPACITY]; /* how it ended, as a sentence that names it */
    size_t cause;              /* where in that the cause of a rank_handle_fail starts */
    const char *advice;        /* what to do about it, or NULL */
    bool refused;              /* the connection was never made */
};

/* yoke exits with 1 or 2 only after saying why. */
static inline bool rank_handle_explained(const struct rank_handle *member)
{
    return member->ran && (member->ending == 1 || member->ending == 2);
}

/* Whether its rank ran, and ended without a word. */
static inline bool rank_handle_crashed(const struct rank_handle *member)
{
    return member->stage == STAGE_ENDED && !member->never_started && !rank_handle_explained(member) &&
           !(member->ran && member->ending == 0);
}

/* Starts the agent. An `attached` rank gets our stdin, stdout, stderr and process group. */
void rank_handle_call(struct rank_handle *member, bool attached);

/* Makes it a member that was just called, or if its agent is gone, a new one. Its rank leaves the job. */
void rank_handle_renew(struct rank_handle *member);

void rank_handle_watch(const struct rank_handle *member, struct pollfd watches[MEMBER_WATCHES]);

/* Moves bytes both ways without waiting. Follow it with rank_handle_next_output until that gives NULL. */
void rank_handle_exchange(struct rank_handle *member);

/* The next frame of the rank's output, or a wish. The other reports change the member on the way. */
const struct frame *rank_handle_next_output(struct rank_handle *member);

/* Ends the member with a failure of the launcher's finding. */
PRINTF_LIKE(2) void rank_handle_fail(struct rank_handle *member, const char *format, ...);

/* The first stops the rank. The second only drops the connection, which a follower on a node outlives. */
void rank_handle_dismiss(struct rank_handle *member);
void rank_handle_detach(struct rank_handle *member);

void rank_handle_free(struct rank_handle *member);
