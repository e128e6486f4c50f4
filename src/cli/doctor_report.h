/* The doctor's report, for people. */
#pragma once

#include "base/json.h"

/* Prints the object that --json would. */
void print_report(const json_t *report);
