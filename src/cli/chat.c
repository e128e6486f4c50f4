#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/generate_common.h"
#include "cli/images.h"
#include "cli/line_editor.h"

static const char HELP[] =
    "q quits, r starts afresh, h or /help shows this. Ctrl-C ends a reply, or clears the line.\n"
    "Alt-Enter, or a backslash before Enter, starts another line.\n";
static const char IMAGE_COMMAND[] = "/image ";

struct chat {
    struct reply_flags reply;
    struct saved_prompt saved;
    json_t *images; /* for the next message */
    bool verbose;
};

static bool take_turn(yoke_model *model, const struct chat *self, json_t *request, const char *line)
{
    const yoke_reply *reply;
    bool added = add_user_message(request, &self->saved, self->images, line, strlen(line));
    json_clear(self->images);
    if (!added || !saved_prompt_converse(&self->saved, model, request) ||
        !saved_prompt_restore(&self->saved, model) || !(reply = reply_to_prompt(model, &self->reply, true)))
        return false;
    if (self->verbose) {
        fprintf(stderr, "Prompt: %zu tokens, %zu of them cached. Generation: %zu tokens, %.1f tokens/s\n",
                model->prompt.count, reply->cached_tokens, reply->token_count, reply->generation_tps);
        print_speculation(reply->guessed_tokens, reply->accepted_tokens);
    }
    return add_message(request, "assistant", reply->text, reply->text_size);
}

static void keep_messages(json_t *messages, size_t count)
{
    while (json_array_size(messages) > count)
        json_array_remove(messages, json_array_size(messages) - 1);
}

static void show_help(const yoke_model *model)
{
    fputs(HELP, stderr);
    if (model_tower(model->leader.worker.model))
        fprintf(stderr, "%sFILE adds an image to the next message.\n", IMAGE_COMMAND);
}

/* A terminal quotes the name of a file that is dropped on it, or puts backslashes in it. */
static bool add_image(const yoke_model *model, const struct chat *self, char *name)
{
    size_t size = strlen(name);
    while (size > 0 && name[size - 1] == ' ')
        name[--size] = '\0';
    name += strspn(name, " ");
    size = strlen(name);
    if (size > 1 && strchr("'\"", *name) && name[size - 1] == *name) {
        name[size - 1] = '\0';
        name++;
    } else if (!file_exists(name)) {
        for (char *slash = name; (slash = strchr(slash, '\\')) && slash[1]; slash++)
            memmove(slash, slash + 1, strlen(slash));
    }
    return model_check_tower(model->leader.worker.model) && images_add(self->images, name);
}

static bool converse(yoke_model *model, const struct chat *self, json_t *request)
{
    json_t *messages = json_member(request, "messages");
    size_t opening = json_array_size(messages);
    struct line_editor *editor = line_editor_open();
    bool ok = editor;
    show_help(model);
    for (char *line; ok && (line = line_editor_read(editor));) {
        size_t before = json_array_size(messages);
        bool quit = strcmp(line, "q") == 0;
        if (strcmp(line, "r") == 0) {
            keep_messages(messages, opening);
            json_clear(self->images);
        } else if (strcmp(line, "h") == 0 || strcmp(line, "/help") == 0) {
            show_help(model);
        } else if (model->leader.worker.model->tower_family && text_starts_with(line, IMAGE_COMMAND)) {
            ok = add_image(model, self, line + strlen(IMAGE_COMMAND));
        } else if (*line && !quit) {
            ok = take_turn(model, self, request, line);
        }
        free(line);
        if (quit)
            break;
        /* A person can go on after a message that was too long. A script should hear of it. */
        if (!ok && isatty(STDIN_FILENO) &&
            (!model->scheduler.broken || recovery_possible(&model->recovery))) {
            report_failure();
            keep_messages(messages, before);
            ok = true;
        }
    }
    line_editor_close(editor);
    return ok;
}

static bool open_saved(const yoke_model *model, struct chat *self)
{
    const char *path = self->reply.cache_file;
    return !path || (saved_prompt_open(&self->saved, model, path) &&
                     (!self->saved.plain ||
                      failure("%s holds plain text, which only `yoke generate` continues", path)));
}

static bool chat(yoke_model *model, void *context)
{
    struct chat *self = context;
    json_t *request = start_conversation(self->reply.system_prompt, self->reply.template_config);
    bool ok =
        request && (self->images = images_read(&self->reply.images)) &&
        (!json_array_size(self->images) || model_check_tower(model->leader.worker.model)) &&
        api_prepare_text(model) &&
        (chat_template_present(model->text_processor.chat) ||
         failure("%s has no chat template; `yoke generate` continues plain text", model->settings.model)) &&
        open_saved(model, self) && api_load(model, 1) && converse(model, self, request);
    saved_prompt_close(&self->saved);
    json_decref(self->images);
    json_decref(request);
    return ok;
}

int command_chat(int argc, char **argv)
{
    struct chat self = {0};
    struct model_flags model;
    const struct flag own[] = {
        {"--verbose", "True|False", "Whether to print each turn's figures on stderr (default False)",
         .truth = &self.verbose},
        {0},
    };
    const struct flag *tables[] = {own,
                                   reply_flags_table(&self.reply),
                                   self.reply.sampling.table,
                                   model_flags_table(&model),
                                   speculation_flags_table(&model, false),
                                   model.ranks.table,
                                   NULL};
    const struct usage usage = {"chat", "--model MODEL [flags]",
                                "Answers message after message, and keeps the KV cache between turns.\n",
                                tables, NULL};
    setlocale(LC_CTYPE, ""); /* line editing needs it for characters beyond ASCII */
    return run_replying(&usage, &self.reply, &model, argc, argv, chat, &self);
}
