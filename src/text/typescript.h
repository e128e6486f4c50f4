/* Kimi K2.5 was trained on tools that are declared in TypeScript. Its tokenizer's Python writes that, and
 * hands it to the chat template as tools_ts_str. */
#pragma once

#include "base/json.h"

/* Sorts the keys in the variable `tools`, and adds tools_ts_str. As in that code, a schema that has no
 * declaration leaves the template to write JSON. */
bool typescript_declare_tools(json_t *variables);
