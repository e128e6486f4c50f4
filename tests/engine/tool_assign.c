/* tool_assign OFFSET MODEL, on two ranks: rank 0 assigns a real follower the model that this JSON introduces,
 * in a protocol that is OFFSET away from ours, and prints the error that comes back. */
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "worker/capability_probe.h"
#include "worker/follower.h"
#include "worker/protocol.h"

static bool ask(yoke_group *group, enum message_kind kind, json_t *order)
{
    struct buffer message = {0};
    json_t *answer = send_json(group, 1, kind, order) && group_receive(group, 1, &message, 60)
                         ? read_answer(group, 1, &message)
                         : NULL;
    bool ready = answer;
    json_decref(answer);
    buffer_free(&message);
    return ready;
}

static bool lead(yoke_group *group, int offset, const char *model)
{
    json_t *survey = json_pack("{s:s, s:i}", "version", YOKE_VERSION, "protocol", PROTOCOL_VERSION + offset);
    json_t *order = protocol_stamp(json_pack("{s:o}", "model", json_parse("MODEL", model, strlen(model))));
    bool accepted = ask(group, MESSAGE_PROBE, survey) && ask(group, MESSAGE_ASSIGN, json_incref(order));
    json_decref(order);
    return !accepted && puts(error_message()) != EOF && send_json(group, 1, MESSAGE_STOP, json_new_object());
}

int main(int argc, char **argv)
{
    yoke_group *group = argc == 3 ? yoke_group_join(NULL) : NULL;
    struct worker_settings settings = {.model = "a/b", .heartbeat = heartbeat_create()};
    bool ok = group && settings.heartbeat && heartbeat_start(settings.heartbeat, group) &&
              (yoke_group_rank(group) == 0 ? lead(group, (int)strtol(argv[1], NULL, 10), argv[2])
                                           : follow(&group, &settings, NULL));
    if (!ok)
        fprintf(stderr, "%s\n", error_message());
    heartbeat_free(settings.heartbeat);
    yoke_group_leave(group);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
