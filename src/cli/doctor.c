#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/folder.h"
#include "base/random.h"
#include "cli/commands.h"
#include "cli/doctor_report.h"
#include "cli/doctor_verify.h"
#include "cli/output.h"
#include "cli/ranks.h"
#include "doctor/diagnosis.h"
#include "doctor/hostfile_writer.h"
#include "doctor/probing.h"
#include "hub/settings.h"
#include "launch/link_survey.h"
#include "node/paired_hosts.h"

enum { SIGNALLED = 128 };

static const char description[] =
    "Checks ssh, versions, memory, RDMA devices and cables, finds which cable leads where, and measures\n"
    "every link. It names the fix for each fault and prints the network commands needed, but changes\n"
    "nothing. The exit status is 1 if there is a fault. Run it while no job is using the cables.\n"
    "\n"
    "  yoke doctor --hosts localhost,studio.local --output hosts.json\n"
    "  yoke doctor --hostfile hosts.json --verify ORG/NAME\n";

struct doctor {
    const char *list, *hostfile, *backend, *output;
    struct words variables;
    double seconds;
    bool ignore_unreachable, json, probe_agent, verifier, survey;
    struct verification verification;

    struct hosts hosts;
    struct topology *topology;
};

static void print_note(const char *text)
{
    fprintf(stderr, "%s\n", text);
}

static int read_hosts(struct doctor *self)
{
    if (self->list && self->hostfile)
        return usage_error("doctor", "give --hosts or --hostfile, not both");
    if (self->hostfile && !hosts_add_file(&self->hosts, self->hostfile))
        return report_failure();
    if (names_all_hosts(self->list)
            ? !paired_hosts_add_all(&self->hosts, NULL)
            : !self->hostfile && !hosts_add_list(&self->hosts, self->list ? self->list : "localhost", 1))
        return usage_error("doctor", "--hosts: %s", error_message());
    if (!paired_hosts_mark(&self->hosts))
        return report_failure();
    for (size_t i = 0; i < self->variables.count; i++)
        if (!hosts_add_variable(&self->hosts, self->variables.items[i]))
            return usage_error("doctor", "--env: %s", error_message());
    if (self->verification.model && self->hosts.count < 2)
        return usage_error("doctor", "--verify needs two hosts or more; a host may be listed twice");
    return KEEP_GOING;
}

/* A hostfile that no job would take is one more thing to diagnose. Returns the backend that the links must
 * suit, or NULL. */
static const char *settle_backend(struct doctor *self)
{
    struct hosts *hosts = &self->hosts;
    if (self->hostfile && !hosts_settle(hosts, self->backend)) {
        topology_find(self->topology, FAULT, -1,
                      topology_text(self->topology, "%s: %s", self->hostfile, error_message()), WRITE_ANEW);
        json_decref(hosts->cables);
        hosts->cables = NULL;
    }
    hosts->backend = self->backend ? self->backend : hosts->backend ? hosts->backend : "auto";
    return hosts_need_rdma(hosts) || hosts_use(hosts, "ring") ? hosts->backend : NULL;
}

/* An empty file in our cache, named by a hostfile's text, says that the doctor wrote that. */
static char *receipt_of(const char *text)
{
    char *root = hub_own_cache();
    char *path =
        root ? format_text("%s/hostfiles-1/%016" PRIx64, root, hash_bytes(0, text, strlen(text))) : NULL;
    free(root);
    return path;
}

static bool is_unedited(const char *path)
{
    struct buffer text = {0};
    char *receipt = file_read_text(path, LARGEST_HOSTFILE, &text) ? receipt_of(text.data) : NULL;
    bool unedited = receipt && file_exists(receipt);
    free(receipt);
    buffer_free(&text);
    return unedited;
}

static bool check_output(const char *path)
{
    return file_check_replaceable(path, is_unedited, "a hostfile as the doctor wrote it");
}

static bool write_hostfile(const char *path, const json_t *hostfile)
{
    char *text = json_dumps(hostfile, JSON_INDENTED), *lines = text ? format_text("%s\n", text) : NULL;
    bool ok = lines ? check_output(path) && file_write(path, lines, strlen(lines)) : failure("out of memory");
    char *receipt = ok ? receipt_of(lines) : NULL;
    if (receipt && parent_create(receipt))
        file_write(receipt, "", 0);
    free(receipt);
    free(text);
    free(lines);
    return ok;
}

