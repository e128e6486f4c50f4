#include "cli/doctor_report.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"

/* Other hosts wrote some of the text, and it must not steer the terminal or pose as a line of ours. */
PRINTF_LIKE(1) static void say(const char *format, ...)
{
    char text[4 * ERROR_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        bool wide_control = c[0] == 0xc2 && c[1] >= 0x80 && c[1] < 0xa0;
        putchar(*c < ' ' || *c == 0x7f || wide_control ? ' ' : *c);
        c += wide_control;
    }
}

static const char *text_of(const json_t *object, const char *key)
{
    const char *text = json_text(object, key);
    return text ? text : "";
}

static void print_nic(const json_t *nic)
{
    const json_t *addresses = json_member(nic, "addresses");
    bool rdma = json_member(nic, "device");
    if (!rdma && !json_array_size(addresses) && !json_member(nic, "faces"))
        return;
    say("  %-12s %-12s %-7s", text_of(nic, "interface"), text_of(nic, "device"),
        json_is_true(json_member(nic, rdma ? "active" : "carrier")) ? "up" : "down");
    for (size_t i = 0; i < json_array_size(addresses); i++)
        say(" %s/%.0f", text_of(json_array_get(addresses, i), "ip"),
            json_number(json_array_get(addresses, i), "prefix"));
    if (rdma)
        say(" (%s%s, MTU %.0f)",
            json_member(nic, "gid")                        ? "GID "
            : json_is_true(json_member(nic, "infiniband")) ? "InfiniBand"
                                                           : "no IPv4 GID",
            text_of(nic, "gid"), json_number(nic, "mtu"));
    putchar('\n');
}

static void print_host(const json_t *host)
{
    if (!json_member(host, "version")) {
        say("%s: not reached", text_of(host, "ssh"));
        putchar('\n');
        return;
    }
    say("%s: yoke %s, %s %s on %s, %.0f cores, %.1f GB", text_of(host, "ssh"), text_of(host, "version"),
        text_of(host, "system"), text_of(host, "release"), text_of(host, "processor"),
        json_number(host, "cores"), json_number(host, "memory_bytes") / 1e9);
    if (json_member(host, "lockable_bytes"))
        say(", may lock %.0f KiB", json_number(host, "lockable_bytes") / 1024);
    putchar('\n');
    const json_t *nics = json_member(host, "outlets");
    for (size_t i = 0; i < json_array_size(nics); i++)
        print_nic(json_array_get(nics, i));
}

static void print_links(const json_t *links)
{
    if (json_array_size(links))
        printf("\n%-14s %-30s %-30s %11s %8s\n", "Link", "From", "To", "Latency, us", "Gbit/s");
    for (size_t i = 0; i < json_array_size(links); i++) {
        const json_t *link = json_array_get(links, i);
        say("%-14s", text_of(link, "kind"));
        for (size_t k = 0; k < 2; k++) {
            const json_t *end = json_array_get(json_member(link, "ends"), k);
            char place[ERROR_CAPACITY];
            snprintf(place, sizeof place, "%s %s", text_of(end, "host"),
                     text_of(end, json_member(end, "device") ? "device" : "ip"));
            say(" %-30s", place);
        }
        printf(" %11.1f %8.3g\n", json_number(link, "latency_us"), json_number(link, "gbit_s"));
    }
}

static int print_findings(const json_t *findings, const char *severity, const char *label, const char *remedy)
{
    int count = 0;
    for (size_t i = 0; i < json_array_size(findings); i++) {
        const json_t *finding = json_array_get(findings, i);
        if (!json_text_is(finding, "severity", severity))
            continue;
        fputs(count++ ? "" : "\n", stdout);
        say("%s: %s", label, text_of(finding, "problem"));
        putchar('\n');
        say("  %s%s", remedy, text_of(finding, "fix"));
        putchar('\n');
    }
    return count;
}

static void print_commands(const json_t *host)
{
    const json_t *commands = json_member(host, "commands");
    if (json_array_size(commands) == 0)
        return;
    putchar('\n');
    say("# Network commands for %s. They last until it restarts.", text_of(host, "ssh"));
    putchar('\n');
    for (size_t i = 0; i < json_array_size(commands); i++) {
        say("%s", json_string_value(json_array_get(commands, i)));
        putchar('\n');
    }
}

static void print_verification(const json_t *figures)
{
    putchar('\n');
    say("%s on %.0f ranks: the logits of pipeline and tensor parallelism differ by at most %.3g, where %.3g "
        "is allowed.",
        text_of(figures, "model"), json_number(figures, "ranks"), json_number(figures, "largest_difference"),
        json_number(figures, "tolerance"));
    printf("\nThey rank the same token first at %.0f of %.0f positions.\n",
           json_number(figures, "same_top_tokens"), json_number(figures, "tokens"));
}

void print_report(const json_t *report)
{
    const json_t *hosts = json_member(report, "hosts"), *findings = json_member(report, "findings"),
                 *hostfile = json_member(report, "hostfile");
    for (size_t i = 0; i < json_array_size(hosts); i++)
        print_host(json_array_get(hosts, i));
    print_links(json_member(report, "links"));
    if (json_member(report, "verification"))
        print_verification(json_member(report, "verification"));
    print_findings(findings, "note", "Note", "");
    int faults = print_findings(findings, "fault", "Fault", "Fix: ");
    for (size_t i = 0; i < json_array_size(hosts); i++)
        print_commands(json_array_get(hosts, i));
    printf(faults ? "\n%d fault%s." : "\nNo faults.", faults, faults == 1 ? "" : "s");
    size_t ranks = json_array_size(json_member(hostfile, "hosts"));
    if (ranks > 1)
        printf(" A job can run on %zu hosts, with the backend %s.", ranks,
               *text_of(hostfile, "backend") ? text_of(hostfile, "backend") : "auto");
    putchar('\n');
}
