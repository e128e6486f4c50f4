/* Measures a link that is not yet in use. */
#pragma once

#include "comm/link.h"

struct link_benchmark {
    double round_trip; /* seconds, for an empty message */
    double speed;      /* bytes a second */
};

/* Both ranks call this, one as the `leader`, and get the same figures. It takes about a tenth of a second. */
bool link_benchmark_run(struct link *link, bool leader, struct link_benchmark *link_benchmark,
                        double deadline);
