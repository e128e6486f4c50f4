/* What a plan knows of computers and cables: measured, named, or described in a file. */
#pragma once

#include "base/json.h"
#include "comm/group.h"
#include "device/device.h"

/* What a device does in a second. A step's time is the sum of what it needs of each. */
struct speeds {
    double bandwidth;                          /* bytes of weights and cache */
    double quantized_products, float_products; /* multiply-adds with weights of 8 bits or less, and others */
    double cache_products;                     /* multiply-adds in attention */
    double items;                              /* of norms, gates and the like */
};

/* For a device of which only two figures are known. Attention reaches half the rate of matrices, and an item
 * is read and written in F32. */
static inline struct speeds speeds_from(double bandwidth, double products)
{
    return (struct speeds){bandwidth, products, products, products / 2, bandwidth / (2 * sizeof(float))};
}

/* What one rank has. */
struct machine_info {
    char name[64];
    enum device_kind kind;
    double memory;           /* bytes that it may fill */
    double installed_memory; /* as in struct device_info */
    struct speeds speeds;
    double operation_seconds;       /* what starting any operation costs */
    double synchronisation_seconds; /* what it costs to hand a GPU work and get the result */
    double watts;                   /* at work; 0 if that is not known */
};

struct link_info {
    double latency, speed; /* seconds for a short message one way, and bytes a second */
    double ports;          /* a machine's, each with a cable to one peer; 1 reaches all through a switch */
};

struct cluster {
    size_t count;
    struct machine_info machines[GROUP_MOST_RANKS];
    struct link_info links[GROUP_MOST_RANKS]; /* from each rank to the next, and from the last to the first */
    bool timed; /* otherwise only the memory is known, and the speeds are stand-ins */
};

/* `machines` is a list such as "2xm5-ultra-512,dgx-spark", or a JSON file or text. `link` is a name, or NULL
 * for the file's or the best that the machines have. docs/reference/planning.md lists them. */
bool cluster_describe(struct cluster *cluster, const char *machines, const char *link);

/* As in such a file. */
json_t *cluster_to_json(const struct cluster *cluster);
json_t *machine_to_json(const struct machine_info *machine);
json_t *link_to_json(const struct link_info *link);
bool machine_from_json(struct machine_info *machine, const json_t *json);
bool link_from_json(struct link_info *link, const json_t *json);

/* The worst of the links that join so many ranks, from `first` on. */
struct link_info cluster_link_among(const struct cluster *cluster, size_t first, size_t count);
