#include "node/answer.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/system.h"
#include "node/description.h"
#include "node/invitation.h"
#include "node/pairing.h"
#include "node/requests.h"
#include "node/tunnel.h"

enum { REQUEST_SECONDS = 10, LARGEST_JOIN_REQUEST = 16 << 10 };

static bool check_request(const json_t *request, const char *caller)
{
    struct roster roster;
    json_int_t protocol = json_integer_value(json_member(request, "protocol"));
    bool ok = roster_read(&roster) || failure("its node cannot read its own state");
    if (ok && !members_include(roster.members, caller) && !json_text_is(request, "do", "join"))
        ok = json_member(roster.members, caller) ? failure("this machine was removed from its cluster")
                                                 : failure("it is not paired with this machine");
    roster_free(&roster);
    return ok &&
           (protocol == NODE_PROTOCOL ||
            failure(
                "its node speaks protocol %d, and this machine %lld; install one version of yoke everywhere",
                NODE_PROTOCOL, protocol));
}

static json_t *answer_sync(const json_t *request, const char *caller)
{
    if (!roster_merge(json_member(request, "members"), caller))
        return NULL;
    struct roster roster;
    json_t *answer = roster_read(&roster) ? json_pack("{s:O}", "members", roster.members) : NULL;
    roster_free(&roster);
    return answer;
}

static json_t *grant(const json_t *request, const char *caller)
{
    if (json_text_is(request, "do", "join"))
        return pairing_admit(request, caller);
    if (json_text_is(request, "do", "sync"))
        return answer_sync(request, caller);
    if (json_text_is(request, "do", "describe"))
        return description_take();
    error_set("its node does not know that request; install one version of yoke everywhere");
    return NULL;
}

json_t *answer_request(const json_t *request, const char *caller)
{
    json_t *answer = check_request(request, caller) ? grant(request, caller) : NULL;
    return answer ? answer : json_pack("{s:o}", "error", json_of_text(error_message()));
}

static json_t *take_request(struct node_link *link)
{
    struct roster roster;
    double deadline = clock_now() + REQUEST_SECONDS;
    bool ok = roster_read(&roster) && roster_own(&roster) &&
              node_link_open(link, fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3), roster.private_key, NULL) &&
              node_link_await_handshake(link, deadline);
    bool is_member = ok && members_include(roster.members, link->peer);
    roster_free(&roster);
    if (is_member)
        dup2(STDERR_FILENO, STDOUT_FILENO);
    json_t *request =
        ok ? node_link_receive(link, is_member ? LARGEST_NODE_MESSAGE : LARGEST_JOIN_REQUEST, deadline)
           : NULL;
    if (json_text(request, "invitation") && invitation_check(json_text(request, "invitation")))
        dup2(STDERR_FILENO, STDOUT_FILENO);
    return request;
}

bool answer_connection(void)
{
    struct node_link link = NO_NODE_LINK;
    json_t *request = take_request(&link);
    bool ok = true;
    if (json_text_is(request, "do", "agent") && check_request(request, link.peer)) {
        ok = tunnel_serve(&link, request);
    } else if (request) {
        json_t *answer = answer_request(request, link.peer);
        node_link_send(&link, answer, clock_now() + REQUEST_SECONDS);
        json_decref(answer);
    }
    json_decref(request);
    node_link_close(&link);
    return ok;
}
