#pragma once

#include "api/model.h"

/* The grammar of the JSON that a schema, given as text, allows. */
struct grammar *api_compile_schema(const char *text);
