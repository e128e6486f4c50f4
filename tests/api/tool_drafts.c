/* tool_drafts JSON, on any ranks: decodes with as many draft tokens as allowed, but takes each token from
 * `verdicts`: the draft token for a 'y', and another for an 'n'. It prints the tokens and the draft tokens
 * that stood at each, and writes all logits to the file `logits`. */
#include <stdio.h>
#include <stdlib.h>

#include "api/model.h"
#include "base/json.h"
#include "printing.h"

struct trial {
    const char *verdicts;
    size_t vocabulary;
    FILE *logits;
    json_t *drafts;
};

static bool judge(struct sequence *sequence, size_t position, float *logits)
{
    struct trial *trial = sequence->context;
    const struct draft_tokens *drafts = &sequence->drafts;
    json_t *chain = json_new_array();
    for (size_t i = 0; i < drafts->count; i++)
        json_array_append_new(chain, json_integer(drafts->items[i].token));
    json_array_append_new(trial->drafts, chain);
    fwrite(logits, sizeof *logits, trial->vocabulary, trial->logits);
    size_t draft = drafts->count ? (size_t)drafts->items[0].token : 0;
    size_t shift = *trial->verdicts == 'y' ? 0 : 1 + position % (trial->vocabulary - 1);
    return !*++trial->verdicts ||
           tokens_append(&sequence->tokens, &(int32_t){(int32_t)((draft + shift) % trial->vocabulary)}, 1);
}

static bool lead(yoke_model *model, const json_t *order)
{
    struct scheduler *scheduler = &model->scheduler;
    struct sequence *sequence = scheduler->sequences;
    struct trial trial = {json_text(order, "verdicts"), yoke_vocabulary(model),
                          fopen(json_text(order, "logits"), "wb"), json_new_array()};
    int32_t prompt[256];
    size_t count = smaller(json_array_size(json_member(order, "prompt")), COUNT_OF(prompt));
    for (size_t i = 0; i < count; i++)
        prompt[i] = (int32_t)json_integer_value(json_array_get(json_member(order, "prompt"), i));
    model->executor.executor.info.always_speculates = true;
    bool ok = trial.logits &&
              scheduler_submit(scheduler, sequence, (struct prompt){prompt, .count = count}, count - 1);
    sequence->read = judge;
    sequence->context = &trial;
    sequence->drafts.draft_limit = (struct draft_limit){count + strlen(trial.verdicts), SIZE_MAX, NULL};
    ok = ok && scheduler_run(scheduler);
    json_t *tokens = json_new_array();
    for (size_t i = 0; i < sequence->tokens.count; i++)
        json_array_append_new(tokens, json_integer(sequence->tokens.ids[i]));
    const struct draft_counts *counts = &sequence->drafts.counts;
    json_t *result = json_pack("{s:o, s:o, s:I, s:I}", "tokens", tokens, "guesses", trial.drafts, "guessed",
                               (json_int_t)counts->drafted, "accepted", (json_int_t)counts->accepted);
    print_value(result);
    json_decref(result);
    return trial.logits && fclose(trial.logits) == 0 && ok;
}

int main(int argc, char **argv)
{
    json_t *order = argc == 2 ? json_parse("the order", argv[1], strlen(argv[1])) : NULL;
    yoke_load_settings settings;
    yoke_load_defaults(&settings, sizeof settings);
    settings.model = json_text(order, "model");
    settings.speculate = json_text(order, "speculate");
    settings.draft_model = json_text(order, "draft");
    settings.split = json_text(order, "split");
    settings.device = json_text(order, "device");
    settings.draft_tokens = json_integer_value(json_member(order, "most"));
    settings.step_tokens = json_integer_value(json_member(order, "rows"));
    settings.kv_bits = json_integer_value(json_member(order, "kv_bits"));
    settings.precise = json_is_true(json_member(order, "precise"));
    settings.threads = 1;
    yoke_model *model = order ? yoke_load(&settings) : NULL;
    bool ok = model && (yoke_rank(model) == 0 ? lead(model, order) : yoke_follow(model));
    if (!ok)
        fprintf(stderr, "%s\n", yoke_error());
    yoke_close(model);
    json_decref(order);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
