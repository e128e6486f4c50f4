/* One rank's check of every call of yoke/comm.h, against arithmetic done here. It suits any launcher, backend
 * and number of ranks:
 *
 *     tool_conformance [--largest BYTES] [--type-step N] [--seed N] [--backend NAME]
 *
 * A type step of N reduces only every Nth type, for slow hosts. It prints its link to each peer and then
 * "rank R of N passed", or exits with 1. */
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "yoke/comm.h"

/* Data repeats after a prime number of items, which makes large checks quick and still shows a misplaced
 * chunk. */
enum { PERIOD = 4099, WIDEST = 8, LARGEST_OF_EVERY_TYPE = 3 << 20, GUARD = 0xa5 };

static const struct format {
    size_t size;
    int exponent_bits; /* 0 for integers */
    bool is_signed;
} FORMATS[] = {
    [YOKE_F16] = {2, 5, true},  [YOKE_BF16] = {2, 8, true}, [YOKE_F32] = {4, 8, true},
    [YOKE_F64] = {8, 11, true}, [YOKE_I8] = {1, 0, true},   [YOKE_I16] = {2, 0, true},
    [YOKE_I32] = {4, 0, true},  [YOKE_I64] = {8, 0, true},  [YOKE_U8] = {1, 0, false},
    [YOKE_U16] = {2, 0, false}, [YOKE_U32] = {4, 0, false}, [YOKE_U64] = {8, 0, false},
};

enum operation { SUM, MAX, MIN, SUM_SCATTER, OPERATIONS };

/* A run of checks on one group. All its ranks draw the same numbers. */
struct trial {
    yoke_group *group;
    int rank, size;
    uint64_t state;
    char doing[100];
};

static size_t largest = 4 << 20;

static void require(const struct trial *trial, bool ok, const char *problem)
{
    if (!ok) {
        fprintf(stderr, "rank %d of %d, %s: %s\n", trial->rank, trial->size, trial->doing,
                problem ? problem : yoke_error());
        _exit(EXIT_FAILURE);
    }
}

