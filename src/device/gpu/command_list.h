/* Launches and collectives in the order that they run. */
#pragma once

#include "device/gpu/gpu.h"

#define SET_ARGUMENTS(launch, type, ...)                                                                     \
    do {                                                                                                     \
        _Static_assert(sizeof(type) <= sizeof(launch)->arguments, "too many arguments");                     \
        memcpy((launch)->arguments, &(type){__VA_ARGS__}, sizeof(type));                                     \
    } while (0)

struct gpu_command {
    struct gpu_launch launch;     /* without a kernel for a collective, until the queue gives it one */
    struct collective collective; /* without items for a launch */
    struct program_event event;   /* how a profile names it */
};

/* The queue holds a list until it has run, since a wait that expires makes it run the rest again. */
struct command_list {
    size_t holders;
    struct gpu_command *commands;
    size_t count, capacity;
    bool failed; /* stays set, so that a series of additions needs one check */
    const struct collectives *collectives;
    size_t submissions;
    struct gpu_graph *graph; /* from its second submission on */
};

struct command_list *command_list_create(const struct collectives *collectives);
void command_list_release(struct command_list *list, const struct gpu *gpu); /* takes NULL too */

void command_list_add(struct command_list *list, const struct gpu_command *command);

/* Copies `rows` lines of words. `table` is the step for `by_source_row`, and the ranks' ranges for
 * `rank_words`. */
struct copy {
    struct gpu_view to, from, table;
    size_t rows, ranks;
    struct copy_arguments arguments;
    bool of_collective;
};

void command_list_copy(struct command_list *list, const struct gpu *gpu, const struct copy *copy);

/* Copies the words to the host, has it run the collective, and waits for that. */
void command_list_send(struct command_list *list, const struct gpu *gpu, struct gpu_view from,
                       struct gpu_view to, bool checks, struct collective collective);

/* A plain copy of as many bytes as the source has. */
static inline struct copy copy_of(struct gpu_view to, struct gpu_view from, enum blame blame)
{
    return (struct copy){to, from, .rows = 1, .arguments = {from.size / sizeof(uint32_t), .blame = blame}};
}
