/* Matches a pattern against text that is still growing. It goes on where it stopped, so that the work is
 * linear however the text arrives. */
#pragma once

#include "text/output_parser/tool_format.h"

struct input {
    struct span text;
    bool ended; /* no more will come */
    bool whole; /* and that is because the model ended its reply */
};

enum match { MATCH_NO, MATCH_MAYBE, MATCH_YES };

/* Whether `word` stands at `at`. An empty one never does. */
enum match input_peek(struct input input, size_t at, struct span word);

/* Moves `at` to the first of the words, to what may become one, or else to the end. */
enum match input_seek(struct input input, size_t *at, const struct span *words, size_t count);

size_t skip_blanks(struct span text, size_t at);
struct span trim_blanks(struct span text);

/* Offsets, because the text moves as it grows. */
struct text_range {
    size_t start, end;
};

struct tool_parameter {
    struct text_range key, is_string, value;
};

struct scan {
    const struct markup *markup;
    const char *step, *then; /* what is left of the pattern, and the pattern after it */
    size_t at;               /* after a mismatch, the end of what had matched */

    size_t start, value_start; /* of the slot being read, and of the last value */
    enum { BEFORE_SLOT, IN_JSON, IN_TEXT } phase;
    size_t depth;
    char quote; /* that the string being read started with, or 0 */
    bool escaped;
    bool lenient;       /* takes Python's quotes, and closing tags that are missing. The owner sets it */
    bool has_arguments; /* all of them were read */

    struct text_range name, json;
    struct tool_parameter parameter;
    struct buffer parameters; /* of struct tool_parameter; for the owner to free */
};

/* Readies a scan, zeroed or used, for the pattern `first` and then the pattern `second`. */
void scan_begin(struct scan *scan, const struct markup *markup, const char *first, const char *second,
                size_t at);
enum match scan_run(struct scan *scan, struct input input);

/* Moves `at` to the closing tag of a nested value, within which it is `depth` parameters deep. */
enum match seek_nested_end(const struct markup *markup, struct input input, size_t *at, size_t *depth);

/* A value that has no closing tag ends before the newline that follows it. One of a single line ends before
 * two. */
void trim_unclosed(struct span text, struct text_range *value);

static inline struct span span_in(struct span text, struct text_range range)
{
    return span_between(text, range.start, range.end);
}
