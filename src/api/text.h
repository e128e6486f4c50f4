/* Text to tokens, for a program that puts a prompt's text together itself. */
#pragma once

#include "api/model.h"

/* Fills `model->prompt`, after api_prepare_text. A chat template's text has its special tokens already. */
bool api_encode(yoke_model *model, const char *text, size_t size, enum text_form form);
