/* One rank of a job, which acts out the scene named by its first argument. */
#include <limits.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "base/system.h"
#include "comm/group.h"

enum { SENDERS = 3, MESSAGES = 40, LARGE = 24 << 20 };

static yoke_group *group;
static int rank, size;
static struct buffer message;
static bool streaming; /* on one thread, which can so leave the group when it fails */

static void require(bool ok)
{
    if (!ok) {
        fprintf(stderr, "rank %d: %s\n", rank, error_message());
        if (streaming)
            yoke_group_leave(group);
        _exit(EXIT_FAILURE);
    }
}

/* A pattern is a stretch of noise that its seed picks, again and again. The period is a prime. */
enum { PERIOD = 4099, STRETCHES = 4093 };
static char noise[PERIOD + STRETCHES];

static void make_noise(void)
{
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (char)random_bits(1, i);
}

/* The first byte of a message is `tag`; the others follow from `seed`. */
static void send_pattern(int peer, uint8_t tag, uint64_t seed, size_t length)
{
    uint8_t *data = allocate(length, 1);
    require(data);
    *data = tag;
    for (size_t i = 1; i < length; i += PERIOD)
        memcpy(data + i, noise + seed % STRETCHES, smaller(PERIOD, length - i));
    require(group_send(group, peer, data, length));
    free(data);
}

static void check_pattern(uint64_t seed, size_t length)
{
    require(message.size == length || failure("%zu bytes came, not %zu", message.size, length));
    for (size_t i = 1; i < length; i += PERIOD)
        require(memcmp(message.data + i, noise + seed % STRETCHES, smaller(PERIOD, length - i)) == 0 ||
                failure("the bytes from %zu are wrong", i));
}

static uint64_t seed_of(int from, int to, int sender, int index)
{
    return (((uint64_t)from * GROUP_MOST_RANKS + to) * SENDERS + sender) * MESSAGES + index;
}

static size_t length_of(uint64_t seed)
{
    return 1 + random_bits(seed, 1) % ((size_t)1 << random_bits(seed, 2) % 21);
}

static void *send_all(void *argument)
{
    int sender = *(int *)argument;
    for (int index = 0; index < MESSAGES; index++) {
        for (int peer = 0; peer < size; peer++) {
            uint64_t seed = seed_of(rank, peer, sender, index);
            if (peer != rank)
                send_pattern(peer, sender, seed, length_of(seed));
        }
    }
    return NULL;
}

/* Several threads send to every peer before anyone receives. Odd ranks then poll with no patience. */
static void exchange(void)
{
    pthread_t threads[SENDERS];
    int numbers[SENDERS];
    for (int i = 0; i < SENDERS; i++) {
        numbers[i] = i;
        pthread_create(&threads[i], NULL, send_all, &numbers[i]);
    }
    for (int i = 0; i < SENDERS; i++)
        pthread_join(threads[i], NULL);
    for (int peer = 0; peer < size; peer++) {
        int next[SENDERS] = {0};
        for (int i = 0; peer != rank && i < SENDERS * MESSAGES; i++) {
            while (!group_receive(group, peer, &message, rank % 2 ? 0 : INFINITY))
                require(!group_lost(group, peer));
            int sender = (uint8_t)message.data[0] % SENDERS;
            uint64_t seed = seed_of(peer, rank, sender, next[sender]++);
            check_pattern(seed, length_of(seed));
        }
    }
    printf("rank %d of %d on %s is local rank %d of %d\n", rank, size, group_host(group, rank),
           group_local_rank(group), group_local_size(group));
}

/* Rank 0 leaves at once, with its messages still queued and with others coming that it never reads. */
static void farewell(void)
{
    send_pattern(1 - rank, 0, 1, LARGE);
    require(group_send(group, 1 - rank, NULL, 0));
    if (rank == 0)
        return;
    require(group_receive(group, 0, &message, 20));
    check_pattern(1, LARGE);
    require(group_receive(group, 0, &message, 20));
    check_pattern(0, 0);
    require(!group_receive(group, 0, &message, INFINITY) && group_lost(group, 0));
    puts(error_message());
    require(!group_send(group, 0, "x", 1));
    puts(error_message());
}

