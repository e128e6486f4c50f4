#include "cli/doctor_verify.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/random.h"
#include "cli/model_flags.h"
#include "cli/output.h"
#include "launch/job.h"
#include "node/paired_hosts.h"

enum { TOKENS = 32, LONGEST_OUTCOME = 1 << 20 };

/* Of the largest logit, or of 1. The splits add in different orders, which in F32 moves far less than this.
 */
static const double TOLERANCE = 1e-3;

const struct flag *verification_table(struct verification *self)
{
    *self = (struct verification){
        .table = {
            {"--verify", "MODEL",
             "Run this model over the links found, with pipeline and with tensor parallelism, and compare "
             "the logits.",
             .text = &self->model},
            {"--quantize", "nvfp4|mxfp4|mxfp8|affine2|affine3|affine4|affine5|affine6|affine8",
             "Quantise that model while loading.", .text = &self->quantize},
            {"--random-weights", NULL, "Make up its weights, so that only its config.json is needed.",
             .on = &self->random_weights},
        }};
    return self->table;
}

struct comparison {
    size_t vocabulary, tokens;
    float *first; /* [tokens, vocabulary], of the pipeline */
    double difference, largest;
    int same_choices;
};

static bool keep_row(void *context, size_t position, const float *logits)
{
    struct comparison *self = context;
    memcpy(self->first + position * self->vocabulary, logits, self->vocabulary * sizeof *logits);
    return true;
}

static bool compare_row(void *context, size_t position, const float *logits)
{
    struct comparison *self = context;
    const float *first = self->first + position * self->vocabulary;
    size_t best = 0, first_best = 0;
    for (size_t i = 0; i < self->vocabulary; i++) {
        if (!isfinite(first[i]) || !isfinite(logits[i]))
            return failure("the %s gives a logit that is not a finite number",
                           isfinite(first[i]) ? "tensor split" : "pipeline");
        self->difference = fmax(self->difference, fabs((double)first[i] - logits[i]));
        self->largest = fmax(self->largest, fabs((double)first[i]));
        best = logits[i] > logits[best] ? i : best;
        first_best = first[i] > first[first_best] ? i : first_best;
    }
    self->same_choices += best == first_best;
    return true;
}

static bool lead(yoke_model *model, struct comparison *comparison)
{
    bool first = !comparison->first;
    if (!api_load(model, 1))
        return false;
    comparison->vocabulary = yoke_vocabulary(model);
    comparison->tokens = smaller(first ? TOKENS : comparison->tokens, yoke_context(model));
    int32_t tokens[TOKENS];
    for (size_t i = 0; i < TOKENS; i++)
        tokens[i] = (int32_t)(random_bits(1, i) % comparison->vocabulary);
    return (!first || (comparison->first = allocate(TOKENS * comparison->vocabulary, sizeof(float)))) &&
           yoke_logits(model, tokens, comparison->tokens, first ? keep_row : compare_row, comparison);
}

/* A model ends its group, so each gets a copy. */
static bool run_split(const struct verification *self, yoke_group *group, const char *split,
                      struct comparison *comparison)
{
    yoke_load_settings settings;
    yoke_load_defaults(&settings, sizeof settings);
    settings.model = self->model;
    settings.quantize = self->quantize;
    settings.random_weights = self->random_weights;
    settings.precise = true;
    settings.device = "cpu"; /* a GPU rounds by more than the limit */
    settings.split = split;
    settings.on_download = show_download;
    yoke_model *model = api_open(&settings, yoke_group_split(group, 0, yoke_group_rank(group)));
    bool ok = model && (yoke_rank(model) == 0 ? lead(model, comparison) : yoke_follow(model));
    char error[ERROR_CAPACITY];
    error_copy(error);
    yoke_close(model);
    return ok || failure("with --split %s: %s", split, error);
}

