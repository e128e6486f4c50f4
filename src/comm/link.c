#include "comm/link.h"

#include <stdio.h>
#include <string.h>

bool link_swap(struct link *link, const void *ours, void *theirs, size_t size, double deadline)
{
    struct buffer message = {0};
    bool ok = link_send(link, ours, size) && link_receive(link, &message, deadline) &&
              (message.size == size || failure("it sent an unexpected message"));
    if (ok)
        memcpy(theirs, message.data, size);
    buffer_free(&message);
    return ok;
}

bool link_agree(struct link *link, bool ok, double deadline)
{
    char ours[ERROR_CAPACITY / 2] = "", theirs[sizeof ours];
    if (!ok)
        snprintf(ours, sizeof ours, "%.*s", (int)sizeof ours - 1,
                 *error_message() ? error_message() : "failed");
    bool heard = link_swap(link, ours, theirs, sizeof ours, deadline);
    if (!ok)
        return failure("%s", ours);
    return heard && (!*theirs || failure("at the other end, %.*s", (int)sizeof theirs - 1, theirs));
}
