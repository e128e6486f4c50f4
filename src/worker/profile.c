#include "worker/profile.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* The most kernels that a GPU runs for one operation, and for the input of the next. */
enum { KERNELS = 6 };

struct profile_totals {
    const char *kernel; /* or NULL */
    double seconds;
    size_t calls;
    size_t place; /* in the list of kinds, while that is being made */
};

struct profile_event {
    double start, end;
    uint32_t tally, rows;
};

struct profile {
    const struct graph *graph;
    struct profile_event *events;
    size_t count, capacity, dropped;
    struct profile_totals tallies[]; /* for each activity, and then [the graph's arrays][KERNELS] */
};

static const char *const ACTIVITY_NAMES[ACTIVITIES] = {
    "layers", "head", "sampling", "exchange", "exchange in the background", "on the GPU"};

struct profile *profile_create(const struct graph *graph, size_t most_events)
{
    struct profile *profile =
        allocate(1, sizeof *profile + (ACTIVITIES + KERNELS * graph->count) * sizeof *profile->tallies);
    if (!profile || !(profile->events = allocate(most_events, sizeof *profile->events))) {
        free(profile);
        return NULL;
    }
    profile->graph = graph;
    profile->capacity = most_events;
    return profile;
}

void profile_free(struct profile *profile)
{
    if (profile)
        free(profile->events);
    free(profile);
}

static void record(struct profile *profile, struct profile_event event)
{
    profile->tallies[event.tally].seconds += event.end - event.start;
    profile->tallies[event.tally].calls++;
    if (profile->count < (event.tally < ACTIVITY_EXCHANGE ? profile->capacity : profile->capacity / 2))
        profile->events[profile->count++] = event;
    else
        profile->dropped++;
}

static size_t tally_of(struct profile *profile, const struct program_event *event)
{
    if (event->kind != EVENT_OPERATION)
        return event->kind == EVENT_COLLECTIVE ? ACTIVITY_EXCHANGE : ACTIVITY_CARRYING;
    if (!event->array)
        return ACTIVITY_GPU;
    size_t first = ACTIVITIES + KERNELS * event->array->index, index = first;
    while (index + 1 < first + KERNELS && profile->tallies[index].calls &&
           profile->tallies[index].kernel != event->kernel)
        index++;
    profile->tallies[index].kernel = event->kernel;
    return index;
}

void profile_event(void *profile, const struct program_event *event)
{
    record(profile, (struct profile_event){event->start, event->end, tally_of(profile, event), 0});
}

void profile_ignore(void *profile, const struct program_event *event)
{
    (void)profile;
    (void)event;
}

void profile_add(struct profile *profile, enum activity activity, double start, double end, size_t rows)
{
    if (profile)
        record(profile, (struct profile_event){start, end, activity, rows});
}

/* "mlp.up_proj" for "layers.7.mlp.up_proj", so that all layers share a name. */
static const char *within_layer(const char *name)
{
    for (const char *dot = name; (dot = strchr(dot + 1, '.'));)
        if (isdigit((unsigned char)dot[-1]))
            return dot + 1;
    return name;
}

static json_t *describe_kind(const struct profile *profile, size_t index)
{
    const yoke_array *array =
        index < ACTIVITIES ? NULL : profile->graph->arrays[(index - ACTIVITIES) / KERNELS];
    const struct profile_totals *tally = &profile->tallies[index];
    const char *name = tally->kernel ? tally->kernel
                       : array       ? operation_of(array)->name
                                     : ACTIVITY_NAMES[index];
    const char *weight = array && array->weight ? array->weight->name : NULL;
    return json_pack("{s:s++, s:s*, s:f, s:I}", "name", name, weight ? " " : "",
                     weight ? within_layer(weight) : "", "weight", weight, "seconds", tally->seconds, "calls",
                     (json_int_t)tally->calls);
}

json_t *profile_take(struct profile *profile)
{
    size_t tallies = ACTIVITIES + KERNELS * profile->graph->count, dropped = profile->dropped;
    json_t *kinds = json_new_array(), *events = json_new_array();
    int failed = 0;
    for (size_t i = 0; i < tallies; i++) {
        profile->tallies[i].place = json_array_size(kinds);
        if (i < ACTIVITIES || profile->tallies[i].calls)
            failed |= json_array_append_new(kinds, describe_kind(profile, i));
    }
    for (const struct profile_event *event = profile->events; event < profile->events + profile->count;
         event++) {
        failed |=
            json_array_append_new(events, json_integer((json_int_t)profile->tallies[event->tally].place));
        failed |= json_array_append_new(events, json_real(event->start));
        failed |= json_array_append_new(events, json_real(event->end));
        failed |= json_array_append_new(events, json_integer(event->rows));
    }
    memset(profile->tallies, 0, tallies * sizeof *profile->tallies);
    profile->count = profile->dropped = 0;
    json_t *taken =
        json_pack("{s:o, s:o, s:I}", "kinds", kinds, "events", events, "dropped", (json_int_t)dropped);
    if (failed)
        json_decref(taken);
    return failed ? NULL : taken;
}
