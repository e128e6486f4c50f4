#include <signal.h>
#include <stdio.h>

#include "api/generate.h"
#include "cli/commands.h"
#include "cli/generate_common.h"
#include "cli/images.h"
#include "cli/output.h"
#include "worker/speculator.h"

struct generate {
    struct reply_flags reply;
    struct saved_prompt saved;
    const char *prompt, *prefill, *schema;
    bool plain, verbose, json, interrupted;
};

static bool tokenize_prompt(yoke_model *model, const struct generate *self, const struct buffer *text,
                            const json_t *images)
{
    if (self->plain || self->saved.plain || !chat_template_present(model->text_processor.chat)) {
        if (self->reply.system_prompt || self->prefill || self->reply.template_config)
            return failure(
                "--system-prompt, --prefill-response and --chat-template-config need a chat template");
        return saved_prompt_continue(&self->saved, model, text->data, text->size, images);
    }
    json_t *request = start_conversation(self->reply.system_prompt, self->reply.template_config);
    bool ok =
        request && add_user_message(request, &self->saved, images, text->data, text->size) &&
        (!self->prefill || (add_message(request, "assistant", self->prefill, strlen(self->prefill)) &&
                            json_object_set_new(request, "continue_final_message", json_true()) == 0)) &&
        saved_prompt_converse(&self->saved, model, request);
    json_decref(request);
    return ok;
}

static void print_speeds(const yoke_model *model, const yoke_reply *reply)
{
    fprintf(stderr, "\nPrompt: %zu tokens, ", model->prompt.count);
    if (reply->cached_tokens)
        fprintf(stderr, "%zu of them cached, ", reply->cached_tokens);
    fprintf(stderr, "%.1f tokens/s\nGeneration: %zu tokens, %.1f tokens/s\n", reply->prompt_tps,
            reply->token_count, reply->generation_tps);
    print_speculation(reply->guessed_tokens, reply->accepted_tokens);
}

static bool report(yoke_model *model, const struct generate *self, const yoke_reply *reply)
{
    if (!self->json && !self->verbose)
        return true;
    if (!self->json)
        print_speeds(model, reply);
    json_t *result =
        json_pack("{s:s%, s:o, s:s, s:I, s:I, s:f, s:f, s:f, s:o}", "text", reply->text, reply->text_size,
                  "tokens", json_of_tokens(reply->tokens, reply->token_count), "finish_reason",
                  reply->finish_reason, "prompt_tokens", (json_int_t)model->prompt.count, "cached_tokens",
                  (json_int_t)reply->cached_tokens, "prompt_tps", reply->prompt_tps, "generation_tps",
                  reply->generation_tps, "ttft_s", reply->first_token_seconds, "speculation",
                  json_of_speculation(reply->guessed_tokens, reply->accepted_tokens));
    return finish_result(model, result, self->json);
}

/* A bad schema is refused before the weights are read. */
static bool read_schema(struct generate *self, struct buffer *schema)
{
    if (!self->schema)
        return true;
    bool inline_json = strchr(self->schema, '{') || strcmp(self->schema, "true") == 0;
    bool ok = inline_json ? buffer_append_text(schema, self->schema)
                          : file_read_text(self->schema, LARGEST_TEXT, schema);
    struct grammar *grammar = ok ? api_compile_schema(self->reply.schema = schema->data) : NULL;
    ok = grammar || failure_within("--json-schema");
    grammar_free(grammar);
    return ok;
}

/* As in mlx-lm, \n and \t on the command line are a newline and a tab. Text from stdin stays as it is. */
static bool read_unescaped(const char *flag, struct buffer *text)
{
    if (strcmp(flag, "-") == 0 || !*flag)
        return read_prompt(flag, text);
    for (; *flag; flag++) {
        bool escape = flag[0] == '\\' && (flag[1] == 'n' || flag[1] == 't');
        buffer_append(text, !escape ? flag : *++flag == 'n' ? "\n" : "\t", 1);
    }
    return !text->failed;
}

static bool generate(yoke_model *model, void *context)
{
    struct generate *self = context;
    struct buffer text = {0}, schema = {0};
    const yoke_reply *reply = NULL;
    json_t *images = images_read(&self->reply.images);
    bool ok = images && read_schema(self, &schema) && read_unescaped(self->prompt, &text) &&
              api_prepare_text(model) &&
              (!self->reply.cache_file || saved_prompt_open(&self->saved, model, self->reply.cache_file)) &&
              tokenize_prompt(model, self, &text, images) &&
              model_check_tokens(model->leader.worker.model, model->prompt.ids, model->prompt.count) &&
              api_load(model, 1) && saved_prompt_restore(&self->saved, model) &&
              (reply = reply_to_prompt(model, &self->reply, !self->json)) && report(model, self, reply);
    self->interrupted = ok && strcmp(reply->finish_reason, "interrupted") == 0;
    buffer_free(&text);
    buffer_free(&schema);
    json_decref(images);
    saved_prompt_close(&self->saved);
    return ok;
}

int command_generate(int argc, char **argv)
{
    struct generate self = {.prompt = "hello", .verbose = true};
    struct model_flags model;
    const struct flag own[] = {
        {"-p, --prompt", "TEXT", "The user's message, where \\n is a newline; - reads it from stdin",
         .text = &self.prompt},
        {"--prefill-response", "TEXT", "How the reply starts", .text = &self.prefill},
        {"--json-schema", "JSON", "Make the reply valid under this schema; a file's name will do too",
         .text = &self.schema},
        {"--ignore-chat-template", NULL, "Continue the prompt as plain text", .on = &self.plain},
        {"--verbose", "True|False", "Whether to print speed and memory on stderr (default True)",
         .truth = &self.verbose},
        {"--json", NULL, "Print one object with the reply and its figures", .on = &self.json},
        {0},
    };
    const struct flag *tables[] = {own,
                                   reply_flags_table(&self.reply),
                                   self.reply.sampling.table,
                                   model_flags_table(&model),
                                   speculation_flags_table(&model, false),
                                   model.ranks.table,
                                   NULL};
    const struct usage usage = {"generate", "--model MODEL --prompt TEXT [flags]",
                                "Streams the reply to one prompt.\n", tables, NULL};
    int status = run_replying(&usage, &self.reply, &model, argc, argv, generate, &self);
    return self.interrupted ? 128 + SIGINT : status;
}
