/* Finds nodes by DNS-SD, through Bonjour or Avahi, which are loaded at run time. A node's service instance is
 * its name and a random suffix, since two clusters may use one name. What is found is only a hint: keys
 * decide. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#define DNS_SD_TYPE "_yoke._tcp"

enum { DNS_SD_INSTANCE = 64 };

/* Advertises a node until `*stop`, or until that fails, as it does without the library or its daemon. */
bool dns_sd_advertise(const char *name, int port, const atomic_bool *stop);

struct dns_sd_search {
    const char *name;
    double deadline;
    bool (*found)(void *context, const char *ip, int port); /* returns whether to go on */
    void *context;
    bool over;
};

void dns_sd_find(struct dns_sd_search *search);

/* For the two implementations */
struct dns_sd_backend {
    bool (*advertise)(const char *instance, int port, const atomic_bool *stop);
    void (*find)(struct dns_sd_search *search);
};

const struct dns_sd_backend *avahi_load(void);
const struct dns_sd_backend *bonjour_load(const char *path);

bool dns_sd_is_sought(const struct dns_sd_search *search, const char *instance);
void dns_sd_report(struct dns_sd_search *search, const char *ip, int port);
