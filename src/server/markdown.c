#include "server/markdown.h"

#include <md4c-html.h>

#include "base/json_fields.h"

/* Some 60,000 tokens. md4c's own memory and time grow with it, and no limit on a request sees those. */
enum { LONGEST_TEXT = 256 << 10 };

static void append(const MD_CHAR *text, MD_SIZE size, void *html)
{
    buffer_append(html, text, size);
}

bool markdown_render(const json_t *body, struct buffer *html)
{
    const json_t *text = json_member(body, "text");
    if (!field_needed(body, "text", JSON_STRING))
        return false;
    if (json_string_length(text) > LONGEST_TEXT)
        return failure("text is longer than the limit of %d KiB", LONGEST_TEXT >> 10);
    int status = md_html(json_string_value(text), json_string_length(text), append, html,
                         MD_DIALECT_GITHUB | MD_FLAG_NOHTML, 0);
    return (status == 0 || failure("out of memory")) && buffer_append(html, "", 0);
}
