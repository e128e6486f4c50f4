#include <stdio.h>
#include <stdlib.h>

#include "base/address.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/output.h"
#include "launch/rank_handle.h"
#include "node/answer.h"
#include "node/daemon.h"
#include "node/installed_server.h"
#include "node/pairing.h"
#include "node/service.h"
#include "node/tunnel.h"

static const char description[] =
    "Starts ranks for the machines that this one is paired with, and keeps an installed server running.\n"
    "It runs only yoke's model commands. Its state is in YOKE_HOME (default ~/.yoke).\n"
    "\n"
    "  yoke node --install      on each machine\n"
    "  yoke invite              on one\n"
    "  yoke join INVITATION     on another\n";

struct node_flags {
    const char *name, *listen, *manager, *peer, *session;
    bool hidden, install, uninstall, installed, answers, syncs, runs_server;
};

static void log_news(const char *news)
{
    char line[ERROR_CAPACITY + 8];
    snprintf(line, sizeof line, "yoke: %s", news);
    log_line(line);
}

static int manage_service(const struct node_flags *flags)
{
    const char *words[6] = {0}, **next = words;
    if (flags->name) {
        *next++ = "--name";
        *next++ = flags->name;
    }
    if (flags->listen) {
        *next++ = "--listen";
        *next++ = flags->listen;
    }
    *next = flags->hidden ? "--no-discovery" : NULL;
    const struct service service = {flags->manager, words, log_line};
    return (flags->install ? service_install : service_uninstall)(&service) ? EXIT_SUCCESS : report_failure();
}

/* The launcher quotes the message, as it does ssh's. */
static int connect_to_peer(const struct node_flags *flags)
{
    if (tunnel_connect(flags->peer, flags->session, flags->installed))
        return EXIT_SUCCESS;
    fprintf(stderr, "%s\n", error_message());
    return EXIT_UNREACHABLE;
}

static int run(const struct node_flags *flags)
{
    if (flags->peer)
        return connect_to_peer(flags);
    if (flags->answers)
        return answer_connection() ? EXIT_SUCCESS : report_failure();
    if (flags->syncs) {
        json_t *unreached = pairing_sync(NULL);
        int status = unreached ? EXIT_SUCCESS : report_failure();
        json_decref(unreached);
        return status;
    }
    if (flags->runs_server) {
        installed_server_become();
        return report_failure();
    }
    if (flags->name && !members_check_name(flags->name))
        return usage_error("node", "--name: %s", error_message());
    if (flags->listen && !address_parse(&(struct address){0}, flags->listen))
        return usage_error("node", "--listen: %s", error_message());
    if (flags->install && flags->uninstall)
        return usage_error("node", "--install contradicts --uninstall");
    if (flags->install || flags->uninstall)
        return manage_service(flags);
    return node_run(&(struct node_settings){flags->name, flags->listen, !flags->hidden, log_news})
               ? EXIT_SUCCESS
               : report_failure();
}

int command_node(int argc, char **argv)
{
    struct node_flags flags = {.manager = SYSTEM_SERVICE_MANAGER, .session = ""};
    const struct flag own[] = {
        {"--name", "NAME", "What --hosts calls this machine (default: its last name, or its host name)",
         .text = &flags.name},
        {"--listen", "ADDRESS:PORT", "Where other machines reach it (default: port 32320 of every address)",
         .text = &flags.listen},
        {"--no-discovery", NULL, "Neither advertise it nor look for others with DNS-SD", .on = &flags.hidden},
        {"--install", NULL, "Run it as a service with these flags, now and whenever the machine starts",
         .on = &flags.install},
        {"--uninstall", NULL, "Stop that service and remove it. The pairing stays", .on = &flags.uninstall},
        {"--service-manager", "systemd|launchd", "For those two (default " SYSTEM_SERVICE_MANAGER ")",
         .text = &flags.manager},
        {0},
    };
    const struct flag inner[] = {
        {CONNECT_FLAG, "NAME",
         "Carry a launcher's orders to that machine. This and the rest are for yoke itself",
         .text = &flags.peer},
        {SESSION_FLAG, "ID", "Name the follower that they are for", .text = &flags.session},
        {INSTALLED_FLAG, NULL, "Let that follower outlast the launcher", .on = &flags.installed},
        {ANSWER_FLAG, NULL, "Answer the connection on stdin", .on = &flags.answers},
        {SYNC_FLAG, NULL, "Trade the list of machines with the others", .on = &flags.syncs},
        {RUN_SERVER_FLAG, NULL, "Become the installed server", .on = &flags.runs_server},
        {0},
    };
    const struct usage usage = {"node", "[flags]", description,
                                (const struct flag *const[]){own, inner, NULL}, NULL};
    int status = parse_flags(&usage, argc, argv);
    return status == KEEP_GOING ? run(&flags) : status;
}
