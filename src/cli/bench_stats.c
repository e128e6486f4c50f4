#include "cli/bench_stats.h"

#include <math.h>
#include <stdio.h>

#include "base/json.h"

static double amount(const struct readings *readings, size_t rank, const char *key, enum resource resource)
{
    return json_number_value(json_array_get(reading_of(readings, rank, key), resource));
}

static bool add_time(json_t *times, const char *name, double seconds, double calls)
{
    const json_t *earlier = name ? json_member(times, name) : NULL;
    json_t *sum = json_pack("{s:f, s:I}", "seconds", json_number(earlier, "seconds") + fmax(seconds, 0),
                            "calls", (json_int_t)(json_number(earlier, "calls") + calls));
    return json_object_set_new(times, name, sum) == 0 || failure("cannot add up a rank's profile");
}

/* The times do not overlap, and come to the phase's. */
static bool add_times(json_t *times, const json_t *kinds, double seconds, const char *idle)
{
    const json_t *layers = json_array_get(kinds, ACTIVITY_LAYERS);
    double unexplained = json_number(layers, "seconds");
    seconds -= unexplained;
    for (size_t i = 0; i < json_array_size(kinds); i++) {
        const json_t *kind = json_array_get(kinds, i);
        if (i == ACTIVITY_LAYERS || i == ACTIVITY_CARRYING || !json_number(kind, "calls"))
            continue;
        *(i < ACTIVITY_EXCHANGE ? &seconds : &unexplained) -= json_number(kind, "seconds");
        if (!add_time(times, json_text(kind, "name"), json_number(kind, "seconds"),
                      json_number(kind, "calls")))
            return false;
    }
    return add_time(times, "between operations", unexplained, json_number(layers, "calls")) &&
           add_time(times, idle, seconds, json_number(layers, "calls"));
}

bool bench_stats_add(struct bench_stats *account, const struct bench_phase *phase, size_t tokens)
{
    const struct readings *before = &phase->before, *after = &phase->after;
    account->seconds += phase->end - phase->start;
    account->tokens += (double)tokens;
    account->ranks = phase_ranks(phase);
    for (size_t rank = 0; rank < account->ranks; rank++) {
        for (enum resource resource = 0; resource < RESOURCES; resource++)
            account->of[rank].work[resource] +=
                amount(after, rank, "effort", resource) - amount(before, rank, "effort", resource);
        account->of[rank].joules += json_number(reading_of(after, rank, "energy"), "joules") -
                                    json_number(reading_of(before, rank, "energy"), "joules");
        account->of[rank].metered_seconds += json_number_value(reading_of(after, rank, "clock")) -
                                             json_number_value(reading_of(before, rank, "clock"));
        const json_t *kinds = json_member(reading_of(after, rank, "profile"), "kinds");
        if (kinds && !account->of[rank].times)
            account->of[rank].times = json_new_object();
        if (kinds && !add_times(account->of[rank].times, kinds, phase->end - phase->start,
                                account->ranks > 1 ? "waiting" : "between steps"))
            return false;
    }
    return true;
}

void bench_stats_free(struct bench_stats *account)
{
    for (size_t rank = 0; rank < account->ranks; rank++)
        json_decref(account->of[rank].times);
}

double bench_stats_per_token(const struct bench_stats *account, enum resource resource)
{
    double sum = 0;
    for (size_t rank = 0; rank < account->ranks; rank++)
        sum += account->of[rank].work[resource];
    return account->tokens ? sum / account->tokens : 0;
}

double limit_of_ranks(const struct readings *readings, enum resource resource)
{
    double sum = 0;
    for (size_t rank = 0; rank < json_array_size(readings->reports); rank++) {
        if (!amount(readings, rank, "limits", FLOAT_PRODUCTS)) /* a GPU's are not measured */
            return 0;
        sum += amount(readings, rank, "limits", resource);
    }
    return sum;
}

double bench_stats_watts(const struct bench_stats *account)
{
    double watts = 0;
    for (size_t rank = 0; rank < account->ranks; rank++)
        watts += account->of[rank].joules ? account->of[rank].joules / account->of[rank].metered_seconds : 0;
    return watts;
}

json_t *bench_stats_profile(const struct bench_stats *account)
{
    json_t *ranks = json_new_array();
    for (size_t rank = 0; rank < account->ranks; rank++)
        json_array_append(ranks, account->of[rank].times);
    return json_pack("{s:f, s:I, s:o}", "seconds", account->seconds, "tokens", (json_int_t)account->tokens,
                     "ranks", ranks);
}

/* Removes the longest time. */
static void print_longest(const struct bench_stats *account, json_t *times)
{
    const char *name, *longest = NULL;
    json_t *time;
    json_object_foreach(times, name, time)
    {
        if (!longest || json_number(time, "seconds") > json_number(json_member(times, longest), "seconds"))
            longest = name;
    }
    time = json_member(times, longest);
    double seconds = json_number(time, "seconds"), calls = json_number(time, "calls");
    fprintf(stderr, "  %-40s %6.1f%% %12.2f %9.0f %12.2f\n", longest, 100 * seconds / account->seconds,
            1e6 * seconds / account->tokens, calls, 1e6 * seconds / fmax(calls, 1));
    json_object_del(times, longest);
}

void bench_stats_print_profile(const struct bench_stats *account, const char *name, const yoke_group *group)
{
    for (size_t rank = 0; rank < account->ranks; rank++) {
        fprintf(stderr, "Profile of the %s, rank %zu on %s: %.0f tokens in %.3f s\n", name, rank,
                group_host(group, (int)rank), account->tokens, account->seconds);
        fprintf(stderr, "  %-40s %7s %12s %9s %12s\n", "", "share", "us a token", "calls", "us a call");
        json_t *left = json_copy(account->of[rank].times);
        while (json_object_size(left))
            print_longest(account, left);
        json_decref(left);
    }
}
