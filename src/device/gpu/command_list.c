#include "device/gpu/command_list.h"

#include <stdlib.h>

#include "device/gpu/queue.h"

struct command_list *command_list_create(const struct collectives *collectives)
{
    struct command_list *list = allocate(1, sizeof *list);
    if (list)
        *list = (struct command_list){.holders = 1, .collectives = collectives};
    return list;
}

void command_list_release(struct command_list *list, const struct gpu *gpu)
{
    if (!list || --list->holders > 0)
        return;
    if (list->graph)
        gpu->runtime->calls->free_graph(gpu->runtime, list->graph);
    free(list->commands);
    free(list);
}

void command_list_add(struct command_list *list, const struct gpu_command *command)
{
    list->failed =
        list->failed || !reserve(&list->commands, &list->capacity, list->count + 1, sizeof *list->commands);
    if (!list->failed)
        list->commands[list->count++] = *command;
}

void command_list_copy(struct command_list *list, const struct gpu *gpu, const struct copy *copy)
{
    const struct copy_arguments *a = &copy->arguments;
    struct gpu_command command = {
        .launch = {gpu->copy_kernel->kernel,
                   {divide_up(a->width, COPY_BLOCK_WORDS), copy->rows, larger(copy->ranks, 1)},
                   COPY_THREADS,
                   .outputs = 2,
                   .buffers = {copy->to, gpu_queue_state(gpu->queue), copy->from, copy->table, copy->table}},
        .event.kind = copy->of_collective ? EVENT_COLLECTIVE : EVENT_OPERATION,
    };
    memcpy(command.launch.arguments, a, sizeof *a);
    command_list_add(list, &command);
}

void command_list_send(struct command_list *list, const struct gpu *gpu, struct gpu_view from,
                       struct gpu_view to, bool checks, struct collective collective)
{
    struct copy copy = copy_of(to, from, checks ? BLAME_THIS_RANK : BLAME_NONE);
    copy.of_collective = true;
    if (from.buffer)
        command_list_copy(list, gpu, &copy);
    command_list_add(list, &(struct gpu_command){.collective = collective, .event.kind = EVENT_COLLECTIVE});
}
