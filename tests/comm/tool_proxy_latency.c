/* tool_proxy_latency DEVICE: times round trips to a device's proxy, and prints microseconds as JSON. */
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "comm/rdma/port.h"

enum { TRIPS = 200000 };

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
    static double seconds[TRIPS];
    struct port *port = argc == 2 ? port_open(argv[1], 0, &(struct port_address){0}) : NULL;
    bool ok = port;
    for (size_t i = 0; ok && i < TRIPS; i++) {
        double start = clock_now();
        ok = port_ping(port);
        seconds[i] = clock_now() - start;
    }
    port_close(port, false);
    qsort(seconds, TRIPS, sizeof *seconds, compare);
    if (ok)
        printf("{\"median_us\": %.3f, \"p99_us\": %.3f}\n", 1e6 * seconds[TRIPS / 2],
               1e6 * seconds[TRIPS / 100 * 99]);
    else
        fprintf(stderr, "%s\n", argc == 2 ? error_message() : "name a device");
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
