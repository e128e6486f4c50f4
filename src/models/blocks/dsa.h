/* DSA, or DeepSeek sparse attention: MLA over the tokens that an indexer picks. Some layers have no indexer,
 * and share the latest picks. */
#pragma once

#include "models/blocks/mla.h"

struct dsa_block {
    struct mla_block mla;
    size_t heads, head_dim, budget; /* the indexer's; the last counts tokens */
    bool adjacent;                  /* how its RoPE pairs items */
    size_t pool;                    /* if not 0, it pools keys in groups of so many tokens */
    bool with_tail;                 /* and adds the unfinished group to its picks */
    struct selection latest;
};

struct dsa_block dsa_configure(const struct scope *s, struct decoder *decoder);

/* Whether a layer has an indexer of its own. */
bool dsa_has_indexer(const struct scope *s, size_t layer);

yoke_array *dsa(const struct scope *s, const char *name, struct dsa_block *d, bool has_indexer,
                yoke_array *x);
