/* Turns the text of a call into its tool and its arguments. */
#pragma once

#include "text/output_parser/scan.h"

/* `scan` has matched a call in `text`. Replaces `arguments` with a JSON object, typed by the tool's schema,
 * and gives the tool's name. Gives NULL for a malformed call or an unknown tool, and then sets no error. */
const char *call_read(const struct scan *scan, struct span text, const json_t *tools,
                      struct buffer *arguments);

/* The same for a scan that is under way: `arguments` get as much of their start as is certain, which is never
 * all. */
const char *call_read_start(const struct scan *scan, struct span text, const json_t *tools,
                            struct buffer *arguments);
