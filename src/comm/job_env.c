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

bool job_env_add_address(struct job_env *job_env, int rank, const char *text)
{
    struct address address, *addresses = job_env->ranks[rank].addresses;
    int *count = &job_env->ranks[rank].address_count;
    if (!address_parse(&address, text))
        return failure_within("rank %d", rank);
    if (!*job_env->ranks[rank].host || strcmp(job_env->ranks[rank].host, UNNAMED) == 0)
        memcpy(job_env->ranks[rank].host, address.ip, sizeof address.ip);
    for (int i = 0; i < *count; i++)
        if (strcmp(addresses[i].ip, address.ip) == 0)
            return true;
    if (*count == JOB_ENV_MOST_ADDRESSES)
        return failure("rank %d has more than %d IP addresses", rank, JOB_ENV_MOST_ADDRESSES);
    addresses[(*count)++] = address;
    return true;
}

static bool take_size(struct job_env *job_env, const json_t *list)
{
    size_t size = json_array_size(list);
    if (size < 1 || size > GROUP_MOST_RANKS)
        return failure("it must list from 1 to %d ranks", GROUP_MOST_RANKS);
    job_env->size = (int)size;
    return true;
}

static bool take_addresses(struct job_env *job_env, const json_t *list)
{
    bool ok = take_size(job_env, list);
    for (int rank = 0; ok && rank < job_env->size; rank++) {
        const json_t *texts = json_array_get(list, rank);
        for (size_t i = 0; ok && (i == 0 || i < json_array_size(texts)); i++) {
            const char *text = json_string_value(json_array_get(texts, i));
            ok = text ? job_env_add_address(job_env, rank, text)
                      : failure("rank %d needs a list of addresses, such as [\"10.0.0.1:32323\"]", rank);
        }
    }
    return ok;
}

static bool read_addresses(struct job_env *job_env, const char *path)
{
    struct buffer text = {0};
    bool ok = file_read_text(path, LARGEST_FILE, &text);
    if (ok && strspn(text.data, " \t\r\n") < text.size) {
        json_t *list = json_parse(path, text.data, text.size);
        ok = list && (take_addresses(job_env, list) || failure_within("%s", path));
        json_decref(list);
    }
    buffer_free(&text);
    return ok || failure_within(ADDRESSES_VARIABLE);
}

static bool read_rank(struct job_env *job_env, const char *text)
{
    char *end;
    long rank = strtol(text, &end, 10);
    if (end == text || *end || rank < 0 || rank >= job_env->size)
        return failure(RANK_VARIABLE " is '%s', but the job has ranks 0 to %d", text, job_env->size - 1);
    job_env->rank = (int)rank;
    return true;
}

/* A rank listens on a free port of the address that faces the coordinator. */
static bool read_coordinator(struct job_env *job_env)
{
    const char *text = variable("JACCL_COORDINATOR", COORDINATOR_VARIABLE);
    struct address facing;
    job_env->coordinated = true;
    if (!text)
        return failure(CABLES_VARIABLE " is set but " COORDINATOR_VARIABLE " is not");
    if (!job_env_add_address(job_env, 0, text))
        return failure_within(COORDINATOR_VARIABLE);
    for (int rank = 1; rank < job_env->size; rank++)
        if (!*job_env->ranks[rank].host)
            memcpy(job_env->ranks[rank].host, UNNAMED, sizeof UNNAMED);
    if (job_env->rank == 0)
        return true;
    job_env->ranks[job_env->rank].address_count = 1;
    if (!address_facing(job_env->ranks[0].addresses, &facing) ||
        !address_make(job_env->ranks[job_env->rank].addresses, facing.ip, 0))
        return failure_within(COORDINATOR_VARIABLE);
    return true;
}

static bool check_cables(const struct job_env *job_env)
{
    const char *hosts[GROUP_MOST_RANKS];
    for (int rank = 0; rank < job_env->size; rank++)
        hosts[rank] = job_env->ranks[rank].host;
    return !job_env->cables || cables_check(job_env->cables, job_env->size, hosts) ||
           failure_within(CABLES_VARIABLE);
}

static void take_names(struct job_env *job_env, const char *names)
{
    for (int rank = 0; names && *names && rank < job_env->size; rank++) {
        int length = (int)strcspn(names, ",");
        snprintf(job_env->ranks[rank].host, sizeof job_env->ranks[rank].host, "%.*s", length, names);
        names += length + (names[length] == ',');
    }
}

static bool take_secret(struct job_env *job_env, const char *secret)
{
    if (!secret || strlen(secret) < SHORTEST_SECRET)
        return failure("every rank needs the same " SECRET_VARIABLE
                       ", of at least %d characters; `yoke launch` sets one",
                       SHORTEST_SECRET);
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    crypto_generichash(job_env->key, sizeof job_env->key, (const uint8_t *)secret, strlen(secret), NULL, 0);
    return true;
}

bool job_env_launched(void)
{
    return variable("JACCL_RANK", RANK_VARIABLE);
}

