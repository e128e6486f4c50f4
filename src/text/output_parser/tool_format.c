#include "text/output_parser/tool_format.h"

#define NAME "\1"
#define ARGUMENTS "\2"
#define OBJECT "\3"
#define PARAMETERS "\4"
#define KEY "\5"
#define IS_STRING "\6"
#define VALUE "\7"
#define SPACE "\v"
#define BREAK "\r"

#define DSML "｜DSML｜"
#define DSML_MARKUP(title, list, space)                                                                      \
    {                                                                                                        \
        .name = (title), .lead = 2, .open = "<" DSML list ">\n",                                             \
        .call = "<" DSML space "invoke name=\"" NAME "\">\n" PARAMETERS "</" DSML space "invoke>",           \
        .between = "\n", .close = "\n</" DSML list ">",                                                      \
        .parameter = "<" DSML space "parameter name=\"" KEY "\" string=\"" IS_STRING "\">" VALUE             \
                     "</" DSML space "parameter>\n",                                                         \
        .thinking = &TIGHT                                                                                   \
    }
#define MINIMAX "]<]minimax[>["
#define HARMONY_CHANNEL "<|channel|>"

static const struct channels MUSE = {.end = "<|eom|>",
                                     .header = CHANNEL_BODY,
                                     .reasoning = "self",
                                     .answer = " " CHANNEL_TO "user" CHANNEL_BODY,
                                     .preface = " " CHANNEL_TO "commentary" CHANNEL_BODY,
                                     .call = " " CHANNEL_TO NAME CHANNEL_BODY};
static const struct channels HARMONY = {.end = "<|end|>",
                                        .header = HARMONY_CHANNEL NAME CHANNEL_BODY,
                                        .reasoning = "analysis",
                                        .answer = HARMONY_CHANNEL "final" CHANNEL_BODY,
                                        .preface = HARMONY_CHANNEL "commentary" CHANNEL_BODY,
                                        .call = HARMONY_CHANNEL "commentary " CHANNEL_TO "functions." NAME
                                                                " <|constrain|>json" CHANNEL_BODY,
                                        .tool_mark = CHANNEL_TO "functions."};

static const struct thinking PADDED = {"<think>", "</think>", 1, 2}, TIGHT = {"<think>", "</think>", 0, 0},
                             TO_SELF = {" " CHANNEL_TO "self" CHANNEL_BODY, "<|eom|>", 0, 0},
                             ANALYSIS = {HARMONY_CHANNEL "analysis" CHANNEL_BODY, "<|end|>", 0, 0},
                             OWN_LINE = {"<think>", "</think>", 0, 1},
                             THOUGHT = {"<|channel>thought", "<channel|>", 1, 0},
                             MM_THINK = {"<mm:think>", "</mm:think>", 0, 0};
const struct thinking BRACKETED_THINKING = {"[THINK]", "[/THINK]", 0, 0};

