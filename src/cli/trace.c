#include "cli/trace.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/pinned_file.h"

enum { FLUSH_BYTES = 1 << 16 };

/* As in an operating system, no process or thread has the number 0, and no two have the same. */
enum track { TRACK_STEPS = 1, TRACK_CARRIER, TRACK_PHASES, TRACKS };

static const char *const TRACK_NAMES[TRACKS] = {NULL, "steps", "exchanges", "benchmark"};

static bool flush(struct trace *trace)
{
    bool ok = !trace->pending.failed &&
              temp_file_write(&trace->temp_file, trace->pending.data, trace->pending.size);
    buffer_truncate(&trace->pending, 0);
    return ok;
}

/* Ends an event that was begun in `pending`. Takes the reference to `arguments`. */
static bool finish_event(struct trace *trace, size_t rank, enum track track, const char *name,
                         json_t *arguments)
{
    json_t *rest =
        json_pack("{s:I, s:I, s:s, s:o*}", "pid", (json_int_t)rank + 1, "tid",
                  (json_int_t)rank * TRACKS + track + GROUP_MOST_RANKS, "name", name, "args", arguments);
    char *members = json_dumps(rest, JSON_COMPACT);
    bool ok = (members || failure("rank %zu has an event that cannot be written as JSON", rank)) &&
              buffer_append_text(&trace->pending, members + 1);
    free(members);
    json_decref(rest);
    trace->written++;
    return ok && (trace->pending.size < FLUSH_BYTES || flush(trace));
}

static bool add_name(struct trace *trace, size_t rank, enum track track, const char *kind, json_t *name)
{
    buffer_print(&trace->pending, "%s\n{\"ph\":\"M\",", trace->written ? "," : "");
    return finish_event(trace, rank, track, kind, json_pack("{s:o}", "name", name));
}

/* Both ends are rounded alike, so that a slice never sticks out of the one around it. */
static bool add_slice(struct trace *trace, size_t rank, enum track track, const char *name, double start,
                      double end, json_t *arguments)
{
    start = round((start - trace->origin) * 1e9);
    end = round((end - trace->origin) * 1e9);
    buffer_print(&trace->pending, ",\n{\"ph\":\"X\",\"ts\":%.3f,\"dur\":%.3f,", start / 1e3,
                 (end - start) / 1e3);
    return finish_event(trace, rank, track, name, arguments);
}

static const char OPENING[] = "{\"traceEvents\":[";

static bool is_trace(const char *path)
{
    char start[sizeof OPENING - 1];
    struct pinned_file file;
    return pinned_file_open(&file, path, false) && pinned_file_read(&file, 0, start, sizeof start) &&
           memcmp(start, OPENING, sizeof start) == 0;
}

bool trace_open(struct trace *trace, const char *path, const yoke_group *group)
{
    *trace = (struct trace){.origin = clock_now()};
    bool ok = file_check_replaceable(path, is_trace, "a trace") && temp_file_open(&trace->temp_file, path) &&
              buffer_append_text(&trace->pending, OPENING);
    for (int rank = 0; ok && rank < yoke_group_size(group); rank++) {
        ok = add_name(trace, rank, TRACK_STEPS, "process_name",
                      json_sprintf("rank %d on %s", rank, group_host(group, rank)));
        for (enum track track = TRACK_STEPS; ok && track < (rank ? TRACK_PHASES : TRACKS); track++)
            ok = add_name(trace, rank, track, "thread_name", json_of_text(TRACK_NAMES[track]));
    }
    return ok;
}

static bool add_rank(struct trace *trace, const struct bench_phase *phase, size_t rank)
{
    const json_t *profile = reading_of(&phase->after, rank, "profile"),
                 *events = json_member(profile, "events");
    trace->dropped += json_integer_value(json_member(profile, "dropped"));
    for (size_t first = 0; first < json_array_size(events); first += EVENT_NUMBERS) {
        size_t index = json_integer_value(json_array_get(events, first + EVENT_KIND));
        const json_t *kind = json_array_get(json_member(profile, "kinds"), index);
        json_t *weight = json_member(kind, "weight"), *rows = json_array_get(events, first + EVENT_ROWS);
        if (!add_slice(
                trace, rank, index == ACTIVITY_CARRYING ? TRACK_CARRIER : TRACK_STEPS,
                json_text(kind, "name"),
                phase_time(phase, rank, json_number_value(json_array_get(events, first + EVENT_START))),
                phase_time(phase, rank, json_number_value(json_array_get(events, first + EVENT_END))),
                weight                     ? json_pack("{s:O}", "weight", weight)
                : json_integer_value(rows) ? json_pack("{s:O}", "tokens", rows)
                                           : NULL))
            return false;
    }
    return true;
}

bool trace_add(struct trace *trace, const struct bench_phase *phase, const char *name, size_t depth)
{
    trace->doubt = fmax(trace->doubt, fmax(phase->before.doubt, phase->after.doubt));
    bool ok = add_slice(trace, 0, TRACK_PHASES, name, phase->start, phase->end,
                        json_pack("{s:I}", "depth", (json_int_t)depth));
    for (size_t rank = 0; ok && rank < phase_ranks(phase); rank++)
        ok = add_rank(trace, phase, rank);
    return ok;
}

bool trace_close(struct trace *trace, bool keep)
{
    keep =
        keep &&
        buffer_print(&trace->pending, "\n],\"otherData\":{\"clock_doubt_us\":%.3f,\"dropped_events\":%zu}}\n",
                     trace->doubt * 1e6, trace->dropped) &&
        flush(trace);
    buffer_free(&trace->pending);
    return temp_file_close(&trace->temp_file, keep);
}
