#include "text/chat.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/random.h"
#include "text/chat_request.h"
#include "text/control_tokens.h"
#include "text/jinja/jinja.h"
#include "text/output_parser/tool_format.h"
#include "text/typescript.h"

/* Of a model's named templates, transformers picks only these two unasked. */
enum use { USE_DEFAULT, USE_TOOLS, USE_COUNT };
static const char *const use_names[] = {"default", "tool_use"};

struct template_source {
    char *origin;                    /* the file, for errors; NULL if there is no such template */
    struct jinja_template *template; /* NULL if it is faulty */
    char *text;
    char *fault; /* and then, why */
};

/* Studied when it is first asked for, since that takes many renders. */
struct findings {
    pthread_mutex_t lock;
    struct tool_format tool_format;
};

struct chat_template {
    struct template_source sources[USE_COUNT];
    json_t *tokens; /* special tokens by name, such as bos_token */
    struct findings *findings;
    struct control_tokens *control; /* or NULL */
};

static bool parse_source(struct template_source *source, const char *text, size_t size)
{
    return (source->text = format_text("%s", text)) && (source->template = jinja_parse(text, size));
}

/* `text` is NULL if getting it has just failed. A fault is kept for whoever tries to render it. */
static bool set_source(struct template_source *source, const char *folder, const char *file, const char *text,
                       size_t size)
{
    source->fault = text && parse_source(source, text, size) ? NULL : format_text("%s", error_message());
    source->origin = format_text("%s/%s", folder, file);
    return source->origin && (source->template || source->fault);
}

static bool load_file(struct template_source *source, const char *folder, const char *file)
{
    char *path = format_text("%s/%s", folder, file);
    bool ok = path;
    if (ok && !source->origin && file_exists(path)) {
        struct buffer text = {0};
        bool readable = file_read_text(path, JINJA_SOURCE_LIMIT, &text);
        ok = set_source(source, folder, file, readable ? text.data : NULL, text.size);
        buffer_free(&text);
    }
    deallocate(path);
    return ok;
}

/* `templates` is one string, a list of names with templates, or an object of them. */
static const json_t *find_named(const json_t *templates, enum use use)
{
    if (json_is_object(templates))
        return json_member(templates, use_names[use]);
    if (!json_is_array(templates))
        return use == USE_DEFAULT ? templates : NULL;
    for (size_t i = json_array_size(templates); i-- > 0;)
        if (json_text_is(json_array_get(templates, i), "name", use_names[use]))
            return json_member(json_array_get(templates, i), "template");
    return NULL;
}

static bool load_member(struct chat_template *chat, const char *folder, const char *file,
                        const json_t *object)
{
    for (enum use use = 0; use < USE_COUNT; use++) {
        const json_t *text = find_named(json_member(object, "chat_template"), use);
        if (text && !json_is_string(text))
            error_set("chat_template must be a string, or a list of named templates");
        if (text &&
            !set_source(&chat->sources[use], folder, file, json_string_value(text), json_string_length(text)))
            return false;
    }
    return true;
}

/* Only transformers' processors read this file, and a model that has one is run through a processor. */
static bool load_processor_file(struct chat_template *chat, const char *folder)
{
    static const char file[] = "chat_template.json";
    json_t *object = json_read_object(folder, file, false);
    bool ok = object ? load_member(chat, folder, file, object)
                     : set_source(&chat->sources[USE_DEFAULT], folder, file, NULL, 0);
    json_decref(object);
    return ok;
}

static bool load_templates(struct chat_template *chat, const char *folder, const json_t *config)
{
    return load_file(&chat->sources[USE_DEFAULT], folder, "additional_chat_templates/default.jinja") &&
           load_file(&chat->sources[USE_DEFAULT], folder, "chat_template.jinja") &&
           load_file(&chat->sources[USE_TOOLS], folder, "additional_chat_templates/tool_use.jinja") &&
           (chat_template_present(chat) || load_processor_file(chat, folder)) &&
           (chat_template_present(chat) || load_member(chat, folder, "tokenizer_config.json", config));
}

