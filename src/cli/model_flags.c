#include "cli/model_flags.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/pool.h"
#include "cli/output.h"
#include "launch/job.h"
#include "launch/standby.h"
#include "worker/speculator.h"

enum { ITEM_BYTES = 64 };

const struct flag *model_flags_table(struct model_flags *flags)
{
    *flags = (struct model_flags){.restarts = USUAL_RESTARTS, .drafts = USUAL_DRAFTS};
    yoke_load_settings *settings = &flags->settings;
    yoke_load_defaults(settings, sizeof *settings);
    settings->on_download = show_download;
    rank_flags_table(&flags->ranks);
    const struct flag table[COUNT_OF(flags->table)] = {
        {"--model", "MODEL",
         "A folder, a GGUF file, or a Hugging Face id such as ORG/NAME or ORG/NAME:Q4_K_M. The flag's name "
         "may be "
         "left out",
         .text = &settings->model},
        {"--adapter-path", "FOLDER", "A LoRA adapter of mlx-lm or PEFT", .text = &settings->adapter_path},
        {"--text-only", NULL, "Leave out the vision tower, which saves its memory",
         .on = &settings->text_only},
        {"--max-image-tokens", "N", "Scale larger images down (default: as the model's processor does)",
         .integer = &flags->image_tokens, .least = 1, .most = MOST_IMAGE_TOKENS},
        {"--quantize", "nvfp4|mxfp4|mxfp8|affine2|affine3|affine4|affine5|affine6|affine8",
         "Quantise every wider matrix but routers while loading", .text = &settings->quantize},
        {"--quantize-except", "PATTERN[=FORMAT],...",
         "Leave the matrices with PATTERN in their names as stored, or give them FORMAT",
         .text = &settings->quantize_except},
        {"--precise", NULL, "Keep activations and the KV cache in F32, to compare with a reference",
         .on = &settings->precise},
        {"--kv-bits", "16|8|4", "Bits for each element of the KV cache (default 16)",
         .integer = &flags->kv_bits, .most = 16},
        {"--random-weights", NULL, "Make up the weights, to try a model's speed from its config.json alone",
         .on = &settings->random_weights},
        {"--threads", "N", "For each rank (default: a machine's ranks share its cores)",
         .integer = &flags->threads, .least = 1, .most = POOL_MOST_THREADS},
        {"--memory-limit", "SIZE,...",
         "For each rank, such as 24GB or 8GB,24GB (default: the device's memory)",
         .text = &flags->memory_limits},
        {"--context", "N", "Tokens that must fit (default: as many as do)", .integer = &flags->context,
         .least = 1, .most = LARGEST_SIZE},
        {"--prefill-step-size", "N",
         "The most tokens in one batch, which sets the size of prefill chunks (default 256)",
         .integer = &flags->step_tokens, .least = 1, .most = MOST_STEP_ROWS},
        {"--device", "DEVICE,...",
         "For each rank: auto, cpu, gpu, gpu:N, ggml:NAME or emulator (default: a GPU if there is one)",
         .text = &flags->devices},
        {"--split", "auto|pipeline|tensor", "Pipeline or tensor parallelism (default: whichever is faster)",
         .text = &settings->split},
        {"--stages", "N", "Make a pipeline of N tensor-parallel stages", .integer = &flags->stages,
         .least = 1, .most = GROUP_MOST_RANKS},
        {"--shares", "A,B,...", "How much of the work each rank takes, such as 2,1,1",
         .text = &settings->shares},
        {"--experts", "auto|whole|sliced",
         "With tensor parallelism: whole experts on each rank (expert parallelism), or a slice of all",
         .text = &settings->experts},
        {"--replan", NULL, "Choose the split anew, and not as the last run on these hosts did",
         .on = &flags->replan},
        {"--restarts", "N", "How often in a row lost ranks are started again for one request (default 5)",
         .integer = &flags->restarts, .most = 1e6},
        {"--pipeline", NULL, "The same as --split pipeline", .on = &flags->pipeline},
    };
    return memcpy(flags->table, table, sizeof table);
}

