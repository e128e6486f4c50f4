/* The grammar of a whole reply. It spells markup as the templates do, which is one of the ways that the
 * parser takes. */
#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "text/output_parser/parser.h"
#include "text/output_parser/scan.h"
#include "text/output_parser/schema.h"
#include "text/output_parser/tool_prompt.h"

#define RULES(...) (grammar_rule[]){__VA_ARGS__}, sizeof((grammar_rule[]){__VA_ARGS__}) / sizeof(grammar_rule)
#define SEQUENCE(builder, ...) grammar_sequence((builder)->grammar, RULES(__VA_ARGS__))
#define CHOICE(builder, ...) grammar_choice((builder)->grammar, RULES(__VA_ARGS__))

struct builder {
    struct grammar *grammar;
    const struct reply_form *form;
    const struct markup *markup;
    enum reply_start start;
    struct arena arena;
    bool failed; /* here, and not in the grammar */
};

/* What a pattern's slots stand for. */
struct pattern_values {
    const json_t *name, *root, *arguments; /* the last is `root`, or what it refers to */
    bool loose;                            /* the types of the arguments are left free */
    const char *key;
    const json_t *value; /* a schema */
};

static grammar_rule literal(struct builder *builder, const char *text)
{
    return grammar_literal(builder->grammar, text);
}

static grammar_rule optional(struct builder *builder, grammar_rule rule)
{
    return grammar_repeat(builder->grammar, rule, 0, 1);
}

static grammar_rule repeated(struct builder *builder, grammar_rule rule)
{
    return grammar_repeat(builder->grammar, rule, 0, SIZE_MAX);
}

static const char *keep(struct builder *builder, struct span text)
{
    const char *kept = arena_copy(&builder->arena, text.data, text.size);
    builder->failed |= !kept;
    return kept ? kept : "";
}

/* Frees `text`. */
static const char *keep_buffer(struct builder *builder, struct buffer *text)
{
    builder->failed |= text->failed;
    const char *kept = keep(builder, (struct span){text->data, text->size});
    buffer_free(text);
    return kept;
}

/* A list of rules is a buffer of them, which `combine` frees. */
static void add(struct buffer *rules, grammar_rule rule)
{
    buffer_append(rules, &rule, sizeof rule);
}

static grammar_rule combine(struct builder *builder, struct buffer *rules,
                            grammar_rule (*how)(struct grammar *, const grammar_rule *, size_t))
{
    builder->failed |= rules->failed;
    grammar_rule rule = how(builder->grammar, (const void *)rules->data, rules->size / sizeof rule);
    buffer_free(rules);
    return rule;
}

/* Calls */

static grammar_rule pattern_rule(struct builder *builder, const char *pattern, struct pattern_values filling);

/* A name or a key, which the word after its slot will end. */
static grammar_rule label_rule(struct builder *builder, const char *label, const char *slot)
{
    struct span ends[3] = {[2] = span_of("\n")};
    label_ends(builder->markup, slot, ends);
    if (input_seek((struct input){span_of(label), true, false}, &(size_t){0}, ends, COUNT_OF(ends)) ||
        trim_blanks(span_of(label)).size < strlen(label) ||
        (builder->markup->channels && builder->markup->channels->tool_mark && strpbrk(label, " <")))
        builder->failed = !failure("the %s syntax cannot spell the name '%s'", builder->markup->name, label);
    return literal(builder, label);
}

static grammar_rule name_rule(struct builder *builder, const json_t *name, const char *slot)
{
    grammar_rule rule = label_rule(builder, json_string_value(name), slot), digits[10];
    if (builder->markup->ids != IDS_NUMBERED)
        return rule;
    for (size_t i = 0; i < COUNT_OF(digits); i++)
        digits[i] = literal(builder, (char[]){(char)('0' + i), '\0'});
    grammar_rule digit = grammar_choice(builder->grammar, digits, COUNT_OF(digits));
    return SEQUENCE(builder, rule, literal(builder, builder->markup->id_mark),
                    grammar_repeat(builder->grammar, digit, 1, 5));
}

static grammar_rule arguments_rule(struct builder *builder, struct pattern_values filling)
{
    if (!filling.arguments)
        return literal(builder, "{}");
    json_t *schema = filling.loose ? json_new_object() : json_copy(filling.arguments);
    if (json_object_set_new(schema, "type", json_of_text("object")) != 0)
        builder->failed = !failure("its parameters must be an object");
    grammar_rule rule = (builder->markup->gemma ? grammar_gemma_json : grammar_json)(
        builder->grammar, schema ? schema : json_true(), filling.root);
    json_decref(schema);
    return rule;
}

