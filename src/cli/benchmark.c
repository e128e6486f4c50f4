#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/median.h"
#include "base/random.h"
#include "cli/bench_stats.h"
#include "cli/benchmark_comm.h"
#include "cli/commands.h"
#include "cli/kv_snapshots.h"
#include "cli/model_flags.h"
#include "cli/progress.h"
#include "cli/trace.h"
#include "worker/speculator.h"

enum { MOST_TRIALS = 1000, MOST_DEPTHS = 32, WARM_UP_TOKENS = 512 };
enum { PROMPT, GENERATION, PHASES };

static const char *const PHASE_NAMES[PHASES] = {"prompt", "generation"};

struct benchmark {
    int64_t lengths[PHASES], batch, trials;
    double delay;
    size_t depths[MOST_DEPTHS], depth_count; /* rising */
    bool json, profile;
    const char *trace_path;
    yoke_model *model;
    struct trace trace;
    double limits[RESOURCES];
    size_t depth;
    struct kv_snapshots kv_snapshots; /* at the depth */
    int32_t *tokens;                  /* [depth + prompt] */
    size_t end;                       /* a sequence grows to this length */
    int32_t next[MOST_SEQUENCES];
    struct draft_counts drafts; /* of the trials at this depth */
};

/* Of one phase at one depth. */
struct figures {
    double seconds[MOST_TRIALS];
    struct bench_stats account;
};

static bool take_likeliest(struct sequence *sequence, size_t position, const struct sample *sample)
{
    struct benchmark *self = sequence->context;
    int32_t *next = &self->next[sequence - self->model->scheduler.sequences];
    *next = sample->token;
    return position + 1 >= self->end || tokens_append(&sequence->tokens, next, 1);
}

static const struct token_consumer GREEDY = {NULL, take_likeliest};

/* Every sequence has its own tokens. Those of the depth are the same in each trial and begin those of the
 * next depth, and so stay cached. */
static bool submit_all(struct benchmark *self, size_t trial, size_t prompt)
{
    struct scheduler *scheduler = &self->model->scheduler;
    size_t depth = self->depth, count = self->end = depth + prompt;
    for (size_t s = 0; s < scheduler->sequence_count; s++) {
        struct sequence *sequence = &scheduler->sequences[s];
        for (size_t i = 0; i < count; i++)
            self->tokens[i] = (int32_t)(random_bits(s + (i < depth ? 0 : trial * MOST_SEQUENCES), i) %
                                        yoke_vocabulary(self->model));
        sequence->consumer = &GREEDY;
        sequence->context = self;
        if (!scheduler_submit(scheduler, sequence, (struct prompt){self->tokens, .count = count},
                              prompt ? count - 1 : count))
            return false;
    }
    return true;
}

static bool ask_for_more(struct benchmark *self, size_t count)
{
    struct scheduler *scheduler = &self->model->scheduler;
    self->end += count;
    for (size_t s = 0; count && s < scheduler->sequence_count; s++) {
        scheduler->sequences[s].drafts.draft_limit = (struct draft_limit){self->end + 1, SIZE_MAX, NULL};
        if (!tokens_append(&scheduler->sequences[s].tokens, &self->next[s], 1))
            return false;
    }
    return true;
}

static bool warm_up(struct benchmark *self)
{
    struct scheduler *scheduler = &self->model->scheduler;
    struct readings readings = {0};
    bool ok = submit_all(self, MOST_TRIALS + 1, smaller(self->lengths[PROMPT], WARM_UP_TOKENS)) &&
              scheduler_run(scheduler) && ask_for_more(self, smaller(self->lengths[GENERATION], 2)) &&
              scheduler_run(scheduler) && (readings.reports = scheduler_report(scheduler));
    for (enum resource resource = 0; resource < RESOURCES; resource++)
        self->limits[resource] = limit_of_ranks(&readings, resource);
    json_decref(readings.reports);
    return ok;
}

static double speed(const struct benchmark *self, size_t kind, double seconds)
{
    return self->lengths[kind] ? (double)(self->batch * self->lengths[kind]) / seconds : 0;
}

/* Times what was submitted. Only the last trial is traced. */
static bool run_phase(struct benchmark *self, size_t kind, int64_t trial, struct figures *figures)
{
    struct scheduler *scheduler = &self->model->scheduler;
    struct bench_phase phase = {0};
    bool traced = self->profile && trial + 1 == self->trials;
    bool ok = self->lengths[kind] == 0 ||
              (phase_begin(&phase, scheduler) && scheduler_run(scheduler) && phase_end(&phase, scheduler) &&
               bench_stats_add(&figures->account, &phase, self->batch * self->lengths[kind]) &&
               (!traced || trace_add(&self->trace, &phase, PHASE_NAMES[kind], self->depth)));
    figures->seconds[trial] = phase.end - phase.start;
    phase_free(&phase);
    return ok;
}

