/* The ranks' profiles as one file in Chrome's JSON trace format, which Perfetto opens. */
#pragma once

#include "base/file.h"
#include "cli/bench_phase.h"

/* For the callers to share out among ranks and phases. An event takes under 200 bytes. */
enum { TRACE_EVENTS = 250000 };

struct trace {
    struct temp_file temp_file;
    struct buffer pending;
    double origin; /* on rank 0's clock */
    double doubt;  /* about any other rank's times, in seconds */
    size_t written, dropped;
};

/* Close the trace after a failure too. */
bool trace_open(struct trace *trace, const char *path, const yoke_group *group);
bool trace_add(struct trace *trace, const struct bench_phase *phase, const char *name, size_t depth);

/* Publishes the file if `keep`. Returns whether it was published. */
bool trace_close(struct trace *trace, bool keep);
