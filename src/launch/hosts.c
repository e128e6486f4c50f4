#include "launch/hosts.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "comm/job_env.h"
#include "comm/rdma/cables.h"

static const char *copy_trimmed(struct hosts *hosts, const char *text, size_t size)
{
    for (; size && isspace((unsigned char)*text); size--)
        text++;
    while (size && isspace((unsigned char)text[size - 1]))
        size--;
    return arena_copy(&hosts->arena, text, size);
}

/* ssh would take a leading dash for an option, and may paste a name into a ProxyCommand's shell. */
static bool check_name(const char *name)
{
    if (!*name)
        return failure("a host's name is empty");
    bool plain = name[0] != '-' && !strstr(name, "@-") && strlen(name) <= LONGEST_HOST_NAME;
    for (const char *c = name; *c; c++)
        plain =
            plain && (isalnum((unsigned char)*c) || (unsigned char)*c >= 0x80 || strchr("._-@:%/[]+", *c));
    return plain || failure("'%s' is not a host name", name);
}

static bool is_this_computer(const char *name)
{
    char own[LONGEST_HOST_NAME + 1] = "";
    gethostname(own, sizeof own - 1);
    struct address address;
    return strcasecmp(name, "localhost") == 0 || strcasecmp(name, own) == 0 ||
           (address_make(&address, name, 0) && address_is_ours(&address));
}

static struct host *add_host(struct hosts *hosts, const char *text, size_t size)
{
    if (hosts->count == GROUP_MOST_RANKS) {
        error_set("a job can have at most %d ranks", GROUP_MOST_RANKS);
        return NULL;
    }
    const char *name = copy_trimmed(hosts, text, size);
    if (!name || !check_name(name))
        return NULL;
    struct host *host = &hosts->items[hosts->count++];
    *host = (struct host){.name = name, .local = is_this_computer(name)};
    return host;
}

bool hosts_add_list(struct hosts *hosts, const char *names, int repeats)
{
    for (;; names++) {
        size_t length = strcspn(names, ",");
        for (int i = 0; i < repeats; i++)
            if (!add_host(hosts, names, length))
                return false;
        names += length;
        if (!*names)
            return true;
    }
}

bool hosts_add_variable(struct hosts *hosts, const char *assignment)
{
    size_t length = 0;
    while (isalnum((unsigned char)assignment[length]) || assignment[length] == '_')
        length++;
    if (length == 0 || (assignment[length] && assignment[length] != '='))
        return failure("'%s' is not of the form NAME=VALUE", assignment);
    size_t size = strlen(assignment);
    char *copy = arena_allocate(&hosts->arena, size + 2, 1);
    if (!copy || !reserve(&hosts->variables, &hosts->variable_capacity, hosts->variable_count + 1,
                          sizeof *hosts->variables))
        return false;
    memcpy(copy, assignment, size + 1);
    copy[length] = '=';
    hosts->variables[hosts->variable_count++] = copy;
    return true;
}

static bool is_text(const json_t *value)
{
    return json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value);
}

static bool check_texts(const json_t *list, const char *key)
{
    bool ok = !list || json_is_array(list);
    for (size_t i = 0; ok && i < json_array_size(list); i++)
        ok = is_text(json_array_get(list, i));
    return ok || failure("\"%s\" must be a list of strings", key);
}

static bool take_host(struct hosts *hosts, const json_t *entry)
{
    const json_t *name = json_member(entry, "ssh"), *ips = json_member(entry, "ips");
    if (!is_text(name))
        return failure("it needs a name, as in {\"ssh\": \"studio.local\"}");
    struct host *host = add_host(hosts, json_string_value(name), json_string_length(name));
    if (!host || !check_texts(ips, "ips"))
        return false;
    if (json_array_size(ips) > HOST_MOST_IPS)
        return failure("\"ips\" can list at most %d addresses", HOST_MOST_IPS);
    for (size_t i = 0; i < json_array_size(ips); i++) {
        const json_t *item = json_array_get(ips, i);
        const char *ip = copy_trimmed(hosts, json_string_value(item), json_string_length(item));
        struct address address;
        if (!ip || !address_make(&address, ip, 0))
            return false;
        host->ips[host->ip_count++] = ip;
    }
    return true;
}

