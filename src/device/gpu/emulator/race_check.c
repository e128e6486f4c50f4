#include "device/gpu/emulator/race_check.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

enum { FIRST_CAPACITY = 1 << 12 };

static const uint32_t SEVERAL = UINT32_MAX;

struct race_record {
    uintptr_t address;
    uint32_t launch; /* a record of an earlier one is free */
    bool written, read;
    struct accessor writer, readers;
};

void race_check_next_launch(struct race_check *check)
{
    check->launch++;
    check->count = 0;
}

void race_check_free(struct race_check *check)
{
    free(check->records);
}

static struct race_record *place_of(const struct race_check *check, uintptr_t address)
{
    for (size_t i = random_mix(address / 64) + address % 64 / 4;; i++) {
        struct race_record *record = &check->records[i & (check->capacity - 1)];
        if (record->launch != check->launch || record->address == address)
            return record;
    }
}

static bool grow(struct race_check *check)
{
    struct race_check old = *check;
    size_t capacity = larger(2 * old.capacity, FIRST_CAPACITY);
    struct race_record *records = allocate(capacity, sizeof *records);
    if (!records)
        return false;
    check->records = records;
    check->capacity = capacity;
    for (size_t i = 0; i < old.capacity; i++)
        if (old.records[i].launch == check->launch)
            *place_of(check, old.records[i].address) = old.records[i];
    free(old.records);
    return true;
}

static bool is_ordered(struct accessor earlier, struct accessor later)
{
    return earlier.block == later.block && (earlier.phase < later.phase || earlier.thread == later.thread);
}

static bool refuse(const char *earlier_verb, struct accessor earlier, bool writes, struct accessor by)
{
    return failure("it %s a word that another %s %s, with no barrier between them",
                   writes ? "writes" : "reads", earlier.block == by.block ? "thread" : "block", earlier_verb);
}

static void add_reader(struct race_record *record, struct accessor by)
{
    struct accessor *readers = &record->readers;
    if (!record->read || is_ordered(*readers, by))
        *readers = by;
    else
        *(readers->block == by.block ? &readers->thread : &readers->block) = SEVERAL;
    record->read = true;
}

bool race_check_access(struct race_check *check, uintptr_t address, bool shared, bool writes,
                       struct accessor by)
{
    if (2 * check->count >= check->capacity && !grow(check))
        return false;
    struct race_record *record = place_of(check, address);
    bool fresh = record->launch != check->launch;
    check->count += fresh;
    if (fresh || (shared && record->writer.block != by.block))
        *record = (struct race_record){address, .launch = check->launch};
    if (record->written && !is_ordered(record->writer, by))
        return refuse("wrote", record->writer, writes, by);
    if (!writes) {
        add_reader(record, by);
        return record->written || !shared ||
               failure("it reads shared memory that no thread has written before the last barrier");
    }
    if (record->read && !is_ordered(record->readers, by))
        return refuse("read", record->readers, writes, by);
    record->writer = by;
    record->written = true;
    return true;
}
