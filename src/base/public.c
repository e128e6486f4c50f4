/* yoke/base.h, here so that comm.h needs no folder after its own. */
#include "base/memory.h"
#include "yoke/base.h"

const char *yoke_version(void)
{
    return YOKE_VERSION;
}

const char *yoke_error(void)
{
    return error_message();
}

void yoke_free(void *memory)
{
    deallocate(memory);
}
