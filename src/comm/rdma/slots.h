/* Where packets lie in the memory that a port registers. Each lane has its receives, then its window and
 * notes. */
#pragma once

#include <unistd.h>

#include "base/memory.h"
#include "comm/rdma/port.h"

/* In packets. No queue comes near 1,023 frames, where Apple's driver is reported to stop whatever it grants.
 * The small lane's receives also take the notes that answer both lanes' data. */
static const struct lane_wishes {
    int window, notes, receives;
} WISHES[LANES] = {{MOST_WINDOW, NOTE_SLOTS, 160}, {16, 0, 24}};

static inline size_t slot_stride(enum rdma_lane lane)
{
    return round_up(lane_bytes(lane), sysconf(_SC_PAGESIZE));
}

/* For LANES, that is the size of all. */
static inline size_t lane_start(enum rdma_lane lane)
{
    size_t bytes = 0;
    for (enum rdma_lane each = 0; each < lane; each++)
        bytes += (WISHES[each].receives + WISHES[each].window + WISHES[each].notes) * slot_stride(each);
    return bytes;
}

struct slots {
    size_t stride;
    char *arriving, *sending;
};

static inline struct slots slots_of(char *memory, enum rdma_lane lane)
{
    char *arriving = memory + lane_start(lane);
    return (struct slots){slot_stride(lane), arriving, arriving + WISHES[lane].receives * slot_stride(lane)};
}
