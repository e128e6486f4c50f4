#include "cli/generate_common.h"

#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "cli/images.h"
#include "cli/progress.h"

const struct flag *reply_flags_table(struct reply_flags *flags)
{
    *flags = (struct reply_flags){.seed = -1, .xtc_threshold = 0.1};
    sampling_flags_table(&flags->sampling);
    const struct flag table[COUNT_OF(flags->table)] = {
        {"--system-prompt", "TEXT", "The system message", .text = &flags->system_prompt},
        {"--image", "FILE...", "JPEG, PNG, WebP or GIF files or URLs, for the first message",
         .list = &flags->images, .takes_several = true},
        {"--chat-template-config", "JSON",
         "Variables for the chat template, such as '{\"enable_thinking\": false}'",
         .text = &flags->template_config},
        {"--prompt-cache-file", "FILE", "Go on from the prompt that `yoke cache_prompt` saved there",
         .text = &flags->cache_file},
        {"--extra-eos-token", "TOKEN...", "Also stop at these tokens", .list = &flags->stop_tokens,
         .takes_several = true},
        {"--xtc-probability", "P", "How often XTC rules out the likeliest tokens (default 0)",
         .real = &flags->xtc_probability, .most = 1},
        {"--xtc-threshold", "P", "It rules out all but one of those above this (default 0.1)",
         .real = &flags->xtc_threshold, .most = 0.5},
        {"--seed", "N", "Makes sampling repeatable", .integer = &flags->seed, .most = 0x1p63},
    };
    return memcpy(flags->table, table, sizeof table);
}

/* Only rank 0 may have the file, so the ranks get the model's name in their command line. */
static int run_named_by_file(const char *path, struct model_flags *model, int argc, char **argv,
                             model_work *work, void *context)
{
    yoke_prompt_cache *cache = yoke_cache_open(path);
    char **words = cache ? allocate(argc + 3, sizeof *words) : NULL;
    int status;
    if (words && (cache->file.model || failure("%s does not name its model; give --model", path))) {
        memcpy(words, argv, argc * sizeof *words);
        words[argc] = "--model";
        words[argc + 1] = (char *)(model->settings.model = cache->file.model);
        status = run_model(model, argc + 2, words, work, context);
    } else {
        status = report_failure();
    }
    free(words);
    yoke_cache_close(cache);
    return status;
}

int run_replying(const struct usage *usage, struct reply_flags *flags, struct model_flags *model, int argc,
                 char **argv, model_work *work, void *context)
{
    static const char unnamed[] = "";
    model->settings.model = unnamed;
    int status = parse_model_flags(usage, model, argc, argv);
    if (status == KEEP_GOING && flags->cache_file && flags->system_prompt)
        status = usage_error(usage->command, "the cache file has the system prompt; give it to cache_prompt");
    else if (status == KEEP_GOING && model->settings.model != unnamed)
        status = run_model(model, argc, argv, work, context);
    else if (status == KEEP_GOING)
        status = flags->cache_file && !group_launched()
                     ? run_named_by_file(flags->cache_file, model, argc, argv, work, context)
                     : usage_error(usage->command, "--model is required");
    free(flags->stop_tokens.items);
    free(flags->images.items);
    return status;
}

bool add_message(json_t *request, const char *role, const char *text, size_t size)
{
    json_t *message = json_pack("{s:s, s:s%}", "role", role, "content", text, size);
    return json_array_append_new(json_member(request, "messages"), message) == 0 ||
           failure("the %s's message is not valid UTF-8", role);
}

/* The saved text comes before any images. */
bool add_user_message(json_t *request, const struct saved_prompt *saved, const json_t *images,
                      const char *text, size_t size)
{
    const json_t *messages = json_member(request, "messages");
    bool continues = saved->cache && json_array_size(messages) == 0, has_images = json_array_size(images);
    struct buffer content = {0};
    bool ok = buffer_append_text(&content, continues && !has_images ? SAVED_TEXT : "") &&
              buffer_append(&content, text, size) &&
              add_message(request, "user", content.data, content.size) && images_attach(request, images);
    if (ok && continues && has_images)
        json_array_insert_new(json_member(json_array_get(messages, 0), "content"), 0,
                              json_pack("{s:s, s:s}", "type", "text", "text", SAVED_TEXT));
    buffer_free(&content);
    return ok;
}

json_t *start_conversation(const char *system_prompt, const char *template_config)
{
    const char *text = template_config ? template_config : "{}";
    json_t *variables = json_parse("--chat-template-config", text, strlen(text)), *request = NULL;
    bool ok = variables &&
              (json_is_object(variables) || failure("--chat-template-config must be a JSON object")) &&
              ((request = json_pack("{s:[], s:O}", "messages", "chat_template_kwargs", variables)) ||
               failure("out of memory")) &&
              (!system_prompt || add_message(request, "system", system_prompt, strlen(system_prompt)));
    json_decref(variables);
    if (!ok)
        json_decref(request);
    return ok ? request : NULL;
}

static yoke_model *_Atomic working;
static struct sigaction usual_action;

static void interrupt(int number)
{
    (void)number;
    yoke_interrupt(working); // NOLINT(bugprone-signal-handler): it stores to an atomic flag
}

void begin_interruptible(yoke_model *model)
{
    /* A second Ctrl-C ends the program, even in a long step. */
    struct sigaction action = {.sa_handler = interrupt, .sa_flags = SA_RESTART | SA_RESETHAND};
    working = model;
    sigaction(SIGINT, &action, &usual_action);
}

void end_interruptible(void)
{
    sigaction(SIGINT, &usual_action, NULL);
    hide_progress();
}

static bool print_text(void *context, const char *text, size_t size)
{
    (void)context;
    return fwrite(text, 1, size, stdout) == size && fflush(stdout) == 0;
}

static bool find_stop_tokens(const yoke_model *model, const struct words *names, struct tokens *stops)
{
    for (size_t i = 0; i < names->count; i++) {
        int32_t id = model->text_processor.tokenizer
                         ? tokenizer_find(model->text_processor.tokenizer, names->items[i])
                         : -1;
        if (id < 0)
            return failure("--extra-eos-token: '%s' is not a token of this model", names->items[i]);
        if (!tokens_append(stops, &id, 1))
            return false;
    }
    return true;
}

const yoke_reply *reply_to_prompt(yoke_model *model, const struct reply_flags *flags, bool stream)
{
    yoke_generate_settings settings = sampling_settings(&flags->sampling);
    settings.json_schema = flags->schema;
    settings.xtc_probability = (float)flags->xtc_probability;
    settings.xtc_threshold = (float)flags->xtc_threshold;
    settings.seed = flags->seed;
    if (flags->seed < 0 && sodium_init() >= 0)
        randombytes_buf(&settings.seed, sizeof settings.seed);
    settings.on_text = stream ? print_text : NULL;
    settings.on_progress = show_progress;

    struct tokens stops = {0};
    const yoke_reply *reply = NULL;
    if (find_stop_tokens(model, &flags->stop_tokens, &stops)) {
        settings.stop_tokens = stops.ids;
        settings.stop_token_count = stops.count;
        begin_interruptible(model);
        reply = yoke_generate(model, model->prompt.ids, model->prompt.count, &settings);
        end_interruptible();
    }
    tokens_free(&stops);
    if (reply && stream && !print_text(NULL, "\n", 1)) {
        error_set_system("cannot write to standard output");
        return NULL;
    }
    return reply;
}
