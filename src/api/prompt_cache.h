/* What is behind a yoke_prompt_cache. */
#pragma once

#include "api/model.h"
#include "engine/kv/kv_file.h"

struct yoke_prompt_cache {
    struct kv_file file;
};