const struct flag *speculation_flags_table(struct model_flags *flags, bool plain)
{
    flags->speculates_by_default = !plain;
    const struct flag table[COUNT_OF(flags->speculation_table)] = {
        {"--speculate", "auto|off|lookup|draft|mtp",
         plain ? "What proposes draft tokens for speculative decoding (default off)"
               : "What proposes draft tokens for speculative decoding (default auto: all that the model has)",
         .text = &flags->settings.speculate},
        {"--draft-model", "MODEL",
         "Proposes draft tokens: a DFlash, DFlash2 or Mistral EAGLE draft, or a smaller model",
         .text = &flags->settings.draft_model},
        {"--num-draft-tokens", "N",
         "The most draft tokens in a step (default 15); fewer are made unless they pay",
         .integer = &flags->drafts, .most = 0x1p31},
        {"--always-guess", NULL, "Make that many whether or not they pay, to measure them",
         .on = &flags->always_draft},
    };
    return memcpy(flags->speculation_table, table, sizeof table);
}

static bool settle_speculation(struct model_flags *flags)
{
    yoke_load_settings *settings = &flags->settings;
    bool asked = settings->speculate || settings->draft_model || flags->always_draft;
    if (!speculation_check(
            &(struct speculation_settings){settings->speculate, .draft_model = settings->draft_model}))
        return false;
    if (flags->drafts == 0 || !(asked || flags->speculates_by_default))
        settings->speculate = "off";
    settings->draft_tokens = flags->drafts;
    return true;
}

/* Some flags take one item for all ranks, or one for each, between commas. */
static size_t count_items(const char *list)
{
    size_t count = 1;
    for (; *list; list++)
        count += *list == ',';
    return count;
}

static const char *item_at(const char *list, size_t index, char item[ITEM_BYTES])
{
    for (; index > 0; index--)
        list += strcspn(list, ",") + 1;
    snprintf(item, ITEM_BYTES, "%.*s", (int)smaller(strcspn(list, ","), ITEM_BYTES), list);
    return item;
}

static bool item_for(const char *flag, const char *list, size_t rank, size_t ranks, char item[ITEM_BYTES])
{
    size_t count = count_items(list);
    item_at(list, rank < count ? rank : 0, item);
    return count == 1 || count == ranks ||
           failure("%s has %zu values for %zu rank%s", flag, count, ranks, ranks > 1 ? "s" : "");
}

size_t memory_limit_count(const struct model_flags *flags)
{
    return flags->memory_limits ? count_items(flags->memory_limits) : 0;
}

bool memory_limit_of(const struct model_flags *flags, size_t rank, size_t ranks, size_t *bytes)
{
    char item[ITEM_BYTES];
    int64_t limit = 0;
    bool ok = !flags->memory_limits || (item_for("--memory-limit", flags->memory_limits, rank, ranks, item) &&
                                        parse_bytes(item, &limit));
    *bytes = limit;
    return ok;
}

int settle_model_flags(const char *command, struct model_flags *flags)
{
    if (!flags->settings.model)
        return usage_error(command, "--model is required");
    bool has_lists = memory_limit_count(flags) > 1 || (flags->devices && count_items(flags->devices) > 1) ||
                     flags->settings.shares;
    if (has_lists && names_all_hosts(flags->ranks.hosts))
        return usage_error(command, "a value for each rank needs the hosts' names, since `all` may change");
    char item[ITEM_BYTES];
    for (size_t i = 0; flags->memory_limits && i < count_items(flags->memory_limits); i++)
        if (!parse_bytes(item_at(flags->memory_limits, i, item), &(int64_t){0}))
            return usage_error(command, "--memory-limit takes %s, or one for each rank, not '%s'",
                               error_message(), flags->memory_limits);
    flags->settings.threads = flags->threads;
    flags->settings.context_tokens = flags->context;
    flags->settings.step_tokens = flags->step_tokens;
    flags->settings.kv_bits = flags->kv_bits;
    flags->settings.max_image_tokens = flags->image_tokens;
    flags->settings.stages = flags->stages;
    if (flags->pipeline && flags->settings.split && strcmp(flags->settings.split, "tensor") == 0)
        return usage_error(command, "--pipeline contradicts --split tensor");
    if (flags->pipeline)
        flags->settings.split = "pipeline";
    for (size_t i = 0; flags->devices && i < count_items(flags->devices); i++)
        if (!device_check_name(item_at(flags->devices, i, item)))
            return usage_error(command, "--device: %s", error_message());
    return settle_speculation(flags) ? KEEP_GOING : usage_error(command, "%s", error_message());
}

int parse_model_flags(const struct usage *usage, struct model_flags *flags, int argc, char **argv)
{
    int status = parse_flags(usage, argc, argv);
    return status == KEEP_GOING ? settle_model_flags(usage->command, flags) : status;
}

bool read_prompt(const char *flag, struct buffer *text)
{
    return strcmp(flag, "-") == 0 ? file_read_text(flag, LARGEST_TEXT, text) : buffer_append_text(text, flag);
}

