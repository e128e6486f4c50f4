#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/output.h"
#include "node/pairing.h"
#include "node/requests.h"

static json_t *json_of_node(const struct roster *roster, const char *key, const json_t *answer)
{
    static const char *const facts[] = {"address", "version", "memory_bytes", "device", "device_memory_bytes",
                                        "links",   "error"};
    json_t *node =
        json_pack("{s:s, s:s, s:b, s:b}", "name", roster_name(roster, key), "key", key, "this_machine",
                  strcmp(key, roster->own) == 0, "up", request_was_granted(answer));
    for (size_t i = 0; i < COUNT_OF(facts); i++)
        json_object_set(node, facts[i],
                        json_member(answer, facts[i]) ? json_member(answer, facts[i]) : json_null());
    return node;
}

static json_t *list_nodes(void)
{
    struct roster roster;
    const char *keys[1 + MOST_RECORDS] = {roster.own};
    bool ok =
        roster_read(&roster) &&
        (*roster.own || failure("no node has run on this machine; start one with `yoke node --install`"));
    size_t count = ok ? 1 + roster_others(&roster, keys + 1) : 0;
    json_t *answers = ok ? request_of_each(&roster, keys, count, request_make("describe", NULL)) : NULL;
    json_t *nodes = answers ? json_new_array() : NULL;
    for (size_t i = 0; nodes && i < count; i++)
        json_array_append_new(nodes, json_of_node(&roster, keys[i], json_member(answers, keys[i])));
    json_decref(answers);
    roster_free(&roster);
    return nodes;
}

static const char *text_in(const json_t *object, const char *key)
{
    return json_text(object, key) ? json_text(object, key) : "";
}

static void print_link(const json_t *link)
{
    const json_t *addresses = json_member(link, "addresses");
    printf("  %s", text_in(link, "interface"));
    for (size_t i = 0; i < json_array_size(addresses); i++)
        if (json_is_string(json_array_get(addresses, i)))
            printf("%s %s", i ? "," : ":", json_string_value(json_array_get(addresses, i)));
    printf("%s%s\n", json_text(link, "rdma") ? ", RDMA on " : "", text_in(link, "rdma"));
}

static void print_node(const json_t *node)
{
    printf("%s%s: ", json_text(node, "name"),
           json_is_true(json_member(node, "this_machine")) ? " (this machine)" : "");
    if (!json_is_true(json_member(node, "up"))) {
        printf("%s\n", text_in(node, "error"));
        return;
    }
    printf("%.1f GB, %s", json_number_value(json_member(node, "memory_bytes")) / 1e9,
           text_in(node, "device"));
    if (json_member(node, "device_memory_bytes"))
        printf(" with %.1f GB", json_number_value(json_member(node, "device_memory_bytes")) / 1e9);
    printf(", yoke %s\n", text_in(node, "version"));
    for (size_t i = 0; i < json_array_size(json_member(node, "links")); i++)
        print_link(json_array_get(json_member(node, "links"), i));
    if (!json_text_is(node, "version", YOKE_VERSION))
        puts("  It cannot share a job with this machine's yoke " YOKE_VERSION
             ". Install one version everywhere.");
}

static bool show_nodes(bool json)
{
    json_t *nodes = list_nodes();
    for (size_t i = 0; !json && i < json_array_size(nodes); i++)
        print_node(json_array_get(nodes, i));
    bool ok = nodes && (!json || print_json(json_pack("{s:O}", "nodes", nodes)));
    json_decref(nodes);
    return ok;
}

static bool remove_node(const char *name, bool json)
{
    json_t *unreached = pairing_remove(name);
    if (unreached && !json)
        printf("Removed %s.\n", name);
    for (size_t i = 0; !json && i < json_array_size(unreached); i++)
        printf("%s was not reached, and will hear of it when it is back.\n",
               json_string_value(json_array_get(unreached, i)));
    bool ok =
        unreached && (!json || print_json(json_pack("{s:s, s:O}", "removed", name, "unreached", unreached)));
    json_decref(unreached);
    return ok;
}

int command_nodes(int argc, char **argv)
{
    const char *name = NULL;
    bool json = false;
    const struct flag own[] = {
        {"--remove", "NAME", "Revoke that machine's key on all machines. With its own name, a machine leaves",
         .text = &name},
        {"--json", NULL, "Print one object", .on = &json},
        {0},
    };
    const struct usage usage = {"nodes", "[flags]",
                                "Lists the paired machines with their memory, device, version and links.\n"
                                "`yoke doctor --hosts all` measures the links.\n",
                                (const struct flag *const[]){own, NULL}, NULL};
    int status = parse_flags(&usage, argc, argv);
    if (status != KEEP_GOING)
        return status;
    return (name ? remove_node(name, json) : show_nodes(json)) ? EXIT_SUCCESS : report_failure();
}