static uint64_t mix(uint64_t x)
{
    x = (x + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    return x ^ x >> 31;
}

static uint64_t draw(struct trial *trial)
{
    return trial->state = mix(trial->state);
}

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Items are handled as the low bits of a uint64_t. */
static int mantissa_bits(struct format format)
{
    return (int)format.size * 8 - 1 - format.exponent_bits;
}

static double decode(struct format format, uint64_t bits)
{
    int digits = mantissa_bits(format), top = (1 << format.exponent_bits) - 1;
    int exponent = (int)(bits >> digits) & top;
    double unit = ldexp(1, digits), mantissa = (double)(bits & ((uint64_t)unit - 1));
    double magnitude = exponent == top ? (mantissa ? NAN : INFINITY)
                       : exponent      ? ldexp(unit + mantissa, exponent - top / 2 - digits)
                                       : ldexp(mantissa, 1 - top / 2 - digits);
    return bits >> (format.size * 8 - 1) & 1 ? -magnitude : magnitude;
}

static uint64_t encode(struct format format, double value)
{
    int digits = mantissa_bits(format), top = (1 << format.exponent_bits) - 1;
    uint64_t sign = (uint64_t)(signbit(value) != 0) << (format.size * 8 - 1),
             infinity = (uint64_t)top << digits;
    if (!isfinite(value))
        return sign | infinity | (isnan(value) != 0);
    int exponent = value != 0 && ilogb(value) > 1 - top / 2 ? ilogb(value) : 1 - top / 2;
    uint64_t bits = ((uint64_t)(exponent + top / 2 - 1) << digits) +
                    (uint64_t)rint(ldexp(fabs(value), digits - exponent));
    return sign | (bits < infinity ? bits : infinity);
}

/* Most floats are of like size, so that the order of a sum shows. Some are tiny, huge, infinite or NaN. */
static uint64_t item_of(struct format format, uint64_t seed, int rank, size_t index)
{
    uint64_t column = mix(seed + index), bits = mix(column + rank), choice = mix(bits);
    if (format.exponent_bits) {
        uint64_t top = (1 << format.exponent_bits) - 1, near = choice % 4;
        uint64_t exponent = column % 16 == 0 ? near : column % 16 == 1 ? top - near : top / 2 + near;
        bits = (bits & ~(top << mantissa_bits(format))) | exponent << mantissa_bits(format);
        if (exponent == top && choice & 4)
            bits &= UINT64_MAX << mantissa_bits(format);
    }
    return bits & UINT64_MAX >> (64 - format.size * 8);
}

static uint64_t reduce(struct format format, enum operation operation, uint64_t a, uint64_t b)
{
    bool sum = operation == SUM || operation == SUM_SCATTER;
    if (!format.exponent_bits) {
        uint64_t flip = (uint64_t)format.is_signed << (format.size * 8 - 1);
        return sum ? a + b : ((a ^ flip) > (b ^ flip)) == (operation == MAX) ? a : b;
    }
    double x = decode(format, a), y = decode(format, b);
    if (sum || isnan(x) || isnan(y))
        return encode(format, x + y);
    return x == y || (x > y) == (operation == MAX) ? a : b;
}

/* One more byte follows, which nothing may change. */
static char *guarded(const struct trial *trial, size_t size)
{
    char *data = malloc(size + 1);
    require(trial, data, "out of memory");
    memset(data, GUARD, size + 1);
    return data;
}

static void release(const struct trial *trial, char *data, size_t size)
{
    require(trial, (uint8_t)data[size] == GUARD, "it wrote past the end");
    free(data);
}

static void fill(char *data, size_t count, struct format format, uint64_t seed, int rank)
{
    for (size_t i = 0; i < least(count, PERIOD); i++)
        memcpy(data + i * format.size, &(uint64_t){item_of(format, seed, rank, i)}, format.size);
    for (size_t i = PERIOD; i < count; i += PERIOD)
        memcpy(data + i * format.size, data, least(PERIOD, count - i) * format.size);
}

/* `data` should reduce the items of ranks `from` to `to`, starting at item `first`. Any NaN matches a NaN.
 */
static void verify(const struct trial *trial, const char *data, size_t count, struct format format,
                   uint64_t seed, enum operation operation, int from, int to, size_t first)
{
    for (size_t i = 0; i < least(count, PERIOD); i++) {
        size_t index = (first + i) % PERIOD;
        uint64_t expected = item_of(format, seed, from, index), found = 0;
        for (int rank = from + 1; rank <= to; rank++)
            expected = reduce(format, operation, expected, item_of(format, seed, rank, index));
        memcpy(&found, data + i * format.size, format.size);
        bool both_nan =
            format.exponent_bits && isnan(decode(format, expected)) && isnan(decode(format, found));
        require(trial, both_nan || memcmp(&found, &expected, format.size) == 0, "an item is wrong");
    }
    if (count > PERIOD)
        require(trial, memcmp(data, data + PERIOD * format.size, (count - PERIOD) * format.size) == 0,
                "a later item is wrong");
}

static void verify_bytes(const struct trial *trial, const char *data, size_t size, uint64_t seed, int rank)
{
    verify(trial, data, size, FORMATS[YOKE_U8], seed, SUM, rank, rank, 0);
}

static void check_combining(struct trial *trial, enum operation operation, yoke_type type, size_t bytes,
                            bool in_place)
{
    static bool (*const CALLS[])(yoke_group *, const void *, void *, size_t, yoke_type) = {
        yoke_group_all_sum, yoke_group_all_max, yoke_group_all_min, yoke_group_sum_scatter};
    static const char *const NAMES[] = {"all_sum", "all_max", "all_min", "sum_scatter"};
    struct format format = FORMATS[type];
    size_t blocks = operation == SUM_SCATTER ? trial->size : 1,
           count = (bytes / format.size + blocks - 1) / blocks;
    size_t size = count * format.size, first = operation == SUM_SCATTER ? trial->rank * count : 0;
    snprintf(trial->doing, sizeof trial->doing, "%s of %zu items of type %d", NAMES[operation], count, type);
    uint64_t seed = draw(trial);
    char *in = guarded(trial, blocks * size);
    char *out = !in_place ? guarded(trial, size) : seed & 1 ? in : in + first * format.size;
    fill(in, blocks * count, format, seed, trial->rank);
    require(trial, CALLS[operation](trial->group, count ? in : NULL, count ? out : NULL, count, type), NULL);
    verify(trial, out, count, format, seed, operation, 0, trial->size - 1, first);
    if (!in_place) {
        verify(trial, in, blocks * count, format, seed, SUM, trial->rank, trial->rank, 0);
        release(trial, out, size);
    }
    release(trial, in, blocks * size);
}

static void check_gather(struct trial *trial, size_t bytes, bool in_place)
{
    size_t size = (bytes + trial->size - 1) / trial->size;
    snprintf(trial->doing, sizeof trial->doing, "all_gather of %zu bytes", size);
    uint64_t seed = draw(trial);
    char *out = guarded(trial, trial->size * size),
         *in = in_place ? out + trial->rank * size : guarded(trial, size);
    fill(in, size, FORMATS[YOKE_U8], seed, trial->rank);
    require(trial, yoke_group_all_gather(trial->group, size ? in : NULL, size ? out : NULL, size), NULL);
    for (int rank = 0; rank < trial->size; rank++)
        verify_bytes(trial, out + rank * size, size, seed, rank);
    if (!in_place)
        release(trial, in, size);
    release(trial, out, trial->size * size);
}

static void check_broadcast(struct trial *trial, size_t size)
{
    uint64_t seed = draw(trial);
    int root = (int)(seed % trial->size);
    snprintf(trial->doing, sizeof trial->doing, "broadcast of %zu bytes from rank %d", size, root);
    char *data = guarded(trial, size);
    fill(data, size, FORMATS[YOKE_U8], seed, trial->rank);
    require(trial, yoke_group_broadcast(trial->group, size ? data : NULL, size, root), NULL);
    verify_bytes(trial, data, size, seed, root);
    release(trial, data, size);
}

/* Each of the first `senders` ranks sends to the one `distance` further on. A barrier overtakes the messages.
 */
static void check_messages(struct trial *trial, size_t size, int distance, int senders)
{
    snprintf(trial->doing, sizeof trial->doing, "a message of %zu bytes", size);
    uint64_t seed = draw(trial);
    int to = (trial->rank + distance) % trial->size,
        from = (trial->rank + trial->size - distance) % trial->size;
    char *data = guarded(trial, size);
    fill(data, size, FORMATS[YOKE_U8], seed, trial->rank);
    if (trial->rank < senders)
        require(trial,
                yoke_group_send(trial->group, size ? data : NULL, size, to) &&
                    yoke_group_send(trial->group, &seed, sizeof seed, to),
                NULL);
    memset(data, 0, size);
    require(trial, yoke_group_barrier(trial->group), NULL);
    if (from < senders) {
        uint64_t second = 0;
        require(trial,
                yoke_group_receive(trial->group, size ? data : NULL, size, from) &&
                    yoke_group_receive(trial->group, &second, sizeof second, from),
                NULL);
        verify_bytes(trial, data, size, seed, from);
        require(trial, second == seed, "the next message is wrong");
    }
    release(trial, data, size);
}

/* Nothing, one item, and a size drawn from each range up to `limit`. */
static void check_sizes(struct trial *trial, size_t limit, int type_step)
{
    static const size_t ENDS[] = {0, WIDEST, 2000, 100 << 10, LARGEST_OF_EVERY_TYPE};
    for (size_t i = 0; i < sizeof ENDS / sizeof *ENDS && (i == 0 || ENDS[i - 1] < limit); i++) {
        size_t end = least(ENDS[i], limit), start = i < 2 ? end : ENDS[i - 1];
        for (int type = YOKE_F16; type <= YOKE_U64; type += type_step) {
            for (enum operation operation = SUM; operation < OPERATIONS; operation++) {
                size_t bytes = i == 1 ? FORMATS[type].size : start + draw(trial) % (end - start + 1);
                check_combining(trial, operation, type, bytes, draw(trial) & 1);
            }
        }
        for (int in_place = 0; in_place < 2; in_place++) {
            check_gather(trial, start + draw(trial) % (end - start + 1), in_place);
            check_broadcast(trial, start + draw(trial) % (end - start + 1));
        }
        for (int distance = 1; distance < trial->size; distance++)
            check_messages(trial, start + draw(trial) % (end - start + 1), distance, trial->size);
    }
}

static struct trial trial_of(yoke_group *group, uint64_t seed)
{
    require(&(struct trial){.doing = "making a group"}, group, NULL);
    return (struct trial){group, yoke_group_rank(group), yoke_group_size(group), seed, "starting"};
}

static void *check_part(void *trial)
{
    check_sizes(trial, least(largest, 600 << 10), YOKE_U64 / 2);
    return NULL;
}

/* Odd and even ranks in reverse order, and a copy of the whole, each at work in its own thread. */
static void check_splits(struct trial *whole)
{
    uint64_t seed = draw(whole);
    struct trial half = trial_of(yoke_group_split(whole->group, -(whole->rank % 2), -whole->rank), seed);
    struct trial copy = trial_of(yoke_group_split(whole->group, 7, 0), seed + 1);
    require(&half, half.size == (whole->size + 1 - whole->rank % 2) / 2, "the size is wrong");
    require(&half, half.rank == (whole->size - 1 - whole->rank) / 2, "the rank is wrong");
    require(&copy, copy.rank == whole->rank && copy.size == whole->size, "the copy differs");
    pthread_t thread;
    require(&copy, pthread_create(&thread, NULL, check_part, &copy) == 0, "cannot start a thread");
    check_part(&half);
    struct trial single = trial_of(yoke_group_split(half.group, half.rank, 0), seed + 2);
    yoke_group_leave(half.group);
    require(&single, single.size == 1, "the size is wrong");
    check_part(&single);
    yoke_group_leave(single.group);
    pthread_join(thread, NULL);
    yoke_group_leave(copy.group);
}

static size_t peak_megabytes(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
    return usage.ru_maxrss >> 20;
#else
    return usage.ru_maxrss >> 10;
#endif
}

int main(int argc, char **argv)
{
    const char *backend = NULL;
    uint64_t seed = 1;
    int type_step = 1;
    for (int i = 1; i < argc; i += 2) {
        if (i + 1 < argc && strcmp(argv[i], "--largest") == 0) {
            largest = strtoull(argv[i + 1], NULL, 10);
        } else if (i + 1 < argc && strcmp(argv[i], "--type-step") == 0 && strtol(argv[i + 1], NULL, 10) > 0) {
            type_step = (int)strtol(argv[i + 1], NULL, 10);
        } else if (i + 1 < argc && strcmp(argv[i], "--seed") == 0) {
            seed = strtoull(argv[i + 1], NULL, 10);
        } else if (i + 1 < argc && strcmp(argv[i], "--backend") == 0) {
            backend = argv[i + 1];
        } else {
            fputs("usage: tool_conformance [--largest BYTES] [--type-step N] [--seed N] [--backend NAME]\n",
                  stderr);
            return 2;
        }
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct trial whole = trial_of(yoke_group_join(backend), seed);
    for (int peer = 0; peer < whole.size; peer++)
        if (peer != whole.rank)
            printf("rank %d to rank %d: %s\n", whole.rank, peer, yoke_group_link(whole.group, peer));
    size_t before = peak_megabytes();
    check_combining(&whole, SUM, YOKE_F32, largest, true);
    check_combining(&whole, SUM_SCATTER, YOKE_BF16, largest, true);
    check_gather(&whole, largest, true);
    check_broadcast(&whole, largest);
    size_t peak = peak_megabytes();
    if (whole.size > 1)
        check_messages(&whole, largest, whole.size / 2, 1);
    check_sizes(&whole, largest, type_step);
    check_splits(&whole);
    require(&whole, yoke_group_barrier(whole.group), NULL);
    yoke_group_leave(whole.group);
    printf("rank %d of %d passed; its largest collectives raised its peak from %zu to %zu MiB\n", whole.rank,
           whole.size, before, peak);
    return EXIT_SUCCESS;
}