static bool reach_depth(struct benchmark *self, int64_t trial)
{
    struct scheduler *scheduler = &self->model->scheduler;
    if (!kv_snapshots_return(&self->kv_snapshots, self->model) || !submit_all(self, 0, 0))
        return false;
    size_t missing = self->depth - scheduler->sequences[0].sent;
    if (missing == 0)
        return true;
    fprintf(stderr, "Computing %zu tokens for a depth of %zu\n", missing, self->depth);
    bool needed_again = trial + 1 < self->trials || self->depth < self->depths[self->depth_count - 1];
    return scheduler_run(scheduler) && (!needed_again || kv_snapshots_set(&self->kv_snapshots, self->model));
}

static bool run_trial(struct benchmark *self, int64_t trial, struct figures figures[PHASES])
{
    if (!reach_depth(self, trial) || !submit_all(self, trial + 1, self->lengths[PROMPT]) ||
        !run_phase(self, PROMPT, trial, &figures[PROMPT]) || !ask_for_more(self, self->lengths[GENERATION]) ||
        !run_phase(self, GENERATION, trial, &figures[GENERATION]))
        return false;
    for (int64_t s = 0; s < self->batch; s++) {
        self->drafts.drafted += self->model->scheduler.sequences[s].drafts.counts.drafted;
        self->drafts.accepted += self->model->scheduler.sequences[s].drafts.counts.accepted;
    }
    fprintf(stderr, "Trial %d: prompt_tps=%.1f, generation_tps=%.1f\n", (int)trial + 1,
            speed(self, PROMPT, figures[PROMPT].seconds[trial]),
            speed(self, GENERATION, figures[GENERATION].seconds[trial]));
    return true;
}

/* The time that a token needs of a resource, at the ranks' limit. */
static double least_seconds(const struct benchmark *self, const struct bench_stats *account,
                            enum resource resource)
{
    return self->limits[resource] ? bench_stats_per_token(account, resource) / self->limits[resource] : 0;
}

/* Figures that are 0 were not measured. */
static json_t *real_or_null(double figure)
{
    return figure ? json_real(figure) : json_null();
}

static json_t *share_or_null(const struct benchmark *self, double share)
{
    return self->limits[FLOAT_PRODUCTS] ? json_real(share) : json_null();
}

static json_t *summarise(const struct benchmark *self, struct figures figures[PHASES])
{
    const struct bench_stats *prompt = &figures[PROMPT].account, *generation = &figures[GENERATION].account;
    double wait = median(figures[PROMPT].seconds, self->trials), prompt_tps = speed(self, PROMPT, wait);
    double generation_tps = speed(self, GENERATION, median(figures[GENERATION].seconds, self->trials));
    double arithmetic =
        least_seconds(self, prompt, QUANTIZED_PRODUCTS) + least_seconds(self, prompt, FLOAT_PRODUCTS);
    double prompt_watts = bench_stats_watts(prompt), generation_watts = bench_stats_watts(generation);
    return json_pack(
        "{s:I, s:f, s:f, s:f, s:o, s:o, s:f, s:f, s:o, s:o, s:o, s:o, s:o, s:o*}", "depth",
        (json_int_t)self->depth, "prompt_tps", prompt_tps, "generation_tps", generation_tps, "ttft_s", wait,
        "prompt_share", share_or_null(self, prompt_tps * arithmetic), "generation_share",
        share_or_null(self, generation_tps * least_seconds(self, generation, READ_BYTES)),
        "prompt_multiply_adds_per_token",
        bench_stats_per_token(prompt, QUANTIZED_PRODUCTS) + bench_stats_per_token(prompt, FLOAT_PRODUCTS),
        "generation_bytes_per_token", bench_stats_per_token(generation, READ_BYTES), "prompt_watts",
        real_or_null(prompt_watts), "generation_watts", real_or_null(generation_watts),
        "prompt_joules_per_token", real_or_null(prompt_watts ? prompt_watts / prompt_tps : 0),
        "generation_joules_per_token", real_or_null(generation_watts ? generation_watts / generation_tps : 0),
        "speculation", json_of_speculation(self->drafts.drafted, self->drafts.accepted), "profile",
        self->profile ? json_pack("{s:o, s:o}", PHASE_NAMES[PROMPT], bench_stats_profile(prompt),
                                  PHASE_NAMES[GENERATION], bench_stats_profile(generation))
                      : NULL);
}

