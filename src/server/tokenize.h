/* Text to token ids and back, with the fields of both llama.cpp and vLLM. */
#pragma once

#include "server/response.h"

/* Both take the reference to `body`, and write the answer to the response's output. */
bool tokenize_answer(struct response *response, json_t *body);
bool detokenize_answer(struct response *response, json_t *body);
