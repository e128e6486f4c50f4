#pragma once

#include "base/json.h"

/* Prints for people what `yoke plan --json` gives to programs. */
void print_plan(const json_t *plan);