void job_env_of_one(struct job_env *job_env)
{
    job_env->size = 1;
    job_env->timeout = USUAL_TIMEOUT;
    snprintf(job_env->ranks[0].host, sizeof job_env->ranks[0].host, "localhost");
}

static bool read_job(struct job_env *job_env, const char *rank)
{
    const char *addresses = variable(ADDRESSES_VARIABLE, SIDE_VARIABLE),
               *cables = variable("JACCL_IBV_DEVICES", CABLES_VARIABLE);
    if (!addresses && !cables)
        return failure(RANK_VARIABLE " is set, but neither " ADDRESSES_VARIABLE " nor " CABLES_VARIABLE
                                     " is: the backend must be ring, jaccl or jaccl-ring");
    if (cables && !((job_env->cables = json_read(cables)) && take_size(job_env, job_env->cables)))
        return failure_within(CABLES_VARIABLE);
    if ((addresses && !read_addresses(job_env, addresses)) || !read_rank(job_env, rank))
        return false;
    take_names(job_env, getenv(HOSTS_VARIABLE));
    bool listed = job_env->ranks[0].address_count > 0;
    return job_env->size == 1 || ((listed || read_coordinator(job_env)) && check_cables(job_env) &&
                                  take_secret(job_env, getenv(SECRET_VARIABLE)));
}

static bool accept_join_info(struct job_env *job_env, const struct join_info *join_info)
{
    job_env->cables = json_incref(join_info->cables);
    job_env->called_off = join_info->called_off;
    if (!take_addresses(job_env, join_info->addresses))
        return false;
    if (join_info->rank < 0 || join_info->rank >= job_env->size)
        return failure("the launcher named no rank of the job");
    job_env->rank = join_info->rank;
    take_names(job_env, join_info->hosts);
    return check_cables(job_env) && take_secret(job_env, join_info->secret);
}

bool job_env_read_timeout(double *seconds)
{
    const char *text = getenv(TIMEOUT_VARIABLE);
    json_t *number = text ? json_parse(TIMEOUT_VARIABLE, text, strlen(text)) : NULL; /* whatever the locale */
    *seconds = text ? json_number_value(number) : USUAL_TIMEOUT;
    json_decref(number);
    return (*seconds >= LEAST_TIMEOUT && *seconds <= MOST_TIMEOUT) ||
           failure(TIMEOUT_VARIABLE " is '%s', but must be from %g to %g seconds", text, LEAST_TIMEOUT,
                   MOST_TIMEOUT);
}

static bool read_encryption(struct job_env *job_env)
{
    const char *text = getenv(ENCRYPTION_VARIABLE);
    job_env->plain = text && strcmp(text, "off") == 0;
    return !text || job_env->plain || strcmp(text, "on") == 0 ||
           failure(ENCRYPTION_VARIABLE " is '%s', but must be on or off", text);
}

bool job_env_read(struct job_env *job_env, const struct join_info *join_info)
{
    const char *rank = variable("JACCL_RANK", RANK_VARIABLE);
    job_env->size = 1;
    if (!job_env_read_timeout(&job_env->timeout) || !read_encryption(job_env) ||
        !(join_info ? accept_join_info(job_env, join_info) : !rank || read_job(job_env, rank)))
        return false;
    if (job_env->size == 1 && !*job_env->ranks[0].host)
        job_env_of_one(job_env);
    return true;
}

json_t *job_env_describe(void)
{
    const char *path = variable(ADDRESSES_VARIABLE, SIDE_VARIABLE), *cables_path = getenv(CABLES_VARIABLE),
               *rank = getenv(RANK_VARIABLE);
    json_t *addresses = path ? json_read(path) : NULL, *cables = cables_path ? json_read(cables_path) : NULL;
    json_t *description =
        rank && !cables == !cables_path
            ? json_pack("{s:I, s:s*, s:s*, s:s*, s:O, s:O*}", "rank", strtoll(rank, NULL, 10), "hosts",
                        getenv(HOSTS_VARIABLE), "secret", getenv(SECRET_VARIABLE), "backend",
                        getenv("YOKE_BACKEND"), "addresses", addresses, "cables", cables)
            : NULL;
    json_decref(addresses);
    json_decref(cables);
    if (!description)
        error_set("the job environment cannot be read");
    return description;
}

void job_env_free(struct job_env *job_env)
{
    json_decref(job_env->cables);
    sodium_memzero(job_env->key, sizeof job_env->key);
}

bool job_env_is_local(const struct job_env *job_env, int rank)
{
    const char *ip = job_env->ranks[rank].addresses[0].ip;
    return strcmp(job_env->ranks[rank].host, job_env->ranks[job_env->rank].host) == 0 ||
           (*ip && strcmp(ip, job_env->ranks[job_env->rank].addresses[0].ip) == 0);
}

int job_env_count_local(const struct job_env *job_env, int end)
{
    int count = 0;
    for (int rank = 0; rank < end; rank++)
        count += job_env_is_local(job_env, rank);
    return count;
}
