#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/output.h"
#include "models/locate.h"

struct tokenize {
    const char *model, *prompt, *messages, *template_config;
    bool json;
};

/* The flag's variables win over the request's own. */
static json_t *read_request(const struct tokenize *self)
{
    json_t *request = json_read(self->messages);
    if (!request || !self->template_config)
        return request;
    if (json_is_array(request))
        request = json_pack("{s:o}", "messages", request);
    json_t *variables =
        json_parse("--chat-template-config", self->template_config, strlen(self->template_config));
    bool ok =
        variables && (json_is_object(variables) || failure("--chat-template-config must be a JSON object"));
    if (json_object_update(json_member(request, "chat_template_kwargs"), variables) != 0)
        json_object_set(request, "chat_template_kwargs", variables);
    json_decref(variables);
    if (!ok)
        json_decref(request);
    return ok ? request : NULL;
}

/* The model need not be one that yoke runs. Its config only says more of which tokens end a reply. */
static bool encode_chat(const struct tokenize *self, const char *folder, const struct tokenizer *tokenizer,
                        struct buffer *text, struct tokens *tokens)
{
    json_t *request = read_request(self);
    struct chat_template *chat = request ? chat_template_load(folder) : NULL;
    struct model *model = chat ? model_open(&(struct model_source){folder, .random = true}) : NULL;
    struct tokens stops = {0};
    struct buffer escaped = {0};
    bool ok = chat && text_processor_stops(tokenizer, model, &stops) &&
              chat_template_protect(chat, tokenizer, &stops) &&
              chat_template_render(chat, request, &escaped) &&
              tokenizer_encode_escaped(tokenizer, escaped.data, escaped.size, tokens) &&
              text_unescape(escaped.data, escaped.size, text);
    buffer_free(&escaped);
    tokens_free(&stops);
    model_close(model);
    chat_template_free(chat);
    json_decref(request);
    return ok;
}

static bool print(const struct tokenize *self, const struct buffer *text, const struct tokens *tokens)
{
    if (self->json)
        return print_json(json_pack("{s:s%, s:o}", "text", text->data, text->size, "tokens",
                                    json_of_tokens(tokens->ids, tokens->count)));
    for (size_t i = 0; i < tokens->count; i++)
        printf("%s%d", i ? "," : "", tokens->ids[i]);
    putchar('\n');
    return true;
}

int command_tokenize(int argc, char **argv)
{
    struct tokenize self = {0};
    const struct flag own[] = {
        {"--model", "MODEL", "A folder, a GGUF file or a Hugging Face id; no weights are downloaded",
         .text = &self.model},
        {"-p, --prompt", "TEXT", "Plain text, which gets BOS if the tokenizer adds it; - reads stdin",
         .text = &self.prompt},
        {"--messages", "FILE", "A chat request in JSON, or its messages alone; - reads stdin",
         .text = &self.messages},
        {"--chat-template-config", "JSON", "Variables for the chat template", .text = &self.template_config},
        {"--json", NULL, "Print one object with the text as rendered, and the tokens", .on = &self.json},
        {0},
    };
    const struct usage usage = {"tokenize", "--model MODEL (--prompt TEXT | --messages FILE) [flags]",
                                "Prints token ids between commas, as `yoke logits --tokens` takes them.\n",
                                (const struct flag *[]){own, NULL}, NULL};
    int status = parse_flags(&usage, argc, argv);
    if (status != KEEP_GOING)
        return status;
    if (!self.model || !self.prompt == !self.messages)
        return usage_error(usage.command, "it needs --model, and one of --prompt and --messages");
    if (self.prompt && self.template_config)
        return usage_error(usage.command, "--chat-template-config goes with --messages");

    struct store *none;
    char *folder = model_locate(self.model, HUB_TEXT, &none, show_download, NULL);
    struct tokenizer *tokenizer = folder ? tokenizer_load(folder) : NULL;
    struct buffer text = {0};
    struct tokens tokens = {0};
    bool ok = tokenizer &&
              (self.prompt ? read_prompt(self.prompt, &text) &&
                                 tokenizer_encode(tokenizer, text.data, text.size, true, &tokens)
                           : encode_chat(&self, folder, tokenizer, &text, &tokens)) &&
              print(&self, &text, &tokens);
    tokens_free(&tokens);
    buffer_free(&text);
    tokenizer_free(tokenizer);
    free(folder);
    return ok ? EXIT_SUCCESS : report_failure();
}
