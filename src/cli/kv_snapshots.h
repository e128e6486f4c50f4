/* Lets sequences go back to where they were. A recurrent state or a sliding window cannot by itself, so such
 * caches are kept in nameless files under TMPDIR. For other models this does nothing. */
#pragma once

#include "api/model.h"
#include "engine/kv/kv_file.h"

/* A zeroed one is empty. */
struct kv_snapshots {
    struct kv_file files[MOST_SEQUENCES];
    size_t count;
};

/* Marks the ends of all sequences, in place of earlier marks. */
bool kv_snapshots_set(struct kv_snapshots *kv_snapshots, yoke_model *model);

/* After this, submitting the marked tokens computes nothing. */
bool kv_snapshots_return(const struct kv_snapshots *kv_snapshots, yoke_model *model);

void kv_snapshots_free(struct kv_snapshots *kv_snapshots);
