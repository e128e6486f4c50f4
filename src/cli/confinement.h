/* A rank that a node started for another machine opens no file that the job names, but for its models. */
#pragma once

#include "cli/options.h"

/* Gives the value that such a rank uses for a flag, and in any other process the value itself. Only rank 0
 * uses files, so it fails there, and a follower gets a path that leads nowhere. */
char *confine_value(const char *command, const struct flag *flag, char *value);

/* Fails in such a rank. `what` is how the file was named. */
bool confine_file(const char *what);
