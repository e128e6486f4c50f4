/* Builds a chat's messages from APIs that give a conversation part by part. */
#pragma once

#include "server/content.h"

/* These add to the last message if it is the assistant's, so that one turn's reasoning, text and calls stay
 * together. The first is for any role. They share the strings that they are given, and an id may be NULL. */
bool builder_add_text(json_t *messages, const char *role, json_t *text, bool continues);
bool builder_add_reasoning(json_t *messages, json_t *text);
bool builder_add_call(json_t *messages, json_t *id, json_t *name, json_t *arguments);

/* Adds a message of a string, of parts, or of nothing. */
bool builder_add_content(json_t *messages, const char *role, const json_t *content, const json_t *tools);

/* `output` may be NULL. */
bool builder_add_result(json_t *messages, json_t *id, const json_t *output, bool failed, const json_t *tools);
