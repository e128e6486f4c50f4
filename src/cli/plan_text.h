#pragma once

#include <jansson.h>

/* Prints for people what `yoke plan --json` gives to programs. */
void print_plan(const json_t *plan);