static void tell_news(const char *news)
{
    struct buffer line = {0};
    if (buffer_print(&line, "yoke: %s", news))
        log_line(line.data);
    buffer_free(&line);
}

/* The lower rank of each pair tells. */
static void announce_fallbacks(const yoke_group *group)
{
    int rank = yoke_group_rank(group);
    for (int peer = rank + 1; peer < yoke_group_size(group); peer++)
        if (strchr(yoke_group_link(group, peer), ';'))
            fprintf(stderr, "yoke: warning: rank %d reaches rank %d on %s by %s\n", rank, peer,
                    group_host(group, peer), yoke_group_link(group, peer));
}

/* A rank that did not start with all others has a place in the list of hosts that differs from its rank. */
static size_t find_place(const yoke_group *group, size_t *places)
{
    char *text = getenv(PLACE_VARIABLE);
    size_t place = text ? strtoul(text, &text, 10) : (size_t)yoke_group_rank(group);
    *places = text && *text ? strtoul(text + 1, NULL, 10) : (size_t)yoke_group_size(group);
    return place;
}

static bool find_own_settings(const struct model_flags *flags, const yoke_group *group,
                              yoke_load_settings *settings, char device[ITEM_BYTES])
{
    size_t places, place = find_place(group, &places);
    settings->device = flags->imagined ? "cpu" : flags->devices ? device : NULL;
    return flags->imagined ||
           (memory_limit_of(flags, place, places, &settings->memory_limit) &&
            (!flags->devices || item_for("--device", flags->devices, place, places, device)));
}

/* Figures that were taken across a fault would mislead. */
static size_t restarts_of(const struct model_flags *flags)
{
    return flags->metered ? 0 : flags->restarts;
}

static bool connect_recovery(const struct model_flags *flags, yoke_model *model)
{
    size_t places;
    find_place(api_group(model), &places);
    return recovery_connect(&model->recovery, rank_line_descriptor(),
                            (struct recovery_settings){restarts_of(flags), tell_news, (int)places,
                                                       names_all_hosts(flags->ranks.hosts),
                                                       flags->serving && !flags->routed});
}

static bool follow_leader(const struct model_flags *flags, yoke_model *model)
{
    struct watchdog *watchdog = heartbeat_watchdog(model->settings.heartbeat);
    watchdog->finishes_loading = restarts_of(flags) && rank_line_descriptor() >= 0;
    if (watchdog->finishes_loading &&
        !(model->standby = standby_open(group_job_env(api_group(model))->timeout, watchdog)))
        return false;
    return yoke_follow(model);
}

static yoke_model *open_model(const struct model_flags *flags, char device[ITEM_BYTES])
{
    yoke_group *group = yoke_group_join(NULL);
    yoke_load_settings settings = flags->settings;
    if (!group || find_own_settings(flags, group, &settings, device))
        return api_open(&settings, group);
    yoke_group_leave(group);
    return NULL;
}

static void print_warning(const char *text)
{
    fprintf(stderr, "yoke: warning: %s\n", text);
}

int run_model(const struct model_flags *flags, int argc, char **argv, model_work *work, void *context)
{
    struct rank_flags ranks = flags->ranks;
    ranks.waits_for_hosts = flags->serving && restarts_of(flags);
    int status = start_ranks(&ranks, argc, argv);
    if (status != KEEP_GOING)
        return status;
    char device[ITEM_BYTES];
    yoke_model *model = open_model(flags, device);
    if (model) {
        model->settings.metered = flags->metered;
        model->leader.plan_options.replan = flags->replan;
        model->settings.serving = flags->serving;
        model->settings.trusts_slices = flags->trusts_slices;
        model->settings.on_warning = print_warning;
        model->settings.speculation.always = flags->always_draft;
        model->settings.profile_events = flags->profile_events / yoke_rank_count(model);
        announce_fallbacks(api_group(model));
    }
    if (model && yoke_rank(model) == 0 && yoke_warning(model))
        print_warning(yoke_warning(model));
    bool ok = model && (yoke_rank(model) == 0 ? connect_recovery(flags, model) && work(model, context)
                                              : follow_leader(flags, model));
    status = ok ? EXIT_SUCCESS : report_failure();
    yoke_close(model);
    return status;
}

void print_speculation(size_t drafted, size_t accepted)
{
    if (drafted)
        fprintf(stderr, "Speculation: %zu of %zu draft tokens accepted (%.0f%%)\n", accepted, drafted,
                100 * (double)accepted / (double)drafted);
}