/* A call's object, up to the end of its name. */
static const char *object_start(struct builder *builder, const char *start, const json_t *name)
{
    struct buffer text = {0};
    buffer_append_text(&text, start);
    tool_prompt_write_json(&text, name);
    return keep_buffer(builder, &text);
}

static grammar_rule object_rule(struct builder *builder, struct pattern_values filling)
{
    return SEQUENCE(builder, literal(builder, object_start(builder, "{\"name\": ", filling.name)),
                    literal(builder, ", \""), literal(builder, builder->markup->arguments_key),
                    literal(builder, "\": "), arguments_rule(builder, filling), literal(builder, "}"));
}

/* Parameters are written one by one, so nothing can hold for several of them together. */
static bool check_separable(const struct markup *markup, const json_t *schema)
{
    static const char *const keywords[] = {"allOf",
                                           "anyOf",
                                           "oneOf",
                                           "not",
                                           "if",
                                           "enum",
                                           "const",
                                           "$ref",
                                           "dependencies",
                                           "dependentRequired",
                                           "dependentSchemas",
                                           "minProperties",
                                           "maxProperties",
                                           "propertyNames",
                                           "patternProperties"};
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (json_get(schema, keywords[i]))
            return failure("the %s syntax does not support '%s' at the top of the parameters", markup->name,
                           keywords[i]);
    return true;
}

static bool has_string(const json_t *array, const char *text)
{
    for (size_t i = 0; i < json_array_size(array); i++)
        if (span_equals(span_of_json(json_array_get(array, i)), span_of(text)))
            return true;
    return false;
}

/* The properties in their order, and then whatever else is required. */
static grammar_rule parameters_rule(struct builder *builder, struct pattern_values filling)
{
    json_t *properties = json_member(filling.arguments, "properties");
    const json_t *required = json_member(filling.arguments, "required"),
                 *others = json_member(filling.arguments, "additionalProperties");
    struct buffer rules = {0};
    builder->failed |= !filling.loose && !check_separable(builder->markup, filling.arguments);
    for (json_entry *entry = json_first(properties); entry; entry = json_next(entry)) {
        filling.key = json_key(entry);
        filling.value = filling.loose ? json_true() : json_value(entry);
        if (has_string(required, filling.key))
            add(&rules, pattern_rule(builder, builder->markup->parameter, filling));
        else if (!json_is_false(filling.value))
            add(&rules, optional(builder, pattern_rule(builder, builder->markup->parameter, filling)));
    }
    for (size_t i = 0; i < json_array_size(required); i++) {
        filling.key = json_string_value(json_array_get(required, i));
        filling.value = others && !filling.loose ? others : json_true();
        if (filling.key && !json_get(properties, filling.key))
            add(&rules, pattern_rule(builder, builder->markup->parameter, filling));
    }
    return combine(builder, &rules, grammar_sequence);
}

static bool is_only_string(struct pattern_values filling)
{
    return argument_types(filling.root, &(struct descent){.key = filling.key}, 1, (struct span){0}) ==
           TYPE_STRING;
}

/* Where a tag says whether a value is a string, one that may be something else is always JSON. */
static grammar_rule value_rule(struct builder *builder, struct pattern_values filling, const char *slot)
{
    if (strchr(builder->markup->parameter, SLOT_IS_STRING) && !is_only_string(filling))
        return grammar_json(builder->grammar, filling.value, filling.root);
    const struct markup *markup = builder->markup;
    return grammar_bare_json(builder->grammar, filling.value, filling.root,
                             keep(builder, first_word(markup->nested ? markup->parameter : slot + 1)));
}

static grammar_rule slot_rule(struct builder *builder, const char *slot, struct pattern_values filling)
{
    switch (*slot) {
    case SLOT_NAME:
        return name_rule(builder, filling.name, slot);
    case SLOT_ARGUMENTS:
        return arguments_rule(builder, filling);
    case SLOT_OBJECT:
        return object_rule(builder, filling);
    case SLOT_PARAMETERS:
        return parameters_rule(builder, filling);
    case SLOT_KEY:
        return label_rule(builder, filling.key, slot);
    case SLOT_IS_STRING:
        return literal(builder, is_only_string(filling) ? "true" : "false");
    case SLOT_VALUE:
        return value_rule(builder, filling, slot);
    case SLOT_SPACE:
        return optional(builder, literal(builder, " "));
    default:
        return literal(builder, "");
    }
}

