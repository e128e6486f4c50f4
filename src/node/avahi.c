/* DNS-SD through libavahi-client, whose enums are ints here. Its copy of Bonjour's API cannot look up
 * addresses.
 */
#include <stdint.h>

#include "base/address.h"
#include "base/memory.h"
#include "base/symbols.h"
#include "base/system.h"
#include "node/dns_sd.h"

#define LIBRARY "libavahi-client.so.3"

enum { ANY = -1, CLIENT_RUNNING = 2, GROUP_COLLISION = 3, BROWSER_NEW = 0, RESOLVER_FOUND = 0 };
enum { ADVERTISING_MILLISECONDS = 1000, SEARCHING_MILLISECONDS = 100 };

typedef void state_callback(void *object, int state, void *context);
typedef void browser_callback(void *browser, int interface, int protocol, int event, const char *name,
                              const char *type, const char *domain, int flags, void *context);
typedef void resolver_callback(void *resolver, int interface, int protocol, int event, const char *name,
                               const char *type, const char *domain, const char *host, const void *address,
                               uint16_t port, void *text, int flags, void *context);

static struct {
    void *(*simple_poll_new)(void);
    const void *(*simple_poll_get)(void *poll);
    int (*simple_poll_iterate)(void *poll, int milliseconds);
    void (*simple_poll_free)(void *poll);
    void *(*client_new)(const void *poll, int flags, state_callback *callback, void *context, int *error);
    int (*client_get_state)(void *client);
    int (*client_errno)(void *client);
    void (*client_free)(void *client); /* and all that was made with it */
    void *(*entry_group_new)(void *client, state_callback *callback, void *context);
    int (*entry_group_add_service)(void *group, int interface, int protocol, int flags, const char *name,
                                   const char *type, const char *domain, const char *host, uint16_t port,
                                   ...);
    int (*entry_group_commit)(void *group);
    void *(*service_browser_new)(void *client, int interface, int protocol, const char *type,
                                 const char *domain, int flags, browser_callback *callback, void *context);
    void *(*service_resolver_new)(void *client, int interface, int protocol, const char *name,
                                  const char *type, const char *domain, int address_protocol, int flags,
                                  resolver_callback *callback, void *context);
    char *(*address_snprint)(char *text, size_t capacity, const void *address);
    const char *(*strerror)(int error);
} avahi;

struct avahi_session {
    void *poll, *client;
    int group_state;
    struct dns_sd_search *search;
};

static bool open_session(struct avahi_session *session)
{
    int error = 0;
    if (!(session->poll = avahi.simple_poll_new()))
        return failure("out of memory");
    session->client = avahi.client_new(avahi.simple_poll_get(session->poll), 0, NULL, NULL, &error);
    return session->client || failure("Avahi: %s", avahi.strerror(error));
}

static void close_session(const struct avahi_session *session)
{
    if (session->client)
        avahi.client_free(session->client);
    if (session->poll)
        avahi.simple_poll_free(session->poll);
}

static void note_group_state(void *group, int state, void *context)
{
    (void)group;
    ((struct avahi_session *)context)->group_state = state;
}

/* When the host's name changes, the daemon leaves its running state, and the service must be added again. */
static bool advertise(const char *instance, int port, const atomic_bool *stop)
{
    struct avahi_session session = {0};
    bool ok = open_session(&session);
    void *group = ok ? avahi.entry_group_new(session.client, note_group_state, &session) : NULL;
    if (ok && (!group ||
               avahi.entry_group_add_service(group, ANY, ANY, 0, instance, DNS_SD_TYPE, NULL, NULL,
                                             (uint16_t)port, (const char *)NULL) < 0 ||
               avahi.entry_group_commit(group) < 0))
        ok = failure("Avahi: %s", avahi.strerror(avahi.client_errno(session.client)));
    while (ok && !*stop)
        ok = (avahi.simple_poll_iterate(session.poll, ADVERTISING_MILLISECONDS) == 0 &&
              avahi.client_get_state(session.client) == CLIENT_RUNNING &&
              session.group_state < GROUP_COLLISION) ||
             failure("Avahi's daemon has stopped, or is starting");
    close_session(&session);
    return ok;
}

static void take_address(void *resolver, int interface, int protocol, int event, const char *name,
                         const char *type, const char *domain, const char *host, const void *address,
                         uint16_t port, void *text, int flags, void *context)
{
    (void)resolver, (void)interface, (void)protocol, (void)name, (void)type, (void)domain, (void)host,
        (void)text, (void)flags;
    char ip[ADDRESS_TEXT];
    if (event == RESOLVER_FOUND && address && avahi.address_snprint(ip, sizeof ip, address))
        dns_sd_report(context, ip, port);
}

static void take_service(void *browser, int interface, int protocol, int event, const char *name,
                         const char *type, const char *domain, int flags, void *context)
{
    (void)browser, (void)flags;
    struct avahi_session *session = context;
    if (event == BROWSER_NEW && dns_sd_is_sought(session->search, name))
        avahi.service_resolver_new(session->client, interface, protocol, name, type, domain, protocol, 0,
                                   take_address, session->search);
}

static void find(struct dns_sd_search *search)
{
    struct avahi_session session = {.search = search};
    bool ok = open_session(&session) && avahi.service_browser_new(session.client, ANY, ANY, DNS_SD_TYPE, NULL,
                                                                  0, take_service, &session);
    while (ok && !search->over && clock_now() < search->deadline)
        ok = avahi.simple_poll_iterate(session.poll, SEARCHING_MILLISECONDS) == 0;
    close_session(&session);
}

#define SYMBOL(name)                                                                                         \
    {                                                                                                        \
        "avahi_" #name, &avahi.name                                                                          \
    }

const struct dns_sd_backend *avahi_load(void)
{
    static const struct dns_sd_backend backend = {advertise, find};
    const struct symbol symbols[] = {SYMBOL(simple_poll_new),
                                     SYMBOL(simple_poll_get),
                                     SYMBOL(simple_poll_iterate),
                                     SYMBOL(simple_poll_free),
                                     SYMBOL(client_new),
                                     SYMBOL(client_get_state),
                                     SYMBOL(client_errno),
                                     SYMBOL(client_free),
                                     SYMBOL(entry_group_new),
                                     SYMBOL(entry_group_add_service),
                                     SYMBOL(entry_group_commit),
                                     SYMBOL(service_browser_new),
                                     SYMBOL(service_resolver_new),
                                     SYMBOL(address_snprint),
                                     SYMBOL(strerror)};
    void *library = dlopen(LIBRARY, RTLD_NOW);
    if (!library)
        error_set("there is no " LIBRARY "; install Avahi");
    return library && symbols_find(library, LIBRARY, symbols, COUNT_OF(symbols)) ? &backend : NULL;
}