static bool is_ggml(const yoke_rank_report *report)
{
    return strncmp(report->device, "ggml", 4) == 0;
}

static void print_rank(int rank, const yoke_rank_report *report)
{
    fprintf(stderr, "Rank %d on %s (%s, %zu thread%s): ", rank, report->host, report->device, report->threads,
            report->threads == 1 ? "" : "s");
    if (report->layer_count)
        fprintf(stderr, "layers %zu-%zu", report->first_layer, report->first_layer + report->layer_count - 1);
    else
        fputs("no layers", stderr);
    if (report->experts)
        fprintf(stderr, " with %s experts", report->experts);
    fprintf(stderr, ", weights %.3f GB, KV cache %.3f GB, peak memory %.3f GB\n",
            (double)report->weight_bytes / 1e9, (double)report->cache_bytes / 1e9,
            (double)report->peak_bytes / 1e9);
    if (is_ggml(report))
        fprintf(stderr, "  its types add %.3f GB and an error of %.2g%% to the weights\n",
                (double)report->added_bytes / 1e9, 100 * report->weight_error);
    if (report->synchronisations)
        fprintf(stderr, "  a step waits for it %zu time%s\n", report->synchronisations,
                report->synchronisations == 1 ? "" : "s");
    if (report->fallbacks)
        fprintf(stderr, "  it left to the CPU: %s\n", report->fallbacks);
    if (report->remark)
        fprintf(stderr, "  %s\n", report->remark);
}

void announce_ranks(yoke_model *model)
{
    const yoke_rank_report *report;
    for (int rank = 0; rank < yoke_rank_count(model) && (report = yoke_report(model, rank)); rank++)
        print_rank(rank, report);
}

/* To the later ranks, with one line for neighbours that it reaches alike. */
static void print_links(int rank, int ranks, const char *const *links)
{
    for (int first = rank + 1, last; first < ranks; first = last + 1) {
        for (last = first; last + 1 < ranks && strcmp(links[last + 1], links[first]) == 0;)
            last++;
        if (last > first)
            fprintf(stderr, "  to ranks %d-%d: %s\n", first, last, links[first]);
        else
            fprintf(stderr, "  to rank %d: %s\n", first, links[first]);
    }
}

static json_t *json_of_rank(const yoke_rank_report *report, int ranks)
{
    json_t *links = json_new_array();
    for (int peer = 0; peer < ranks; peer++)
        json_array_append_new(links, json_of_text(report->links[peer]));
    return json_pack(
        "{s:s, s:s, s:I, s:I, s:I, s:I, s:I, s:f, s:s*, s:o, s:I, s:f, s:I, s:s*, s:s*, s:I, s:I}", "host",
        report->host, "device", report->device, "threads", (json_int_t)report->threads, "first_layer",
        (json_int_t)report->first_layer, "layers", (json_int_t)report->layer_count, "weights_bytes",
        (json_int_t)report->weight_bytes, "cache_bytes", (json_int_t)report->cache_bytes, "peak_memory",
        (double)report->peak_bytes / 1e9, "experts", report->experts, "links", links, "added_bytes",
        (json_int_t)report->added_bytes, "weight_error", report->weight_error, "synchronisations",
        (json_int_t)report->synchronisations, "fallbacks", report->fallbacks, "remark", report->remark,
        "total_synchronisations", (json_int_t)report->total_synchronisations, "expired_waits",
        (json_int_t)report->expired_waits);
}

bool finish_result(yoke_model *model, json_t *result, bool as_json)
{
    json_t *ranks = json_new_array();
    size_t peak = 0;
    bool ok = true;
    for (int rank = 0; ok && rank < yoke_rank_count(model); rank++) {
        const yoke_rank_report *report = yoke_report(model, rank);
        if (!(ok = report))
            break;
        peak = larger(peak, report->peak_bytes);
        json_array_append_new(ranks, json_of_rank(report, yoke_rank_count(model)));
        if (as_json)
            continue;
        print_rank(rank, report);
        print_links(rank, yoke_rank_count(model), report->links);
    }
    json_object_set_new(result, "peak_memory", json_real((double)peak / 1e9));
    json_object_set_new(result, "random_weights", json_boolean(model->settings.random));
    json_object_set_new(result, "ranks", ranks);
    if (ok && as_json)
        return print_json(result);
    if (ok && model->settings.random)
        fputs("The weights were random.\n", stderr);
    json_decref(result);
    return ok;
}
