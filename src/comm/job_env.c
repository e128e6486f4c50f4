#include "comm/job_env.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "comm/rdma/cables.h"

enum { LARGEST_FILE = 1 << 20, SHORTEST_SECRET = 16 };

#define COORDINATOR_VARIABLE "MLX_JACCL_COORDINATOR" /* rank 0's ip:port */

static const char UNNAMED[] = "an unknown host"; /* until it has called the coordinator */

/* JACCL's own names override those that mlx.launch sets. */
static const char *variable(const char *override, const char *name)
{
    return getenv(override) ? getenv(override) : getenv(name);
}

bool roster_add_address(struct roster *roster, int rank, const char *text)
{
    struct address address, *addresses = roster->ranks[rank].addresses;
    int *count = &roster->ranks[rank].address_count;
    if (!address_parse(&address, text))
        return failure_within("rank %d", rank);
    if (!*roster->ranks[rank].host || strcmp(roster->ranks[rank].host, UNNAMED) == 0)
        memcpy(roster->ranks[rank].host, address.ip, sizeof address.ip);
    for (int i = 0; i < *count; i++)
        if (strcmp(addresses[i].ip, address.ip) == 0)
            return true;
    if (*count == ROSTER_MOST_ADDRESSES)
        return failure("rank %d has more than %d IP addresses", rank, ROSTER_MOST_ADDRESSES);
    addresses[(*count)++] = address;
    return true;
}

static bool take_size(struct roster *roster, const json_t *list)
{
    size_t size = json_array_size(list);
    if (size < 1 || size > GROUP_MOST_RANKS)
        return failure("it must list from 1 to %d ranks", GROUP_MOST_RANKS);
    roster->size = (int)size;
    return true;
}

static bool take_addresses(struct roster *roster, const json_t *list)
{
    bool ok = take_size(roster, list);
    for (int rank = 0; ok && rank < roster->size; rank++) {
        const json_t *texts = json_array_get(list, rank);
        for (size_t i = 0; ok && (i == 0 || i < json_array_size(texts)); i++) {
            const char *text = json_string_value(json_array_get(texts, i));
            ok = text ? roster_add_address(roster, rank, text)
                      : failure("rank %d needs a list of addresses, such as [\"10.0.0.1:32323\"]", rank);
        }
    }
    return ok;
}

static bool read_addresses(struct roster *roster, const char *path)
{
    struct buffer text = {0};
    bool ok = file_read_text(path, LARGEST_FILE, &text);
    if (ok && strspn(text.data, " \t\r\n") < text.size) {
        json_t *list = json_parse(path, text.data, text.size);
        ok = list && (take_addresses(roster, list) || failure_within("%s", path));
        json_decref(list);
    }
    buffer_free(&text);
    return ok || failure_within(ADDRESSES_VARIABLE);
}

static bool read_rank(struct roster *roster, const char *text)
{
    char *end;
    long rank = strtol(text, &end, 10);
    if (end == text || *end || rank < 0 || rank >= roster->size)
        return failure(RANK_VARIABLE " is '%s', but the job has ranks 0 to %d", text, roster->size - 1);
    roster->rank = (int)rank;
    return true;
}

/* A rank listens on a free port of the address that faces the coordinator. */
static bool read_coordinator(struct roster *roster)
{
    const char *text = variable("JACCL_COORDINATOR", COORDINATOR_VARIABLE);
    struct address facing;
    roster->coordinated = true;
    if (!text)
        return failure(CABLES_VARIABLE " is set but " COORDINATOR_VARIABLE " is not");
    if (!roster_add_address(roster, 0, text))
        return failure_within(COORDINATOR_VARIABLE);
    for (int rank = 1; rank < roster->size; rank++)
        if (!*roster->ranks[rank].host)
            memcpy(roster->ranks[rank].host, UNNAMED, sizeof UNNAMED);
    if (roster->rank == 0)
        return true;
    roster->ranks[roster->rank].address_count = 1;
    if (!address_facing(roster->ranks[0].addresses, &facing) ||
        !address_make(roster->ranks[roster->rank].addresses, facing.ip, 0))
        return failure_within(COORDINATOR_VARIABLE);
    return true;
}

static bool check_cables(const struct roster *roster)
{
    const char *hosts[GROUP_MOST_RANKS];
    for (int rank = 0; rank < roster->size; rank++)
        hosts[rank] = roster->ranks[rank].host;
    return !roster->cables || cables_check(roster->cables, roster->size, hosts) ||
           failure_within(CABLES_VARIABLE);
}