static void print_summary(const struct benchmark *self, const json_t *summary)
{
    static const char *const keys[] = {
        "prompt_tps",       "generation_tps",          "ttft_s",
        "prompt_share",     "generation_share",        "prompt_watts",
        "generation_watts", "prompt_joules_per_token", "generation_joules_per_token"};
    if (self->depth_count > 1)
        printf("Medians at depth %zu:", self->depth);
    else
        printf("Medians:");
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_member(summary, keys[i]))
            printf("%s %s=%.3f", i ? "," : "", keys[i], json_number_value(json_member(summary, keys[i])));
    putchar('\n');
    fflush(stdout);
    print_speculation(self->drafts.drafted, self->drafts.accepted);
}

static bool measure_depth(struct benchmark *self, json_t *summaries)
{
    struct figures *figures = allocate(PHASES, sizeof *figures);
    if (!figures)
        return false;
    bool ok = true;
    self->drafts = (struct draft_counts){0};
    for (int64_t trial = 0; ok && trial < self->trials; trial++) {
        if (trial > 0)
            poll(NULL, 0, (int)(1000 * self->delay));
        ok = run_trial(self, trial, figures);
    }
    json_t *summary = ok ? summarise(self, figures) : NULL;
    ok = ok &&
         (json_array_append_new(summaries, summary) == 0 || failure("the result cannot be written as JSON"));
    for (size_t kind = 0; kind < PHASES; kind++) {
        if (ok && self->profile)
            bench_stats_print_profile(&figures[kind].account, PHASE_NAMES[kind], api_group(self->model));
        bench_stats_free(&figures[kind].account);
    }
    if (ok && !self->json)
        print_summary(self, summary);
    free(figures);
    return ok;
}

/* For each machine, its counters' names or why it has none. */
static json_t *describe_energy(const struct benchmark *self)
{
    struct readings readings = {.reports = scheduler_report(&self->model->scheduler)};
    json_t *machines = readings.reports ? json_new_array() : NULL;
    for (size_t rank = 0; rank < json_array_size(readings.reports); rank++) {
        const json_t *energy = reading_of(&readings, rank, "energy");
        const char *host = group_host(api_group(self->model), (int)rank),
                   *absence = json_text(energy, "absent");
        if (energy)
            json_array_append_new(machines, json_pack("{s:s, s:O*, s:s*}", "host", host, "counters",
                                                      json_member(energy, "counters"), "absent", absence));
        if (absence && !self->json)
            fprintf(stderr, "Energy is not counted on %s: %s\n", host, absence);
    }
    json_decref(readings.reports);
    return machines;
}

/* The first depth's figures stand at the top, as they do without a sweep. */
static bool report(const struct benchmark *self, json_t *summaries)
{
    const double *limits = self->limits;
    if (!self->json && limits[FLOAT_PRODUCTS])
        fprintf(
            stderr,
            "Limits: reading %.1f GB/s; %.0f G multiply-adds/s with quantised weights, %.0f G with floats\n",
            limits[READ_BYTES] / 1e9, limits[QUANTIZED_PRODUCTS] / 1e9, limits[FLOAT_PRODUCTS] / 1e9);
    json_t *energy = describe_energy(self);
    if (!energy)
        return false;
    json_t *result = json_copy(json_array_get(summaries, 0));
    json_object_update_new(result,
                           json_pack("{s:f, s:f, s:f, s:o, s:s*, s:O*}", "read_bandwidth", limits[READ_BYTES],
                                     "quantized_multiply_adds", limits[QUANTIZED_PRODUCTS],
                                     "float_multiply_adds", limits[FLOAT_PRODUCTS], "energy", energy, "trace",
                                     self->trace_path, "depths", self->depth_count > 1 ? summaries : NULL));
    return finish_result(self->model, result, self->json);
}

static bool measure(struct benchmark *self, json_t *summaries)
{
    bool ok = api_load(self->model, self->batch) && warm_up(self);
    self->model->scheduler.on_progress = show_progress;
    for (size_t i = 0; ok && i < self->depth_count; i++) {
        self->depth = self->depths[i];
        ok = measure_depth(self, summaries);
    }
    hide_progress();
    kv_snapshots_free(&self->kv_snapshots);
    return ok;
}

