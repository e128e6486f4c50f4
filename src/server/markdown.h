/* Markdown as HTML, for the page. */
#pragma once

#include "base/json.h"

/* Appends the HTML for a body's `text`. HTML within that stays text, but links are not checked. */
bool markdown_render(const json_t *body, struct buffer *html);