/* A rank prints one line: rank 0 its figures, and any rank its error. */
int verify_as_rank(const struct verification *self)
{
    if (!self->model || !group_launched())
        return usage_error("doctor", VERIFIER_FLAG " is for the doctor's own use");
    struct comparison comparison = {0};
    yoke_group *group = yoke_group_join(NULL);
    bool ok = group && run_split(self, group, "pipeline", &comparison) &&
              run_split(self, group, "tensor", &comparison);
    int rank = group ? yoke_group_rank(group) : 0;
    if (!ok)
        print_json(json_pack("{s:i, s:o}", "rank", rank, "error", json_of_text(error_message())));
    else if (rank == 0)
        print_json(json_pack("{s:i, s:i, s:i, s:f, s:f, s:f}", "ranks", yoke_group_size(group), "tokens",
                             (int)comparison.tokens, "same_top_tokens", comparison.same_choices,
                             "largest_difference", comparison.difference, "largest_logit", comparison.largest,
                             "tolerance", TOLERANCE * fmax(comparison.largest, 1)));
    fflush(stdout);
    yoke_group_leave(group);
    free(comparison.first);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static struct buffer outcomes; /* a job's `show` has no context */

static bool collect(int descriptor, const char *data, size_t size)
{
    if (descriptor == STDOUT_FILENO)
        return outcomes.size > LONGEST_OUTCOME || buffer_append(&outcomes, data, size);
    fwrite(data, 1, size, stderr);
    return true;
}

/* Rank 0 hears why the others failed, so its line tells most. */
static json_t *best_outcome(void)
{
    json_t *best = NULL;
    for (size_t start = 0, length; start < outcomes.size; start += length + 1) {
        length = strcspn(outcomes.data + start, "\n");
        json_t *outcome = json_parse("an outcome", outcomes.data + start, length);
        bool better = outcome && (!best || json_integer_value(json_member(outcome, "rank")) == 0);
        json_decref(better ? best : outcome);
        best = better ? outcome : best;
    }
    buffer_free(&outcomes);
    return best;
}

static bool run_ranks(const struct verification *self, const json_t *hostfile, int *status)
{
    const char *words[8] = {"doctor", VERIFIER_FLAG, "--verify", self->model}, **next = words + 4;
    if (self->quantize) {
        *next++ = "--quantize";
        *next++ = self->quantize;
    }
    *next = self->random_weights ? "--random-weights" : NULL;
    struct hosts hosts = {0};
    struct job job = {
        .hosts = &hosts, .words = (char *const *)words, .ports_per_ip = 1, .inner = true, .show = collect};
    bool ok =
        (json_array_size(json_member(hostfile, "hosts")) > 1 || failure("no two hosts can form a job")) &&
        hosts_add_json(&hosts, hostfile) && paired_hosts_mark(&hosts) && hosts_settle(&hosts, NULL) &&
        share_variables(&hosts) && job_run(&job, status);
    hosts_free(&hosts);
    return ok;
}

int verify_cluster(const struct verification *self, const json_t *hostfile, struct topology *topology,
                   json_t **figures)
{
    fprintf(stderr, "Running %s with pipeline and with tensor parallelism\n", self->model);
    int status = EXIT_SUCCESS;
    bool ran = run_ranks(self, hostfile, &status);
    const char *cause = ran ? "rank 0 gave no figures" : topology_text(topology, "%s", error_message());
    json_t *outcome = best_outcome();
    double difference = json_number_value(json_member(outcome, "largest_difference")),
           tolerance = json_number_value(json_member(outcome, "tolerance"));
    if (ran && tolerance > 0) {
        json_object_set_new(outcome, "model", json_of_text(self->model));
        *figures = json_incref(outcome);
    } else {
        topology_find(topology, FAULT, -1,
                      topology_text(topology, "cannot verify %s: %s", self->model,
                                    json_text(outcome, "error") ? json_text(outcome, "error") : cause),
                      "Check that `yoke generate` runs that model on these hosts.");
    }
    if (difference > tolerance)
        topology_find(
            topology, FAULT, -1,
            topology_text(topology,
                          "the logits of %s with pipeline and with tensor parallelism differ by %.3g, and "
                          "%.3g is allowed",
                          self->model, difference, tolerance),
            "Check that every host has the same files of the model. If so, verify with fewer hosts, to find "
            "the one that computes wrongly.");
    json_decref(outcome);
    return ran && status != EXIT_SUCCESS ? status : KEEP_GOING;
}