/* A token is a string, or an object with the string as its `content`. Null takes one away. */
static bool add_tokens(json_t *tokens, json_t *members, const char *suffix)
{
    for (json_entry *entry = json_first(members); entry; entry = json_next(entry)) {
        const char *name = json_key(entry);
        json_t *token = json_value(entry);
        token = json_is_object(token) ? json_member(token, "content") : token;
        bool named =
            strlen(name) >= strlen(suffix) && strcmp(name + strlen(name) - strlen(suffix), suffix) == 0;
        if (named && (json_is_string(token) || json_is_null(token)) &&
            json_object_set(tokens, name, token) != 0)
            return failure("out of memory for the special token %s", name);
    }
    return true;
}

static bool add_file_tokens(json_t *tokens, json_t *file)
{
    return add_tokens(tokens, file, "_token") &&
           add_tokens(tokens, json_member(file, "extra_special_tokens"), "");
}

/* The separate map is the older form. It wins, but is read only beside a config of its own age. */
static bool load_tokens(struct chat_template *chat, const char *folder, json_t *config)
{
    bool modern = json_get(config, "added_tokens_decoder");
    json_t *map = modern ? NULL : json_read_object(folder, "special_tokens_map.json", false);
    chat->tokens = json_new_object();
    bool ok = (modern || map) && add_file_tokens(chat->tokens, config) && add_file_tokens(chat->tokens, map);
    json_decref(map);
    return ok;
}

static bool load_given(struct template_source *source, const char *text)
{
    if (!parse_source(source, text, strlen(text)))
        return failure_within("the given chat template");
    source->origin = format_text("the given text");
    return source->origin;
}

static bool prepare_findings(struct chat_template *chat)
{
    if ((chat->findings = allocate(1, sizeof *chat->findings)))
        pthread_mutex_init(&chat->findings->lock, NULL);
    return chat->findings;
}

struct chat_template *chat_template_load(const char *folder)
{
    return chat_template_load_with(folder, NULL);
}

struct chat_template *chat_template_load_with(const char *folder, const char *source)
{
    json_t *config = json_read_object(folder, "tokenizer_config.json", false);
    struct chat_template *chat = config ? allocate(1, sizeof *chat) : NULL;
    bool ok =
        chat &&
        (source ? load_given(&chat->sources[USE_DEFAULT], source) : load_templates(chat, folder, config)) &&
        load_tokens(chat, folder, config) && prepare_findings(chat);
    if (!ok) {
        chat_template_free(chat);
        chat = NULL;
    }
    json_decref(config);
    return chat;
}

bool chat_template_present(const struct chat_template *chat)
{
    return chat->sources[USE_DEFAULT].origin || chat->sources[USE_TOOLS].origin;
}

const char *chat_template_source(const struct chat_template *chat)
{
    return chat->sources[USE_DEFAULT].text;
}

const json_t *chat_template_special_tokens(const struct chat_template *chat)
{
    return chat->tokens;
}

bool chat_template_mentions(const struct chat_template *chat, const char *word)
{
    for (size_t i = 0; i < USE_COUNT; i++)
        if (chat->sources[i].text && strstr(chat->sources[i].text, word))
            return true;
    return false;
}

uint64_t chat_template_hash(const struct chat_template *chat)
{
    uint64_t hash = 0;
    for (const struct template_source *source = chat->sources; source < chat->sources + USE_COUNT; source++) {
        hash = random_mix(hash + 1);
        for (const char *letter = source->text; letter && *letter; letter++)
            hash = *letter == '\r' || (*letter == '\n' && !letter[strspn(letter, "\r\n")])
                       ? hash
                       : random_bits(hash, (uint8_t)*letter);
    }
    const char *name;
    json_t *token;
    json_object_foreach(chat->tokens, name, token)
    {
        if (json_is_string(token) && chat_template_mentions(chat, name))
            hash += hash_bytes(hash_bytes(0, name, strlen(name)), json_string_value(token),
                               json_string_length(token));
    }
    return hash;
}

