/* Builds a chat's messages from APIs that give a conversation part by part. */
#pragma once

#include "server/fields.h"

/* These add to the last message if it is the assistant's, so that one turn's reasoning, text and calls stay
 * together. The first is for any role. They share the strings that they are given. */
bool history_add_text(json_t *messages, const char *role, json_t *text, bool continues);
bool history_add_reasoning(json_t *messages, json_t *text);
bool history_add_call(json_t *messages, json_t *id, json_t *name, json_t *arguments);

/* `output` is a string, text parts or NULL. */
bool history_add_result(json_t *messages, json_t *id, json_t *output, bool failed);

/* A chat's tool. `parameters` names the member of `tool` that has their schema. */
json_t *function_of(const json_t *tool, const char *parameters);

/* Fails for a part that is more than text. */
bool check_text_part(const json_t *part);
