/* What a reply's grammar must know of its parser. */
#pragma once

#include "text/output_parser.h"

enum reply_start {
    START_FRESH,     /* the model may reason */
    START_REASONING, /* the prompt has opened that */
    START_REASONED,  /* the prompt has closed it */
    START_ANSWER,    /* the prompt has begun the answer */
};

/* Where the form's prompt leaves the reply. */
bool reply_start_of(const struct reply_form *form, enum reply_start *start);

/* Whether no grammar holds the reply to its syntax, so that its calls may lack tags. */
bool reply_is_free(const struct reply_form *form);