static bool measure_traced(struct benchmark *self, json_t *summaries)
{
    struct trace *trace = &self->trace;
    if (!trace_close(trace,
                     trace_open(trace, self->trace_path, api_group(self->model)) && measure(self, summaries)))
        return false;
    fprintf(stderr, "Wrote %s, for ui.perfetto.dev: %zu events", self->trace_path, trace->written);
    if (trace->dropped)
        fprintf(stderr, "; %zu later ones had no room", trace->dropped);
    if (trace->doubt)
        fprintf(stderr, "; the ranks' clocks agree within %.0f us", trace->doubt * 1e6);
    fputc('\n', stderr);
    return true;
}

static bool benchmark(yoke_model *model, void *context)
{
    struct benchmark *self = context;
    size_t longest = self->depths[self->depth_count - 1] + self->lengths[PROMPT] + self->lengths[GENERATION],
           limit = model->leader.worker.model->decoder.context;
    if (longest > limit)
        return failure("--depth, -p and -g come to %zu tokens, which is beyond the model's context of %zu",
                       longest, limit);
    self->model = model;
    api_expect(model, longest);
    json_t *summaries = json_new_array();
    bool ok = (self->tokens = allocate(longest, sizeof *self->tokens)) &&
              (self->profile ? measure_traced : measure)(self, summaries) && report(self, summaries);
    json_decref(summaries);
    free(self->tokens);
    return ok;
}

static bool parse_depths(struct benchmark *self, const char *text)
{
    for (char *end; self->depth_count < MOST_DEPTHS; text = end + 1) {
        long long depth = strtoll(text, &end, 10);
        if (end == text || depth < 0 || depth > LARGEST_SIZE ||
            (self->depth_count && (size_t)depth <= self->depths[self->depth_count - 1]))
            break;
        self->depths[self->depth_count++] = depth;
        if (*end != ',')
            return !*end;
    }
    return false;
}

int command_benchmark(int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "--comm") == 0)
            return benchmark_comm(argc, argv);
    struct benchmark self = {.lengths = {512, 1024}, .batch = 1, .trials = 5};
    const char *depths = "0";
    struct model_flags model;
    const struct flag own[] = {
        {"-p, --prompt-tokens", "N", "The prompt's length (default 512)", .integer = &self.lengths[PROMPT],
         .most = LARGEST_SIZE},
        {"-g, --generation-tokens", "N", "Tokens to generate (default 1024)",
         .integer = &self.lengths[GENERATION], .most = LARGEST_SIZE},
        {"-b, --batch-size", "N", "Sequences at once (default 1)", .integer = &self.batch, .least = 1,
         .most = MOST_SEQUENCES},
        {"-n, --num-trials", "N", "Trials after a short warm-up (default 5)", .integer = &self.trials,
         .least = 1, .most = MOST_TRIALS},
        {"--delay", "S", "Seconds to rest between trials", .real = &self.delay, .most = 86400},
        {"--depth", "N,...", "The context to prefill first, untimed. Several, rising, make a sweep",
         .text = &depths},
        {"--profile", NULL, "Show each rank's time by operation, and write a trace that Perfetto opens",
         .on = &self.profile},
        {"--trace", "FILE", "Where --profile, which this implies, writes it (default yoke-trace.json)",
         .text = &self.trace_path},
        {"--json", NULL, "Print one object with the medians and each rank's memory", .on = &self.json},
        {0},
    };
    const struct flag *tables[] = {own, model_flags_table(&model), speculation_flags_table(&model, true),
                                   model.ranks.table, NULL};
    const struct usage usage = {
        "benchmark", "--model MODEL [flags]",
        "Times a random prompt and greedy decoding. Speeds are tokens a second, over all sequences, and\n"
        "shares of what the machines' arithmetic and memory allow.\n"
        "With --comm it times the links between ranks instead; see `yoke benchmark --comm --help`.\n",
        tables, NULL};
    int status = parse_model_flags(&usage, &model, argc, argv);
    if (status != KEEP_GOING)
        return status;
    if (!parse_depths(&self, depths))
        return usage_error(usage.command,
                           "--depth takes up to %d rising whole numbers, such as 0,4096, not '%s'",
                           MOST_DEPTHS, depths);
    if (self.profile && !self.trace_path)
        self.trace_path = "yoke-trace.json";
    self.profile = self.trace_path;
    model.metered = true;
    model.profile_events = self.profile ? TRACE_EVENTS / PHASES / self.depth_count : 0;
    return run_model(&model, argc, argv, benchmark, &self);
}
