#include "cli/confinement.h"

#include <stdlib.h>
#include <string.h>

#include "comm/job_env.h"
#include "node/order_policy.h"

/* A flag's help says whether it takes a path. tests/node/test_confinement.py has every flag that takes text.
 */
static bool may_be_path(const char *command, const struct flag *flag, const char *value)
{
    if (!*value)
        return false;
    if (strcmp(flag->names, "--adapter-path") == 0) /* a model, unless it is being trained */
        return strncmp(command, "lora", strlen("lora")) == 0;
    if (strcmp(flag->value, "JINJA") == 0)
        return !strstr(value, "{{") && !strstr(value, "{%");
    if (strcmp(flag->names, "--json-schema") == 0)
        return !strchr(value, '{') && strcmp(value, "true") != 0;
    return strstr(flag->value, "FILE") || strstr(flag->value, "FOLDER") ||
           strcmp(flag->names, "--machines") == 0;
}

bool confine_file(const char *what)
{
    return !getenv(CONFINED_VARIABLE) || failure("a node opens only models for another machine, so %s needs "
                                                 "your own machine first among the hosts",
                                                 what);
}

char *confine_value(const char *command, const struct flag *flag, char *value)
{
    static char nowhere[] = "/dev/null/unused";
    if (!getenv(CONFINED_VARIABLE) || !may_be_path(command, flag, value))
        return value;
    const char *rank = getenv(RANK_VARIABLE);
    if ((rank && strtol(rank, NULL, 10) > 0) || strcmp(flag->names, "--hostfile") == 0)
        return nowhere;
    confine_file(flag->names);
    return NULL;
}
