/* Lets sequences go back to where they were. A recurrent state or a sliding window cannot by itself, so such
 * caches are kept in nameless files under TMPDIR. For other models this does nothing. */
#pragma once

#include "api/model.h"
#include "engine/kv/kv_file.h"

/* A zeroed one is empty. */
struct bookmarks {
    struct prompt_file files[MOST_SEQUENCES];
    size_t count;
};

/* Marks the ends of all sequences, in place of earlier marks. */
bool bookmarks_set(struct bookmarks *bookmarks, yoke_model *model);

/* After this, submitting the marked tokens computes nothing. */
bool bookmarks_return(const struct bookmarks *bookmarks, yoke_model *model);

void bookmarks_free(struct bookmarks *bookmarks);
