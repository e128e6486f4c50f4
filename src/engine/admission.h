/* Decides before each step which choices run. docs/reference/server.md gives the rules. */
#pragma once

#include "engine/choice.h"

struct admission_limits {
    size_t sequences, context;
    size_t pages;    /* of the KV cache, or SIZE_MAX if a sequence needs no more of them as it grows */
    size_t prefills; /* the most at once. With 0, nothing starts or resumes */
};

/* Sets `admitted` in every unfinished choice of the requests, which are listed oldest first. Returns whether
 * there was room for all that are ready. A request that no longer fits the context fails. */
bool admission_decide(struct yoke_request *requests, struct admission_limits limits);
