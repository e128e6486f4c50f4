#include "node/dns_sd.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/memory.h"
#include "base/system.h"

static const struct dns_sd_backend *backend;
static char load_error[ERROR_CAPACITY];

static void load(void)
{
    const char *library = getenv("YOKE_DNS_SD_LIBRARY");
    library = library && *library ? library : SYSTEM_DNS_SD_LIBRARY;
    if (!(backend = library ? bonjour_load(library) : avahi_load()))
        error_copy(load_error);
}

static bool is_loaded(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return backend || failure("%s", load_error);
}

bool dns_sd_advertise(const char *name, int port, const atomic_bool *stop)
{
    char instance[DNS_SD_INSTANCE];
    snprintf(instance, sizeof instance, "%s (%04x)", name, randombytes_uniform(1 << 16));
    return is_loaded() && backend->advertise(instance, port, stop);
}

void dns_sd_find(struct dns_sd_search *search)
{
    if (is_loaded())
        backend->find(search);
}

bool dns_sd_is_sought(const struct dns_sd_search *search, const char *instance)
{
    size_t length = strlen(search->name);
    return strncasecmp(instance, search->name, length) == 0 && text_starts_with(instance + length, " (");
}

/* A job cannot use a link-local IPv6 address. */
void dns_sd_report(struct dns_sd_search *search, const char *ip, int port)
{
    if (!search->over && !text_starts_with(ip, "fe80:"))
        search->over = !search->found(search->context, ip, port);
}
