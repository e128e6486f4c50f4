#pragma once

#include "api/model.h"

/* The grammar of the JSON that a schema, given as text, allows. */
/* What the settings leave open is the model's own. Its text processor must be loaded. */
struct sampling api_sampling(const yoke_model *model, const yoke_generate_settings *settings);

struct grammar *api_compile_schema(const char *text);
