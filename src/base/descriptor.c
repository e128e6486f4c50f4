#include "base/descriptor.h"

#include <fcntl.h>
#include <math.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

void descriptors_wait(struct pollfd *watches, size_t count, double deadline)
{
    double seconds = fmin(fmax(deadline - clock_now(), 0), 1);
    if (system_poll(watches, count, (int)ceil(seconds * 1000)) < 0)
        for (size_t i = 0; i < count; i++)
            watches[i].revents = 0;
}

void descriptor_close(int *descriptor)
{
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

bool descriptor_pipe(int ends[2])
{
    if (pipe(ends) != 0)
        return system_failure("cannot open a pipe");
    for (int i = 0; i < 2; i++)
        fcntl(ends[i], F_SETFD, FD_CLOEXEC);
    return true;
}
