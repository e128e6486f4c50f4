/* Machines and links that people can name. docs/reference/planning.md says where each figure is from. */
#pragma once

#include "plan/machines.h"

/* Such as "m5-ultra-512" or "dgx-spark". `link` gets the name of the best that joins two of its kind. */
bool preset_machine(const char *name, struct machine_info *machine, const char **link);

bool preset_link(const char *name, struct link_info *link);
