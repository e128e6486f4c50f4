/* Finds parameters that stand within another's value, because the model left out a closing tag. */
#pragma once

#include "text/output_parser/scan.h"

/* Appends the scan's parameters to `parameters`, with those that they hide. Returns false if it is not plain
 * whether a value has ended. */
bool parameters_separate(const struct scan *scan, struct span text, const json_t *properties,
                         struct buffer *parameters);
