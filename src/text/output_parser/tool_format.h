/* How a model writes reasoning and calls, and what its template can render. */
#pragma once

#include <string.h>

#include "text/grammar.h"
#include "text/output_parser.h"
#include "text/tokenizer/characters.h"

/* A pattern is text as a template writes it, with these bytes where something varies. Its words are the runs
 * between slots and blanks. Whoever reads a pattern takes any blanks before a word, or none. */
enum pattern_slot {
    SLOT_NAME = 1,   /* the tool's, and perhaps the call's id */
    SLOT_ARGUMENTS,  /* a JSON object */
    SLOT_OBJECT,     /* a JSON object of the name and the arguments */
    SLOT_PARAMETERS, /* any number of the markup's `parameter`, which has the next three */
    SLOT_KEY,
    SLOT_IS_STRING,    /* true or false */
    SLOT_VALUE,        /* JSON, or a bare string */
    SLOT_SPACE = '\v', /* a blank that some models write and some do not */
    SLOT_BREAK = '\r', /* parts two words, and is never written */
};

#define SLOTS "\1\2\3\4\5\6\7"
#define BLANKS " \t\n\r\v"

struct thinking {
    const char *open, *close;
    size_t inside, after; /* the newlines on the inner side of each, and those after `close` */
};

enum call_ids { IDS_ANY, IDS_NINE_LETTERS, IDS_NUMBERED };

/* A reply of several messages, each with a header that ends in CHANNEL_BODY. */
struct channels {
    const char *end;              /* of a message */
    const char *header;           /* the pattern of one that does not start with CHANNEL_TO */
    const char *reasoning;        /* what such a header names */
    const char *answer, *preface; /* whole headers. Calls may follow the second */
    const char *call;             /* the pattern of a call's header */
    const char *tool_mark;        /* what a tool's name follows, if only the header has that name */
};

/* Calls are written as: answer, lead, open, call, between, call, close. */
struct markup {
    const char *name;
    size_t lead;                                           /* newlines */
    const char *open, *call, *between, *close, *parameter; /* patterns */
    const char *arguments_key;                             /* in SLOT_OBJECT */
    const char *id_mark;                                   /* parts a name from an id */
    enum call_ids ids;
    bool bare;   /* `open` may be left out, if the reply starts with the call */
    bool single; /* a reply has one call at most */
    bool nested; /* a value may be parameters again, which for an array all have the key "item" */
    bool gemma;  /* arguments are in Gemma's notation of JSON (see grammar.h) */
    const struct channels *channels;
    const struct thinking *thinking;
};

#define CHANNEL_START "<|start|>assistant"
#define CHANNEL_TO "to="
#define CHANNEL_BODY "<|message|>"

/* What a template was seen to render, with nothing lost or out of place. */
enum skill {
    SKILL_SYSTEM = 1 << 0,           /* a system message at the start */
    SKILL_MORE_SYSTEMS = 1 << 1,     /* several, and later ones */
    SKILL_REPEATS = 1 << 2,          /* one role twice in a row */
    SKILL_ASSISTANT_FIRST = 1 << 3,  /* before any user message */
    SKILL_EMPTY = 1 << 4,            /* an assistant message with nothing in it */
    SKILL_THINKING_PARTS = 1 << 5,   /* reasoning, but only as a part of the content */
    SKILL_TOOLS = 1 << 6,            /* the list of them */
    SKILL_CALLS = 1 << 7,            /* and their results */
    SKILL_STRING_ARGUMENTS = 1 << 8, /* calls, but only if their arguments are JSON text */
    SKILL_PARALLEL = 1 << 9,         /* several calls in a message */
    SKILL_TEXT_WITH_CALLS = 1 << 10, /* in one message */
    SKILL_USER_AFTER_RESULT = 1 << 11,
    SKILL_IDS = 1 << 12,            /* a call's own id */
    SKILL_NULL_CONTENT = 1 << 13,   /* calls, but only if their message's content is null */
    SKILL_ALL_WITH_CALLS = 1 << 14, /* reasoning and text in one message */
};

struct tool_format {
    const struct markup *markup;
    const struct thinking *thinking;
    bool reasons;       /* the template knows of reasoning */
    unsigned skills[2]; /* without tools and with them, for which a model may have two templates */
    char turns[2][128]; /* what stands before a reply, after a user's message and after a result, or "" */
};

extern const struct markup MARKUPS[]; /* up to one without a name. The first is the one that is taught */
extern const struct thinking BRACKETED_THINKING;

/* Renders small conversations, and looks at what comes out. */
void syntax_study(struct tool_format *tool_format, const struct chat_template *chat);

/* The first word of a pattern, which is empty if it has none. */
struct span first_word(const char *pattern);

/* The words, of which the second may be empty, that end the name or key in a pattern's `slot`. */
void label_ends(const struct markup *markup, const char *slot, struct span ends[static 2]);

/* The word that the first call starts with. */
struct span markup_opener(const struct markup *markup);

/* The pattern of a call that lacks that word, or NULL if such a call cannot be told from text. */
const char *markup_inner_call(const struct markup *markup);

/* What follows the parameters in a call that has them. */
static inline const char *markup_call_tail(const struct markup *markup)
{
    return strchr(markup->call, SLOT_PARAMETERS) + 1;
}

static inline struct span span_of(const char *text)
{
    return (struct span){text, strlen(text)};
}

static inline struct span span_of_json(const json_t *string)
{
    return (struct span){json_string_value(string), json_string_length(string)};
}

static inline const char *newlines(size_t count)
{
    return &"\n\n"[2 - count];
}