/* Hosts without cables have no "rdma", or as mlx.distributed_config writes them, an empty one. */
static bool take_cables(struct hosts *hosts, const json_t *entries)
{
    json_t *rows = json_new_array();
    bool ok = true, any = false;
    for (size_t rank = 0; rank < json_array_size(entries); rank++) {
        json_t *row = json_member(json_array_get(entries, rank), "rdma");
        any = any || (row && (!json_is_array(row) || json_array_size(row)));
        ok = ok && json_array_append(rows, row ? row : json_null()) == 0;
    }
    hosts->cables = any ? json_incref(rows) : NULL;
    json_decref(rows);
    return ok || failure("out of memory");
}

bool hosts_add_json(struct hosts *hosts, const json_t *file)
{
    const json_t *entries = json_is_array(file) ? file : json_member(file, "hosts");
    if (json_array_size(entries) == 0)
        return failure("it lists no hosts; the simplest form is [{\"ssh\": \"a\"}, {\"ssh\": \"b\"}]");
    for (size_t rank = 0; rank < json_array_size(entries); rank++)
        if (!take_host(hosts, json_array_get(entries, rank)))
            return failure_within("the host of rank %zu", rank);

    const json_t *backend = json_member(file, "backend"), *variables = json_member(file, "envs");
    if (backend && !is_text(backend))
        return failure("\"backend\" must be a string");
    if (json_string_length(backend) &&
        !(hosts->backend = copy_trimmed(hosts, json_string_value(backend), json_string_length(backend))))
        return false;
    if (!check_texts(variables, "envs"))
        return false;
    for (size_t i = 0; i < json_array_size(variables); i++)
        if (!hosts_add_variable(hosts, json_string_value(json_array_get(variables, i))))
            return failure_within("\"envs\"");
    return take_cables(hosts, entries);
}

bool hosts_add_file(struct hosts *hosts, const char *path)
{
    struct buffer text = {0};
    json_t *file =
        file_read_text(path, LARGEST_HOSTFILE, &text) ? json_parse(path, text.data, text.size) : NULL;
    bool ok = file && (hosts_add_json(hosts, file) || failure_within("%s", path));
    json_decref(file);
    buffer_free(&text);
    return ok;
}

bool hosts_use(const struct hosts *hosts, const char *backend)
{
    return strcmp(hosts->backend, backend) == 0;
}

bool hosts_need_rdma(const struct hosts *hosts)
{
    return hosts_use(hosts, "jaccl") || hosts_use(hosts, "jaccl-ring");
}

static bool check_cables(const struct hosts *hosts)
{
    bool ring = hosts_use(hosts, "jaccl-ring"), needed = hosts_need_rdma(hosts);
    if (!hosts->cables)
        return !needed || hosts->count == 1 ||
               failure("the backend %s needs a hostfile in which each host lists its \"rdma\" devices",
                       hosts->backend);
    const char *names[GROUP_MOST_RANKS];
    for (int rank = 0; rank < hosts->count; rank++)
        names[rank] = hosts->items[rank].name;
    return cables_check(hosts->cables, hosts->count, names) &&
           (!needed || cables_require(hosts->cables, hosts->count, names, ring));
}

static bool check_one_host(const struct hosts *hosts)
{
    const struct host *first = hosts->items;
    for (const struct host *host = first; host < first + hosts->count; host++)
        if (!(host->local && first->local) && strcmp(host->name, first->name) != 0)
            return failure("the backend shm is for one host, but the ranks are on %s and %s", first->name,
                           host->name);
    return true;
}

static bool check_no_users(const struct hosts *hosts)
{
    for (const struct host *host = hosts->items; host < hosts->items + hosts->count; host++)
        if (strchr(host->name, '@'))
            return failure("mpirun takes no user in '%s'; give it in ~/.ssh/config", host->name);
    return true;
}

bool hosts_settle(struct hosts *hosts, const char *backend)
{
    hosts->backend = backend ? backend : hosts->backend ? hosts->backend : "auto";
    if (hosts_use(hosts, "auto") || hosts_need_rdma(hosts))
        return check_cables(hosts);
    json_decref(hosts->cables);
    hosts->cables = NULL;
    if (hosts_use(hosts, "shm"))
        return check_one_host(hosts);
    if (hosts_use(hosts, "mpi"))
        return check_no_users(hosts);
    return hosts_use(hosts, "ring") ||
           failure("the backend '%s' is not supported; --backend takes " BACKEND_NAMES, hosts->backend);
}

void hosts_free(struct hosts *hosts)
{
    json_decref(hosts->cables);
    free(hosts->variables);
    arena_free(&hosts->arena);
    *hosts = (struct hosts){0};
}