bool chat_template_protect(struct chat_template *chat, const struct tokenizer *tokenizer,
                           const struct tokens *stops)
{
    return chat->control || (chat->control = control_tokens_find(tokenizer, chat, stops));
}

const struct tool_format *tool_format_of(const struct chat_template *chat)
{
    struct findings *findings = chat->findings;
    pthread_mutex_lock(&findings->lock);
    if (!findings->tool_format.markup)
        syntax_study(&findings->tool_format, chat);
    pthread_mutex_unlock(&findings->lock);
    return &findings->tool_format;
}

static bool render_source(const struct template_source *source, const json_t *variables,
                          struct buffer *prompt)
{
    if (source->fault)
        error_set("%s", source->fault);
    else if (jinja_render(source->template, variables, prompt))
        return true;
    return failure_within("the chat template in %s", source->origin);
}

json_t *chat_template_escape(const struct chat_template *chat, const json_t *request)
{
    return control_tokens_escape(chat->control, request);
}

bool chat_template_render(const struct chat_template *chat, const json_t *request, struct buffer *text)
{
    json_t *escaped = chat_template_escape(chat, request);
    bool ok = escaped && chat_template_render_escaped(chat, escaped, NULL, text);
    json_decref(escaped);
    return ok;
}

/* Gives the images that are left as marks what the template writes for a user's. */
static bool write_placeholders(const struct chat_template *chat, const struct chat_images *images,
                               struct buffer *prompt)
{
    static const char before[] = "probebefore", after[] = "probeafter";
    struct chat_images trial = *images;
    struct buffer text = {0};
    json_t *mark = chat_images_mark(images, 0);
    json_t *request =
        json_pack("[{s:s, s:s++}]", "role", "user", "content", before, json_string_value(mark), after);
    trial.rendered = NULL;
    bool ok = chat_template_render_escaped(chat, request, &trial, &text);
    char *start = ok ? strstr(text.data, before) : NULL, *end = start ? strstr(start, after) : NULL;
    if (end)
        *end = '\0';
    ok = ok && (end || failure("the chat template has no place for images")) &&
         chat_images_replace_marks(images, start + strlen(before), prompt);
    json_decref(trial.rendered);
    json_decref(request);
    json_decref(mark);
    buffer_free(&text);
    return ok;
}

bool chat_template_render_escaped(const struct chat_template *chat, const json_t *request,
                                  struct chat_images *images, struct buffer *text)
{
    bool has_images = images && images->taken;
    bool for_tools = json_member(request, "tools") && chat->sources[USE_TOOLS].origin;
    const struct template_source *source = &chat->sources[for_tools ? USE_TOOLS : USE_DEFAULT];
    if (!source->origin)
        return failure("the model has no %schat template; put one in its folder as chat_template.jinja",
                       chat_template_present(chat) ? "default " : "");
    struct chat_request parsed;
    struct buffer prompt = {0};
    bool ok =
        chat_request_read(&parsed, request, chat->tokens) &&
        (!chat_template_mentions(chat, "tools_ts_str") || typescript_declare_tools(parsed.variables)) &&
        (!has_images || chat_images_restore_parts(images, json_member(parsed.variables, "messages"))) &&
        render_source(source, parsed.variables, &prompt) && chat_request_finish(&parsed, &prompt) &&
        (!has_images || !chat_images_remain(images, &prompt) || write_placeholders(chat, images, &prompt)) &&
        buffer_append(text, prompt.data, prompt.size);
    chat_request_free(&parsed);
    buffer_free(&prompt);
    return ok;
}

void chat_template_free(struct chat_template *chat)
{
    if (!chat)
        return;
    for (size_t i = 0; i < USE_COUNT; i++) {
        deallocate(chat->sources[i].origin);
        jinja_free(chat->sources[i].template);
        deallocate(chat->sources[i].text);
        deallocate(chat->sources[i].fault);
    }
    if (chat->findings)
        pthread_mutex_destroy(&chat->findings->lock);
    deallocate(chat->findings);
    control_tokens_free(chat->control);
    json_decref(chat->tokens);
    deallocate(chat);
}