static grammar_rule pattern_rule(struct builder *builder, const char *pattern, struct pattern_values filling)
{
    struct buffer rules = {0};
    for (size_t size; *pattern; pattern += larger(size, 1)) {
        size = strcspn(pattern, SLOTS "\v\r");
        add(&rules, size ? literal(builder, keep(builder, (struct span){pattern, size}))
                         : slot_rule(builder, pattern, filling));
    }
    return combine(builder, &rules, grammar_sequence);
}

static grammar_rule plain_rule(struct builder *builder, const char *pattern)
{
    return pattern_rule(builder, pattern, (struct pattern_values){0});
}

static bool is_strict(const json_t *function)
{
    return json_is_true(json_member(function, "strict"));
}

/* Whether a grammar can hold the call to its schema, found out in one of its own. */
static bool is_expressible(const struct builder *builder, struct pattern_values filling)
{
    struct builder trial = {.grammar = grammar_create(), .markup = builder->markup};
    bool ok =
        trial.grammar && grammar_finish(trial.grammar, pattern_rule(&trial, trial.markup->call, filling));
    grammar_free(trial.grammar);
    arena_free(&trial.arena);
    return ok && !trial.failed;
}

/* Only a strict tool is refused for what its schema asks. */
static grammar_rule call_rule(struct builder *builder, const json_t *function)
{
    const struct markup *markup = builder->markup;
    struct pattern_values filling = {.name = json_member(function, "name"),
                                     .root = json_member(function, "parameters")};
    const json_t *referent = reference_target(filling.root, filling.root);
    filling.arguments = referent && !json_member(filling.root, "properties") ? referent : filling.root;
    filling.loose = !is_expressible(builder, filling);
    if (filling.loose && is_strict(function))
        builder->failed = !failure_within("the strict tool '%s'", json_string_value(filling.name));
    if (builder->failed)
        return literal(builder, "");
    grammar_rule call = pattern_rule(builder, markup->call, filling);
    if (!markup->channels)
        return call;
    grammar_rule header = pattern_rule(builder, markup->channels->call, filling);
    if (markup->channels->tool_mark) /* the model orders its header in one way, and its template in another */
        return CHOICE(builder, call, SEQUENCE(builder, header, arguments_rule(builder, filling)));
    return SEQUENCE(builder, header, plain_rule(builder, markup->open), call,
                    plain_rule(builder, markup->close));
}

static grammar_rule next_message(struct builder *builder)
{
    return SEQUENCE(builder, literal(builder, builder->markup->channels->end),
                    literal(builder, CHANNEL_START));
}

static grammar_rule calls_rule(struct builder *builder)
{
    const struct reply_form *form = builder->form;
    const struct markup *markup = builder->markup;
    struct buffer rules = {0};
    for (size_t i = 0; !builder->failed && i < json_array_size(form->tools); i++) {
        const json_t *function = tool_function(json_array_get(form->tools, i));
        if (!form->tool || json_text_is(function, "name", form->tool))
            add(&rules, call_rule(builder, function));
    }
    grammar_rule call = combine(builder, &rules, grammar_choice), calls = call,
                 between = markup->channels ? next_message(builder) : plain_rule(builder, markup->between);
    if (!form->single_call && !form->tool && !markup->single)
        calls = SEQUENCE(builder, call, repeated(builder, SEQUENCE(builder, between, call)));
    if (markup->channels)
        return builder->start == START_ANSWER ? SEQUENCE(builder, between, calls) : calls;
    grammar_rule open = plain_rule(builder, markup->open);
    return SEQUENCE(builder, markup->bare && builder->start != START_ANSWER ? optional(builder, open) : open,
                    calls, plain_rule(builder, markup->close));
}

/* The reply around them */

static grammar_rule reasoning_rule(struct builder *builder)
{
    const struct tool_format *tool_format = builder->form->tool_format;
    if (!tool_format ||
        (builder->start != START_REASONING && (builder->start != START_FRESH || !tool_format->reasons)))
        return literal(builder, "");
    const struct thinking *thinking = tool_format->thinking;
    grammar_rule rest =
        SEQUENCE(builder, grammar_text_without(builder->grammar, &thinking->close, 1),
                 literal(builder, thinking->close),
                 literal(builder, tool_format->markup->channels ? CHANNEL_START : newlines(thinking->after)));
    return builder->start == START_REASONING
               ? rest
               : optional(builder, SEQUENCE(builder, literal(builder, thinking->open), rest));
}

/* `answer`, in a message to the user if there are channels. */
static grammar_rule addressed(struct builder *builder, grammar_rule answer)
{
    bool headed = builder->markup && builder->markup->channels && builder->start != START_ANSWER;
    return SEQUENCE(builder, literal(builder, headed ? builder->markup->channels->answer : ""), answer);
}

