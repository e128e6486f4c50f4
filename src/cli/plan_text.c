#include "cli/plan_text.h"

#include <math.h>
#include <stdio.h>

#include "base/json.h"
#include "base/memory.h"

struct phrase {
    char text[64];
};

/* To three digits, but never with an exponent. */
static struct phrase figure(double value, const char *unit)
{
    struct phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%.*f%s", (value < 99.95) + (value < 9.995) + (value < 0.9995),
             value, unit);
    return phrase;
}

static struct phrase gigabytes(const json_t *object, const char *key)
{
    return figure(json_number(object, key) / 1e9, " GB");
}

static struct phrase split_of(const json_t *plan)
{
    struct phrase phrase;
    const char *experts = json_text(plan, "experts");
    int size =
        json_text_is(plan, "split", "tensor") && json_number(plan, "stages") > 1
            ? snprintf(phrase.text, sizeof phrase.text, "%.0f tensor stages", json_number(plan, "stages"))
            : snprintf(phrase.text, sizeof phrase.text, "%s", json_text(plan, "split"));
    if (experts)
        snprintf(phrase.text + size, sizeof phrase.text - size, ", %s experts", experts);
    return phrase;
}

/* All are rounded alike, so that a row adds up as it is printed. */
static const double MEMORY_UNIT = 1e7;

static struct phrase memory_cell(double bytes)
{
    struct phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%.2f GB", round(bytes / MEMORY_UNIT) * MEMORY_UNIT / 1e9);
    return phrase;
}

static void print_ranks(const json_t *ranks)
{
    static const char row[] = "%4s  %-18s %7s %6s %10s %10s %10s %10s %10s %10s\n";
    printf(row, "Rank", "Machine", "Layers", "Share", "Weights", "Cache", "Scratch", "Padding", "In all",
           "May use");
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        char index[24], layers[48] = "none", share[24];
        double first = json_number(rank, "first_layer"), count = json_number(rank, "layers");
        snprintf(index, sizeof index, "%zu", i);
        snprintf(share, sizeof share, "%.0f%%", 100 * json_number(rank, "share"));
        if (count)
            snprintf(layers, sizeof layers, "%.0f-%.0f", first, first + count - 1);
        double parts[] = {json_number(rank, "weights_bytes"), json_number(rank, "cache_bytes"),
                          json_number(rank, "scratch_bytes"),
                          json_number(rank, "device_memory_bytes") - json_number(rank, "memory_bytes")},
               sum = 0;
        struct phrase cells[COUNT_OF(parts)];
        for (size_t part = 0; part < COUNT_OF(parts); part++) {
            sum += round(parts[part] / MEMORY_UNIT) * MEMORY_UNIT;
            cells[part] = memory_cell(parts[part]);
        }
        printf(row, index, json_text(rank, "host"), layers, share, cells[0].text, cells[1].text,
               cells[2].text, cells[3].text, memory_cell(sum).text,
               memory_cell(json_number(rank, "limit_bytes")).text);
    }
    double added = 0, error = 0, waits = 0;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        added += json_number(rank, "device_memory_bytes") - json_number(rank, "memory_bytes");
        error = fmax(error, json_number(rank, "weight_error"));
        waits = fmax(waits, json_number(rank, "synchronisations"));
    }
    if (added)
        printf("\nPadding is what the GPUs' layouts and types add to the weights.\n");
    if (error)
        printf("Those add an error of about %.2g%% to the weights.\n", 100 * error);
    if (waits)
        printf("%sHost waits for a GPU, a token and rank: up to %.0f.\n", added ? "" : "\n", waits);
}

static const char SPLIT_ROW[] = "%-2s%-34s %12s %9s %9s %16s  %s\n";

static void print_split(const char *mark, const json_t *plan)
{
    char longest[24];
    snprintf(longest, sizeof longest, "%.0f", json_number(plan, "longest_context"));
    if (!json_is_true(json_member(plan, "fits")))
        printf("%-2s%-34s %s too large\n", mark, split_of(plan).text, gigabytes(plan, "missing_bytes").text);
    else
        printf(SPLIT_ROW, mark, split_of(plan).text, figure(json_number(plan, "ttft_s"), " s").text,
               figure(json_number(plan, "generation_tps"), "").text,
               json_member(plan, "generation_joules_per_token")
                   ? figure(json_number(plan, "generation_joules_per_token"), "").text
                   : "unknown",
               longest, json_text(plan, "bottleneck"));
}

static void print_fewer(const json_t *fewer)
{
    const json_t *ranks = json_member(fewer, "ranks");
    printf("\nFewer machines decode faster: rank%s", json_array_size(ranks) > 1 ? "s" : "");
    for (size_t i = 0; i < json_array_size(ranks); i++)
        printf("%s %.0f", i ? "," : "", json_number_value(json_array_get(ranks, i)));
    printf(" alone should give %s tokens/s, and the first token after %s.\n",
           figure(json_number(fewer, "generation_tps"), "").text,
           figure(json_number(fewer, "ttft_s"), " s").text);
}

static void print_remedies(const json_t *plan)
{
    const json_t *remedies = json_member(plan, "remedies");
    printf("\nIt does not fit, by %s.%s\n", gigabytes(plan, "missing_bytes").text,
           json_array_size(remedies) ? " It would with any one of these:" : "");
    for (size_t i = 0; i < json_array_size(remedies); i++)
        printf("  %s\n", json_string_value(json_array_get(remedies, i)));
}

void print_plan(const json_t *plan)
{
    const json_t *others = json_member(plan, "other_splits");
    printf("%s of weights, by the %s, with a context of %.0f tokens:\n\n",
           gigabytes(plan, "weights_bytes").text,
           json_is_true(json_member(plan, "from_headers")) ? "tensors' headers" : "config alone",
           json_number(plan, "context"));
    print_ranks(json_member(plan, "ranks"));
    if (json_member(plan, "vision_tower"))
        printf(
            "\nRank 0 holds the vision tower, of %s, and keeps %s free for it. --text-only leaves it out.\n",
            gigabytes(json_member(plan, "vision_tower"), "weights_bytes").text,
            gigabytes(json_member(plan, "vision_tower"), "reserved_bytes").text);
    if (json_number(plan, "table_bytes"))
        printf("\nAnother %s of n-gram tables stay on disk.\n", gigabytes(plan, "table_bytes").text);
    if (!json_is_true(json_member(plan, "fits"))) {
        print_remedies(plan);
        return;
    }
    printf("\nEstimates for a prompt of that length, from %s:\n\n",
           json_is_true(json_member(plan, "measured_machines")) ? "a short timing of the machines"
                                                                : "the machines' descriptions");
    printf(SPLIT_ROW, "", "Split", "First token", "Tokens/s", "J/token", "Longest context",
           "Decoding is bound by");
    print_split("*", plan);
    for (size_t i = 0; i < json_array_size(others); i++)
        print_split("", json_array_get(others, i));
    if (json_member(plan, "fewer_machines"))
        print_fewer(json_member(plan, "fewer_machines"));
}
