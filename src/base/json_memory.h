/* When an allocation fails, jansson's lexer drops bytes without a word, or crashes. And those who build a
 * value would have to check each member. So a program may have its allocations watched. */
#pragma once

#include <jansson.h>
#include <stddef.h>

/* From now on, a lack of memory fails json_load_watched, and anywhere else in jansson calls `give_up`, which
 * must not return. This holds for the whole process, so it is not for the library to call. */
void json_watch_memory(void (*give_up)(void));

/* As json_loadb. If it fails for lack of memory, the error's text is empty. */
json_t *json_load_watched(const char *text, size_t size, size_t flags, json_error_t *error);
