#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "api/text.h"
#include "cli/commands.h"
#include "cli/generate_common.h"
#include "cli/images.h"
#include "cli/progress.h"

struct cache_prompt {
    const char *prompt, *path, *system_prompt, *template_config;
    struct words images;
    bool plain, json, interrupted;
};

/* Replaces the user's text with the conversation up to its end. That is not the message's end, so a last
 * character keeps the template from trimming it. */
static bool apply_template(yoke_model *model, const struct cache_prompt *self, struct buffer *text,
                           json_t *images)
{
    json_t *request = start_conversation(self->system_prompt, self->template_config);
    bool ok = request && buffer_append_text(text, ".") &&
              add_message(request, "user", text->data, text->size) && images_attach(request, images) &&
              json_object_set_new(request, "continue_final_message", json_true()) == 0;
    buffer_truncate(text, 0);
    json_clear(images);
    ok = ok && api_render(model, request, text, images);
    if (ok)
        buffer_truncate(text, text->size - 1);
    json_decref(request);
    return ok;
}

/* Fills `model->prompt`, and gives the note to save. */
static char *prepare(yoke_model *model, const struct cache_prompt *self)
{
    struct buffer text = {0};
    json_t *images = images_read(&self->images);
    bool ok = images && read_prompt(self->prompt, &text) && api_prepare_text(model);
    bool plain = ok && (self->plain || !chat_template_present(model->text_processor.chat));
    if (plain && (self->system_prompt || self->template_config))
        ok = failure("--system-prompt and --chat-template-config need a chat template");
    else if (plain && text.size == 0)
        ok = failure("the prompt is empty");
    ok = ok && (plain || apply_template(model, self, &text, images));
    char *note = ok ? saved_prompt_prepare(model, &text, images, plain) : NULL;
    json_decref(images);
    buffer_free(&text);
    return note;
}

static bool save(yoke_model *model, struct cache_prompt *self, const char *note)
{
    yoke_cache_settings settings;
    yoke_cache_defaults(&settings, sizeof settings);
    settings.path = self->path;
    settings.note = note;
    settings.on_progress = show_progress;
    begin_interruptible(model);
    bool ok = yoke_cache_prompt(model, model->prompt.ids, model->prompt.count, &settings);
    end_interruptible();
    self->interrupted = !ok && atomic_load(&model->scheduler.interrupted);
    return ok;
}

static bool cache_prompt(yoke_model *model, void *context)
{
    struct cache_prompt *self = context;
    char *note = kv_file_probe(self->path) ? prepare(model, self) : NULL;
    bool ok = note && api_load(model, 1) && save(model, self, note);
    free(note);
    if (ok && !self->json)
        fprintf(stderr, "Saved the KV cache of %zu tokens as %s\n", model->prompt.count, self->path);
    return ok && finish_result(model, json_pack("{s:I}", "cached_tokens", (json_int_t)model->prompt.count),
                               self->json);
}

int command_cache_prompt(int argc, char **argv)
{
    struct cache_prompt self = {0};
    struct model_flags model;
    const struct flag own[] = {
        {"-p, --prompt", "TEXT", "How the user's message starts; - reads it from stdin",
         .text = &self.prompt},
        {"--image", "FILE...", "Images that come before that text", .list = &self.images,
         .takes_several = true},
        {"--prompt-cache-file", "FILE", "The file to write", .text = &self.path},
        {"--system-prompt", "TEXT", "The system message", .text = &self.system_prompt},
        {"--chat-template-config", "JSON", "Variables for the chat template", .text = &self.template_config},
        {"--ignore-chat-template", NULL, "Save the prompt as plain text", .on = &self.plain},
        {"--json", NULL, "Print one object with the count of tokens and each rank's memory",
         .on = &self.json},
        {0},
    };
    const struct flag *tables[] = {own, model_flags_table(&model), model.ranks.table, NULL};
    const struct usage usage = {
        "cache_prompt", "--model MODEL --prompt TEXT --prompt-cache-file FILE [flags]",
        "Computes the start of a prompt, such as a long document, and saves its KV cache. `generate` "
        "and\n`chat` go on from there when they get the same --prompt-cache-file, on any ranks and split.\n",
        tables, NULL};
    int status = parse_model_flags(&usage, &model, argc, argv);
    if (status == KEEP_GOING)
        status = self.prompt && self.path
                     ? run_model(&model, argc, argv, cache_prompt, &self)
                     : usage_error(usage.command, "--prompt and --prompt-cache-file are required");
    free(self.images.items);
    return self.interrupted ? 128 + SIGINT : status;
}
