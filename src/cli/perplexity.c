#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/file.h"
#include "base/json.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "device/sampler.h"
#include "text/jsonl_dataset.h"

/* The models take turns over this many tokens, so that few logits are held. */
enum { PIECE = 128 };

struct perplexity {
    const char *data, *other_name;
    int64_t length, samples;
    bool json;
    yoke_load_settings settings;

    yoke_model *model, *other;
    struct tokens tokens;
    size_t *ends, end_count, end_capacity; /* of the windows, which follow each other in `tokens` */
    const int32_t *window;
    float *other_logs; /* [PIECE][vocabulary] */
    size_t scored, agreed;
    double loss, other_loss, divergence;
};

/* Cuts the model's latest prompt into windows. */
static bool add_windows(struct perplexity *self)
{
    const struct tokens *prompt = &self->model->prompt;
    for (size_t first = 0; first + 1 < prompt->count && self->end_count != (size_t)self->samples;
         first += self->length) {
        size_t count = smaller(self->length, prompt->count - first);
        if (!model_check_tokens(self->model->leader.worker.model, prompt->ids + first, count) ||
            !tokens_append(&self->tokens, prompt->ids + first, count) ||
            !reserve(&self->ends, &self->end_capacity, self->end_count + 1, sizeof *self->ends))
            return false;
        self->ends[self->end_count++] = self->tokens.count;
    }
    return true;
}

static bool add_row(void *context, json_t *row, bool *enough)
{
    struct perplexity *self = context;
    json_t *text = json_member(row, "text");
    size_t count;
    bool ok =
        text ? yoke_tokenize(self->model, json_string_value(text), json_string_length(text), &count) != NULL
             : api_tokenize_request(self->model, row);
    ok = ok && add_windows(self);
    *enough = self->end_count == (size_t)self->samples;
    return ok;
}

/* Line ends are no part of what a text says. */
static void drop_carriage_returns(struct buffer *text)
{
    size_t kept = 0;
    for (size_t i = 0; i < text->size; i++)
        if (text->data[i] != '\r' || text->data[i + 1] != '\n')
            text->data[kept++] = text->data[i] == '\r' ? '\n' : text->data[i];
    buffer_truncate(text, kept);
}

static bool read_data(struct perplexity *self)
{
    struct buffer text = {0};
    const char *extension = strrchr(self->data, '.');
    size_t count;
    if (!file_read_text(self->data, LARGEST_TEXT, &text))
        return false;
    drop_carriage_returns(&text);
    bool ok = extension && (strcasecmp(extension, ".jsonl") == 0 || strcasecmp(extension, ".ndjson") == 0)
                  ? samples_visit(self->data, &text, &(struct sample_columns){0}, add_row, self)
                  : (yoke_tokenize(self->model, text.data, text.size, &count) && add_windows(self)) ||
                        failure_within("%s", self->data);
    buffer_free(&text);
    return ok && (self->end_count > 0 || failure("%s has no text of two tokens or more", self->data));
}

static bool to_log_probabilities(float *logits, size_t count)
{
    float largest = logits[likeliest(logits, count)];
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += expf(logits[i] - largest);
    float offset = largest + (float)log(total);
    for (size_t i = 0; i < count; i++)
        logits[i] -= offset;
    return isfinite(offset) || failure("the logits hold NaN or Inf; the weights may be damaged");
}

static bool score_other(struct sequence *sequence, size_t position, float *logits)
{
    struct perplexity *self = sequence->context;
    size_t vocabulary = yoke_vocabulary(self->model);
    if (!to_log_probabilities(logits, vocabulary))
        return false;
    memcpy(self->other_logs + position % PIECE * vocabulary, logits, vocabulary * sizeof *logits);
    self->other_loss -= logits[self->window[position + 1]];
    return true;
}

static bool score(struct sequence *sequence, size_t position, float *logits)
{
    struct perplexity *self = sequence->context;
    size_t vocabulary = yoke_vocabulary(self->model);
    if (!to_log_probabilities(logits, vocabulary))
        return false;
    self->loss -= logits[self->window[position + 1]];
    self->scored++;
    if (!self->other)
        return true;
    const float *other = self->other_logs + position % PIECE * vocabulary;
    for (size_t i = 0; i < vocabulary; i++)
        self->divergence += expf(other[i]) * (other[i] - logits[i]);
    self->agreed += likeliest(other, vocabulary) == likeliest(logits, vocabulary);
    return true;
}

static bool run_piece(struct perplexity *self, yoke_model *model, size_t first, size_t end,
                      logits_consumer *read)
{
    struct sequence *sequence = model->scheduler.sequences;
    sequence->read = read;
    sequence->context = self;
    return scheduler_submit(&model->scheduler, sequence, (struct prompt){self->window, .count = end},
                            first) &&
           scheduler_run(&model->scheduler);
}

