/* Finds two threads of a kernel that touch one word with no barrier between them, one of them writing. It
 * does not depend on the order in which they happen to run. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct accessor {
    uint32_t block, thread, phase; /* the last counts the block's barriers */
};

/* A zeroed one is ready. */
struct race_check {
    struct race_record *records;
    size_t count, capacity;
    uint32_t launch;
};

void race_check_next_launch(struct race_check *check);
void race_check_free(struct race_check *check);

/* Fails for a race, and for a read of `shared` memory that no thread of the block has written. */
bool race_check_access(struct race_check *check, uintptr_t address, bool shared, bool writes,
                       struct accessor by);
