#include <errno.h>
#include <stdlib.h>

#include "api/text.h"
#include "cli/commands.h"
#include "cli/images.h"
#include "cli/model_flags.h"

struct logits {
    const char *list, *output;
    bool json;
    struct tokens tokens;
    struct words images;
    struct safetensors_writer writer;
    size_t row_bytes;
};

static bool parse_tokens(const char *list, struct tokens *tokens)
{
    static const char separators[] = ", \t\r\n";
    for (char *end; *(list += strspn(list, separators)); list = end) {
        errno = 0;
        long number = strtol(list, &end, 10);
        int32_t id = (int32_t)number;
        if (end == list || errno || id != number || !strchr(separators, *end))
            return failure("'%.*s' is not a token id", (int)smaller(strcspn(list, separators), 40), list);
        if (!tokens_append(tokens, &id, 1))
            return false;
    }
    return tokens->count > 0 || failure("there are no ids");
}

static bool write_row(void *context, size_t position, const float *logits)
{
    const struct logits *self = context;
    return safetensors_write(&self->writer, position * self->row_bytes, logits, self->row_bytes);
}

static bool holds_only_logits(const char *path)
{
    struct arena arena = {0};
    struct tensors tensors = {0};
    bool holds = safetensors_list(path, &arena, &tensors) && tensors.count == 1 &&
                 strcmp(tensors.items->name, "logits") == 0;
    free(tensors.items);
    arena_free(&arena);
    return holds;
}

/* Fills `model->prompt`. Only images need the tokenizer. */
static bool make_prompt(yoke_model *model, const struct logits *self)
{
    json_t *images = images_read(&self->images);
    bool ok = images && tokens_append(&model->prompt, self->tokens.ids, self->tokens.count) &&
              (!self->images.count || (api_prepare_text(model) && api_add_images(model, images)));
    json_decref(images);
    return ok;
}

static bool write_logits(yoke_model *model, void *context)
{
    struct logits *self = context;
    const struct tokens *tokens = &model->prompt;
    if (!make_prompt(model, self))
        return false;
    struct shape shape = SHAPE(tokens->count, yoke_vocabulary(model));
    uint64_t offset;
    self->row_bytes = yoke_vocabulary(model) * sizeof(float);
    bool ok = model_check_tokens(model->leader.worker.model, tokens->ids, tokens->count) &&
              file_check_replaceable(self->output, holds_only_logits, "a file of logits") &&
              api_load(model, 1) &&
              safetensors_declare(&self->writer, "logits", DTYPE_F32, &shape, &offset) &&
              safetensors_begin(&self->writer, self->output, "pt") &&
              yoke_logits(model, tokens->ids, tokens->count, write_row, self);
    return safetensors_close(&self->writer, ok) &&
           (!self->json || finish_result(model,
                                         json_pack("{s:[I, I]}", "shape", (json_int_t)shape.sizes[0],
                                                   (json_int_t)shape.sizes[1]),
                                         true));
}

static int run(const struct usage *usage, struct logits *self, struct model_flags *model, int argc,
               char **argv)
{
    if (!self->list || !self->output)
        return usage_error(usage->command, "--tokens and --output are required");
    if (!reserve(&self->tokens.ids, &self->tokens.capacity, strlen(self->list), sizeof *self->tokens.ids))
        return report_failure();
    return parse_tokens(self->list, &self->tokens)
               ? run_model(model, argc, argv, write_logits, self)
               : usage_error(usage->command, "--tokens: %s", error_message());
}

int command_logits(int argc, char **argv)
{
    struct logits self = {0};
    struct model_flags model;
    const struct flag own[] = {
        {"--tokens", "1,2,3", "Token ids", .text = &self.list},
        {"--image", "FILE...", "Images, whose tokens replace each image token in turn", .list = &self.images,
         .takes_several = true},
        {"-o, --output", "FILE", "The safetensors file to write", .text = &self.output},
        {"--json", NULL, "Also print one object with the shape and each rank's memory", .on = &self.json},
        {0},
    };
    const struct flag *tables[] = {own, model_flags_table(&model), model.ranks.table, NULL};
    const struct usage usage = {
        "logits", "--model MODEL --tokens 1,2,3 --output FILE [flags]",
        "Writes the tensor `logits`, F32 [tokens, vocabulary]: the logits after each token.\n", tables, NULL};
    int status = parse_model_flags(&usage, &model, argc, argv);
    if (status == KEEP_GOING)
        status = run(&usage, &self, &model, argc, argv);
    free(self.images.items);
    tokens_free(&self.tokens);
    return status;
}
