/* The flags that say how long a reply is, and how its tokens are chosen. */
#pragma once

#include "cli/options.h"
#include "yoke/yoke.h"

struct sampling_flags {
    int64_t max_tokens, top_k, penalty_tokens;
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    struct flag table[10];
};

/* Sets the defaults, and returns a table for `struct usage` that lives in `flags` and writes to it. */
const struct flag *sampling_flags_table(struct sampling_flags *flags);

/* What was not given is left open, as sampling_inherit takes it. */
yoke_generate_settings sampling_settings(const struct sampling_flags *flags);
