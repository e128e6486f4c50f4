/* A reply's reasoning, answer and tool calls, in the syntax of a model's family. docs/reference/tools.md
 * lists those.
 */
#pragma once

#include "text/chat.h"
#include "text/grammar.h"

/* By what the template writes. One that knows no tools gets a syntax too, which conversation_render teaches
 * the model. It lives as long as the template, and any thread may ask for it. */
const struct tool_format *tool_format_of(const struct chat_template *chat);
const char *tool_format_name(const struct tool_format *tool_format);
const char *tool_format_reasoning_end(const struct tool_format *tool_format);

/* As chat_template_render, for conversations as clients really send them: with arguments as JSON strings,
 * content in parts, developer messages, and system messages anywhere. `images` may be NULL. */
bool conversation_render(const struct chat_template *chat, const json_t *request, struct chat_images *images,
                         struct buffer *prompt);

enum tool_choice { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED };

/* What a reply should be like. All that it points to must outlive the parsers made from it. */
struct reply_form {
    const struct tool_format *tool_format; /* NULL takes all text as the answer */
    const struct buffer *prompt; /* whose end shows what the reply starts in, such as open reasoning */
    const json_t *tools;         /* [{"type": "function", "function": {name, parameters, strict}}], or NULL */
    enum tool_choice choice;
    const char *tool;     /* the one to call, once, or NULL */
    bool single_call;     /* at most one */
    const json_t *schema; /* of the answer, or NULL */
    bool bare;            /* a string that is the whole answer has no quotes */
    bool streams_calls;   /* it wants their arguments as they come */
    const json_t *stops;  /* strings that end the answer, or NULL. Reasoning and calls may have them */
};

/* Gives a finished grammar, or NULL if the form leaves the model free. */
bool reply_grammar(const struct reply_form *form, struct grammar **grammar);

enum delta_kind {
    DELTA_REASONING,
    DELTA_ANSWER,
    DELTA_CALL,
    /* Only for a form that streams calls. A call's parts join to a start of its arguments that is no whole
     * JSON. After them comes the call, or else word that it proved malformed or was cut off. */
    DELTA_CALL_PART,
    DELTA_CALL_DROPPED,
};

/* Reasoning and the answer come as soon as they cannot be the start of a marker, in whole characters. A call
 * comes when it is complete. */
struct output_delta {
    enum delta_kind kind;
    const char *text; /* never empty. For a call, its arguments as a JSON object */
    size_t size;
    const char *name; /* of the tool */
};

typedef bool delta_consumer(void *context, const struct output_delta *piece);

/* How the text is cut into pushes changes only how the pieces are cut. */
struct output_parser *output_parser_create(const struct reply_form *form, delta_consumer *read,
                                           void *context);
void output_parser_free(struct output_parser *parser); /* takes NULL too */
bool output_parser_push(struct output_parser *parser, const char *text, size_t size);

/* The stop string that ended the answer, or NULL. Later text is ignored. */
const json_t *output_parser_stop(const struct output_parser *parser);

/* Whether the reply is inside its reasoning. */
bool output_parser_reasoning(const struct output_parser *parser);

/* Gives what was held back. A malformed call becomes part of the answer, and so does an unfinished one if the
 * reply was `cut_off`. */
bool output_parser_finish(struct output_parser *parser, bool cut_off);
