#include "text/tokens.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

bool tokens_append(struct tokens *tokens, const int32_t *ids, size_t count)
{
    if (!reserve(&tokens->ids, &tokens->capacity, tokens->count + count, sizeof *ids))
        return false;
    if (count)
        memcpy(tokens->ids + tokens->count, ids, count * sizeof *ids);
    tokens->count += count;
    return true;
}

void tokens_free(struct tokens *tokens)
{
    deallocate(tokens->ids);
    *tokens = (struct tokens){0};
}