static void take_names(struct roster *roster, const char *names)
{
    for (int rank = 0; names && *names && rank < roster->size; rank++) {
        int length = (int)strcspn(names, ",");
        snprintf(roster->ranks[rank].host, sizeof roster->ranks[rank].host, "%.*s", length, names);
        names += length + (names[length] == ',');
    }
}

static bool take_secret(struct roster *roster, const char *secret)
{
    if (!secret || strlen(secret) < SHORTEST_SECRET)
        return failure("every rank needs the same " SECRET_VARIABLE
                       ", of at least %d characters; `yoke launch` sets one",
                       SHORTEST_SECRET);
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    crypto_generichash(roster->key, sizeof roster->key, (const uint8_t *)secret, strlen(secret), NULL, 0);
    return true;
}

bool roster_launched(void)
{
    return variable("JACCL_RANK", RANK_VARIABLE);
}

void roster_of_one(struct roster *roster)
{
    roster->size = 1;
    roster->timeout = USUAL_TIMEOUT;
    snprintf(roster->ranks[0].host, sizeof roster->ranks[0].host, "localhost");
}

static bool read_job(struct roster *roster, const char *rank)
{
    const char *addresses = variable(ADDRESSES_VARIABLE, SIDE_VARIABLE),
               *cables = variable("JACCL_IBV_DEVICES", CABLES_VARIABLE);
    if (!addresses && !cables)
        return failure(RANK_VARIABLE " is set, but neither " ADDRESSES_VARIABLE " nor " CABLES_VARIABLE
                                     " is: the backend must be ring, jaccl or jaccl-ring");
    if (cables && !((roster->cables = json_read(cables)) && take_size(roster, roster->cables)))
        return failure_within(CABLES_VARIABLE);
    if ((addresses && !read_addresses(roster, addresses)) || !read_rank(roster, rank))
        return false;
    take_names(roster, getenv(HOSTS_VARIABLE));
    bool listed = roster->ranks[0].address_count > 0;
    return roster->size == 1 || ((listed || read_coordinator(roster)) && check_cables(roster) &&
                                 take_secret(roster, getenv(SECRET_VARIABLE)));
}

static bool accept_invitation(struct roster *roster, const struct invitation *invitation)
{
    roster->cables = json_incref(invitation->cables);
    roster->called_off = invitation->called_off;
    if (!take_addresses(roster, invitation->addresses))
        return false;
    take_names(roster, invitation->hosts);
    return check_cables(roster) && take_secret(roster, invitation->secret);
}

bool roster_read_timeout(double *seconds)
{
    const char *text = getenv(TIMEOUT_VARIABLE);
    json_t *number = text ? json_parse(TIMEOUT_VARIABLE, text, strlen(text)) : NULL; /* whatever the locale */
    *seconds = text ? json_number_value(number) : USUAL_TIMEOUT;
    json_decref(number);
    return (*seconds >= LEAST_TIMEOUT && *seconds <= MOST_TIMEOUT) ||
           failure(TIMEOUT_VARIABLE " is '%s', but must be from %g to %g seconds", text, LEAST_TIMEOUT,
                   MOST_TIMEOUT);
}

static bool read_encryption(struct roster *roster)
{
    const char *text = getenv(ENCRYPTION_VARIABLE);
    roster->plain = text && strcmp(text, "off") == 0;
    return !text || roster->plain || strcmp(text, "on") == 0 ||
           failure(ENCRYPTION_VARIABLE " is '%s', but must be on or off", text);
}

bool roster_read(struct roster *roster, const struct invitation *invitation)
{
    const char *rank = variable("JACCL_RANK", RANK_VARIABLE);
    roster->size = 1;
    if (!roster_read_timeout(&roster->timeout) || !read_encryption(roster) ||
        !(invitation ? accept_invitation(roster, invitation) : !rank || read_job(roster, rank)))
        return false;
    if (roster->size == 1 && !*roster->ranks[0].host)
        roster_of_one(roster);
    return true;
}

void roster_free(struct roster *roster)
{
    json_decref(roster->cables);
    sodium_memzero(roster->key, sizeof roster->key);
}

bool roster_is_local(const struct roster *roster, int rank)
{
    const char *ip = roster->ranks[rank].addresses[0].ip;
    return strcmp(roster->ranks[rank].host, roster->ranks[roster->rank].host) == 0 ||
           (*ip && strcmp(ip, roster->ranks[roster->rank].addresses[0].ip) == 0);
}

int roster_count_local(const struct roster *roster, int end)
{
    int count = 0;
    for (int rank = 0; rank < end; rank++)
        count += roster_is_local(roster, rank);
    return count;
}