const struct markup MARKUPS[] = {
    {.name = "hermes",
     .lead = 1,
     .open = "",
     .call = "<tool_call>\n" OBJECT "\n</tool_call>",
     .between = "\n",
     .close = "",
     .arguments_key = "arguments",
     .thinking = &PADDED},
    {.name = "qwen-xml",
     .lead = 2,
     .open = "",
     .call = "<tool_call>\n<function=" NAME ">\n" PARAMETERS "</function>\n</tool_call>",
     .between = "\n",
     .close = "",
     .parameter = "<parameter=" KEY ">\n" VALUE "\n</parameter>\n",
     .thinking = &PADDED},
    {.name = "mistral",
     .open = "",
     .call = "[TOOL_CALLS]" NAME "[ARGS]" ARGUMENTS,
     .between = "",
     .close = "",
     .id_mark = "[CALL_ID]",
     .ids = IDS_NINE_LETTERS,
     .thinking = &BRACKETED_THINKING},
    {.name = "mistral-list",
     .open = "[TOOL_CALLS]" SPACE "[",
     .call = OBJECT,
     .between = ", ",
     .close = "]",
     .arguments_key = "arguments",
     .ids = IDS_NINE_LETTERS,
     .thinking = &BRACKETED_THINKING},
    {.name = "muse",
     .open = "<atem:function_calls>\n",
     .call = "<atem:invoke name=\"" NAME "\">\n" PARAMETERS "</atem:invoke>",
     .between = "\n",
     .close = "\n</atem:function_calls>",
     .parameter = "<atem:parameter name=\"" KEY "\">" VALUE "</atem:parameter>\n",
     .channels = &MUSE,
     .thinking = &TO_SELF},
    {.name = "deepseek-v3",
     .open = "<｜tool▁calls▁begin｜>",
     .call = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>" NAME "\n```json\n" ARGUMENTS
             "\n```<｜tool▁call▁end｜>",
     .between = "\n",
     .close = "<｜tool▁calls▁end｜>",
     .thinking = &PADDED},
    {.name = "deepseek-v3.1",
     .open = "<｜tool▁calls▁begin｜>",
     .call = "<｜tool▁call▁begin｜>" NAME "<｜tool▁sep｜>" ARGUMENTS "<｜tool▁call▁end｜>",
     .between = "",
     .close = "<｜tool▁calls▁end｜>",
     .thinking = &TIGHT},
    DSML_MARKUP("deepseek-v3.2", "function_calls", ""),
    DSML_MARKUP("deepseek-v4", "tool_calls", ""),
    DSML_MARKUP("deepseek-v4.1", " calls", " "),
    {.name = "kimi-k2",
     .open = "<|tool_calls_section_begin|>",
     .call =
         "<|tool_call_begin|>functions." NAME "<|tool_call_argument_begin|>" ARGUMENTS "<|tool_call_end|>",
     .between = "",
     .close = "<|tool_calls_section_end|>",
     .id_mark = ":",
     .ids = IDS_NUMBERED,
     .thinking = &TIGHT},
    {.name = "glm",
     .open = "",
     .call = "<tool_call>" NAME PARAMETERS "</tool_call>",
     .between = "",
     .close = "",
     .parameter = "<arg_key>" KEY "</arg_key>" BREAK "<arg_value>" VALUE "</arg_value>",
     .thinking = &TIGHT},
    {.name = "glm-4.5",
     .lead = 1,
     .open = "",
     .call = "<tool_call>" NAME "\n" PARAMETERS "</tool_call>",
     .between = "\n",
     .close = "",
     .parameter = "<arg_key>" KEY "</arg_key>\n<arg_value>" VALUE "</arg_value>\n",
     .thinking = &OWN_LINE},
    {.name = "harmony",
     .open = "",
     .call = " " CHANNEL_TO "functions." NAME HARMONY_CHANNEL "commentary json" CHANNEL_BODY ARGUMENTS,
     .between = "",
     .close = "",
     .single = true,
     .channels = &HARMONY,
     .thinking = &ANALYSIS},
    {.name = "gemma-4",
     .open = "",
     .call = "<|tool_call>" BREAK "call:" NAME ARGUMENTS "<tool_call|>",
     .between = "",
     .close = "",
     .gemma = true,
     .thinking = &THOUGHT},
    {.name = "minimax-m2",
     .lead = 1,
     .open = "<minimax:tool_call>\n",
     .call = "<invoke name=\"" NAME "\">\n" PARAMETERS "</invoke>",
     .between = "\n",
     .close = "\n</minimax:tool_call>",
     .parameter = "<parameter name=\"" KEY "\">" VALUE "</parameter>\n",
     .thinking = &PADDED},
    {.name = "minimax-m3",
     .open = MINIMAX "<tool_call>\n",
     .call = MINIMAX "<invoke name=\"" NAME "\">" PARAMETERS MINIMAX "</invoke>",
     .between = "\n",
     .close = "\n" MINIMAX "</tool_call>",
     .parameter = MINIMAX "<" KEY ">" VALUE MINIMAX "</" KEY ">",
     .nested = true,
     .thinking = &MM_THINK},
    {.name = "llama3",
     .open = "<|python_tag|>",
     .call = OBJECT,
     .between = "; ",
     .close = "",
     .arguments_key = "parameters",
     .bare = true,
     .single = true,
     .thinking = &PADDED},
    {0},
};

const char *tool_format_name(const struct tool_format *tool_format)
{
    return tool_format->markup->name;
}

const char *tool_format_reasoning_end(const struct tool_format *tool_format)
{
    return tool_format->thinking->close;
}

struct span first_word(const char *pattern)
{
    pattern += strspn(pattern, BLANKS);
    if (*pattern == SLOT_OBJECT || *pattern == SLOT_ARGUMENTS)
        return span_of("{");
    size_t size = strcspn(pattern, BLANKS SLOTS), prefix = strlen(DSML);
    /* In DeepSeek V4.1 a tag's name starts with a space. */
    if (size >= prefix && span_starts_with(span_of(pattern + size - prefix), span_of(DSML " ")))
        size += 1 + strcspn(pattern + size + 1, BLANKS SLOTS);
    return (struct span){pattern, size};
}

void label_ends(const struct markup *markup, const char *slot, struct span ends[static 2])
{
    const char *next = slot + 1 + strspn(slot + 1, BLANKS);
    bool parameters = *next == SLOT_PARAMETERS;
    ends[0] = first_word(parameters ? markup->parameter : next);
    ends[1] = first_word(parameters ? next + 1 : *slot == SLOT_KEY ? markup->parameter : "");
}

struct span markup_opener(const struct markup *markup)
{
    return first_word(*markup->open ? markup->open : markup->call);
}

const char *markup_inner_call(const struct markup *markup)
{
    const char *inner = markup->call + (*markup->open ? 0 : first_word(markup->call).size);
    inner += strspn(inner, BLANKS);
    return *inner == '<' || (*inner == SLOT_OBJECT && inner[1]) ? inner : NULL;
}
