/* What `yoke doctor` knows of some hosts. probing.c finds it out, diagnosis.c and network_setup.c say what is
 * wrong, and hostfile_writer.c makes a hostfile of what works. */
#pragma once

#include <stdint.h>

#include "comm/link_benchmark.h"
#include "doctor/probe_agent.h"
#include "launch/hosts.h"

enum { NIC_MOST_ADDRESSES = 16 };

struct network_address {
    const char *ip;
    int prefix;
    bool four;
    uint32_t number; /* if `four` */
};

/* Where a cable can end: a network interface, an RDMA device, or both. */
struct nic {
    int host;
    const json_t *info;
    const char *interface, *device; /* one may be NULL */
    bool active;                    /* the device is ready for a cable */
    struct network_address addresses[NIC_MOST_ADDRESSES];
    int address_count;

    int wire;       /* interfaces that hear each other have the same; 0 if it heard nothing */
    int cables;     /* that were found to work through its device */
    bool carries;   /* those, or TCP */
    bool explained; /* a finding covers it */
};

/* A link that was tried. End 0 is on the earlier host. */
struct path {
    enum link_kind kind;
    struct nic *ends[2]; /* NULL within one computer, unless it is RDMA */
    const char *ips[2];  /* of TCP */
    struct link_benchmark link_benchmark;
    const char *failure; /* NULL if it works */
};

struct host_pair {
    struct path *paths;
    size_t count, capacity;
    bool reached[2];     /* each end, by the other's TCP call */
    const char *failure; /* of listening or dialling, as opposed to silence */
};

struct topology_host {
    const char *name;
    json_t *info; /* NULL if it never answered */
    bool lost;    /* before the end, or from the start */
    bool mac;
    int computer;           /* the first host that is the same computer */
    const char *ip;         /* at which ssh reached it; may be empty */
    struct nic *nics, *end; /* the first, and one past the last */
    json_t *commands;       /* that would set its network up */
};

struct topology {
    struct hosts *hosts; /* whose addresses and cables are claims to check */
    int count;
    struct topology_host sites[GROUP_MOST_RANKS];
    struct host_pair *pairs; /* [count, count], above the diagonal */
    bool shares_cables;      /* a job may be using them, so nothing is sent over Thunderbolt on a guess */
    int wires;
    json_t *findings;
    bool failed; /* memory ran out; stays set, so that a run of calls needs one check */
    struct arena arena;
};

struct topology *topology_create(struct hosts *hosts);
void topology_free(struct topology *topology); /* takes NULL too */

/* Takes in a host's inventory. */
bool topology_admit(struct topology *topology, int host, json_t *info);

/* Text that lasts as long as the topology. It is empty if memory ran out. */
PRINTF_LIKE(2) const char *topology_text(struct topology *topology, const char *format, ...);
const char *topology_command(struct topology *topology, const char *const *words); /* quoted for a shell */
const char *topology_place(struct topology *topology, const struct nic *nic);      /* "en2 on elm" */

#define WRITE_ANEW "Have --output write a new hostfile."

enum severity { NOTE, FAULT };

/* `host` is -1 for a matter of the whole cluster. */
void topology_find(struct topology *topology, enum severity severity, int host, const char *problem,
                   const char *fix);

/* Notes that a finding covers an interface, under every host that is the same computer. */
void topology_explain(struct topology *topology, const struct nic *nic);

int topology_faults(const struct topology *topology);

/* The object that docs/reference/doctor.md describes, without "hostfile" and "verification". */
json_t *topology_json(const struct topology *topology);

struct host_pair *topology_pair(const struct topology *topology, int a, int b); /* in either order */
bool topology_together(const struct topology *topology, int a, int b);          /* on one computer */
int pair_working(const struct host_pair *pair, enum link_kind kind);

/* These give NULL if the host has none. */
struct nic *site_device(const struct topology_host *site, const char *device);
struct nic *site_address(const struct topology_host *site, const char *ip);

const char *nic_name(const struct nic *nic); /* its device's, or else its interface's */
bool nic_is(const struct nic *nic, const char *fact);

/* Whether the address was set on purpose: it is IPv4, and not one that a host makes up for want of any. */
bool network_deliberate(const struct network_address *address);
bool networks_overlap(const struct network_address *a, const struct network_address *b);

/* An address of `a` that was set to be in one network with a different one of `b`, or NULL. */
const struct network_address *nics_network(const struct nic *a, const struct nic *b);