/* A hostfile that silently lacked a host would pass for a whole one. */
static void save(const struct doctor *self, const json_t *hostfile)
{
    if (!hostfile)
        fprintf(stderr, "Did not write %s: no job can run on these hosts\n", self->output);
    else if (!self->ignore_unreachable &&
             json_array_size(json_member(hostfile, "hosts")) < (size_t)self->hosts.count)
        fprintf(stderr, "Did not write %s, which would lack a host; --ignore-unreachable allows that\n",
                self->output);
    else if (write_hostfile(self->output, hostfile))
        fprintf(stderr, "Wrote %s\n", self->output);
    else
        topology_find(self->topology, FAULT, -1, error_message(),
                      "Give --output a path in a folder that you may write to.");
}

static int examine(struct doctor *self)
{
    struct topology *topology = self->topology = topology_create(&self->hosts);
    const char *backend = topology ? settle_backend(self) : NULL;
    int signal = 0;
    if (topology)
        topology->shares_cables = self->survey;
    if (!topology || !probe_hosts(topology, self->seconds, print_note, &signal))
        return report_failure();
    if (signal)
        return SIGNALLED + signal;
    if (self->survey)
        return print_json(hostfile_of_survey(topology)) ? EXIT_SUCCESS : report_failure();
    diagnose(topology, hosts_need_rdma(&self->hosts));
    json_t *hostfile = hostfile_write(topology, backend), *verdict = NULL;
    if (self->output)
        save(self, hostfile);
    int status = self->verification.model ? verify_cluster(&self->verification, hostfile, topology, &verdict)
                                          : KEEP_GOING;
    json_t *report = status == KEEP_GOING ? topology_json(topology) : NULL;
    json_object_set_new(report, "hostfile", hostfile ? hostfile : json_null());
    json_object_set_new(report, "verification", verdict ? verdict : json_null());
    if (report && !self->json)
        print_report(report);
    if (status == KEEP_GOING && (!report || (self->json && !print_json(json_incref(report)))))
        status = report_failure();
    json_decref(report);
    return status != KEEP_GOING ? status : topology_faults(topology) ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int run(struct doctor *self)
{
    if (self->probe_agent)
        return probe_agent_serve() ? EXIT_SUCCESS : report_failure();
    if (self->verifier)
        return verify_as_rank(&self->verification);
    int status = read_hosts(self);
    if (status == KEEP_GOING && self->output && !check_output(self->output))
        return report_failure();
    return status == KEEP_GOING ? examine(self) : status;
}

int command_doctor(int argc, char **argv)
{
    struct doctor self = {.seconds = 30};
    const struct flag own[] = {
        {"--hosts", "A,B",
         "Examine these paired machines or ssh hosts, or all paired ones (default: this computer, which is "
         "localhost).",
         .text = &self.list},
        {"--hostfile", "FILE", "Examine the hosts of this file, and check what it says of them.",
         .text = &self.hostfile},
        {"-o, --output, --output-hostfile", "FILE", "Write a hostfile of the links that work.",
         .text = &self.output},
        {"--backend", "auto|ring|jaccl|jaccl-ring",
         "What the links must suit: ring is TCP, jaccl is RDMA, and auto takes the best that they allow. "
         "Overrides the hostfile.",
         .text = &self.backend},
        {"--env", "NAME=VALUE", "Set a variable on every host, and in the hostfile. May be repeated.",
         .list = &self.variables},
        {"--ignore-unreachable", NULL,
         "Write the hostfile even if it lacks hosts that could not be examined.",
         .on = &self.ignore_unreachable},
        {"--timeout", "SECONDS", "How long a host may take over one step (default 30).",
         .real = &self.seconds, .least = 0.1, .most = 3600},
        {"--json", NULL, "Print one object with the hosts, links, findings and hostfile.", .on = &self.json},
        {0},
    };
    const struct flag inner[] = {
        {PROBE_AGENT_FLAG, NULL, "Serve the doctor, which runs this on each host.", .on = &self.probe_agent},
        {VERIFIER_FLAG, NULL, "Be a rank of --verify, which runs this on each host.", .on = &self.verifier},
        {SURVEY_FLAG, NULL, "Print only the links that work, for a job on paired machines.",
         .on = &self.survey},
        {0},
    };
    const struct flag *tables[] = {own, verification_table(&self.verification), inner, NULL};
    const struct usage usage = {"doctor", "--hosts A,B|--hostfile FILE [flags]", description, tables, NULL};
    int status = parse_flags(&usage, argc, argv);
    if (status == KEEP_GOING)
        status = run(&self);
    topology_free(self.topology);
    hosts_free(&self.hosts);
    free(self.variables.items);
    return status;
}
