/* DNS-SD through Apple's dns_sd.h. Its ports are in network order. */
#include <netdb.h>
#include <stdint.h>

#include "base/address.h"
#include "base/descriptor.h"
#include "base/memory.h"
#include "base/symbols.h"
#include "base/system.h"
#include "node/dns_sd.h"

enum { FLAG_ADD = 2, MOST_OPERATIONS = 32 };

typedef void register_callback(void *operation, uint32_t flags, int32_t error, const char *name,
                               const char *type, const char *domain, void *context);
typedef void browse_callback(void *operation, uint32_t flags, uint32_t interface, int32_t error,
                             const char *name, const char *type, const char *domain, void *context);
typedef void resolve_callback(void *operation, uint32_t flags, uint32_t interface, int32_t error,
                              const char *name, const char *host, uint16_t port, uint16_t text_size,
                              const unsigned char *text, void *context);

static struct {
    int32_t (*Register)(void **operation, uint32_t flags, uint32_t interface, const char *name,
                        const char *type, const char *domain, const char *host, uint16_t port,
                        uint16_t text_size, const void *text, register_callback *callback, void *context);
    int32_t (*Browse)(void **operation, uint32_t flags, uint32_t interface, const char *type,
                      const char *domain, browse_callback *callback, void *context);
    int32_t (*Resolve)(void **operation, uint32_t flags, uint32_t interface, const char *name,
                       const char *type, const char *domain, resolve_callback *callback, void *context);
    int (*RefSockFD)(void *operation);
    int32_t (*ProcessResult)(void *operation);
    void (*RefDeallocate)(void *operation);
} service;

struct bonjour_session {
    void *operations[MOST_OPERATIONS];
    size_t count;
    int32_t error;
    struct dns_sd_search *search;
};

static void take_turn(struct bonjour_session *session, double deadline)
{
    struct pollfd watches[MOST_OPERATIONS];
    size_t count = session->count;
    for (size_t i = 0; i < count; i++)
        watches[i] = (struct pollfd){.fd = service.RefSockFD(session->operations[i]), .events = POLLIN};
    descriptors_wait(watches, count, deadline);
    for (size_t i = 0; i < count; i++) {
        int32_t error = watches[i].revents ? service.ProcessResult(session->operations[i]) : 0;
        session->error = error ? error : session->error;
    }
}

static void close_session(struct bonjour_session *session)
{
    while (session->count)
        service.RefDeallocate(session->operations[--session->count]);
}

static void note_registration(void *operation, uint32_t flags, int32_t error, const char *name,
                              const char *type, const char *domain, void *context)
{
    (void)operation, (void)flags, (void)name, (void)type, (void)domain;
    ((struct bonjour_session *)context)->error = error;
}

static bool advertise(const char *instance, int port, const atomic_bool *stop)
{
    struct bonjour_session session = {0};
    session.error = service.Register(session.operations, 0, 0, instance, DNS_SD_TYPE, NULL, NULL,
                                     htons((uint16_t)port), 0, NULL, note_registration, &session);
    session.count = session.error == 0;
    while (!session.error && !*stop)
        take_turn(&session, clock_now() + 1);
    close_session(&session);
    return !session.error || failure("Bonjour gave error %d" SYSTEM_UNREACHABLE_ADVICE, (int)session.error);
}

/* One family at a time, since the resolver would wait for a kind of address that the host lacks. */
static void take_host(void *operation, uint32_t flags, uint32_t interface, int32_t error, const char *name,
                      const char *host, uint16_t port, uint16_t text_size, const unsigned char *text,
                      void *context)
{
    (void)operation, (void)flags, (void)interface, (void)name, (void)text_size, (void)text;
    static const int families[] = {AF_INET, AF_INET6};
    for (size_t i = 0; !error && i < COUNT_OF(families); i++) {
        struct addrinfo hints = {.ai_family = families[i], .ai_socktype = SOCK_STREAM}, *found;
        if (getaddrinfo(host, NULL, &hints, &found) != 0)
            continue;
        struct address address;
        for (const struct addrinfo *one = found; one; one = one->ai_next)
            if (address_copy(&address, one->ai_addr))
                dns_sd_report(context, address.ip, ntohs(port));
        freeaddrinfo(found);
        return;
    }
}

static void take_service(void *operation, uint32_t flags, uint32_t interface, int32_t error, const char *name,
                         const char *type, const char *domain, void *context)
{
    (void)operation;
    struct bonjour_session *session = context;
    if (!error && flags & FLAG_ADD && session->count < MOST_OPERATIONS &&
        dns_sd_is_sought(session->search, name))
        session->count += service.Resolve(&session->operations[session->count], 0, interface, name, type,
                                          domain, take_host, session->search) == 0;
}

static void find(struct dns_sd_search *search)
{
    struct bonjour_session session = {.search = search};
    session.error = service.Browse(session.operations, 0, 0, DNS_SD_TYPE, NULL, take_service, &session);
    session.count = session.error == 0;
    while (!session.error && !search->over && clock_now() < search->deadline)
        take_turn(&session, search->deadline);
    close_session(&session);
}

#define SYMBOL(name)                                                                                         \
    {                                                                                                        \
        "DNSService" #name, &service.name                                                                    \
    }

const struct dns_sd_backend *bonjour_load(const char *path)
{
    static const struct dns_sd_backend backend = {advertise, find};
    const struct symbol symbols[] = {SYMBOL(Register),  SYMBOL(Browse),        SYMBOL(Resolve),
                                     SYMBOL(RefSockFD), SYMBOL(ProcessResult), SYMBOL(RefDeallocate)};
    void *library = dlopen(path, RTLD_NOW);
    if (!library)
        error_set("cannot load %s", path);
    return library && symbols_find(library, path, symbols, COUNT_OF(symbols)) ? &backend : NULL;
}
