/* Knuth, Morris and Pratt's search, once for each string. */
#include "text/output_parser/stops.h"

#include <stdlib.h>

#include "base/memory.h"

struct stop {
    const json_t *string;
    struct span text;
    size_t matched;
    uint16_t
        borders[LONGEST_STOP + 1]; /* of each start of the text, the longest shorter start that ends it */
};

static size_t extend(const struct stop *stop, size_t matched, char byte)
{
    while (matched && stop->text.data[matched] != byte)
        matched = stop->borders[matched];
    return matched + (stop->text.data[matched] == byte);
}

bool stops_set(struct stops *stops, const json_t *strings)
{
    size_t count = json_is_array(strings) ? json_array_size(strings) : strings && !json_is_null(strings);
    if (count > MOST_STOPS)
        return failure("there are %zu stop strings, but at most %d are supported", count, MOST_STOPS);
    if (!(stops->items = allocate(count, sizeof *stops->items)))
        return false;
    for (size_t i = 0; i < count; i++) {
        struct stop *stop = &stops->items[stops->count];
        stop->string = json_is_array(strings) ? json_array_get(strings, i) : strings;
        stop->text = span_of_json(stop->string);
        if (!stop->text.data)
            return failure("stop[%zu] must be a string", i);
        if (stop->text.size > LONGEST_STOP)
            return failure("stop[%zu] has %zu bytes, but at most %d are supported", i, stop->text.size,
                           LONGEST_STOP);
        for (size_t size = 1; size < stop->text.size; size++)
            stop->borders[size + 1] = extend(stop, stop->borders[size], stop->text.data[size]);
        stops->count += stop->text.size > 0;
    }
    return true;
}

void stops_free(struct stops *stops)
{
    deallocate(stops->items);
    buffer_free(&stops->text);
}

bool stops_pass(struct stops *stops, struct span text)
{
    size_t at = 0;
    for (; at < text.size && !stops->found; at++) {
        size_t open = 0, whole = 0;
        for (size_t i = 0; i < stops->count; i++) {
            struct stop *stop = &stops->items[i];
            stop->matched = extend(stop, stop->matched, text.data[at]);
            open = larger(open, stop->matched);
            if (stop->matched == stop->text.size && stop->matched > whole) {
                whole = stop->matched;
                stops->found = stop->string;
            }
        }
        stops->held = whole ? whole : open;
    }
    return buffer_append(&stops->text, text.data, at);
}

void stops_break(struct stops *stops)
{
    for (size_t i = 0; i < stops->count; i++)
        stops->items[i].matched = 0;
    if (!stops->found)
        stops->held = 0;
}
