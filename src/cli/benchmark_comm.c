#include "cli/benchmark_comm.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/median.h"
#include "base/memory.h"
#include "base/system.h"
#include "cli/output.h"
#include "cli/ranks.h"
#include "comm/group.h"

enum { BATCHES = 7 };

static const double BATCH_SECONDS = 0.02;

struct comm_benchmark {
    int64_t smallest, largest, peer;
    bool json;
    yoke_group *group;
    int rank;
    float *in, *out; /* `largest` bytes each */
};

typedef bool timed_call(const struct comm_benchmark *self, size_t size);

static bool round_trip(const struct comm_benchmark *self, size_t size)
{
    if (self->rank == 0)
        return yoke_group_send(self->group, self->in, size, (int)self->peer) &&
               yoke_group_receive(self->group, self->out, size, (int)self->peer);
    return self->rank != self->peer || (yoke_group_receive(self->group, self->out, size, 0) &&
                                        yoke_group_send(self->group, self->out, size, 0));
}

static bool all_sum(const struct comm_benchmark *self, size_t size)
{
    return yoke_group_all_sum(self->group, self->in, self->out, size / sizeof(float), YOKE_F32);
}

/* Every rank gets rank 0's time, so that they all repeat alike. */
static bool time_batch(const struct comm_benchmark *self, timed_call *call, size_t size, size_t repeats,
                       double *seconds)
{
    bool ok = yoke_group_barrier(self->group);
    double start = clock_now();
    for (size_t i = 0; ok && i < repeats; i++)
        ok = call(self, size);
    *seconds = clock_now() - start;
    return ok && yoke_group_broadcast(self->group, seconds, sizeof *seconds, 0);
}

/* Finding how many calls fill a batch is also the warm-up. */
static bool time_call(const struct comm_benchmark *self, timed_call *call, size_t size, double *seconds)
{
    double batches[BATCHES] = {0};
    size_t repeats = 0;
    bool ok = true;
    while (ok && batches[0] < BATCH_SECONDS)
        ok = time_batch(self, call, size, repeats = 2 * repeats + 1, &batches[0]);
    for (int i = 0; ok && i < BATCHES; i++)
        ok = time_batch(self, call, size, repeats, &batches[i]);
    *seconds = median(batches, BATCHES) / (double)repeats;
    return ok;
}

static bool measure_size(const struct comm_benchmark *self, size_t size, json_t *rows)
{
    double trip, sum;
    if (!time_call(self, round_trip, size, &trip) || !time_call(self, all_sum, size, &sum))
        return false;
    double message = trip / 2, gigabytes = (double)size / 1e9;
    if (self->rank == 0 && !self->json) {
        printf("%10zu %12.1f %12.3f %12.1f %12.3f\n", size, message * 1e6, gigabytes / message, sum * 1e6,
               gigabytes / sum);
        fflush(stdout);
    }
    json_t *row = json_pack("{s:I, s:f, s:f, s:f, s:f}", "bytes", (json_int_t)size, "message_us",
                            message * 1e6, "message_gb_s", gigabytes / message, "all_sum_us", sum * 1e6,
                            "all_sum_gb_s", gigabytes / sum);
    return json_array_append_new(rows, row) == 0 || failure("out of memory");
}

static bool measure(struct comm_benchmark *self)
{
    int ranks = yoke_group_size(self->group);
    if (ranks == 1)
        return failure("--comm needs two ranks or more; add --ranks, --hosts or --hostfile");
    if (self->peer >= ranks)
        return failure("--peer is %d, but the job has ranks 0 to %d", (int)self->peer, ranks - 1);
    if (!(self->in = allocate(self->largest, 1)) || !(self->out = allocate(self->largest, 1)))
        return false;
    /* Untouched pages would all be one page, which never leaves the cache. */
    for (size_t i = 0; i < self->largest / sizeof(float); i++)
        self->in[i] = (float)(i % 1000);
    self->rank = yoke_group_rank(self->group);
    json_t *links = json_new_array(), *rows = json_new_array();
    for (int peer = 1; self->rank == 0 && peer < ranks; peer++) {
        const char *host = group_host(self->group, peer), *link = yoke_group_link(self->group, peer);
        json_array_append_new(links, json_pack("{s:i, s:s, s:s}", "rank", peer, "host", host, "link", link));
        fprintf(stderr, "Rank 0 to rank %d on %s: %s\n", peer, host, link);
    }
    if (self->rank == 0 && !self->json)
        printf("%10s %12s %12s %12s %12s\n", "Bytes", "Message, us", "GB/s", "All-sum, us", "GB/s");
    bool ok = true;
    for (int64_t size = self->smallest; ok && size <= self->largest; size *= 4)
        ok = measure_size(self, size, rows);
    if (ok && self->rank == 0 && self->json)
        ok = print_json(json_pack("{s:i, s:O, s:O}", "ranks", ranks, "links", links, "sizes", rows));
    json_decref(links);
    json_decref(rows);
    return ok;
}

int benchmark_comm(int argc, char **argv)
{
    struct comm_benchmark self = {.smallest = 4, .largest = 64 << 20, .peer = 1};
    struct rank_flags ranks;
    bool comm;
    const struct flag own[] = {
        {"--comm", NULL, "Time the links between ranks instead of a model", .on = &comm},
        {"--smallest", "SIZE", "The first size; each next is four times the last (default 4)",
         .bytes = &self.smallest},
        {"--largest", "SIZE", "The size not to go beyond (default 64MiB)", .bytes = &self.largest},
        {"--peer", "N", "The rank that trades messages with rank 0 (default 1)", .integer = &self.peer,
         .least = 1, .most = GROUP_MOST_RANKS - 1},
        {"--json", NULL, "Print one object with the links and each size's figures", .on = &self.json},
        {0},
    };
    const struct flag *tables[] = {own, rank_flags_table(&ranks), NULL};
    const struct usage usage = {"benchmark", "--comm --ranks N|--hosts A,B|--hostfile FILE [flags]",
                                "Times a message, as half a round trip, and an all-reduce of F32 over all "
                                "ranks. Times are\nmedians, and GB/s is the size over the time.\n",
                                tables, NULL};
    int status = parse_flags(&usage, argc, argv);
    if (status != KEEP_GOING)
        return status;
    if (self.smallest < 4 || self.smallest % 4 || self.smallest > self.largest ||
        self.largest > GROUP_LARGEST_MESSAGE)
        return usage_error(
            "benchmark", "--smallest must be a multiple of 4 from 4 up to --largest, which is at most 1GiB");
    if ((status = start_ranks(&ranks, argc, argv)) != KEEP_GOING)
        return status;
    status = (self.group = yoke_group_join(NULL)) && measure(&self) ? EXIT_SUCCESS : report_failure();
    yoke_group_leave(self.group);
    free(self.in);
    free(self.out);
    return status;
}
