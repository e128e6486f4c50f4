/* The leader sends bursts of pieces. An empty message ends each, and the peer answers it with another. The
 * figures, which no piece can be mistaken for, end the measuring. */
#include "comm/link_benchmark.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/median.h"
#include "base/memory.h"
#include "base/system.h"

enum { PIECE = 64 << 10, MOST_PIECES = 256, TRIPS = 8, BURSTS = 5 };

/* Long enough to hide a round trip, and what a cable lets through at first. */
static const double BURST_SECONDS = 0.01;

struct link_probe {
    struct link *link;
    double deadline;
    struct buffer message;
    char *piece;
};

static bool time_burst(struct link_probe *probe, int pieces, double *seconds)
{
    double start = clock_now();
    bool ok = true;
    for (int i = 0; ok && i <= pieces; i++)
        ok = link_send(probe->link, probe->piece, i < pieces ? PIECE : 0);
    ok = ok && link_receive(probe->link, &probe->message, probe->deadline);
    *seconds = clock_now() - start;
    return ok;
}

static bool time_median(struct link_probe *probe, int pieces, double *typical)
{
    double seconds[BURSTS];
    for (int i = 0; i < BURSTS; i++)
        if (!time_burst(probe, pieces, &seconds[i]))
            return false;
    *typical = median(seconds, BURSTS);
    return true;
}

static bool lead(struct link_probe *probe, struct link_benchmark *link_benchmark)
{
    double seconds;
    link_benchmark->round_trip = INFINITY;
    for (int i = 0; i < TRIPS; i++) {
        if (!time_burst(probe, 0, &seconds))
            return false;
        link_benchmark->round_trip = fmin(link_benchmark->round_trip, seconds);
    }
    /* One slow burst may be a hiccup, so only the median ends the doubling. */
    for (int pieces = 1;; pieces *= 2) {
        bool longest = pieces == MOST_PIECES;
        if (!time_burst(probe, pieces, &seconds) ||
            ((seconds >= BURST_SECONDS || longest) && !time_median(probe, pieces, &seconds)))
            return false;
        link_benchmark->speed = (double)pieces * PIECE / seconds;
        if (seconds >= BURST_SECONDS || longest)
            return link_send(probe->link, link_benchmark, sizeof *link_benchmark);
    }
}

static bool follow(struct link_probe *probe, struct link_benchmark *link_benchmark)
{
    while (link_receive(probe->link, &probe->message, probe->deadline)) {
        if (probe->message.size == sizeof *link_benchmark) {
            memcpy(link_benchmark, probe->message.data, sizeof *link_benchmark);
            return true;
        }
        if (probe->message.size == 0 && !link_send(probe->link, "", 0))
            break;
    }
    return false;
}

bool link_benchmark_run(struct link *link, bool leader, struct link_benchmark *link_benchmark,
                        double deadline)
{
    struct link_probe probe = {.link = link, .deadline = deadline, .piece = allocate(PIECE, 1)};
    bool ok = probe.piece && (leader ? lead(&probe, link_benchmark) : follow(&probe, link_benchmark));
    buffer_free(&probe.message);
    free(probe.piece);
    return ok;
}