/* Text that starts no call. One that has no marker is known by its tool's name. If calls may follow, the text
 * also opens no reasoning, which would hide them. */
static grammar_rule text_rule(struct builder *builder, bool before_calls)
{
    const struct reply_form *form = builder->form;
    size_t count = 0, tools = builder->markup->bare ? json_array_size(form->tools) : 0;
    const char **markers = arena_allocate(&builder->arena, 2 + tools, sizeof *markers);
    if ((builder->failed |= !markers))
        return literal(builder, "");
    markers[count++] = keep(builder, markup_opener(builder->markup));
    if (builder->markup->channels || (before_calls && builder->start == START_FRESH))
        markers[count++] =
            builder->markup->channels ? builder->markup->channels->end : form->tool_format->thinking->open;
    for (size_t i = 0; i < tools; i++)
        markers[count++] = object_start(
            builder, "\"name\": ", json_member(tool_function(json_array_get(form->tools, i)), "name"));
    return grammar_text_without(builder->grammar, markers, count);
}

/* Any answer, and then calls if they are allowed. */
static grammar_rule free_rule(struct builder *builder, bool callable)
{
    grammar_rule text = text_rule(builder, callable), answer = addressed(builder, text);
    if (!callable)
        return answer;
    grammar_rule calls = calls_rule(builder), preface = text;
    if (builder->markup->channels && builder->start != START_ANSWER)
        preface = optional(builder, SEQUENCE(builder, literal(builder, builder->markup->channels->preface),
                                             text, next_message(builder)));
    else if (builder->markup->bare && builder->start != START_ANSWER)
        preface = literal(builder, "");
    return builder->markup->channels ? SEQUENCE(builder, preface, CHOICE(builder, answer, calls))
                                     : CHOICE(builder, answer, SEQUENCE(builder, preface, calls));
}

static grammar_rule body_rule(struct builder *builder, bool callable, bool forced)
{
    const json_t *schema = builder->form->schema;
    if (forced)
        return calls_rule(builder);
    if (!schema)
        return free_rule(builder, callable);
    grammar_rule answer = addressed(
        builder, builder->form->bare ? grammar_bare_json(builder->grammar, schema, schema, CHANNEL_START)
                                     : grammar_json(builder->grammar, schema, schema));
    return callable ? CHOICE(builder, answer, calls_rule(builder)) : answer;
}

static bool check_tools(const struct reply_form *form, bool forced, bool *strict)
{
    for (size_t i = 0; i < json_array_size(form->tools); i++) {
        const json_t *function = tool_function(json_array_get(form->tools, i));
        if (!json_string_length(json_member(function, "name")))
            return failure("tools[%zu] has no function's name", i);
        *strict |= is_strict(function);
    }
    if (form->tool && !tool_find(form->tools, span_of(form->tool)))
        return failure("the chosen tool '%s' is not among the tools", form->tool);
    if (forced && !json_array_size(form->tools))
        return failure("a tool call is required, but there are no tools");
    return !forced || form->tool_format ||
           failure("a tool call is required, but a plain prompt has no syntax for one");
}

bool reply_is_free(const struct reply_form *form)
{
    bool is_free = !form->schema && !form->tool && form->choice == TOOLS_AUTO;
    for (size_t i = 0; is_free && i < json_array_size(form->tools); i++)
        is_free = !is_strict(tool_function(json_array_get(form->tools, i)));
    return is_free;
}

bool reply_grammar(const struct reply_form *form, struct grammar **grammar)
{
    bool offered = form->tool_format && json_array_size(form->tools),
         callable = offered && form->choice != TOOLS_NONE,
         forced = form->choice == TOOLS_REQUIRED || (form->tool && form->choice != TOOLS_NONE),
         strict = false;
    struct builder builder = {.form = form, .markup = form->tool_format ? form->tool_format->markup : NULL};
    *grammar = NULL;
    if (!check_tools(form, forced, &strict))
        return false;
    if (!form->schema && !forced && (!offered || (callable && !strict)))
        return true;
    if (!reply_start_of(form, &builder.start) || !(builder.grammar = grammar_create()))
        return false;
    grammar_rule reasoning = reasoning_rule(&builder), body = body_rule(&builder, callable, forced);
    if (!builder.failed && grammar_finish(builder.grammar, SEQUENCE(&builder, reasoning, body)))
        *grammar = builder.grammar;
    else
        grammar_free(builder.grammar);
    arena_free(&builder.arena);
    return *grammar;
}