static bool score_windows(struct perplexity *self)
{
    for (size_t i = 0, start = 0; i < self->end_count; start = self->ends[i++]) {
        size_t inputs = self->ends[i] - start - 1, piece = self->other ? PIECE : inputs;
        self->window = self->tokens.ids + start;
        for (size_t first = 0; first < inputs; first += piece) {
            size_t end = smaller(first + piece, inputs);
            if ((self->other && !run_piece(self, self->other, first, end, score_other)) ||
                !run_piece(self, self->model, first, end, score))
                return false;
        }
    }
    return true;
}

static bool load_other(struct perplexity *self)
{
    yoke_load_settings settings = self->settings;
    settings.model = self->other_name;
    settings.quantize = settings.quantize_except = settings.adapter_path = NULL;
    settings.precise = true;
    settings.device = "cpu"; /* no other keeps activations in F32 */
    settings.memory_limit = self->model->settings.memory_limit;
    settings.kv_bits = 0;
    size_t vocabulary = yoke_vocabulary(self->model);
    if (!(self->other = api_open(&settings, group_alone())))
        return failure_within("--against");
    if (yoke_vocabulary(self->other) != vocabulary)
        return failure("%s has a vocabulary of %zu, and %s of %zu, so they cannot be compared",
                       self->settings.model, vocabulary, self->other_name, yoke_vocabulary(self->other));
    return (self->other_logs = allocate(PIECE * vocabulary, sizeof(float))) &&
           (api_load(self->other, 1) || failure_within("--against"));
}

static bool report(const struct perplexity *self)
{
    double count = (double)self->scored, perplexity = exp(self->loss / count),
           other = exp(self->other_loss / count);
    double divergence = self->divergence / count, agreement = (double)self->agreed / count;
    json_t *result = json_pack("{s:f, s:I}", "perplexity", perplexity, "tokens", (json_int_t)self->scored);
    if (self->other)
        json_object_update_new(result, json_pack("{s:f, s:f, s:f}", "against_perplexity", other,
                                                 "kl_divergence", divergence, "top1_agreement", agreement));
    if (!self->json)
        printf("Perplexity: %.4f over %zu tokens\n", perplexity, self->scored);
    if (!self->json && self->other)
        printf("Against %s: perplexity %.4f, KL divergence %.5f, top-1 agreement %.2f%%\n", self->other_name,
               other, divergence, 100 * agreement);
    fflush(stdout);
    return finish_result(self->model, result, self->json);
}

static bool measure(yoke_model *model, void *context)
{
    struct perplexity *self = context;
    self->model = model;
    bool ok = api_prepare_text(model) && read_data(self);
    model->prompt.count = 0; /* only a window must fit, and not the whole text */
    for (size_t i = 0; i < self->end_count; i++)
        api_expect(model, self->ends[i] - (i ? self->ends[i - 1] : 0));
    ok = ok && (!self->other_name || load_other(self)) && api_load(model, 1) && score_windows(self) &&
         report(self);
    yoke_close(self->other);
    tokens_free(&self->tokens);
    free(self->ends);
    free(self->other_logs);
    return ok;
}

int command_perplexity(int argc, char **argv)
{
    struct perplexity self = {.length = 512, .samples = -1};
    struct model_flags model;
    const struct flag own[] = {
        {"--data-path, --data", "FILE", "Plain text, or .jsonl with text, messages, or prompt and completion",
         .text = &self.data},
        {"--sequence-length", "N", "Tokens in a window (default 512)", .integer = &self.length, .least = 2,
         .most = LARGEST_SIZE},
        {"--num-samples", "N", "Use only the first N windows (default -1: all)", .integer = &self.samples,
         .least = -1, .most = 0x1p31},
        {"--against", "MODEL",
         "Also give KL divergence from this model, and top-1 agreement. It runs as stored, with --precise, "
         "on rank 0",
         .text = &self.other_name},
        {"--json", NULL, "Print one object with the figures", .on = &self.json},
        {0},
    };
    const struct flag *tables[] = {own, model_flags_table(&model), model.ranks.table, NULL};
    const struct usage usage = {
        "perplexity", "--model MODEL --data-path FILE [flags]",
        "Cuts the text, or each row, into windows, and scores every token of a window but its first.\n",
        tables, NULL};
    int status = parse_model_flags(&usage, &model, argc, argv);
    if (status != KEEP_GOING)
        return status;
    if (!self.data || self.samples == 0)
        return usage_error(usage.command,
                           self.data ? "--num-samples cannot be 0" : "--data-path is required");
    self.settings = model.settings;
    return run_model(&model, argc, argv, measure, &self);
}
