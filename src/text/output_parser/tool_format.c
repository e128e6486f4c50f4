#include "text/output_parser/tool_format.h"

#define NAME "\1"
#define ARGUMENTS "\2"
#define OBJECT "\3"
#define PARAMETERS "\4"
#define KEY "\5"
#define IS_STRING "\6"
#define VALUE "\7"
#define SPACE "\v"

static const struct thinking PADDED = {"<think>", "</think>", 1, 2}, TIGHT = {"<think>", "</think>", 0, 0},
                             TO_SELF = {" " CHANNEL_TO "self" CHANNEL_BODY, CHANNEL_END, 0, 0};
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
     .channels = true,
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
    {.name = "deepseek-v3.2",
     .lead = 2,
     .open = "<｜DSML｜function_calls>\n",
     .call = "<｜DSML｜invoke name=\"" NAME "\">\n" PARAMETERS "</｜DSML｜invoke>",
     .between = "\n",
     .close = "\n</｜DSML｜function_calls>",
     .parameter =
         "<｜DSML｜parameter name=\"" KEY "\" string=\"" IS_STRING "\">" VALUE "</｜DSML｜parameter>\n",
     .thinking = &TIGHT},
    {.name = "kimi-k2",
     .open = "<|tool_calls_section_begin|>",
     .call =
         "<|tool_call_begin|>functions." NAME "<|tool_call_argument_begin|>" ARGUMENTS "<|tool_call_end|>",
     .between = "",
     .close = "<|tool_calls_section_end|>",
     .id_mark = ":",
     .ids = IDS_NUMBERED,
     .thinking = &TIGHT},
    {.name = "llama3",
     .open = "<|python_tag|>",
     .call = OBJECT,
     .between = "; ",
     .close = "",
     .arguments_key = "parameters",
     .bare = true,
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
    return *pattern == SLOT_OBJECT ? span_of("{") : (struct span){pattern, strcspn(pattern, BLANKS SLOTS)};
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