/* Nobody reads, so only turns can let them all leave. */
static void ignore(void)
{
    send_pattern((rank + 1) % size, 0, 1, LARGE);
}

static void refusals(void)
{
    if (rank == 1) {
        require(group_receive(group, 0, &message, 20));
        return;
    }
    require(!group_receive(group, 1, &message, 0.01) && !group_lost(group, 1));
    puts(error_message());
    require(!group_send(group, 1, "", (size_t)GROUP_LARGEST_MESSAGE + 1));
    puts(error_message());
    require(!group_send(group, 0, "", 0) && !group_receive(group, size, &message, 0));
    require(group_send(group, 1, "", 0));
    yoke_group_leave(group);
    group = NULL;
    puts(error_message());
}

/* Both ranks send a text, and check the other's. */
static void recite(void)
{
    struct buffer text = {0};
    while (text.size < 300000)
        require(buffer_append_text(&text, "the plain text, "));
    require(group_send(group, 1 - rank, text.data, text.size) &&
            group_receive(group, 1 - rank, &message, 20));
    require(strcmp(message.data, text.data) == 0 || failure("the text is wrong"));
    puts(yoke_group_link(group, 1 - rank));
    buffer_free(&text);
}

static bool has_input(void)
{
    struct pollfd watch = {.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&watch, 1, 0) > 0;
}

static void tell_link(const char **last)
{
    const char *link = yoke_group_link(group, 1 - rank);
    if (link != *last)
        puts(link);
    *last = link;
}

/* Both ranks keep several numbered messages on their way, until rank 0 has input and says so. They tell each
 * change of their link, and each time that LAP more messages have come. */
static void stream(void)
{
    enum { AHEAD = 8, LAP = 16 };
    int peer = 1 - rank, sent = 0, came = 0, end = INT_MAX;
    const char *first = yoke_group_link(group, peer), *last = NULL;
    char *copy = format_text("%s", first);
    streaming = true;
    while (came < end) {
        for (; sent < came + AHEAD && sent < end; sent++) {
            bool ending = rank == 0 && end == INT_MAX && has_input();
            end = ending ? sent + 2 * AHEAD : end;
            send_pattern(peer, ending, 2 * sent + rank, length_of(2 * sent + rank));
        }
        for (tell_link(&last); !group_receive(group, peer, &message, 0.05); tell_link(&last))
            require(!group_lost(group, peer));
        check_pattern(2 * came + peer, length_of(2 * came + peer));
        end = message.data[0] ? came + 2 * AHEAD : end;
        if (++came % LAP == 0)
            puts("lap");
        usleep(1000);
    }
    require(strcmp(first, copy) == 0 || failure("an old description has changed"));
    free(copy);
}

/* After a line of input, rank 0 gives the job up, with much unsent. */
static void abandon(void)
{
    puts("joined");
    if (rank == 1)
        pause();
    getchar();
    send_pattern(1, 0, 1, LARGE);
    group_abandon(group, "it was told to");
}

/* After a line of input, sends `length` bytes if any, and then waits for a message. */
static void await(size_t length)
{
    puts("joined");
    getchar();
    if (length)
        send_pattern(1 - rank, 0, 1, length);
    require(group_receive(group, 1 - rank, &message, INFINITY));
    printf("%zu bytes came\n", message.size);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*act)(void);
    } scenes[] = {{"exchange", exchange}, {"farewell", farewell}, {"ignore", ignore},  {"refusals", refusals},
                  {"recite", recite},     {"stream", stream},     {"abandon", abandon}};
    setvbuf(stdout, NULL, _IOLBF, 0);
    require(argc >= 2 || failure("name a scene"));
    make_noise();
    group = yoke_group_join(NULL);
    require(group);
    rank = yoke_group_rank(group);
    size = yoke_group_size(group);
    for (size_t i = 0; i < COUNT_OF(scenes); i++)
        if (strcmp(argv[1], scenes[i].name) == 0)
            scenes[i].act();
    if (argc == 3 && strcmp(argv[1], "await") == 0)
        await(strtoull(argv[2], NULL, 10));
    yoke_group_leave(group);
    buffer_free(&message);
    return EXIT_SUCCESS;
}
